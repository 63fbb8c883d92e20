"""PyTorch's dynamically quantized layers as arithmetic on real numbers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from layerglass.base.arrays import Array
from layerglass.formats.pytorch.tensors import to_array, to_tensor
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.torch.bitsandbytes import LayerKernel
from layerglass.runtimes.torch.opaque import GradientKernel
from layerglass.runtimes.torch.packed import PackedKernel
from layerglass.runtimes.torch.precision import packed_tensors
from layerglass.runtimes.trace import Grid, QuantizedWeight, RealForms, StepError

_LINEAR = ("linear_dynamic", "linear_relu_dynamic")
_LOOKUP = "embedding_byte"


def real_forms(flow: Dataflow) -> RealForms:
    """The recorder lists what such a layer has packed as its last inputs. Recurrent layers keep their rounding."""
    forms = RealForms()
    for step, node in enumerate(flow.steps):
        if isinstance(kernel := flow.trace.kernels[step], LayerKernel | PackedKernel):
            forms.weights[node.inputs[1]], forms.kernels[step] = kernel.weight, functools.partial(_run, node.op)
        elif isinstance(kernel, GradientKernel):
            forms.kernels[step] = _input_gradient
        elif step in flow.trace.quantization and node.op in (*_LINEAR, _LOOKUP):
            function, args, _ = flow.trace.kernels[step].call  # type: ignore[union-attr]
            weight = packed_tensors(function, args)[0]
            forms.weights[node.inputs[1]] = functools.partial(levels_of, weight)
            forms.kernels[step] = functools.partial(_run, node.op)
    return forms


def levels_of(weight: torch.Tensor) -> QuantizedWeight:
    if weight.qscheme() == torch.per_tensor_affine:
        parts = [np.array(part, np.float32) for part in (weight.q_scale(), weight.q_zero_point())]
    else:
        each = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        parts = [to_array(part.float())[:, None] for part in each]
    return QuantizedWeight(to_array(weight.int_repr()), Grid(*parts))


def _input_gradient(inputs: Sequence[Any]) -> list[Array]:
    return _run("linear", [inputs[0], inputs[1].T])


def _run(op: str, inputs: Sequence[Any]) -> list[Array]:
    try:
        if op == _LOOKUP:
            return [inputs[1][inputs[0]]]
        result = torch.nn.functional.linear(*(to_tensor(x).float() for x in inputs))
    except (RuntimeError, IndexError) as error:
        raise StepError(str(error)) from error
    return [to_array(result.relu() if "relu" in op else result)]
