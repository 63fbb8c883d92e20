"""Installs layerglass from a wheel, from an sdist and from git, and uses each outside the checkout.

    python tools/check_installs.py [PYTHON]

Each gets a new environment with no Node.js and no PyTorch, compares two ONNX files and draws the result in Chromium.
PYTHON is the interpreter to make them with. It needs the dev extra, and the git install takes what is committed.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[1]
MODEL = """<ir_version: 9, opset_import: ["" : 17]>
net (float[4, 8] x) => (float[4, 8] y) { h = MatMul(x, first)  r = Tanh(h)  y = MatMul(r, second) }"""


def write_models(folder: Path) -> None:
    first, second = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    for name, last in (("golden", second), ("suspect", second.T)):
        model = parser.parse_model(MODEL)
        model.graph.initializer.extend(map(numpy_helper.from_array, (first, last), ("first", "second")))
        onnx.save(model, folder / f"{name}.onnx")


def draws(link: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()
        page.goto(link)
        page.wait_for_selector('body[data-ready="graph"]')
        page.get_by_text("transposed").first.wait_for()


def check(requirement: str, folder: Path, python: str) -> None:
    subprocess.run([python, "-m", "venv", folder / "env"], check=True)
    programs = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
    for tool in filter(None, map(shutil.which, ("git", "sh", "env"))):
        (programs / Path(tool).name).symlink_to(tool)
    settings = {"cwd": folder, "env": {**os.environ, "PATH": str(programs)}, "text": True}
    subprocess.run([programs / "pip", "install", "-qq", requirement], check=True, **settings)
    write_models(folder)

    def layerglass(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([programs / "layerglass", *arguments], capture_output=True, **settings)

    report = json.loads(layerglass("diff", "golden.onnx", "suspect.onnx", "--json", "-o", "report.json").stdout)
    assert report["culprits"][0]["cause"]["kind"] == "weight-transposed", report
    (folder / "model.py").write_text("import torch\n")
    refusal = layerglass("diff", "model.py:model", "suspect.onnx")
    assert refusal.returncode == 2 and "torch]" in refusal.stderr, refusal.stderr
    command = [programs / "layerglass", "view", "report.json", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **settings) as server:
        try:
            draws(next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line))))
        finally:
            server.terminate()


def main(python: str = sys.executable) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "build", "-o", scratch, ROOT], check=True, stdout=subprocess.DEVNULL)
        built = [str(next(Path(scratch).glob(pattern))) for pattern in ("*.whl", "*.tar.gz")]
        for requirement in (*built, f"git+{ROOT.as_uri()}"):
            with tempfile.TemporaryDirectory() as folder:
                check(requirement, Path(folder), python)
            print(f"works: {Path(requirement).name}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
