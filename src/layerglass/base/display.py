"""How results show themselves in IPython and Jupyter."""

from __future__ import annotations

from typing import Any


class Displayed:
    """As its text, and not as a listing of its fields."""

    __slots__ = ()

    def _caption(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._caption())


class DisplayedWithGraph(Displayed):
    __slots__ = ()

    def _repr_html_(self) -> str:
        from layerglass.viewer.notebooks.cells import inline

        return inline(self._caption(), self)
