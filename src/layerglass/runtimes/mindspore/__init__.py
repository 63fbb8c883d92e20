"""MindSpore cells. This file and `defaults` import no MindSpore, and no file here imports PyTorch."""

from __future__ import annotations

import sys
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.formats.builtin import is_instance
from layerglass.runtimes.mindspore.defaults import DEFAULTS
from layerglass.runtimes.model import Model, Placement, Runtime


def _open(cell: Any, placement: Placement) -> Model:
    if not hasattr(mindspore := sys.modules["mindspore"], "MsDispatchMode"):
        raise LayerglassError(f"MindSpore {mindspore.__version__} does not show its operators; upgrade it to 2.10")
    from layerglass.runtimes.mindspore.model import MindSporeModel

    return MindSporeModel(cell)


RUNTIME = Runtime(
    "MindSpore",
    lambda thing: is_instance(thing, "mindspore.nn", "Cell"),
    _open,
    takes="A `Cell`, in PyNative or graph mode, with or without `ms.jit`",
    extra="mindspore",
    defaults=DEFAULTS,
)
