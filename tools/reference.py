"""Writes docs/reference/commands.md from the real commands, functions and routes. Run it after changing any of them."""

from __future__ import annotations

import importlib
import inspect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from layerglass.cli import main

PAGE = Path(__file__).parents[1] / "docs/reference/commands.md"
PUBLIC_MODULES = (
    "layerglass",
    "layerglass.causes",
    "layerglass.drawing",
    "layerglass.graph",
    "layerglass.integrations.lightning",
    "layerglass.integrations.transformers",
    "layerglass.profiling",
    "layerglass.runtimes",
    "layerglass.runtimes.conformance",
    "layerglass.training",
)
_INTRODUCTION = """# Commands, functions and routes

A program that uses what this page lists keeps working in later releases. Of a class, the members that the manual names
are public. Everything else is private. `tools/reference.py` writes this page.

For completion in bash, add `eval "$(_LAYERGLASS_COMPLETE=bash_source layerglass)"` to `.bashrc`. For other shells, use
`zsh_source` or `fish_source`.

The environment variables are [`LAYERGLASS_TOKEN`, `LAYERGLASS_BEHIND_PROXY`](security.md),
[`LAYERGLASS_CACHE`](runs.md#other-tools-logs) and [`LAYERGLASS_DATA`](dashboard.md#tags-and-notes). The
[entry point groups](extending.md) are `layerglass.readers`, `layerglass.runtimes` and `layerglass.causes`.
"""


def commands() -> dict[str, click.Command]:
    context = click.Context(main)
    return {name: main.get_command(context, name) for name in main.list_commands(context)}


def public_names() -> Iterator[tuple[str, Any]]:
    """Each object once, under the first of its names."""
    seen = set()
    for path in PUBLIC_MODULES:
        module = importlib.import_module(path)
        for name in module.__all__:
            thing = getattr(module, name)
            if id(thing) not in seen:
                seen.add(id(thing))
                yield f"{path}.{name}", thing


def parameters(thing: Any) -> list[inspect.Parameter]:
    """None for constants, aliases and exceptions."""
    own = (inspect.isfunction(thing) or inspect.isclass(thing)) and thing.__module__.startswith("layerglass")
    if not own or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return []
    return list(inspect.signature(thing).parameters.values())


def routes() -> list[str]:
    from layerglass.viewer.access import Access
    from layerglass.viewer.app import create_app
    from layerglass.viewer.workspace import Workspace

    rules = create_app(Workspace([]), Access(None)).url_map.iter_rules()
    api = [f"{method} {rule.rule}" for rule in rules for method in rule.methods - {"HEAD", "OPTIONS"}]
    return sorted(["GET /", *api])


def _signature(name: str, thing: Any) -> str:
    plain = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters(thing)]
    return f"{name}{inspect.Signature(plain)}"


def _python() -> str:
    """Each function with its signature, and then the other names by module."""
    functions, others = [], defaultdict(list)
    for name, thing in public_names():
        if inspect.isfunction(thing):
            functions.append(f"- `{_signature(name, thing)}`")
        else:
            module, _, short = name.rpartition(".")
            others[module].append(f"`{short}`")
    rows = (f"| `{module}` | {', '.join(names)} |" for module, names in others.items())
    return "\n".join([*functions, "", "| Module | Classes and constants |", "|---|---|", *rows])


def page() -> str:
    parts = [_INTRODUCTION]
    settings = {"terminal_width": 110, "max_content_width": 110, **main.context_settings, "help_option_names": []}
    root = click.Context(main, info_name="layerglass", **settings)
    for name, command in commands().items():
        parts.append(f"## {name}\n\n```text\n{command.get_help(click.Context(command, root, name))}\n```\n")
    parts.append(f"## Python\n\n{_python()}\n")
    table = "\n".join(routes())
    parts.append(f"## Routes\n\nOf [the viewer](view.md). Each needs the token.\n\n```text\n{table}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
