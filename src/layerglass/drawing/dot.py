"""The DOT language, for Graphviz and the many tools that read it."""

from __future__ import annotations

from collections.abc import Iterator

from layerglass.base.printing import printable, shortened
from layerglass.drawing.diagram import Box, Diagram, Edge
from layerglass.drawing.style import FONT, FRAME, INK, LINE, distinct_edges, is_control, outline_of, tags_of

_LONGEST_STRING = 2_000
"""Characters. Graphviz refuses a string of more than 16,384 bytes."""
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


class DotPlotter:
    def plot(self, diagram: Diagram) -> str:
        members: dict[int | None, list[Box]] = {}
        for box in diagram.boxes.values():
            members.setdefault(box.part.parent, []).append(box)
        font = {"fontname": FONT.split(",")[0], "fontcolor": INK}
        heading = "\n".join(map(printable, [diagram.title, *diagram.notes]))
        lines = [
            "digraph {",
            f"  graph {_list(label=heading, labelloc='t', ranksep='0.3', fontsize='12', **font)}",
            f"  node {_list(shape='box', fontsize='11', height='0.3', **font)}",
            f"  edge {_list(color=LINE, arrowsize='0.7', fontsize='10', **font)}",
            *_statements(members, None, "  "),
            *map(_edge, distinct_edges(diagram)),
            "}",
        ]
        return "\n".join(lines) + "\n"


def _statements(members: dict[int | None, list[Box]], frame: int | None, indent: str) -> Iterator[str]:
    for box in members.get(frame, ()):
        head = " ".join(filter(None, [box.title, box.name, *tags_of(box.part)]))
        label = "\n".join(map(printable, [head, *box.details]))
        if box.part.kind == "frame":
            yield f"{indent}subgraph cluster_{box.part.id} {{"
            yield f"{indent}  graph {_list(label=label, labeljust='l', style='rounded', color=FRAME)}"
            yield from _statements(members, box.part.id, indent + "  ")
            yield f"{indent}}}"
            continue
        colour, width, dashed = outline_of(box.part)
        style = "filled" + ",rounded" * (box.part.kind != "constant") + ",dashed" * dashed
        attributes = _list(
            label=label, style=style, fillcolor=box.color, color=colour, penwidth=f"{width:g}", tooltip=box.tooltip
        )
        yield f"{indent}n{box.part.id} {attributes}"


def _edge(edge: Edge) -> str:
    attributes = _list(label=printable(edge.label), style="dashed" * is_control(edge))
    return f"  n{edge.source} -> n{edge.target} {attributes}".removesuffix(" []")


def _list(**attributes: str) -> str:
    return f"[{', '.join(f'{name}={_quoted(text)}' for name, text in attributes.items() if text)}]"


def _quoted(text: str) -> str:
    """Even inside quotes, Graphviz expands backslash sequences and HTML entities."""
    lines = shortened(text, _LONGEST_STRING).split("\n")
    return '"' + "\\n".join(printable(line).translate(_ESCAPES) for line in lines) + '"'
