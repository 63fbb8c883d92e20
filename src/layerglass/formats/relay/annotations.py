"""The parts of Relay text that describe an expression: its type, its attributes and the comments after it."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

from layerglass.base.backports import possessive
from layerglass.formats.relay.scanner import NAME, RelayError, Scanner
from layerglass.graph import Shape

NUMBER = re.compile(r"(-?(?:\d{1,400}(?:\.\d*)?(?:[eE][-+]?\d+)?|inf|nan))(?:([fiu])(\d\d?)?)?(?!\w)")

_STRING = possessive(r'"((?:[^"\\]|\\.)*+)"')
_WORD = re.compile(r"(?:True|False|None)\b")
_WORDS = {"True": True, "False": False, "None": None}
_DTYPE = re.compile(r"(?:u?int|b?float|e\dm\d_float)\d\w*|bool")


@dataclass(frozen=True, slots=True)
class Tensor:
    dtype: str
    shape: Shape


Type = Tensor | tuple["Type", ...] | None
"""None is any type that holds no tensor to speak of: a function, a list, a type variable."""


def read_type(scanner: Scanner) -> Type:
    if scanner.take("("):
        return tuple(scanner.items(lambda: read_type(scanner), ")"))
    if scanner.take("?"):
        return None
    name = scanner.need(NAME, "a type")[0]
    if name == "Tensor" and scanner.take("["):
        scanner.expect("(")
        shape = tuple(scanner.items(lambda: _axis(scanner), ")"))
        scanner.expect(",")
        dtype = scanner.need(NAME, "a dtype")[0]
        scanner.expect("]")
        return Tensor(dtype, shape)
    while scanner.take("["):
        scanner.items(scanner.skip_item, "]")
    if name in ("fn", "ref") and scanner.take("("):
        scanner.items(lambda: read_type(scanner), ")")
        if scanner.take("->"):
            scanner.descend()
            read_type(scanner)
            scanner.depth -= 1
    return Tensor(name, ()) if _DTYPE.fullmatch(name) else None


def _axis(scanner: Scanner) -> int | str | None:
    size = read_attribute(scanner)
    if isinstance(size, int):
        return size if size >= 0 else None
    return size if isinstance(size, str) and size.isidentifier() else None


def read_attribute(scanner: Scanner) -> Any:
    """Numbers, strings and lists of them. Anything else, such as a device or a map, stays as its text."""
    start = scanner.position
    if scanner.take("["):
        return tuple(scanner.items(lambda: read_attribute(scanner), "]"))
    value: Any
    if found := scanner.match(NUMBER):
        value = number(found)[0]
    elif found := scanner.match(_STRING):
        value = found[1]
    elif found := scanner.match(_WORD):
        value = _WORDS[found[0]]
    if found and scanner.text.startswith((",", ")", "]", "}"), scanner.position):
        return value
    scanner.move_to(start)
    if text := scanner.skip_item():
        return text
    raise scanner.expected("a value")


def number(found: re.Match[str]) -> tuple[int | float, str]:
    """A literal's value and dtype."""
    digits, kind, bits = found.groups()
    if kind == "f" or not digits.lstrip("-").isdigit():
        return float(digits), f"float{bits or 32}"
    return int(digits), f"{'uint' if kind == 'u' else 'int'}{bits or 32}"


def read_comments(comments: list[str]) -> tuple[Type, str]:
    """The type, and the name that the importer took from the original model."""
    kind: Type = None
    origin = ""
    for comment in comments:
        written, has_span, span = comment.partition(" span=")
        if written.lstrip().startswith("ty="):
            kind = _type_in_comment(written.lstrip()[3:])
        if has_span:
            origin = span.strip().rsplit(":", 2)[0]
    return kind, "" if origin in ("from_string", "GeneratedSource") else origin


@functools.lru_cache(maxsize=1024)
def _type_in_comment(text: str) -> Type:
    try:
        return read_type(Scanner(text))
    except RelayError:  # It is still a valid comment.
        return None
