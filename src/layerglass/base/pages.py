"""Gives pages of memory back to the system: those of a mapped file, and those of freed arrays."""

from __future__ import annotations

import ctypes
import mmap
import sys

import numpy as np

from layerglass.base.arrays import Array


def release_freed() -> None:
    """glibc keeps freed arrays that lie between small objects, which adds up to a whole model over one pass."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def release(array: Array) -> None:
    """Does nothing unless the array is a view of a file that is mapped read-only, where no write can be lost."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED") or not array.size:
        return
    whole = np.frombuffer(owner, np.uint8)
    if not whole.flags.writeable and min(array.strides, default=0) >= 0:
        start = array.ctypes.data - whole.ctypes.data
        span = array.itemsize + sum((size - 1) * step for size, step in zip(array.shape, array.strides, strict=True))
        owner.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, span + start % mmap.PAGESIZE)
