"""Declares the rounding that ggml's tensors do not show.

A product with a quantized weight rounds its activations to 8 bits, with a scale for each block of 32 or 256, unless
BLAS computes it. A product with a 16-bit weight rounds them to that type. The cache, flash attention and GELU use
float16. On a GPU, products may round to float16 too.
"""

from __future__ import annotations

import math

import numpy as np

from layerglass.base.arrays import Array
from layerglass.runtimes.llama_cpp.kernels import PRODUCTS, NodeKernel
from layerglass.runtimes.llama_cpp.real_forms import TABULATED
from layerglass.runtimes.llama_cpp.weights import rounding_of
from layerglass.runtimes.trace import Quantization, Trace

_PEAK = 2.5
"""About the largest value of a block over its root mean square."""


def declare_rounding(trace: Trace, step: int, kernel: NodeKernel) -> None:
    name, device = kernel.operator.name, kernel.operator.device
    on = device.kind if device else "cpu"
    if name in TABULATED or (name in PRODUCTS and on == "gpu"):
        trace.compute_dtypes[step] = "float16"
    if name == "FLASH_ATTN_EXT" or (name in PRODUCTS and on == "gpu"):
        trace.accumulators[step] = "float16"
    if not kernel.sources or not kernel.sources[0] or (weight := kernel.sources[0].frame).type.dtype:
        return
    errors = {math.prod(weight.used): _PEAK * rounding_of(weight.type).error}
    # A library unpacks the weight. Other kernels round the activations to 8 bits, in blocks like the weight's.
    block = 0 if name not in PRODUCTS or on == "library" else 256 if weight.type.block == 256 else 32
    read = trace.graph.nodes[step].inputs[0]
    spacing = _typical_spacing(trace.store.get(read), block) if block and read in trace.store else 0.0
    trace.quantization[step] = Quantization(weight.type.name, errors, spacing, input_block=block)


def _typical_spacing(activations: Array, block: int) -> float:
    peaks = np.abs(activations.reshape(-1, block)).max(1).astype(np.float64)
    return math.sqrt(np.square(peaks[np.isfinite(peaks)]).sum() / peaks.size) / 127
