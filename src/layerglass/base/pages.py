"""Gives the pages of a mapped file back to the system. They are read again when they are next needed."""

from __future__ import annotations

import mmap

import numpy as np

from layerglass.base.arrays import Array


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
