"""Masks the secrets inside a text: a URL, a header, a command line or an error message."""

from __future__ import annotations

import re

from layerglass.base.backports import possessive
from layerglass.training.secret_names import Secrecy, in_list, is_secret, looks_generated, secrecy_of

MASK = "***"
_KNOWN_SHAPES = possessive(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+|wandb_v1_\w{20,}|pypi-AgE[\w-]{20,})"
    r"|(?<=[Bb]earer )[\w.~+/=-]+|(?<=Basic )(?=\w*[a-z][A-Z]\w*[a-z][A-Z]|[\w+/]+=)[\w+/]{6,}+=*"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)[\w/-]+|(?<=/bot)\d+:[\w-]{20,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY[ A-Z]*-----[\s\S]*"
)
# A password may hold any character, so it ends at the "@" before a host name, or else at the last one.
_HOST = r"[\w-]+(?:\.[\w-]+)+(?::\d+)?(?:[/?\s\"',]|$)"
_IN_URL = r"(?:(?!://)\S)"
# "a.b:12/x" is a host, a port and a path, unless another host follows. Then it may be a user and a password.
_LATER_HOST = rf"{_IN_URL}{{0,512}}?@(?!sha256:)[\w-]++(?:[./:?#\s\"',]|$)"
_HOST_AND_PORT = rf"(?:localhost|[\w-]+(?:\.[\w-]+)+):\d+[/?](?!{_LATER_HOST})"
_URL_PASSWORD = possessive(
    rf"(?<=://)(?!{_HOST_AND_PORT})([^/\s:\[]*+):"
    rf"(?:{_IN_URL}{{1,512}}?(?=@{_HOST})|{_IN_URL}{{1,512}}(?=@(?!sha256:))|(?!\d+\b)[^/@\n]{{1,128}}(?=@))"
)
_URL_USER = possessive(r"(?<=://)(?!git@)[^/\s:?]+(?=@[^/\s:]*+(?::\d+)?(?![^/?\s\"',]))")
_LOGIN = possessive(r"""((?:^|[\s="'])[\w.-]++:)[^\s/]{1,128}(?=@(?!sha256:)[A-Za-z][\w-]|@\d+\.\d+\.)""")
_USER_OPTION = possessive(r"""((?<![\w-])(?:-u|--user|--proxy-user)(?:[= ]|["'], )["']?[\w.@-]{2,}+:)(?!//)[^\s"']+""")
_NAMED = possessive(
    r"""(?<![\w.-])(?P<name>[\w.-]++)(?:\\?["'],\s*\\?["']?[Vv]alue\\?["']?\s*[=:]\s*|\s+[Vv]alue:\s*"""
    r"""|(?:\\?["']\]?)?\s*+[=:](?!//)[ \t]*|(?P<listed>["'],\s*(?=b?["']))|(?P<spaced>[ \t]+))"""
)
_ENCLOSED = possessive(
    r"""b?(?P<quote>\\?["'])(?P<text>(?:\\.|[^\\])*?)(?P=quote)|\[[^\]\[]*+\]|\{[^{}]*+\}|\([^()]*+\)"""
)
_WORD = re.compile(r"""\S+?(?=[,;&][\w.-]+=|[,;)}\]"']{0,8}(?:\s|$))""")
_IN_QUERY = re.compile(r"""[^\s&"']+""")
_HEADER_VALUE = re.compile(r"""[^\r\n]+?(?=["'](?:[\s\])}]|,\s*["']|$)|[\r\n]|$)""")
_SCHEME = re.compile(r"(Basic|Bearer|Token|Digest|Negotiate|NTLM|ApiKey) +\S", re.IGNORECASE)
_LONGEST_GUESS = 512
"""How far a value is read whose name leaves it open. Reading on would make a long text take quadratic time."""
_SIGNS_URL = ("key", "sig", "signature", "code", "sas", "jwt", "hmac")


def masked_text(text: str) -> str:
    """Keys of a known shape, passwords in URLs, and whatever follows "password=", "--token " and the like."""
    text = _KNOWN_SHAPES.sub(MASK, text)
    if "@" in text:
        text = _URL_PASSWORD.sub(lambda found: f"{MASK if looks_generated(found[1]) else found[1]}:{MASK}", text)
        text = _LOGIN.sub(rf"\1{MASK}", _URL_USER.sub(MASK, text))
    text = _USER_OPTION.sub(rf"\1{MASK}", text)
    pieces, at = [], 0
    for named in _NAMED.finditer(text):
        if named.start() >= at and (secret := _secret_after(named, text)):
            pieces += [text[at : secret[0]], MASK]
            at = secret[1]
    return "".join(pieces) + text[at:]


def has_scheme(header: str) -> bool:
    """Whether a header's value starts as a credential does."""
    return bool(_SCHEME.match(header))


def _secret_after(named: re.Match[str], text: str) -> tuple[int, int] | None:
    """Where the value after a name starts and ends, if it is a secret."""
    name, start = named["name"], named.end()
    secrecy, is_option = secrecy_of(name), name.startswith("-")
    if text[named.start() - 1 : named.start()] in ("?", "&") and named[0].endswith("="):
        if name.lower() in _SIGNS_URL or name.lower().endswith("signature"):
            secrecy = Secrecy.CERTAIN
        value = _IN_QUERY.match(text, start)
        return value.span() if value and is_secret(value[0], secrecy) else None
    if named["spaced"] and not is_option:  # Prose, as in "the token has expired".
        secrecy = min(secrecy, Secrecy.POSSIBLE)
    elif named["listed"] and not is_option:
        secrecy = in_list(secrecy)
    if secrecy == Secrecy.NONE:
        return None
    end = len(text) if secrecy >= Secrecy.USUAL else start + _LONGEST_GUESS
    value = _ENCLOSED.match(text, start, end)
    if value is None:
        starts_line = not text[max(named.start() - 80, 0) : named.start()].rpartition("\n")[2].strip()
        is_header = starts_line or name.lower().endswith(("authorization", "cookie"))
        takes_line = secrecy >= Secrecy.USUAL and ((is_header and ":" in named[0]) or _SCHEME.match(text, start))
        value = (_HEADER_VALUE if takes_line else _WORD).match(text, start, end)
    if value is None:
        return None
    part = "text" if value.groupdict().get("quote") else 0
    if is_option and (named["spaced"] or named["listed"]) and value[part].startswith("--"):
        return None
    if secrecy == Secrecy.LIKELY and not part and value.re is _ENCLOSED:
        secrecy = Secrecy.POSSIBLE
    if not is_secret(value[part], secrecy):
        return None
    is_cut = value.re is _WORD and value.end() == end
    return ((is_cut and _WORD.match(text, start)) or value).span(part)
