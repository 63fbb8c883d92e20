"""Text from users' files, made safe and short enough to show."""

from __future__ import annotations


def printable(text: str, longest: int | None = None) -> str:
    """Control characters are shown rather than obeyed."""
    if longest is not None and len(text) > longest:
        text = text[: longest - 3] + "..."
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shortened(text: str, most: int) -> str:
    """Both ends of a name tell it from its siblings."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"
