"""Runs the commands that the manual and `--help` show, page by page.

The tutorial and the guides run as they are written, and must print what they show. Other pages run on small stand-ins.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request

import pytest
from click.testing import CliRunner
from manual.pages import DOCS, ENGLISH, blocks_of, name_of, text_of
from manual.stand_ins import gguf_file, stand_ins  # noqa: F401

from layerglass.cli import main

pytestmark = pytest.mark.slow

NAMES = "|".join(main.list_commands(None))
COMMAND = re.compile(rf"^ *(?:\$ )?((?:layerglass (?:{NAMES})|python (?:examples/|bug/|model))\b.*)$", re.M)
PLACEHOLDER = re.compile(r"\[|(?<= )(GOLDEN|MODEL|REPORT|FOLDER|PATH)\b")
# tests/training, tests/viewer, tests/runtimes and tests/drift run such commands.
ELSEWHERE = re.compile(r"s3://|digits_sweep|\.tflite|\.xml|openvino:|old/build| train\.py")
MEASURED = re.compile(r"(?<![\w./])(\d[\d.]*(%|e-\d+)|\d+\.\d+|\d+(,\d{3})+|\d+(?= nodes))")


def commands_of(page):
    lines = COMMAND.findall(text_of(page)) if page.is_relative_to(DOCS) else []
    return [line for line in lines if not PLACEHOLDER.search(line) and not ELSEWHERE.search(line)]


def words_of(line, has_real_models):
    line = re.sub(r"\bcuda\b", "cpu", line).replace("-- python", f"-- {shlex.quote(sys.executable)}")
    if not has_real_models:
        line = re.sub(r"(hf:\S+) model.onnx", r"\1 gpt2.onnx", line)
        line = re.sub(r"hf:\S+", "hf:hub", line).replace("--generate 16", "--generate 1")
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


def printed_by(page, has_real_models):
    printed = ""
    for line in commands_of(page):
        program, *arguments = words_of(line, has_real_models)
        if arguments[0] == "capture":
            shutil.rmtree("run", ignore_errors=True)
        if program == "python":
            result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
            assert result.returncode == 0, f"{line}\n{result.stderr}"
        elif arguments[0] == "view" or "--view" in arguments:
            assert serves_a_page(arguments), line
        else:
            result = CliRunner().invoke(main, arguments)
            is_a_verdict = result.exit_code == 1 and re.search("DIVERGED|DEGRADED", result.output)
            assert result.exit_code == 0 or is_a_verdict, f"{line}\n{result.output}"
            printed += result.output
    return printed


def assert_shown(shown, printed):
    """Measured figures vary with the processor, and "..." stands for any text."""
    rest = " ".join(MEASURED.sub("#", printed).split())
    for passage in MEASURED.sub("#", shown).split("..."):
        passage = " ".join(passage.split())
        assert passage in rest, printed
        rest = rest[rest.index(passage) + len(passage) :]


@pytest.fixture
def folder(stand_ins, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(work := shutil.copytree(stand_ins, tmp_path / "work"))
    return work


TUTORIAL, ON_GGUF = DOCS / "tutorial.md", DOCS / "guides/language-model.md"
DOWNLOADING = [DOCS / "guides/export.md", DOCS / "guides/quantized.md"]
GUIDES = [page for page in sorted(DOCS.glob("guides/*.md")) if page not in (ON_GGUF, *DOWNLOADING)]
OTHERS = [page for page in ENGLISH if commands_of(page) and page not in (TUTORIAL, ON_GGUF, *DOWNLOADING, *GUIDES)]


@pytest.mark.parametrize("page", OTHERS, ids=name_of)
def test_the_commands_on(page, folder):
    printed_by(page, has_real_models=False)


def test_the_tutorial(folder):
    (folder / "model.py").write_text(blocks_of(TUTORIAL, "python")[0])
    (folder / "model.onnx").unlink()
    assert_shown("...".join([*blocks_of(TUTORIAL, "text"), "MATCH"]), printed_by(TUTORIAL, has_real_models=True))


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_prints_what_it_shows(page, folder):
    shown = blocks_of(page, "text")
    assert shown
    assert_shown("...".join(shown), printed_by(page, has_real_models=True))


@pytest.mark.parametrize("page", DOWNLOADING, ids=name_of)
def test_a_guide_on_pretrained_models(page, folder):
    if not hub_answers():
        pytest.skip("the models of the guide cannot be downloaded")
    test_a_guide_prints_what_it_shows(page, folder)


def test_the_guide_on_gguf(folder, monkeypatch):
    """The real model takes a minute, so by default a tiny one with the same fault must give the same culprit."""
    is_real = bool(os.environ.get("TEST_REAL_GGUF"))
    programs = gguf_file(folder, "HuggingFaceTB/SmolLM2-135M-Instruct" if is_real else None)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    [shown] = blocks_of(ON_GGUF, "text")
    culprit = shown[shown.index("1. blk.0") : shown.index("again")]
    assert_shown(shown if is_real else culprit, printed_by(ON_GGUF, is_real))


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
