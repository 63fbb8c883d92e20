"""Finds, in the source, each text that the server can put into a refusal, a headline, a finding or advice.

A text is given as a template, with `{}` for each value that is filled in.
"""

import ast
import itertools
import re
from pathlib import Path

import layerglass

SOURCE = Path(layerglass.__file__).parent

# Whatever these raise may reach the page. A new file in one of the folders is walked too.
REFUSING = (
    *("base/", "formats/", "graph/", "report/", "viewer/", "drawing/", "training/", "locating/recorded/"),
    *("profiling/result", "profiling/reader", "profiling/comparison", "diagnosis/recordings/compare"),
)
# These run only in a training script or on the command line.
NOT_IN_THE_VIEWER = (
    *(f"training/{name}" for name in ("listeners/", "pytorch/", "loop", "run.", "resuming", "state", "payloads")),
    *("training/listing", "training/packing", "training/branches", "formats/mappings"),
    *("drawing/summary/", "drawing/png_pdf", "drawing/selection", "viewer/http_server", "viewer/notebooks/magic"),
)
# Every text in these is part of such a sentence.
WHOLE = ("locating/verdict", "training/diagnoses/", "profiling/advice", "training/pytorch/nan_tracer")
# Anywhere else, a sentence is known by the variable, field or function that holds it.
_HOLDERS = {
    "diagnosis/": "headline|doubts?|mismatch|shortfall",
    "diagnosis/stages/report": "difference",
    "diagnosis/recordings/": "difference|verdict|reason",
    "diagnosis/stages/deployed": "Account",
    "diagnosis/sweep/variations": "Variation",
    "locating/": "doubts?|shortfall",
    "locating/fitness": "reasons",
    "locating/recorded/comparison": "difference",
    "training/": "evidence|problems?",
    "training/pytorch/nan_detector": "sentence|Origin",
    "training/pytorch/profile_window": "notes",
    "profiling/": "headline|notes|overhead_notes|COMPILED",
    "viewer/": "headline|refusal|problems?|trouble",
    "viewer/app": "error",
    "formats/calls": "_str__",
    "base/printing": "first_few",
}
_ERRORS = re.compile(r"abort|damaged|refuse_newer|require(_installed)?|\w*Error|_?unreadable|error|expected")


def templates():
    """By template, the file and line of one use."""
    found = {}
    for path in sorted(SOURCE.rglob("*.py")):
        name = path.relative_to(SOURCE).as_posix()
        for node in _Module(name, path.read_text(encoding="utf-8")).literals():
            for template in filter(_is_prose, _spellings(node)):
                found.setdefault(plain(template), f"{name}:{node.lineno}")
    return found


def plain(template):
    """Without the names of its fields."""
    return re.sub(r"\{\w+\}", "{}", template).strip()


