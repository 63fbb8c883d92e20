"""The two parsers that come with layerglass: one says everything, and one says what fits in a box."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from layerglass.base.printing import shortened
from layerglass.drawing import findings, timing, wording
from layerglass.drawing.bodies import BOUNDARY, is_boundary
from layerglass.drawing.constants import elements_in
from layerglass.drawing.diagram import Box, Edge, Part
from layerglass.drawing.names import end_of
from layerglass.drawing.operators import Family, family_of, is_minor, sign_of
from layerglass.graph import CONTROL, Value, formatting
from layerglass.report.status import CULPRIT

_LINE = 32
_MOST_LINES = 2
_MOST_TENSORS = 12
_LONGEST_NAME = 48
_GROUP_COLOUR = "#e4e8f0"


class TextParser:
    """A part's full name, its types and all its attributes. The default for text."""

    def parse(self, part: Part) -> tuple[Box | None, Sequence[Edge]]:
        details = [", ".join(filter(None, map(formatting.type_of, _data(part.outputs))))]
        if part.kind == "call":
            details.append(", ".join(wording.all_attributes(part.nodes[0])))
            details += [f"{value.name} {formatting.type_of(value)}".strip() for value in part.constants]
        elif part.kind == "constant":
            details.append(wording.literal_of(part.outputs[0]))
        elif part.kind in ("group", "frame"):
            details.append(", ".join(_contents(part)))
        if part.differs:
            details.append("differs from its siblings")
        if part.finding:
            details += dict.fromkeys([findings.word_for(part.finding.status), findings.describe(part.finding)])
        details += timing.describe(part)
        title = part.nodes[0].op if part.kind not in ("group", "frame") and part.nodes else part.kind
        name = part.name or next((value.name for value in part.outputs), "")
        return Box(part, title, name, list(filter(None, details))), part.edges


class PictureParser:
    """Short labels, coloured by the kind of operator or, in a comparison, by error. The default for pictures."""

    def parse(self, part: Part) -> tuple[Box | None, Sequence[Edge]]:
        box = _call(part) if part.kind == "call" else _group(part) if part.kind in ("group", "frame") else _end(part)
        whole, _ = TextParser().parse(part)
        box.tooltip = "\n".join([f"{whole.title} {whole.name}".strip(), *whole.details]) if whole else ""
        if part.finding:
            box.color, box.legend = findings.colour_of(part.finding)
            if words := findings.describe(part.finding):
                box.details = [*box.details, f"worst: {words}" if part.kind == "group" else words]
        if part.seconds is not None:
            box.color, box.legend = timing.colour_of(part.share)
            box.details, box.minor = [*box.details, *timing.describe(part)], box.minor and not part.seconds
        if part.kind == "call" and (part.focus or (part.finding and part.finding.status == CULPRIT)):
            box.name = end_of(part.name) or box.name
        box.title, box.name = shortened(box.title, _LONGEST_NAME), shortened(box.name, _LONGEST_NAME)
        return box, part.edges


def _data(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.dtype != CONTROL]


def _is_weight(value: Value) -> bool:
    return bool(value.shape) and not value.auxiliary and value.dtype not in ("int64", "int32", "string", "bool")


def _end(part: Part) -> Box:
    """An input, an output or a constant."""
    value = next(iter(part.outputs), Value(""))
    literal = wording.literal_of(value) if part.kind == "constant" else ""
    detail = " ".join(filter(None, [value.dtype, f"= {literal}" if literal else wording.shape_of(value)]))
    colour = "#ffffff" if part.kind == "constant" or is_boundary(part) else "#f4f5f7"
    return Box(part, part.short_name or part.name or part.kind, details=[detail] * bool(detail), color=colour)


