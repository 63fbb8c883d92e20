"""PNG and PDF, converted from our SVG."""

from __future__ import annotations

import re

from layerglass.base.errors import LayerglassError
from layerglass.drawing.diagram import Diagram
from layerglass.drawing.svg import SvgPlotter

_SIZE = re.compile(r'width="(\d+)" height="(\d+)"')
_MOST_PIXELS = 120e6
_LONGEST_SIDE = 32_000
"""Pixels. Browsers and many image viewers show nothing of a larger PNG."""
_LARGEST_PAGE = 14_400
"""Points. PDF readers cut off a larger page."""
_SMALLEST_READABLE = 0.75


class PngPlotter:
    def plot(self, diagram: Diagram) -> bytes:
        import vl_convert

        svg, width, height = _drawn(diagram)
        scale = min(2, _LONGEST_SIDE / max(width, height), (_MOST_PIXELS / (width * height)) ** 0.5)
        if scale < _SMALLEST_READABLE:
            raise LayerglassError(
                f"the picture is {width:,} × {height:,} pixels, too large for PNG; choose SVG, a scope or a depth"
            )
        return vl_convert.svg_to_png(svg, scale=scale)


class PdfPlotter:
    def plot(self, diagram: Diagram) -> bytes:
        import vl_convert

        svg, width, height = _drawn(diagram)
        scale = min(1, _LARGEST_PAGE / max(width, height))
        return vl_convert.svg_to_pdf(_SIZE.sub(f'width="{width * scale:f}" height="{height * scale:f}"', svg, count=1))


def _drawn(diagram: Diagram) -> tuple[str, int, int]:
    svg = SvgPlotter().plot(diagram)
    width, height = map(int, next(_SIZE.finditer(svg)).groups())
    return svg, width, height
