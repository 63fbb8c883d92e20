"""Stage 1 of `diff`: runs models. Each runtime has a folder here, and docs/runtimes.md shows how to add one."""

from layerglass.graph.operators import Op, OperatorTable, Setting
from layerglass.runtimes.abilities import (
    Compiled,
    Differentiable,
    Hookable,
    LocatingErrors,
    Optimizing,
    Parameter,
    Reloadable,
    Replacing,
    Reproducing,
    Requantizing,
    Seedable,
    StepRecorder,
)
from layerglass.runtimes.model import InputSpec, Model, Placement, Runtime
from layerglass.runtimes.trace import Adjustable, Grid, Kernel, Kind, Quantization, StepError, Trace

__all__ = [
    "Adjustable",
    "Compiled",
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
]
