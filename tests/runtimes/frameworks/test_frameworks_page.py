"""docs/reference/runtimes.md: its table is current, and its examples say what it says they do."""

import os
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
TOOL = runpy.run_path(str(ROOT / "tools" / "runtime_table.py"))
PAGE = TOOL["PAGE"].read_text(encoding="utf-8")
ROWS = TOOL["TABLE"].search(PAGE)[0].splitlines()[2:]


def test_the_table_has_one_row_for_each_runtime():
    assert len(ROWS) == len(TOOL["plugins"]()), "run tools/runtime_table.py"


def test_the_readme_has_the_same_runtimes():
    assert TOOL["in_brief"](TOOL["TABLE"].search(PAGE)[0]) in TOOL["README"].read_text(encoding="utf-8")


@pytest.mark.parametrize("package", TOOL["plugins"]())
def test_the_row_is_current(package):
    runtime = TOOL["plugins"]()[package]
    try:
        row = TOOL["row"](package, runtime)
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    assert runtime.takes and row in ROWS, "run tools/runtime_table.py"


@pytest.mark.parametrize(("section", "library"), [("JAX", "jax"), ("MindSpore", "mindspore")])
def test_the_example_prints_its_cause(section, library, tmp_path, monkeypatch, capsys):
    os.environ["KERAS_BACKEND"] = "jax"
    pytest.importorskip(library, reason=f"{section} is not installed")
    monkeypatch.chdir(tmp_path)
    text = re.search(rf"^## {section}\b.*?(?=^## |\Z)", PAGE, re.M | re.S)[0]
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        exec(compile(block, "runtimes.md", "exec"), names)
    shown = re.search(r"^```text\n(.*?)^```", text, re.M | re.S)[1]
    assert capsys.readouterr().out.split() == shown.split()
