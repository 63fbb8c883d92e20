"""Steps through Relay text. What a name may contain depends on where it stands, so there is no list of tokens."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from layerglass.base.backports import possessive

_Item = TypeVar("_Item")

NAME = re.compile(r"[^\W\d][\w.]*")

_DEEPEST = 100
_BLANK = possessive(r"(?:\s+|//[^\n]*|#(?!\[)[^\n]*)*+")
_COMMENT_MARK = re.compile(r"/\*|\*/")
_BRACKET_OR_END = possessive(r""""(?:[^"\\]|\\.)*+"?|[()\[\]{},]""")


class RelayError(Exception):
    pass


class Scanner:
    """`position` is always at the start of a token, and `comments` are those just before it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.comments: list[str] = []
        self.position = self.depth = 0
        self.move_to(0)

    def move_to(self, position: int) -> None:
        self.comments = []
        while True:
            self.position = position = _BLANK.match(self.text, position).end()  # type: ignore[union-attr]
            if not self.text.startswith("/*", position):
                return
            position = self._end_of_comment()
            self.comments.append(self.text[self.position + 2 : position - 2])

    def _end_of_comment(self) -> int:
        level = 0
        for mark in _COMMENT_MARK.finditer(self.text, self.position):
            level += 1 if mark[0] == "/*" else -1
            if not level:
                return mark.end()
        raise self.error("a comment is not closed")

    def at(self, token: str) -> bool:
        return self.text.startswith(token, self.position)

    def at_end(self) -> bool:
        return self.position == len(self.text)

    def take(self, token: str) -> bool:
        if found := self.text.startswith(token, self.position):
            self.move_to(self.position + len(token))
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.move_to(found.end())
        return found

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise self.expected(repr(token))

    def need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise self.expected(what)

    def items(self, read: Callable[[], _Item], closer: str) -> list[_Item]:
        """A list with commas, up to and including `closer`. A comma may come last."""
        self.descend()
        items = []
        while not self.take(closer):
            items.append(read())
            if not self.take(",") and not self.at(closer):
                raise self.expected(f"',' or {closer!r}")
        self.depth -= 1
        return items

    def descend(self) -> None:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise self.error("it is nested too deeply")

    def skip_item(self) -> str:
        """The text up to the next comma or closing bracket of the enclosing list."""
        start, level = self.position, 0
        for mark in _BRACKET_OR_END.finditer(self.text, start):
            if not level and mark[0] in ",)]}":
                self.move_to(mark.start())
                return self.text[start : mark.start()].strip()
            level += (mark[0] in "([{") - (mark[0] in ")]}")
        raise self.error("a bracket is not closed")

    def expected(self, what: str) -> RelayError:
        found = "the end" if self.at_end() else repr(self.text[self.position : self.position + 16].split()[0])
        return self.error(f"expected {what} but found {found}")

    def error(self, cause: str, position: int | None = None) -> RelayError:
        line = self.text.count("\n", 0, self.position if position is None else position) + 1
        return RelayError(f"line {line}: {cause}")
