"""Relay text as a tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from layerglass.formats.relay.annotations import Type


@dataclass(slots=True, kw_only=True)
class Expression:
    position: int = 0
    type: Type = None
    origin: str = ""


@dataclass(slots=True)
class Name(Expression):
    """`%local` or `@global` with its sigil; without one, an operator or a constructor."""

    text: str


@dataclass(slots=True)
class Literal(Expression):
    text: str


@dataclass(slots=True)
class Meta(Expression):
    """`meta[table][index]`"""

    table: str
    index: int


@dataclass(slots=True)
class Tuple(Expression):
    fields: list[Expression]


@dataclass(slots=True)
class Item(Expression):
    whole: Expression
    index: int


@dataclass(slots=True)
class Call(Expression):
    callee: Expression
    arguments: list[Expression]
    attributes: dict[str, Any]


@dataclass(slots=True)
class Block(Expression):
    """Bindings stand side by side, not each inside the one before, so that a long model is not a deep tree."""

    bindings: list[tuple[Name, Expression | None]]
    """A free variable has no expression."""
    result: Expression


@dataclass(slots=True)
class Function(Expression):
    parameters: list[Name]
    body: Block
    attributes: dict[str, Any] = field(default_factory=dict)
    returns: Type = None


@dataclass(slots=True)
class Choice(Expression):
    """An `if` or a `match`. Each branch is a function of the variables in its pattern."""

    keyword: str
    subject: Expression
    branches: list[tuple[str, Function]]


@dataclass(slots=True)
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    constructors: set[str] = field(default_factory=set)
    metadata_at: int | None = None
    external: set[str] = field(default_factory=set)
    """The functions that are declared without a body."""
