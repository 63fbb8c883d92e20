"""The defaults of a framework that catch those who port to it, each with the argument that overrides it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layerglass.base.printing import number
from layerglass.graph import Node

CALLED = "called"
"""The attribute of a step that names the framework's layer or function behind it, as users write it."""

EXACT_GELU, TANH_GELU = "the exact GELU", "the tanh approximation of GELU"


@dataclass(frozen=True)
class Default:
    """It applies to a cause that was shown on a step of that layer or function, if all of `when` holds."""

    called: str
    """A regular expression for the step's attribute "called". Without that attribute, for "DOMAIN.OP"."""
    cause: str
    """The kind of cause, as docs/reference/causes.md lists them."""
    when: Mapping[str, Any]
    """Values among the cause's details or the step's attributes."""
    default: str
    """As in "epsilon=1e-6"."""
    fix: str
    """What to pass. "{golden}" stands for that detail of the cause."""
    shown: str = ""
    """The name that users write, if the step does not tell it."""

    @classmethod
    def of_number(cls, called: str, cause: str, argument: str, value: float, shown: str = "") -> Default:
        return cls(called, cause, {"suspect": value}, f"{argument}={number(value)}", argument + "={golden}", shown)

    def advice(self, node: Node, cause: str, details: Mapping[str, Any]) -> tuple[str, str] | None:
        """The argument to pass and a sentence that says so, or None if this default is not the cause."""
        called = str(node.attributes.get(CALLED) or f"{node.domain}.{node.op}")
        facts = {**node.attributes, **details}
        if cause != self.cause or not re.fullmatch(self.called, called):
            return None
        if not all(_is_same(value, facts.get(key)) for key, value in self.when.items()):
            return None
        argument = self.fix.replace("{golden}", _written(details.get("golden")))
        return argument, f"{self.shown or called} has {self.default} by default: pass {argument}."


def leaky_slopes(called: str, argument: str, default: float) -> list[Default]:
    """For a LeakyReLU whose slope is another than the golden's."""
    name = "LeakyReLU with the slope {}".format
    return [
        Default(
            called,
            "activation",
            {"suspect": name(default), "golden": name(x)},
            f"{argument}={default}",
            f"{argument}={x}",
        )
        for x in (0.01, 0.1, 0.2, 0.3)
    ]


def _is_same(expected: Any, found: Any) -> bool:
    if isinstance(expected, float) and isinstance(found, float):
        return math.isclose(expected, found, rel_tol=0.01)  # It may be a fit, or have been rounded to 16 bits.
    return bool(expected == found)


def _written(value: Any) -> str:
    """A list holds one number for all axes."""
    value = value[0] if isinstance(value, list) and value else value
    return number(value) if isinstance(value, float) else str(value)
