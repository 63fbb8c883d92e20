"""`layerglass.profile`: opens the models, fits their inputs, and runs each runtime's profiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.formats.builtin import is_instance
from layerglass.profiling.result import Profile
from layerglass.profiling.timing import MachineLoad
from layerglass.profiling.totals import to_profile
from layerglass.runtimes.abilities import Differentiable
from layerglass.runtimes.model import Model, Placement
from layerglass.runtimes.registry import open_models


def profile(
    model: Any,
    inputs: Any = None,
    backward: bool = False,
    *,
    optimizer: str | None = None,
    steps: int | None = None,
    device: Any = None,
    dtype: Any = None,
    provider: str | None = None,
) -> Profile:
    """Time a model by module and operator. It is left as it was.

    `model` and `inputs` are as for `diff`. `optimizer`, such as "adamw", adds its step after the backward pass.
    """
    placement = Placement(None if device is None else str(device), provider, None if dtype is None else str(dtype))
    return profile_models([model], lambda folder: inputs, placement, steps, backward, optimizer)[0]


def profile_models(
    models: Sequence[Any],
    inputs_for: Callable[[str | None], Any],
    placement: Placement,
    steps: int | None,
    backward: bool,
    optimizer: str | None,
) -> list[Profile]:
    """Profiles each model on the same inputs. A setting of `placement` goes to the models that take it."""
    from layerglass.runtimes.inputs.fitting import fit_inputs

    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise LayerglassError(f"steps is {steps!r}; give a whole number from 1 up")
    opened = open_models(list(models), placement, "model")
    if (backward or optimizer) and (lacking := [model for model in opened if not isinstance(model, Differentiable)]):
        raise LayerglassError(f"{lacking[0].label}: it has no backward pass; leave out --backward and --optimizer")
    feeds, notes = fit_inputs(opened, inputs_for(next((model.folder for model in opened if model.folder), None)))
    return [
        _run(model, own.arguments, notes, steps, backward, optimizer) for model, own in zip(opened, feeds, strict=True)
    ]


def _run(
    model: Model, feeds: Any, notes: list[str], steps: int | None, backward: bool, optimizer: str | None
) -> Profile:
    load = MachineLoad()
    if is_instance(model, "layerglass.runtimes.torch.model", "TorchModel"):
        from layerglass.profiling.torch import runs as torch_runs

        measured = torch_runs.measure(model, feeds, steps, backward, optimizer)  # type: ignore[arg-type]
    elif is_instance(model, "layerglass.runtimes.onnx.model", "OnnxModel"):
        from layerglass.profiling.onnx import runs as onnx_runs

        measured = onnx_runs.measure(model, feeds, steps)  # type: ignore[arg-type]
    else:
        raise LayerglassError(f"{model.label}: only PyTorch and ONNX models can be profiled")
    measured.notes = load.notes() + notes + model.notes + measured.notes
    return to_profile(measured)
