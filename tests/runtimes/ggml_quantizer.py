"""ggml's own quantizers, for a child process. The gguf package can write only a few types."""

import ctypes

import gguf
import numpy as np


class Quantizer:
    def __init__(self, library):
        self._library = ctypes.CDLL(library)
        self._library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool

    def pack(self, weight, kind, importance=None):
        if importance is None and self._library.ggml_quantize_requires_imatrix(int(kind)):
            importance = np.ones(weight.shape[-1], np.float32)
        packed = np.zeros(gguf.quant_shape_to_byte_shape(weight.shape, kind), np.uint8)
        sizes = map(ctypes.c_int64, (0, weight.size // weight.shape[-1], weight.shape[-1]))
        weighting = None if importance is None else importance.ctypes
        self._library.ggml_quantize_chunk(int(kind), weight.ctypes, packed.ctypes, *sizes, weighting)
        return packed
