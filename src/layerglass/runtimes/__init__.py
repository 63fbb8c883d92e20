"""Stage 1 of `diff`: runs models. Each runtime has a folder here. docs/reference/extending.md adds one.

PyTorch is traced by ATen operator, and a tensor is known by its storage, offset and strides, so views and writes in
place become plain data flow. ONNX and OpenVINO run one node at a time. LiteRT keeps every tensor of one run, and writes
a file of one operator to run it again. JAX is staged to a jaxpr, which an interpreter runs. MindSpore wraps each tensor
anew, so there a tensor is known by its contents.
"""

from layerglass.graph.operators import Op, OperatorTable, Setting
from layerglass.runtimes.abilities import (
    Compiled,
    CompiledBuild,
    Decoding,
    Differentiable,
    Generator,
    Hookable,
    LocatingErrors,
    Optimizing,
    Parameter,
    Quantized,
    Recompiling,
    Reloadable,
    Replacing,
    Reproducing,
    Requantizing,
    RoundsAsDeployed,
    Seedable,
    StepRecorder,
    Watchable,
)
from layerglass.runtimes.blocks import BlockRounding, BlockWeight
from layerglass.runtimes.chaining import TraceChain
from layerglass.runtimes.corrections import Correctable, Correction
from layerglass.runtimes.decoding import Decoder, UnknownCacheError
from layerglass.runtimes.defaults import Default
from layerglass.runtimes.model import InputSpec, Model, Placement, Runtime
from layerglass.runtimes.trace import (
    Adjustable,
    Grid,
    Kernel,
    Kind,
    Quantization,
    QuantizedWeight,
    RealForms,
    StepError,
    Trace,
)

__all__ = [
    "Adjustable",
    "BlockRounding",
    "BlockWeight",
    "Compiled",
    "CompiledBuild",
    "Correctable",
    "Correction",
    "Decoder",
    "Decoding",
    "Default",
    "Differentiable",
    "Generator",
    "Grid",
    "Hookable",
    "InputSpec",
    "Kernel",
    "Kind",
    "LocatingErrors",
    "Model",
    "Op",
    "OperatorTable",
    "Optimizing",
    "Parameter",
    "Placement",
    "Quantization",
    "Quantized",
    "QuantizedWeight",
    "RealForms",
    "Recompiling",
    "Reloadable",
    "Replacing",
    "Reproducing",
    "Requantizing",
    "RoundsAsDeployed",
    "Runtime",
    "Seedable",
    "Setting",
    "StepError",
    "StepRecorder",
    "Trace",
    "TraceChain",
    "UnknownCacheError",
    "Watchable",
]
