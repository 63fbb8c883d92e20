"""The page's built files, and the HTML around them."""

from __future__ import annotations

import html
from pathlib import Path
from urllib.parse import quote, urlencode

from layerglass.base.errors import LayerglassError
from layerglass.base.files import to_json
from layerglass.viewer import preferences

STATIC = Path(__file__).with_name("static")
_ICON = quote(
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16" fill="none" stroke="#1f66e5" stroke-width="1.6" '
    'stroke-linejoin="round"><path d="M8 2 14 5 8 8 2 5ZM2 8l6 3 6-3M2 11l6 3 6-3"/></svg>'
)


def check_built() -> None:
    if not (STATIC / "app.js").is_file():
        raise LayerglassError("the viewer's page is not built; run `make page`, or install layerglass again")


def served_page(bundle: str, token: str) -> str:
    query = f"?{urlencode({'token': token})}" if token else ""
    head = f'<meta name="preferences" content="{html.escape(to_json(preferences.read()))}">'
    head += f'<link rel="stylesheet" href="static/{bundle}.css{query}">'
    return html_page(f'{head}<script defer src="static/{bundle}.js{query}"></script>', "")


def html_page(head: str, body: str) -> str:
    return (
        '<!doctype html><html><head><meta charset="utf-8"><title>layerglass</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:image/svg+xml,{_ICON}">{head}</head><body>{body}</body></html>'
    )
