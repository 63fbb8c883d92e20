"""Stage 1 of `diff`: runs models. Each runtime has a folder here, and docs/runtimes.md shows how to add one."""

from layerglass.graph.operators import Op, OperatorTable, Setting
from layerglass.runtimes.abilities import (
    Compiled,
    Decoding,
    Differentiable,
    Hookable,
    LocatingErrors,
    Optimizing,
    Parameter,
    Quantized,
    Reloadable,
    Replacing,
    Reproducing,
    Requantizing,
    Seedable,
    StepRecorder,
)
from layerglass.runtimes.chaining import TraceChain
from layerglass.runtimes.decoding import Decoder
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
    "Compiled",
    "Decoder",
    "Decoding",
    "Differentiable",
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
    "Reloadable",
    "Replacing",
    "Reproducing",
    "Requantizing",
    "Runtime",
    "Seedable",
    "Setting",
    "StepError",
    "StepRecorder",
    "Trace",
    "TraceChain",
]
