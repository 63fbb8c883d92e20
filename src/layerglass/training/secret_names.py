"""Decides from a setting's name, the names above it and its value whether it is a secret.

In machine learning most things called a token or a key are no secret. Where the name leaves it open, the value decides.
"""

from __future__ import annotations

import enum
import functools
import re
from typing import Any


class Secrecy(enum.IntEnum):
    """How strongly a name says that its value is a secret."""

    NONE = 0
    POSSIBLE = 1
    """Only a value that looks like a generated key is one."""
    LIKELY = 2
    """It is one unless it is a number or the name of a field, such as "val/loss"."""
    USUAL = 3
    """It is one unless it is a number or a marker, such as "<eos>"."""
    CERTAIN = 4


def _either(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PURPOSES = _either(
    "api access private account license licence signing encryption ssh gpg subscription auth oauth refresh bearer sas "
    "admin deploy"
)
_SERVICES = _either(
    "wandb comet neptune mlflow clearml hf hub huggingface kaggle openai anthropic cohere gemini mistral groq "
    "replicate roboflow azure aws gcp google huawei oss minio github gitlab slack discord telegram databricks docker "
    "registry pypi db database sql mysql postgres pg mongo mongodb redis smtp ftp proxy"
)
_ISSUER = re.compile(f"{_PURPOSES}|{_SERVICES}")
_CERTAIN = re.compile(
    r"pass ?(word|wd|phrase|code)s?\b|secrets?\b|credentials?\b|\b(pwd|creds|authorization|cookies?|webhook|dsn)\b"
    r"|\b(auth|bearer)$|\bauth (header|value|string|code)s?$"
    rf"|(api|access|private|auth)keys?\b|\b{_PURPOSES} ?keys?\b|\b{_SERVICES} ?keys?$"
    rf"|\b({_PURPOSES}|{_SERVICES}|user|root|login) ?(pass|pw|pat)$"
    rf"|\b({_PURPOSES}|{_SERVICES}) ?tokens?$"
    rf"|\b({_PURPOSES}|{_SERVICES}) token (?!(ids?|len|length|limit|count|type)\b)"
    rf"|^(keys?|tokens?) {_SERVICES}$"
)
_OF_TEXT = _either(
    "bos eos pad padding unk sep cls mask start end stop special image video audio class blank delimiter per next "
    "first last max min num new dist reg eot eod prefix suffix placeholder"
)
_OF_DATA = _either(
    "sort sorting group partition primary foreign index cache label target text input output image data feature column "
    "metric monitor loss prompt query answer stage state dict rng prng random obs tokenizer"
)
_OF_COMPUTING = _either("forward backward first second last single one two multi low high band num per")
_BY_LAST_WORD = [
    (re.compile(rf"\b{_OF_TEXT} token$|\b{_OF_DATA} key$|\b{_OF_COMPUTING} pass$"), Secrecy.POSSIBLE),
    (re.compile(r"token$|\bpass$"), Secrecy.USUAL),
    (re.compile(r"\b(key|pw|jwt|ak|sk)$"), Secrecy.LIKELY),
    (re.compile(r"\b(keys|tokens|pat|login|signature)$|\b(key|token) (value|str|string)$"), Secrecy.POSSIBLE),
]
_BARE = ("key", "keys", "token", "tokens", "pass", "pw")

_NUMBER = re.compile(r"[-+]?[\d._]{1,12}(e[-+]?\d+|[kmbt])?|true|false|none|null", re.IGNORECASE)
_MARKER = re.compile(r"<[^<>]*>|\[[A-Z_]+\]|\W*")
_FIELD = re.compile(r"[A-Za-z][a-z]{0,15}([_/.@ -]([a-z]{1,16}\d{0,2}|\d{1,3}))*")
_GENERATED = re.compile(r"[A-Za-z\d+=]{16,}|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")


@functools.lru_cache(maxsize=2**12)
def secrecy_of(*path: str) -> Secrecy:
    """`path` is the names from the outermost mapping down to the setting."""
    *above, own = (" ".join(_WORDS.findall(name)).lower() for name in path)
    if own in ("value", "values", "default", "") and above:
        return secrecy_of(*path[:-1])
    if _CERTAIN.search(own):
        return Secrecy.CERTAIN
    *qualifiers, last = " ".join([*above, own]).split() or [""]
    # As in wandb.settings.key, and in keys.openai.
    is_bare = own in _BARE or path[-1].lower().rpartition(".")[2] in _BARE
    if is_bare and any(map(_ISSUER.fullmatch, qualifiers)):
        return Secrecy.CERTAIN
    if above and above[-1] in _BARE and _ISSUER.fullmatch(own):
        return Secrecy.CERTAIN
    takes_parent = last == "key" or (last == "token" and not {"tokenizer", "special", "vocab"}.isdisjoint(qualifiers))
    named = " ".join([*qualifiers[-1:], last]) if takes_parent else own
    found = next((secrecy for pattern, secrecy in _BY_LAST_WORD if pattern.search(named)), Secrecy.NONE)
    is_held = bool(above) and above[-1].endswith(("headers", "keys", "tokens"))
    return max(found, Secrecy.POSSIBLE) if is_held else found


def is_secret(value: Any, secrecy: Secrecy) -> bool:
    """Below `USUAL`, only text is judged: the caller goes through a list or a mapping."""
    if value is None or isinstance(value, bool) or secrecy == Secrecy.NONE:
        return False
    if secrecy == Secrecy.CERTAIN:
        return True
    if not isinstance(value, str):
        return secrecy == Secrecy.USUAL and not isinstance(value, int | float)
    if _MARKER.fullmatch(value):
        return False
    if secrecy == Secrecy.POSSIBLE:
        return looks_generated(value)
    return secrecy == Secrecy.USUAL or not (_NUMBER.fullmatch(value) or _FIELD.fullmatch(value))


def looks_generated(text: str) -> bool:
    return any(len(re.findall(r"\d+", run[0])) > 1 for run in _GENERATED.finditer(text))


def in_list(secrecy: Secrecy) -> Secrecy:
    """An item may name the next one, or be just one of several words, as in ["query", "key", "value"]."""
    return Secrecy(secrecy - 1) if Secrecy.POSSIBLE < secrecy < Secrecy.CERTAIN else secrecy