class _Module:
    def __init__(self, name, text):
        self._name, self._tree = name, ast.parse(text)
        self._refuses = name.startswith(REFUSING) and not name.startswith(NOT_IN_THE_VIEWER)
        holders = [names for start, names in _HOLDERS.items() if name.startswith(start)]
        self._holders = re.compile(f"_?({'|'.join(holders) or '(?!)'})")
        self._functions = [node for node in ast.walk(self._tree) if isinstance(node, ast.FunctionDef)]
        self._seen = set()

    def literals(self):
        if self._name.startswith(WHOLE):
            yield from _all_literals(self._tree)
            return
        for function in self._functions:
            for start in self._starts(function):
                yield from self._follow(start, function)
        for name, value in itertools.chain.from_iterable(map(_bindings, self._tree.body)):
            yield from _all_literals(value) if self._holders.fullmatch(name) else ()

    def _starts(self, function):
        if self._holders.fullmatch(function.name):
            yield from _results(function)
        for node in ast.walk(function):
            yield from (value for name, value in _bindings(node) if self._holders.fullmatch(name))
            called = node.exc if isinstance(node, ast.Raise) else node
            if isinstance(called, ast.Call):
                name = _name_of(called.func)
                if self._holders.fullmatch(name) or (self._refuses and (called is not node or _ERRORS.fullmatch(name))):
                    yield called

    def _follow(self, node, function):
        """The literals whose text can end up in the value of `node`."""
        if node in self._seen:
            return
        self._seen.add(node)
        if isinstance(node, ast.Constant | ast.JoinedStr):
            yield node
        parts = _parts(node)
        if isinstance(node, ast.Name):
            statements = (*ast.walk(function), *self._tree.body)
            parts = [value for each in statements for name, value in _bindings(each) if name == node.id]
            for argument, caller in self._arguments(function, node.id):
                yield from self._follow(argument, caller)
        for called in self._functions if isinstance(node, ast.Call) else ():
            for result in _results(called) if called.name == _name_of(node.func) else ():
                yield from self._follow(result, called)
        for part in parts:
            yield from self._follow(part, function)

    def _arguments(self, function, parameter):
        """What the module's own calls pass for the parameter."""
        names = [each.arg for each in function.args.args if each.arg != "self"]
        for caller in self._functions if parameter in names else ():
            for call in ast.walk(caller):
                if isinstance(call, ast.Call) and _name_of(call.func) == function.name:
                    given = dict(zip(names, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
                    yield from [(given[parameter], caller)] if parameter in given else []


def _name_of(node):
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def _results(function):
    exits = (node for node in ast.walk(function) if isinstance(node, ast.Return | ast.Yield))
    return [node.value for node in exits if node.value]


def _bindings(node):
    """Each name that the node gives a value, or adds a value to."""
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                names = getattr(target, "elts", [target])
                values = value.elts if len(getattr(value, "elts", ())) == len(names) > 1 else [value] * len(names)
                yield from zip(map(_name_of, names), values, strict=True)
        case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value) if value:
            yield _name_of(target), value
        case ast.For(target, values) | ast.comprehension(target, values):
            yield from ((_name_of(each), values) for each in ast.walk(target))
        case ast.keyword(name, value) if name:
            yield name, value
        case ast.Call(ast.Attribute(owner, "append"), [value]):
            yield from ((_name_of(each), value) for each in ast.walk(owner))
        case ast.Dict(keys, values):
            yield from (
                (str(key.value), value) for key, value in zip(keys, values, strict=True) if hasattr(key, "kind")
            )


def _parts(node):
    match node:
        case ast.JoinedStr(values):
            return [part.value for part in values if isinstance(part, ast.FormattedValue) and not _choices(part.value)]
        case ast.IfExp(_, first, second) | ast.BinOp(first, _, second):
            return [first, second]
        case ast.BoolOp(_, values) | ast.Tuple(values) | ast.List(values):
            return values
        case ast.Dict(keys, values):
            return [*filter(None, keys), *values]
        case ast.Subscript(value) | ast.Starred(value) | ast.NamedExpr(_, value) | ast.ListComp(value):
            return [value]
        case ast.GeneratorExp(value):
            return [value]
        case ast.Call(ast.Attribute(owner), arguments):
            return [owner, *arguments]
        case ast.Call(_, arguments):
            return arguments
    return []


def _all_literals(node):
    if isinstance(node, ast.Constant | ast.JoinedStr):
        yield node
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    children = _parts(node) if isinstance(node, ast.JoinedStr) else () if is_docstring else ast.iter_child_nodes(node)
    for child in children:
        yield from _all_literals(child)


def _choices(node):
    """The few texts that a field of an f-string stands for, if the source spells them out."""
    match node:
        case ast.IfExp(_, ast.Constant(str(first)), ast.Constant(str(second))):
            return [first, second]
        case ast.Call(ast.Name("counted"), [_, ast.Constant(noun)]):
            return [f"{{}} {noun}", f"{{}} {noun}s"]
    return None


def _spellings(node):
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    pieces = [
        [part.value] if isinstance(part, ast.Constant) else _choices(part.value) or ["{}"] for part in node.values
    ]
    return ["".join(spelling) for spelling in itertools.product(*pieces)]


def _is_prose(template):
    """A word with something beside it. Keys, patterns and the names of files have no space."""
    return " " in template.strip() and bool(re.search(r"(?<![\w\\-])[A-Za-z][a-z]+(?![\w(])", template))
