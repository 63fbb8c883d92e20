"""The stages of a training step, and a culprit at one of them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from layerglass.base.arrays import FLOAT32_ROUNDOFF
from layerglass.base.printing import first_few
from layerglass.report.result import Cause, Culprit, Stage

STAGES: tuple[Stage, ...] = ("weights", "data", "forward", "loss", "backward", "gradients", "optimizer")


def fault(
    stage: Stage, text: str, error: float, kind: str | None = None, parameter: str | None = None, **details: Any
) -> Culprit:
    """`kind` is given if the tensors show the cause. `parameter` is given if the fault lies in one module."""
    module = parameter.rpartition(".")[0] if parameter else None
    return Culprit(
        node=parameter or stage,
        module=module,
        golden_module=module,
        golden_node=parameter or stage,
        operator=stage,
        source=None,
        error=error,
        expected=FLOAT32_ROUNDOFF,
        precision="float32",
        explanation=text,
        cause=Cause(kind=kind, text=text, details=details) if kind else None,
        stage=stage,
        region=[parameter or stage],
        repeats=[],
    )


def figure(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e12 else f"{number:.4g}"


def some(names: Collection[str]) -> str:
    listed = list(dict.fromkeys(names))
    return " and ".join(listed) if len(listed) == 2 else first_few(listed, 2)


def only(names: Collection[str]) -> str | None:
    """The first of some parameters, if they are all of one module."""
    return next(iter(names)) if len({name.rpartition(".")[0] for name in names}) == 1 else None
