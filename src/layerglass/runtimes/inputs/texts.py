"""Prompts from a file, and tokens spelled as text again."""

from __future__ import annotations

import contextlib
import importlib.util
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.limits import read_within

Conversation = list[dict[str, Any]]
Text = str | Conversation

_LARGEST_FILE = 64 << 20
_KEYS = ("messages", "prompt", "text")
_CONTEXT = 6
"""How a token is spelled depends on those before it: a leading space, or the first bytes of a character."""


def read_prompts(path: Path) -> list[Text]:
    """One for each line of a text file, or for each entry of a JSON list or a JSON Lines file."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise LayerglassError(f"{path}: prompts are not read from tables; save them as .txt, .json or .jsonl")
    try:
        content = read_within(path, _LARGEST_FILE).decode("utf-8-sig")
    except OSError as error:
        raise LayerglassError(f"{path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise LayerglassError(f"{path}: it is not UTF-8 text; save it as UTF-8") from error
    if "\0" in content:
        raise LayerglassError(f"{path}: it is not UTF-8 text; save it as UTF-8")
    lines = content.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    filled = {f"line {number}": line for number, line in enumerate(lines, 1) if line.strip()}
    if path.suffix.lower() == ".json" and filled:
        stored = _parsed(content, f"{path}")
        entries = stored if isinstance(stored, list) else [stored]
        prompts = [as_prompt(entry, f"{path}: entry {number}") for number, entry in enumerate(entries, 1)]
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        prompts = [as_prompt(_parsed(line, f"{path}: {place}"), f"{path}: {place}") for place, line in filled.items()]
    else:
        prompts = list(filled.values())
    if not prompts:
        raise LayerglassError(f"{path}: it holds no prompt; write one on each line")
    return prompts


def as_prompt(entry: Any, place: str) -> Text:
    if isinstance(entry, dict):
        fields = {str(key).lower(): value for key, value in entry.items()}
        entry = next((fields[key] for key in _KEYS if key in fields), None)
    if isinstance(entry, str) and entry.strip():
        return entry
    if (
        isinstance(entry, list)
        and entry
        and all(isinstance(x, dict) and x.keys() >= {"role", "content"} for x in entry)
    ):
        return entry
    raise LayerglassError(f'{place} is not a prompt; give a text, or an object with "prompt", "text" or "messages"')


def _parsed(content: str, place: str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise LayerglassError(f"{place}: not valid JSON ({one_line(error, 120)}); correct it there") from error


class Speller:
    """Without a tokenizer that knows them, tokens are spelled as their numbers. It never downloads one."""

    def __init__(self, source: str | None) -> None:
        self._decode: Callable[[list[int]], str] | None = None
        self._size = 0
        with contextlib.suppress(Exception):  # Each library has its own ways to refuse a folder.
            self._load(source.removeprefix("hf:")) if source else None

    def _load(self, source: str) -> None:
        if importlib.util.find_spec("transformers") is None:
            import tokenizers

            plain = tokenizers.Tokenizer.from_file(str(Path(source, "tokenizer.json")))
            self._decode, self._size = lambda ids: plain.decode(ids, skip_special_tokens=False), plain.get_vocab_size()
            return
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False, local_files_only=True)
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:  # A folder with no tokenizer gives an empty one.
            self._decode = lambda ids: str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
            self._size = len(tokenizer)

    def pieces(self, before: Sequence[int], tokens: Sequence[int]) -> list[str]:
        """What each token adds to the text. A character that takes several tokens goes with the last of them."""
        pieces, spelled = [], [token for token in before[-_CONTEXT:] if 0 <= token < self._size]
        pending: list[int] = []
        for index, token in enumerate(tokens):
            if self._decode is None or not 0 <= token < self._size:
                pieces.append(f" {token}" if index or before else f"{token}")
                continue
            pending.append(token)
            known, text = self._decode(spelled), self._decode(spelled + pending)
            if text.endswith("\ufffd") and len(pending) < 4 and index + 1 < len(tokens):
                pieces.append("")
                continue
            pieces.append(
                text.removeprefix(known.rstrip("\ufffd"))
                if text.startswith(known.rstrip("\ufffd"))
                else self._decode(pending)
            )
            spelled, pending = (spelled + pending)[-_CONTEXT:], []
        return pieces
