"""For `--repro`: writes the steps around a culprit as a Python function that calls PyTorch's operators."""

from __future__ import annotations

import math
import re
from typing import Any

import torch

from layerglass.base.arrays import Array, dtype_name, widened
from layerglass.runtimes.cut import Cut
from layerglass.runtimes.torch import attention
from layerglass.runtimes.torch.dispatch import describe
from layerglass.runtimes.torch.kernels import AtenKernel, Slot
from layerglass.runtimes.torch.memory import Overlay
from layerglass.runtimes.torch.private import schema_of
from layerglass.runtimes.trace import StepError


def function_and_inputs(cut: Cut, side: str) -> tuple[str, dict[str, Array]]:
    """Raises StepError."""
    flow = cut.flow
    kernels = [flow.trace.kernels[step] for step in cut.steps]
    slots = (item for k in kernels if isinstance(k, AtenKernel) for item in k.call[1] if isinstance(item, Slot))
    device = next((str(slot.device) for slot in slots), "cpu")
    lines = [f"def run_{side}():", "    import torch", "", f'    given = np.load(HERE / "{side}_inputs.npz")']
    names: dict[int, str] = {}
    inputs = {}

    def named(value: int) -> str:
        words = re.findall(r"[A-Za-z][A-Za-z0-9_]*", flow.values[value].name)
        return names.setdefault(value, f"{words[-1] if words else 'x'}_{len(names)}")

    for value in cut.given:
        tensor = cut.tensor(value)
        inputs[named(value)] = tensor if tensor.dtype.kind in "biufc" else widened(tensor)
        loaded = f'torch.from_numpy(given["{named(value)}"]).to({device!r}, torch.{dtype_name(tensor.dtype)})'
        lines.append(f"    {named(value)} = {loaded}")
    for step, kernel in zip(cut.steps, kernels, strict=True):
        node = flow.steps[step]
        lines += _statements(kernel, [names[value] for value in node.inputs], [named(value) for value in node.outputs])
    narrow = flow.values[cut.target].dtype not in ("float32", "float64") and "float" in str(
        flow.values[cut.target].dtype
    )
    lines.append(f"    return {names[cut.target]}{'.float()' if narrow else ''}.numpy(force=True)")
    return "\n".join(lines) + "\n", inputs


def _statements(kernel: Any, reads: list[str], results: list[str]) -> list[str]:
    if isinstance(kernel, Overlay):
        windows = [f"as_strided({w.shape}, {w.strides}, {w.offset})" for w in (*kernel.windows, kernel.target)]
        size = max(window.end for window in (*kernel.windows, kernel.target))
        writes = (f"    memory.{window}.copy_({read})" for window, read in zip(windows, reads, strict=False))
        return [f"    memory = {reads[0]}.new_zeros({size})", *writes, f"    {results[0]} = memory.{windows[-1]}"]
    function, args, kwargs = kernel.call
    written = [_source(argument, reads) for argument in args]
    operator = describe(function)
    for at, (name, argument) in enumerate(zip(operator.parameters, args, strict=False)):
        if isinstance(argument, Slot) and attention.is_mask(operator, name):
            padding = 0, -(width := argument.shape[-1]) % attention.ALIGNMENT
            written[at] = f"torch.nn.functional.pad({written[at]}, {padding}).contiguous()[..., :{width}]"
        elif attention.is_logsumexp(operator, name):
            count = attention.query_count(operator.name, dict(zip(operator.parameters, args, strict=False)))
            padding = 0, argument.shape[-1] - count
            written[at] = f'torch.nn.functional.pad({written[at]}[..., :{count}], {padding}, value=float("inf"))'
    written += [f"{name}={_source(argument, reads)}" for name, argument in kwargs.items()]
    call = f"torch.ops.{function}({', '.join(written)})"
    returns = schema_of(function).returns
    if not returns and operator.written:
        raise StepError(f"{function} returns nothing")
    if len(returns) == 1 and "List" not in str(returns[0].type):
        return [f"    {results[0]} = {call}"]
    return [f"    {', '.join(results)}, *_ = (x for x in {call} if torch.is_tensor(x))"]


def _source(argument: Any, reads: list[str]) -> str:
    if isinstance(argument, Slot):
        return reads[argument.index] + (".clone()" if argument.written else "")
    if isinstance(argument, list | tuple):
        return f"[{', '.join(_source(item, reads) for item in argument)}]"
    if isinstance(argument, float) and not math.isfinite(argument):
        return f'float("{argument}")'
    if isinstance(argument, torch.device):
        return f"torch.device({str(argument)!r})"
    if isinstance(argument, int | float | complex | str | torch.dtype | torch.layout | torch.memory_format | None):
        return repr(argument)
    raise StepError(f"an operator takes a {type(argument).__name__}, which cannot be written as code")
