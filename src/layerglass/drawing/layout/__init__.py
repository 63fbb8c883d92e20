"""Places boxes and routes arrows, with flow from top to bottom. It knows sizes only: no graph, text or colour.

Each open group is laid out alone, innermost first, and is then a box with fixed ports in the group around it.
So equal groups share one computation, and opening a group leaves the inside of every other as it was.
"""

from layerglass.drawing.layout.geometry import Arrow, Item, Layout, Point, Rect, Route
from layerglass.drawing.layout.nesting import lay_out

__all__ = ["Arrow", "Item", "Layout", "Point", "Rect", "Route", "lay_out"]
