"""What msprobe's record names and fields say."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layerglass.base.limits import checked_shape
from layerglass.formats.calls import GRADIENTS, MODULE, OPERATOR, Call, Collective
from layerglass.formats.pytorch.operators import PYTORCH_OPERATORS

if TYPE_CHECKING:
    from layerglass.base.arrays import Array

ROOT = "DefaultModel"
DIRECTION = re.compile(r"\.(forward|backward)(?=(\.\d+)?$)")
_canonical = PYTORCH_OPERATORS.canonical
_DIRECTIONS = ("forward", "backward")
_MODULES = ("Module", "Cell")
_DIGITS = re.compile(r"\d+")
_KEPT_SETTINGS: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "float": float,
    "str": str,
    "bool": lambda value: value in (True, "True"),
}


def call_named(name: str, is_operator: bool = False) -> Call:
    """A name that follows none of msprobe's patterns is taken as it is."""
    stem, _, last = name.rpartition(".")
    if last in _DIRECTIONS:
        op = stem.rpartition(".")[0] or stem
        collective = Collective.of(op) if op.startswith(("Distributed.", "MintDis")) else None
        return Call(name, OPERATOR, op, None, last == "backward", _canonical(op), collective=collective)
    kind, op, module, backward = _module_named(stem if last.isdigit() else name)
    if not kind:
        canonical = _canonical(_DIGITS.sub("", name))  # Without numbers, most names are in the cache.
        return Call(name, OPERATOR if is_operator else MODULE, name, None if is_operator else name, False, canonical)
    return Call(name, kind, op, module, backward, _canonical(op))


def in_other_pass(name: str) -> str:
    """The name of a forward call's backward call, and the other way round."""
    return DIRECTION.sub(lambda found: ".backward" if found[1] == "forward" else ".forward", name)


@functools.lru_cache(maxsize=16384)
def _module_named(stem: str) -> tuple[str, str, str, bool]:
    parts = stem.split(".")
    if len(parts) < 3 or parts[-1] not in (*_DIRECTIONS, "parameters_grad"):
        return "", "", "", False
    path = ".".join(parts[parts[0] in _MODULES : -2])
    return (MODULE if parts[-1] in _DIRECTIONS else GRADIENTS), parts[-2], path, parts[-1] != "forward"


@functools.lru_cache(maxsize=256)
def dtype_named(name: str) -> str:
    """MindSpore writes "Float32" where PyTorch has "torch.float32"."""
    return name.strip().rpartition(".")[2].lower()


@functools.lru_cache(maxsize=4096)
def shape_written(text: str) -> tuple[int, ...]:
    return checked_shape(map(int, _DIGITS.findall(text)))


def tensor_in(folder: Path | None, name: Any) -> Callable[[], Array | None] | None:
    """The reader of the tensor that a record names, if it names one."""
    is_named = isinstance(name, str) and name not in ("", "-1")
    return functools.partial(_read_tensor, folder, name) if folder and is_named else None


def _read_tensor(folder: Path, name: str) -> Array | None:
    from layerglass.formats.msprobe.tensors import read_tensor  # A graph is drawn without NumPy.

    return read_tensor(folder, name)


def number(field: Any) -> float | None:
    """None for "null", "N/A" and the like."""
    try:
        return float(field)
    except (TypeError, ValueError, OverflowError):
        return {"True": 1.0, "False": 0.0}.get(field) if isinstance(field, str) else None


def setting(kind: Any, value: Any) -> Any:
    """An argument that is no tensor, or None if it is of no use to a comparison."""
    try:
        return _KEPT_SETTINGS[kind](value)
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
