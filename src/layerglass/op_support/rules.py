"""A target's constraints on attributes, shapes and constant inputs, as the tables encode them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from layerglass.op_support.cases import SIZES, Case, Known, array_of

_PORT = r"input\d+|output\d+|input\.\w+"
_SUBJECT = re.compile(
    rf"(?:attr\.(?P<attribute>\w+)|product\(attr\.(?P<factors>\w+)\)|(?P<port>{_PORT})"
    rf"|(?P<aspect>rank|shape|dtype|value)\((?P<of>{_PORT})\))(?:\[(?:\*|(?P<start>\d+)(?P<onward>:)?)\])?"
)
_WORDING = {
    "in": "must be {}",
    "not_in": "must not be {}",
    "range": "must be from {}",
    "min": "must be at least {}",
    "max": "must be at most {}",
    "absent": "must be left out",
    "constant": "must be a constant",
}
_BOUNDS = {"range": 2, "min": 1, "max": 1}


@dataclass(frozen=True)
class Rule:
    op: str
    subject: str
    test: str
    operands: tuple[str, ...]
    effect: str = "unsupported"

    def __post_init__(self) -> None:
        match = _SUBJECT.fullmatch(self.subject)
        if not match or (self.test == "constant" and not match["port"]):
            raise ValueError(f"{self.subject!r} is no subject, such as attr.mode, rank(input0) or input1")
        if self.test not in _WORDING:
            raise ValueError(f"{self.test!r} is no test; choose from {', '.join(_WORDING)}")
        if self.test in _BOUNDS and len([float(bound) for bound in self.operands]) != _BOUNDS[self.test]:
            raise ValueError(f"the test {self.test} takes {_BOUNDS[self.test]} numbers")

    def __str__(self) -> str:
        operands = (" to " if self.test == "range" else " or ").join(self.operands)
        subject = self.subject.replace("attr.", "").replace("[*]", "")
        return f"{subject} of {self.op} {_WORDING[self.test].format(operands)}"

    @property
    def watches(self) -> int | None:
        """The position of the input whose contents the rule reads, or SIZES if it reads a shape."""
        if self.subject.startswith("shape("):
            return SIZES
        match = re.match(r"value\(input(\d+)\)", self.subject)
        return int(match[1]) if match else None

    def holds(self, case: Case) -> bool | None:
        """None if the file does not tell. A rule on something that the node leaves out holds."""
        match = _SUBJECT.fullmatch(self.subject)
        assert match
        if name := match["attribute"] or match["factors"]:
            given = _attribute_names(case)
            if name not in given or self.test == "absent":
                return name not in given
            found: Any = case.node.attributes.get(name)
            items = list(found) if isinstance(found, tuple) else [found]
            numeric = all(isinstance(item, int | float) for item in items)
            items = [math.prod(items) if numeric else None] if match["factors"] else items
        else:
            side, position = _locate(case, match["port"] or match["of"])
            value = side[position] if position < len(side) else None
            if value is None or self.test == "absent":
                return value is None
            if self.test == "constant":
                when = case.known[position] if side is case.inputs else Known.AT_RUN_TIME
                return None if when == Known.WITH_SHAPES else when == Known.AT_CONVERSION
            if (aspect := _aspect(value, match["aspect"])) is None:
                return None
            items = aspect
        if match["start"]:
            items = items[int(match["start"]) :][: None if match["onward"] else 1]
        results = set(map(self._passes, items))
        return False if False in results else None if None in results else True

    def _passes(self, item: Any) -> bool | None:
        if self.test in ("in", "not_in") and isinstance(item, str | int | float):
            word = item if isinstance(item, str) else f"{item:.15g}"
            return (word in self.operands) == (self.test == "in")
        if self.test not in _BOUNDS or not isinstance(item, int | float):
            return None
        low, high = float(self.operands[0]), float(self.operands[-1])
        return (self.test == "max" or item >= low) and (self.test == "min" or item <= high)


class Rules:
    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._by_op: dict[str, list[Rule]] = {}
        self.watched: set[tuple[str, int]] = set()
        for rule in rules:
            self._by_op.setdefault(rule.op, []).append(rule)
            if rule.watches is not None:
                self.watched.add((rule.op, rule.watches))

    @staticmethod
    def of(rows: Iterable[dict[str, str]]) -> Rules:
        return Rules(
            Rule(r["op"], r["subject"], r["test"], tuple(r["operand"].split()), r["if_violated"]) for r in rows
        )

    def unmet(self, case: Case) -> Iterator[tuple[Rule, bool]]:
        """Each rule that does not plainly hold, and whether it is plainly broken."""
        for rule in self._by_op.get(case.op, ()):
            if not (holds := rule.holds(case)):
                yield rule, holds is False


def _attribute_names(case: Case) -> set[str]:
    """A Node's attributes leave out the kinds that it cannot decode, such as sparse tensors."""
    proto = getattr(case.node.attributes, "proto", None)
    return {attribute.name for attribute in proto.attribute} if proto is not None else set(case.node.attributes)


def _locate(case: Case, port: str) -> tuple[list[Any], int]:
    if port.startswith("input."):
        names = [known.name for known in case.schema.inputs] if case.schema else []
        name = port.removeprefix("input.")
        return case.inputs, names.index(name) if name in names else len(case.inputs)
    side = case.inputs if port.startswith("input") else case.outputs
    return side, int(port.removeprefix("input").removeprefix("output"))


def _aspect(value: Any, aspect: str | None) -> list[Any] | None:
    if aspect == "dtype":
        return [value.dtype]
    if aspect == "value":
        array = array_of(value)
        return None if array is None else array.ravel().tolist()
    if value.shape is None or aspect is None:
        return None
    return [len(value.shape)] if aspect == "rank" else [size if isinstance(size, int) else None for size in value.shape]
