"""Times `view` from launch to a drawn graph, beside Netron, Model Explorer and tb-graph-ascend; then its interactions.

    python benchmarks/viewing.py --peers FOLDER [--only CASE]... [--scale FRACTION] [--screenshots FOLDER]

FOLDER holds one virtual environment for each peer, named netron, model-explorer (with model-explorer-onnx) and
tb-graph-ascend. The browser is running already, with an empty profile for each launch, and can reach only this
machine. A peer is stopped once it has taken --patience times as long as layerglass. The exit status is 1 if a target
is missed.
"""

from __future__ import annotations

import argparse
import compileall
import contextlib
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from measuring import print_table
from playwright.sync_api import Browser, Page, TimeoutError, sync_playwright

TOKEN = "benchmark"
VERDICT = 2.25
"""How many times sooner a large graph has its verdict than tb-graph-ascend, which gives none, has drawn it."""
BROWSER = [
    "--disable-gpu",
    "--enable-unsafe-swiftshader",  # Model Explorer draws with WebGL.
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Model Explorer would first ask the network for a newer version of itself.
EXPLORER = (
    "import model_explorer.server as s, model_explorer.cmdline as c; s._check_new_version = lambda *_: {}; c.main()"
)

SELECT = """(link) => {
    const view = new URLSearchParams(location.hash.slice(1));
    for (const [key, value] of Object.entries(link)) value == null ? view.delete(key) : view.set(key, value);
    location.hash = view;
}"""
LINK = """(entry) => document.querySelector("canvas.scene").linkTo(entry)"""
TIME_TO_SETTLE = """async (act) => {
    const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    const start = performance.now();
    const canvas = document.querySelector("canvas.scene");
    if (act.search === undefined) canvas.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
    else {
        const field = Object.assign(document.querySelector("input[type=search]"), { value: act.search });
        field.dispatchEvent(new Event("input"));
    }
    do await frame(); while (document.querySelector(".pane[aria-busy=true]"));
    return performance.now() - start;
}"""
FRAME_RATE = """async () => {
    const [canvas, start, frames] = [document.querySelector("canvas.scene"), performance.now(), 120];
    for (let frame = 0; frame < frames; frame++) {
        canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: frame < frames / 2 ? -9 : 9, deltaX: frame % 2 }));
        await new Promise(requestAnimationFrame);
    }
    return (1000 * frames) / (performance.now() - start);
}"""


Times = tuple[float, dict[str, float | None]]
"""Seconds to a drawn graph: ours, and each peer's."""


class Tool(NamedTuple):
    name: str
    command: Callable[[Path, int], list[object]]
    path: Callable[[Path], str]
    wait: Callable[[Page, float], object]
    """Until a graph is drawn, for at most so many milliseconds."""


def until(selector: str, frame: str | None = None) -> Callable[[Page, float], object]:
    """Playwright's own wait for an element soon looks only twice a second, which is as long as a whole launch."""

    def in_page(page: Page, limit: float) -> None:
        page.wait_for_function(
            "(selector) => !!document.querySelector(selector)", arg=selector, polling=10, timeout=limit
        )

    def in_frame(page: Page, limit: float) -> None:
        end = time.perf_counter() + limit / 1000
        while not page.frame_locator(frame).locator(selector).count():
            if time.perf_counter() > end:
                raise TimeoutError(selector)
            time.sleep(0.1)

    return in_frame if frame else in_page


LAYERGLASS = Tool(
    "layerglass",
    lambda file, port: [sys.executable, "-m", "layerglass", "view", file, "--port", port, "--no-browser"],
    lambda file: f"?token={TOKEN}",
    until("body[data-ready=graph]"),
)


def model_peers(home: Path) -> list[Tool]:
    explorer = [home / "model-explorer/bin/python", "-c", EXPLORER]
    flags = ["--extensions=model_explorer_onnx", "--no_open_in_browser", "--skip_health_check", "--host=127.0.0.1"]
    return [
        Tool(
            "Netron",
            lambda file, port: [home / "netron/bin/netron", file, "--host", "127.0.0.1", "--port", port],
            lambda file: "",
            until("body.default #origin .node"),
        ),
        Tool(
            "Model Explorer",
            lambda file, port: [*explorer, file, *flags, f"--port={port}"],
            lambda file: f'?data={{"models":[{{"url":"{file}","adapterId":"onnx_adapter"}}]}}',
            until("webgl-renderer canvas"),
        ),
    ]


def vis_peers(home: Path) -> list[Tool]:
    board = [home / "tb-graph-ascend/bin/tensorboard", "--host", "127.0.0.1", "--load_fast=false"]
    return [
        Tool(
            "tb-graph-ascend",
            lambda file, port: [*board, "--logdir", file.parent, "--port", port],
            lambda file: "#graph_ascend",
            until("svg#graph text", "iframe"),
        )
    ]


@contextlib.contextmanager
def launched(browser: Browser, tool: Tool, file: Path, limit: float) -> Iterator[tuple[Page, float | None]]:
    """The page, and the seconds until it had drawn; None if that was over the limit."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}/"
    context = browser.new_context(viewport={"width": 1440, "height": 900}, locale="en-US")
    context.add_cookies([{"name": "consent", "value": "1", "url": address}])  # Netron would ask.
    page = context.new_page()
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    words = list(map(str, tool.command(file, port)))
    with subprocess.Popen(words, env={**os.environ, "LAYERGLASS_TOKEN": TOKEN}, **quiet) as process:
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    sys.exit(f"failed: {words}")
                time.sleep(0.01)
            seconds = None
            with contextlib.suppress(TimeoutError):
                page.goto(address + tool.path(file), wait_until="commit", timeout=1000 * limit)
                tool.wait(page, max(1.0, 1000 * (limit - time.perf_counter() + start)))
                seconds = time.perf_counter() - start
            yield page, seconds
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            context.close()


def launch_time(browser: Browser, tool: Tool, file: Path, limit: float) -> float:
    with launched(browser, tool, file, limit) as (_, seconds):
        return seconds or limit


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def interactions(page: Page) -> tuple[list[float], list[float], float]:
    """Milliseconds to open groups, each time the largest that is closed, and to search; and frames a second."""
    page.wait_for_timeout(500)
    openings = []
    for _ in range(10):
        boxes = page.evaluate("document.querySelector('canvas.scene').boxes()")
        closed = [box for box in boxes if box["kind"] == "group"]
        page.evaluate(SELECT, page.evaluate(LINK, max(closed, key=lambda box: box["size"])["entry"]))
        page.wait_for_timeout(200)
        openings.append(page.evaluate(TIME_TO_SETTLE, {}))
    page.keyboard.press("f")
    for _ in range(8):
        page.keyboard.press("w")
    rate = page.evaluate(FRAME_RATE)
    return openings, [page.evaluate(TIME_TO_SETTLE, {"search": text}) for text in ("m", "matmul", "softmax 24")], rate


def minilm(folder: Path, scale: float) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "minilm.onnx"))


def generated(script: str, name: str, nodes: int, *flags: str) -> Callable[[Path, float], Path]:
    def write(folder: Path, scale: float) -> Path:
        count, path = str(int(nodes * scale)), folder / name
        words = [path, "--nodes", count] if name.endswith(".vis") else [count, path, *flags]
        subprocess.run(
            [sys.executable, Path(__file__).with_name(script), *words], check=True, stdout=subprocess.DEVNULL
        )
        path.chmod(0o640)
        return path

    return write


CASES = {
    "minilm": ("MiniLM", minilm, model_peers, 3),
    "scoped": ("50,000 nodes in scopes", generated("big_onnx.py", "scoped.onnx", 50_000, "--mask"), model_peers, 10),
    "flat": ("50,000 nodes, flat", generated("big_onnx.py", "flat.onnx", 50_000, "--flat"), model_peers, 10),
    "vis": ("100,000-node .vis", generated("big_vis.py", "compare.vis", 100_000), vis_peers, 5),
}


def rows(
    browser: Browser, case: str, folder: Path, options: argparse.Namespace, drawn: dict[str, Times]
) -> Iterator[tuple[str, str, str, bool]]:
    """`drawn` collects each case's times."""
    title, write, peers, target = CASES[case]
    file = write(folder, options.scale)

    def photograph(page: Page, tool: Tool) -> None:
        if options.screenshots:
            page.wait_for_timeout(1500)
            page.screenshot(path=options.screenshots / f"{case} {tool.name}.png")

    with launched(browser, LAYERGLASS, file, 120) as (page, ours):
        if ours is None:
            sys.exit(f"layerglass did not draw {file.name}")
        start = time.perf_counter()
        if case == "vis":
            until(".verdict-word")(page, 120_000)
        judged = ours + time.perf_counter() - start
        photograph(page, LAYERGLASS)
        openings, searches, rate = interactions(page) if case != "minilm" else ([], [], 0)
    limit, theirs = max(options.patience * ours, 20), {}
    for tool in peers(options.peers):
        with launched(browser, tool, file, limit) as (page, theirs[tool.name]):
            if theirs[tool.name]:
                photograph(page, tool)
    if case == "minilm" and all(theirs.values()):  # One launch of under a second says little, so all take turns.
        tools = [LAYERGLASS, *peers(options.peers)]
        turns = [[ours, *theirs.values()], *([launch_time(browser, t, file, limit) for t in tools] for _ in range(4))]
        ours, *medians = map(statistics.median, zip(*turns, strict=True))
        theirs = dict(zip(theirs, medians, strict=True))
    told = ", ".join(f"{name} {f'{s:.1f}' if s else f'over {limit:.0f}'} s" for name, s in theirs.items())
    ratio = min(seconds or limit for seconds in theirs.values()) / ours
    result = f"{ours:.2f} s; {told}: {'' if any(theirs.values()) else 'over '}{ratio:.1f} times faster"
    yield f"{title}: launch to a drawn graph", result, f"{target} times", ratio >= target
    if case == "vis":
        result = f"{judged:.2f} s: {ratio * ours / judged:.1f} times sooner than tb-graph-ascend draws"
        yield f"{title}: launch to the verdict", result, f"{VERDICT} times", ratio * ours / judged >= VERDICT
    drawn[case] = ours, theirs
    if case in ("scoped", "flat") and (netron := drawn.get("minilm", (0, {}))[1].get("Netron")):
        yield f"{title}: beside Netron on MiniLM", f"{ours:.2f} s; Netron {netron:.1f} s", "sooner", ours < netron
    for name, times in (("open a group", openings), ("search", searches)) if openings else ():
        result = f"median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms"
        yield f"{title}: {name}", result, "200 ms", max(times) <= 200
    if openings:
        yield f"{title}: pan", f"{rate:.0f} frames a second", "30", rate >= 30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--only", action="append", choices=CASES)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--patience", type=float, default=12.0)
    parser.add_argument("--screenshots", type=Path)
    options = parser.parse_args()
    # pip compiled the peers when it installed them, but does not do that for an editable install.
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no server is left behind.

    def all_rows(browser: Browser) -> Iterator[tuple[str, str, str, bool]]:
        drawn: dict[str, Times] = {}
        for case in options.only or CASES:
            with tempfile.TemporaryDirectory() as folder:
                yield from rows(browser, case, Path(folder), options, drawn)

    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        with contextlib.closing(playwright.chromium.launch(executable_path=path, args=BROWSER)) as browser:
            return print_table(all_rows(browser))


if __name__ == "__main__":
    sys.exit(main())
