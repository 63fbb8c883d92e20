"""Runs the commands that the manual and `--help` show, page by page, on stand-ins for the files that they name."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from click.testing import CliRunner
from manual.stand_ins import stand_ins  # noqa: F401

from layerglass.cli import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), *(ROOT / "docs").rglob("*.md")])
NAMES = "|".join(main.list_commands(None))
COMMAND = re.compile(rf"^ *(?:\$ )?((?:layerglass (?:{NAMES})|python (?:examples|bug)/)\b.*)$", re.M)
PLACEHOLDER = re.compile(r"\[|(?<= )(GOLDEN|MODEL|REPORT|FOLDER|PATH)\b")
# tests/buckets, tests/dashboard and tests/runtimes run these.
ELSEWHERE = re.compile(r"s3://|obs://|examples/digits_sweep.py|\.tflite|\.xml|openvino:")
WITH_REAL_MODELS = "export.md"


def commands_of(page):
    lines = COMMAND.findall(page.read_text(encoding="utf-8"))
    return [line for line in lines if not PLACEHOLDER.search(line) and not ELSEWHERE.search(line)]


def on_this_machine(line, page):
    line = re.sub(r"\bcuda\b", "cpu", line)
    if page.name != WITH_REAL_MODELS:
        line = re.sub(r"(hf:\S+) model.onnx", r"\1 gpt2.onnx", line)
        line = re.sub(r"hf:\S+", "hf:hub", line)
    return shlex.split(line, comments=True)


def serves_a_page(arguments):
    environment = {**os.environ, "BROWSER": f"{sys.executable} -c pass %s"}
    command = [sys.executable, "-m", "layerglass", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            link = next(found[0] for line in server.stdout if (found := re.search(r"http://127\.0\.0\.1:\S+", line)))
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link) as reply:
                return b"app.js" in reply.read()
        finally:
            server.terminate()


def hub_answers():
    import huggingface_hub

    try:
        return bool(huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json"))
    except OSError:
        return False


@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_commands_on(page, stand_ins, tmp_path, monkeypatch):  # noqa: F811
    if page.name == WITH_REAL_MODELS and not hub_answers():
        pytest.skip("the models of the guide cannot be downloaded")
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    printed = ""
    for line in commands_of(page):
        program, *arguments = on_this_machine(line, page)
        if "build/demo" in line:
            subprocess.run([sys.executable, "examples/demo.py", "build/demo"], capture_output=True, check=True)
        if arguments[0] == "capture":
            shutil.rmtree("run", ignore_errors=True)
        if program == "python":
            result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
            assert result.returncode == 0, f"{line}\n{result.stderr}"
        elif arguments[0] == "view" or "--view" in arguments:
            assert serves_a_page(arguments), line
        else:
            result = CliRunner().invoke(main, arguments)
            assert result.exit_code == 0 or (result.exit_code == 1 and re.search("DIVERGED|DEGRADED", result.output)), (
                f"{line}\n{result.output}"
            )
            printed += result.output
    if page.name in (WITH_REAL_MODELS, "README.md"):
        for cause in re.findall(r"^   cause   (.*)$", page.read_text(encoding="utf-8"), re.M):
            assert cause in " ".join(printed.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, heading in (
        link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text(encoding="utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)$", target.read_text(encoding="utf-8"), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                f"{path}#{heading}"
            )


@pytest.mark.parametrize("name", ["", *main.list_commands(None)])
def test_help_has_examples_and_loads_no_library(name):
    code = "import sys; from layerglass.cli import main; main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", code, *name.split(), "--help"], capture_output=True, text=True
    ).stdout
    assert "Examples:" in printed
    assert not {"numpy", "torch", "flask", "pyarrow", "onnxruntime"} & set(printed.split())


def test_completion_and_version():
    words = {"_LAYERGLASS_COMPLETE": "bash_complete", "COMP_WORDS": "layerglass diff --rep", "COMP_CWORD": "2"}
    assert "--repro" in CliRunner().invoke(main, prog_name="layerglass", env=words).output
    assert re.search(r"version \d+\.\d+", CliRunner().invoke(main, ["--version"]).output)
