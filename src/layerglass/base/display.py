"""How results show themselves in IPython and Jupyter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar


class Displayed:
    """As its text, and not as a listing of its fields."""

    __slots__ = ()

    def _caption(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._caption())


class DisplayedWithGraph(Displayed):
    __slots__ = ()

    html_of: ClassVar[Callable[[str, Any], str]]
    """Draws a result under its caption. The viewer does that, so the top package sets it."""

    def _repr_html_(self) -> str:
        return DisplayedWithGraph.html_of(self._caption(), self)