def _call(part: Part) -> Box:
    node = part.nodes[0]
    if not node.outputs and not part.edges and part.constants:
        return _tensors(part)
    family, minor = family_of(node.op), is_minor(node.op) and len(part.edges) == 1
    spelled = [(value, wording.literal_of(value)) for value in part.constants]
    weights = [value for value, literal in spelled if not literal and _is_weight(value)]
    # A bias or a gain is as long as the channels are many, and the result shows that.
    shown = [value for value in weights if len(value.shape or ()) > 1] or ([] if minor else weights)
    facts = wording.weight_shapes(shown)
    facts[:1] = [f"weights {shape}" for shape in facts[:1]]
    if len(spelled) == len(part.edges) == 1 and spelled[0][1] and family is Family.ARITHMETIC and sign_of(node.op):
        operands = ["x", spelled[0][1]]
        facts.append(f" {sign_of(node.op)} ".join(operands[::-1] if part.edges[0].argument else operands))
    result = _result(part)
    if not (minor and family is Family.MOVEMENT and result):
        facts += wording.main_attributes(node, has_weights=bool(shown))
    return Box(part, node.op, part.short_name, _wrapped(facts) + result, family.value, minor=minor)


def _tensors(part: Part) -> Box:
    """Weights that nothing is known to compute with, as in a safetensors file."""
    node = part.nodes[0]
    words = [(value.name.rpartition(".")[2], value.dtype, wording.shape_of(value)) for value in part.constants]
    lines = [shortened(" ".join(filter(None, line)), _LONGEST_NAME) for line in words]
    if len(lines) > _MOST_TENSORS:
        lines[_MOST_TENSORS - 1 :] = [f"and {len(lines) - _MOST_TENSORS + 1:,} more"]
    own = part.short_name or ".".join(node.scope[-1:])
    title, name = (own, "") if node.structural else (node.op, own)
    return Box(part, title, name, lines, family_of(node.op).value)


def _group(part: Part) -> Box:
    if part.kind == "frame":
        return Box(part, part.short_name)
    if part.finding:  # Its error is what counts here.
        return Box(part, part.short_name, details=_contents(part, weights=False))
    counts = Counter(node.op for node in part.nodes if family_of(node.op) is Family.WEIGHTED)
    main = [f"{count:,} {op}" for op, count in counts.most_common(2)]
    contents = _contents(part)
    if main and contents:
        contents[0] += f" ({', '.join(main)})"
    return Box(part, part.short_name, details=[*_wrapped(contents), *_result(part)], color=_GROUP_COLOUR)


def _contents(part: Part, weights: bool = True) -> list[str]:
    operators = sum(not node.structural and node.domain != BOUNDARY for node in part.nodes)
    parameters = sum(elements_in(value) for value in part.constants if not value.auxiliary)
    amounts = [(operators, "operator"), (parameters * weights, "parameter")]
    words = [wording.amount(count, noun) for count, noun in amounts if count]
    return [*words[:-1], *(f"{last} each" if part.count > 1 else last for last in words[-1:])]


def _result(part: Part) -> list[str]:
    """The output's shape and dtype, as far as they are not those of the first input."""
    outputs = _data(part.outputs)
    if not outputs:
        return []
    given = next((edge.value for edge in part.edges if edge.value), None)
    if part.kind == "call" and family_of(part.nodes[0].op) in (Family.WEIGHTED, Family.NORMALIZATION, Family.POOLING):
        outputs = outputs[:1]  # The others are statistics and indices, kept for the backward pass.
    known = [value for value in outputs if _tells_more(value, None)]
    shapes = list(dict.fromkeys(map(wording.shape_of, known))) * any(_tells_more(value, given) for value in known)
    dtype = outputs[0].dtype if not given or (given.dtype and outputs[0].dtype != given.dtype) else None
    words = list(filter(None, [dtype, ", ".join(shapes[:2] + ["…"] * (len(shapes) > 2))]))
    return [" ".join(["→", *words])] if words else []


def _tells_more(value: Value, given: Value | None) -> bool:
    if value.shape is None or given is None or given.shape is None or len(given.shape) != len(value.shape):
        return value.shape is not None and set(value.shape) != {None}
    return any(size not in (None, before) for size, before in zip(value.shape, given.shape, strict=True))


def _wrapped(facts: Sequence[str]) -> list[str]:
    lines: list[str] = []
    for fact in facts:
        if lines and len(lines[-1]) + len(fact) < _LINE:
            lines[-1] += f", {fact}"
        elif len(lines) < _MOST_LINES:
            lines.append(shortened(fact, _LONGEST_NAME))
        else:
            lines[-1] += ", …"
            break
    return lines
