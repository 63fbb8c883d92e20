"""surface.txt lists what programs may rely on. Lines are added to it on purpose, and never changed or removed."""

import dataclasses
import enum
import inspect
import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt")
reference = runpy.run_path(str(ROOT / "tools" / "reference.py"))


def parameter_lines(name, thing):
    for place, parameter in enumerate(reference["parameters"](thing)):
        position = f" at {place}" if parameter.kind < parameter.VAR_POSITIONAL else ""
        optional = parameter.default is not parameter.empty or parameter.kind in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        )
        yield f"parameter {name} {parameter.name}{position}{'' if optional else ', required'}"


def has_no_constructor(thing):
    return isinstance(thing, enum.EnumType) or getattr(thing, "_is_protocol", False)


def own_members(kind):
    return [name for base in kind.__mro__ if base.__module__.startswith("layerglass") for name in vars(base)]


def surface():
    pages = (page for page in (ROOT / "docs").rglob("*.md") if page.name != "commands.md")
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    code = set(re.findall(r"\w+", " ".join(re.findall(r"```python.*?```|`[^`\n]+`", manual, re.DOTALL))))
    for name, command in reference["commands"]().items():
        yield from (
            f"command {name} {flag}" for option in command.params for flag in (*option.opts, *option.secondary_opts)
        )
    for name, thing in reference["public_names"]():
        yield f"name {name}"
        if name.rpartition(".")[2] not in MADE_ONLY_BY_LAYERGLASS and not has_no_constructor(thing):
            yield from parameter_lines(name, thing)
        if inspect.isclass(thing) and thing.__module__.startswith("layerglass"):
            fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
            for member in {*own_members(thing), *fields} & code:
                if not member.startswith("_"):
                    yield f"member {name}.{member}"
                    yield from parameter_lines(f"{name}.{member}", getattr(thing, member, None))
    yield from (f"route {route}" for route in reference["routes"]())


MADE_ONLY_BY_LAYERGLASS = {
    *("Checkpoint", "Comparison", "Diagram", "Finding", "Operation", "Part", "Profile", "Report", "RunLog"),
    *("Scene", "Segment", "Training", "Parser", "Plotter"),
}


def test_nothing_public_has_gone_or_moved():
    assert not sorted(set(PINNED.read_text(encoding="utf-8").splitlines()) - set(surface()))


def test_whatever_is_public_was_made_so_on_purpose():
    unlisted = set(surface()) - set(PINNED.read_text(encoding="utf-8").splitlines())
    # The manual may use a word that happens to be the name of a private member.
    private = {line.split()[1] for line in unlisted if line.startswith("member ")}
    assert not sorted(line for line in unlisted if line.split()[1] not in private)


def test_the_reference_is_up_to_date():
    assert reference["PAGE"].read_text(encoding="utf-8") == reference["page"](), "run tools/reference.py"
