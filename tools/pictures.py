"""Retakes the manual's pictures of the viewer, the dashboard, JupyterLab and a report. Run `make page` first."""

from __future__ import annotations

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from playwright.sync_api import Page, sync_playwright

import layerglass

ROOT = Path(__file__).resolve().parents[1]
IMAGES = ROOT / "docs" / "images"
MINILM = "Xenova/all-MiniLM-L6-v2"
SETTLING_MS = 4000


def compared(suspect: onnx.ModelProto) -> layerglass.Report:
    onnx.save(suspect, "minilm_ported.onnx")
    inputs = {"input_ids": [[101, 2029, 6741, 1997, 2023, 2944, 2003, 3308, 1029, 102]]}
    Path("inputs.json").write_text(json.dumps(inputs))
    command = "diff minilm.onnx minilm_ported.onnx --input inputs.json --with-values -o report.json"
    subprocess.run([sys.executable, "-m", "layerglass", *command.split()], check=False)
    return layerglass.Report.load("report.json")


def node_of(model: onnx.ModelProto, name: str) -> onnx.NodeProto:
    return next(node for node in model.graph.node if node.name == f"/encoder/layer.3/attention/{name}")


def draw_report() -> None:
    model = onnx.load("minilm.onnx")
    name = node_of(model, "output/dense/MatMul").input[1]
    weight = next(weight for weight in model.graph.initializer if weight.name == name)
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).T, name))
    layerglass.render(compared(model), IMAGES / "report.svg")


def shoot_viewer(page: Page) -> None:
    model = onnx.load("minilm.onnx")
    node_of(model, "self/Softmax").attribute[0].i = 2
    compared(model)
    with layerglass.view("report.json", browser=False) as viewer:
        page.goto(viewer.url)
        page.wait_for_selector("body[data-ready=graph]", state="attached")
        shoot(page, "viewer.png")


def shoot_dashboard(page: Page) -> None:
    subprocess.run([sys.executable, ROOT / "examples" / "digits_sweep.py", "sweep"], check=True)
    page.set_viewport_size({"width": 1440, "height": 740})
    with layerglass.view("sweep", browser=False) as viewer:
        page.goto(viewer.url)
        page.get_by_role("link", name="Divergence").click()
        shoot(page, "dashboard.png")


def shoot_jupyter(page: Page) -> None:
    """On the runs that `shoot_dashboard` made."""
    helpers = runpy.run_path(str(ROOT / "tests" / "viewer" / "notebooks" / "lab.py"))
    (root := Path("project").absolute()).mkdir()
    Path("sweep").rename(root / "sweep")
    lab = helpers["Lab"](Path("jupyter").absolute(), root)
    try:
        page.set_viewport_size({"width": 1500, "height": 900})
        page.goto(f"{lab.url}lab?reset&token={helpers['TOKEN']}")
        page.locator(".jp-LauncherCard", has_text="layerglass").click(timeout=120_000)
        page.wait_for_timeout(5 * SETTLING_MS)
        shoot(page, "jupyterlab.png")
    finally:
        lab.stop()


def shoot(page: Page, name: str) -> None:
    page.mouse.move(0, 0)
    page.wait_for_timeout(SETTLING_MS)
    page.screenshot(path=IMAGES / name)
    page.goto("about:blank")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        os.chdir(folder)
        os.environ["XDG_CONFIG_HOME"] = folder  # Not the user's own preferences.
        shutil.copy(hf_hub_download(MINILM, "onnx/model.onnx"), "minilm.onnx")
        draw_report()
        chromium = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        window = chromium.new_page(viewport={"width": 1440, "height": 900}, locale="en-US", reduced_motion="reduce")
        shoot_viewer(window)
        shoot_dashboard(window)
        shoot_jupyter(window)
