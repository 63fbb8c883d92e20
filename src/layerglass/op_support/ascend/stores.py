"""The operator stores of an installed toolkit: which kernels one family of chips has, and for which dtypes."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from layerglass.base.errors import one_line
from layerglass.op_support.dtypes import spelled

_ROOTS = ("vendors/*/op_impl", "built-in/op_impl", "op_impl/custom", "op_impl/built-in")
_AI_CORE = "ai_core/tbe/config/{}/aic-*-ops-info*.json"
_OTHERS = {
    "aicpu/aicpu_kernel/config/aicpu_kernel.json": "AICPU",
    "aicpu/tf_kernel/config/tf_kernel.json": "AICPU",
    "dvpp/dvpp_kernel/config/*.json": "DVPP",
    "aicpu/aicpu_kernel/config/host_cpu_kernel.json": "HOST_CPU",
}


class Kernel(NamedTuple):
    engine: str
    dtypes: frozenset[str]
    """Of the first input. Empty if none are stated."""


class Stores:
    """Raises ValueError, with a sentence, if the family's stores are missing or damaged."""

    def __init__(self, opp: Path, family: str) -> None:
        self._opp = opp
        own = self._files(_AI_CORE.format(family.lower()))
        if not own:
            raise ValueError(f"{opp} has no operator store for {family}")
        others = [(file, engine) for pattern, engine in _OTHERS.items() for file in self._files(pattern)]
        self._stores = [(_read(file), engine) for file, engine in [*((file, "AICORE") for file in own), *others]]

    def kernels(self, op: str) -> list[Kernel]:
        """In the order in which the compiler prefers them. XD is the form of X with constant arguments."""
        entries = ((store.get(name), engine) for store, engine in self._stores for name in (op, f"{op}D"))
        return [Kernel(engine, _dtypes(entry)) for entry, engine in entries if isinstance(entry, dict)]

    def is_rewritten(self, op: str) -> bool:
        """An operator that is published, yet has no kernel on any chip, can only be meant to become others."""
        return op in self._published and op not in self._anywhere and f"{op}D" not in self._anywhere

    @functools.cached_property
    def _published(self) -> set[str]:
        headers = (
            file for root in ("built-in/op_proto", "op_proto/built-in") for file in self._opp.glob(f"{root}/inc/*.h")
        )
        return {name.decode() for file in headers for name in re.findall(rb"\bREG_OP\((\w+)\)", file.read_bytes())}

    @functools.cached_property
    def _anywhere(self) -> set[str]:
        names: set[str] = set()
        for file in self._files(_AI_CORE.format("*")):
            try:
                names.update(_read(file))
            except ValueError:  # Another chip's damaged store must not end this chip's analysis.
                continue
        return names

    def _files(self, pattern: str) -> list[Path]:
        return [file for root in _ROOTS for file in sorted(self._opp.glob(f"{root}/{pattern}"))]


def _read(file: Path) -> dict[str, Any]:
    try:
        store = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{file} cannot be read ({one_line(error)})") from error
    if not isinstance(store, dict):
        raise ValueError(f"{file} is no operator store")
    return store


def _dtypes(entry: dict[str, Any]) -> frozenset[str]:
    first = entry.get("input0")
    listed = first.get("dtype") or first.get("type") if isinstance(first, dict) else None
    return frozenset(map(spelled, listed.split(","))) - {"all"} if isinstance(listed, str) else frozenset()
