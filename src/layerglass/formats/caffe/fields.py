"""A net's fields as plain data, the same from text and from binary. Text needs no schema, so forks' fields stay."""

from __future__ import annotations

import contextlib
from typing import Any

from google.protobuf.message import Message
from google.protobuf.text_format import Tokenizer

BLOB = "the blob"
"""A blob from a binary file keeps its message under this name, in place of its many numbers."""
_CONTENTS = ("data", "double_data", "left_in_file")
_DEEPEST = 32
_CLOSERS = {"{": "}", "<": ">"}


class Fields(dict[str, list[Any]]):
    """Each field's values in order: numbers, strings, booleans, or Fields again."""

    def all(self, name: str, kind: type) -> list[Any]:
        values = self.get(name, [])
        if not all(isinstance(value, kind) for value in values):
            raise ValueError(f"{name} has a value of the wrong type")
        return values

    def one(self, name: str, default: Any) -> Any:
        """The field's value, which must have the type of `default`."""
        values = self.all(name, int if isinstance(default, bool) else type(default))
        return values[-1] if values else default

    def part(self, name: str) -> Fields:
        return self.one(name, Fields())


def fields_of_text(text: str) -> Fields:
    tokens = Tokenizer(text.split("\n"))
    return _message(tokens, "", 0)


def _message(tokens: Tokenizer, closer: str, depth: int) -> Fields:
    if depth > _DEEPEST:
        raise ValueError("it is nested too deeply")
    fields = Fields()
    while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
        if tokens.AtEnd():
            raise ValueError(f"it ends before a closing {closer}")
        values = fields.setdefault(tokens.ConsumeIdentifier(), [])
        if tokens.token not in _CLOSERS:
            tokens.Consume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_value(tokens, depth))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens, depth))
        _ = tokens.TryConsume(",") or tokens.TryConsume(";")
    return fields


def _value(tokens: Tokenizer, depth: int) -> Any:
    token = tokens.token
    if token in _CLOSERS:
        tokens.NextToken()
        return _message(tokens, _CLOSERS[token], depth + 1)
    if token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if token in ("true", "True", "false", "False"):
        return tokens.ConsumeBool()
    if token[:1].isalpha() or token[:1] == "_":
        return tokens.ConsumeIdentifier()
    with contextlib.suppress(ValueError):
        number = int(token)
        if abs(number) < 2**64:
            tokens.NextToken()
            return number
    return tokens.ConsumeInteger() if token.lower().startswith("0x") else tokens.ConsumeFloat()


def fields_of_message(message: Message) -> Fields:
    fields = Fields()
    for field, stored in message.ListFields():
        if field.name in _CONTENTS:
            fields[BLOB] = [message]
            continue
        values: list[Any] = [stored] if isinstance(stored, Message | str | bytes | int | float) else list(stored)
        if field.message_type is not None:
            values = [fields_of_message(value) for value in values]
        elif field.enum_type is not None:
            values = [field.enum_type.values_by_number[value].name for value in values]
        fields[field.name] = values
    return fields
