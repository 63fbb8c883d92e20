"""Times the dashboard in a real Chromium, beside TensorBoard on the same event files.

    python benchmarks/dashboard.py [charts] [listing] [zooming] [--scale FRACTION] [--shots FOLDER]

It needs the dev extra, and Chromium on PATH. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from measuring import print_table
from playwright.sync_api import Browser, Page, sync_playwright
from tensorboard.compat.proto.event_pb2 import Event

from layerglass.formats.logs.records import checksum

Case = tuple[str, str, str, bool]

SPIKE = 6.0
LAUNCHES = 3
IDLE_SECONDS = 20
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
OURS_DRAWN = """runs => document.querySelector(".runs-head .chip")?.textContent == runs
    && !document.querySelector(".runs-head [role=status], .chart[aria-busy=true]")
    && document.querySelector(".chart canvas")"""
OURS_LISTED = """runs => document.querySelector(".runs-head .chip")?.textContent == runs
    && document.querySelector(".run-table tbody tr")"""
THEIRS_DRAWN = """cards => document.querySelectorAll("scalar-card line-chart").length == cards
    && !document.querySelector("scalar-card mat-spinner")"""
THEIRS_LISTED = """() => document.querySelector("runs-data-table tb-data-table-content-row")"""
PAINTED = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
TIME_THE_ZOOM = """() => { window.zoomed = new Promise(done => addEventListener("pointerup", ({timeStamp}) => {
    const chart = document.querySelector(".chart");
    const finish = () => requestAnimationFrame(() => setTimeout(() => done(performance.now() - timeStamp)));
    new MutationObserver(() => chart.ariaBusy == "false" && finish()).observe(chart, {attributeFilter: ["aria-busy"]});
}, {once: true, capture: true})) }"""


@dataclass
class Bench:
    browser: Browser
    folder: Path
    scale: float
    shots: Path | None

    @contextlib.contextmanager
    def window(self, name: str) -> Iterator[Page]:
        with self.browser.new_context(viewport={"width": 1440, "height": 900}) as context:
            page = context.new_page()
            page.set_default_timeout(120_000)
            yield page
            if self.shots:
                page.screenshot(path=self.shots / f"{name}.png")

    @contextlib.contextmanager
    def ours(self) -> Iterator[tuple[str, int]]:
        command = [sys.executable, "-m", "layerglass", "view", "--no-browser", str(self.folder / "logs")]
        environment = os.environ | {"LAYERGLASS_CACHE": str(self.folder / "cache")}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as server:
            try:
                yield server.stdout.readline().decode().strip(), server.pid
            finally:
                server.terminate()

    @contextlib.contextmanager
    def theirs(self, runs: int, steps: int) -> Iterator[tuple[str, int]]:
        """Its page does not follow the loading, so it is opened once the server has each run's last step."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "tensorboard.main", "--load_fast=true", "--host=127.0.0.1", f"--port={port}"]
        url, deadline = f"http://127.0.0.1:{port}/", time.monotonic() + 120
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with subprocess.Popen([*command, f"--logdir={self.folder / 'logs'}"], stderr=subprocess.DEVNULL) as server:
            try:
                while True:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit("tensorboard did not serve the logs")
                    with contextlib.suppress(OSError), opener.open(f"{url}data/plugin/scalars/tags") as tags:
                        if len(json.load(tags)) == runs:
                            with opener.open(f"{url}data/plugin/scalars/scalars?run=run{runs - 1}&tag=loss") as last:
                                if json.load(last)[-1][1] == steps - 1:
                                    break
                    time.sleep(0.1)
                yield url, server.pid
            finally:
                server.terminate()


def write_run(folder: Path, curves: dict[str, Any]) -> None:
    """The bytes that SummaryWriter writes, without its minutes."""
    event = Event()
    value = event.summary.value.add()
    folder.mkdir(parents=True)
    with (folder / "events.out.tfevents.1700000000.host.1.0").open("wb") as file:
        for step, numbers in enumerate(np.column_stack(list(curves.values())).tolist()):
            for tag, number in zip(curves, numbers, strict=True):
                event.wall_time, event.step, value.tag, value.simple_value = 1.7e9 + step / 10, step, tag, number
                payload = event.SerializeToString()
                length = struct.pack("<Q", len(payload))
                file.write(b"".join(part + struct.pack("<I", checksum(part)) for part in (length, payload)))


def loss_curve(seed: int, steps: int, spikes: int = 0) -> Any:
    """Spikes last for one step, and each has a stretch of the run to itself."""
    random = np.random.default_rng(seed)
    loss = (2 * np.exp(-np.linspace(0, random.uniform(2, 6), steps)) + 0.2) * random.uniform(0.9, 1.1, steps)
    for stretch in np.array_split(loss, spikes) if spikes else ():
        stretch[int(random.uniform(0.2, 0.8) * len(stretch))] = SPIKE + random.uniform(0.1, 2)
    return loss


def charts(bench: Bench) -> Iterator[Case]:
    """From the start of the server until the page has drawn every run, with no cache of ours: the median launch."""
    runs, steps = 100, int(10_000 * bench.scale)
    for run in range(runs):
        write_run(
            bench.folder / f"logs/run{run}",
            {"loss": loss_curve(run, steps, 2), "accuracy": 1 - loss_curve(run, steps) / 3},
        )

    def until_drawn(page: Page, url: str, route: str, condition: str, argument: int) -> tuple[float, list[Any]]:
        replies = []
        page.on(
            "response",
            lambda reply: route in reply.url and "loss" in (reply.request.post_data or "") and replies.append(reply),
        )
        page.goto(url, wait_until="commit")
        page.wait_for_function(condition, arg=argument, polling=20)
        while not replies:
            page.wait_for_timeout(20)
        replies[-1].finished()
        page.wait_for_function(condition, arg=argument, polling=20)
        page.evaluate(PAINTED)
        return time.perf_counter(), replies[-1].json()

    def launch_ours() -> tuple[float, int]:
        shutil.rmtree(bench.folder / "cache", ignore_errors=True)
        with bench.window("charts-layerglass") as page, contextlib.ExitStack() as stack:
            started = time.perf_counter()
            ended, curves = until_drawn(page, stack.enter_context(bench.ours())[0], "runs/curves", OURS_DRAWN, runs)
            return ended - started, sum(y > SPIKE for curve in curves for y in curve["ys"])

    def launch_theirs() -> tuple[float, int]:
        with bench.window("charts-tensorboard") as page, contextlib.ExitStack() as stack:
            started = time.perf_counter()
            url = stack.enter_context(bench.theirs(runs, steps))[0]
            ended, series = until_drawn(page, url, "timeSeries", THEIRS_DRAWN, 2)
            curves = (run for tag in series if tag["tag"] == "loss" for run in tag["runToSeries"].values())
            return ended - started, sum(point["value"] > SPIKE for curve in curves for point in curve)

    turns = [(launch_ours(), launch_theirs()) for _ in range(LAUNCHES)]
    (ours, our_spikes), (theirs, their_spikes) = map(statistics.median_low, zip(*turns, strict=True))
    result = f"{ours:.2f} s; TensorBoard {theirs:.2f} s: {theirs / ours:.1f} times sooner"
    yield f"{runs} runs, {2 * runs * steps:,} points, to drawn charts", result, "3 times sooner", theirs >= 3 * ours
    yield "Planted spikes in those charts", f"{our_spikes}; TensorBoard {their_spikes}", "200", our_spikes == 200


def listing(bench: Bench) -> Iterator[Case]:
    """From the start of the server until the list is on screen. Then the page stays open, and nothing happens."""
    runs, steps = int(1000 * bench.scale), 200
    for run in range(runs):
        write_run(bench.folder / f"logs/run{run}", {"loss": loss_curve(run, steps)})

    def visit(name: str, server: Any, condition: str, idles: bool) -> tuple[float, list[float]]:
        with bench.window(name) as page:
            started = time.perf_counter()
            with server as (url, pid):
                page.goto(url, wait_until="commit")
                page.wait_for_function(condition, arg=runs, polling=20)
                page.evaluate(PAINTED)
                seconds = time.perf_counter() - started
                page.wait_for_timeout(3000)
                return seconds, idle_shares(page, pid, IDLE_SECONDS * bench.scale) if idles else []

    first, _ = visit("listing-layerglass", bench.ours(), OURS_LISTED, False)
    again, our_shares = visit("listing-layerglass", bench.ours(), OURS_LISTED, True)
    theirs, their_shares = visit("listing-tensorboard", bench.theirs(runs, steps), THEIRS_LISTED, True)
    result = f"{again:.2f} s ({first:.2f} s the first time); TensorBoard {theirs:.2f} s"
    yield f"{runs:,} runs listed, once indexed", result, "2 s", again <= 2
    result = "server {:.1%}, page {:.1%}; TensorBoard {:.1%} and {:.1%}".format(*our_shares, *their_shares)
    yield "Idle on those runs, of a core", result, "under 2% together", sum(our_shares) < 0.02


def idle_shares(page: Page, pid: int, seconds: float) -> list[float]:
    """Of the server with its children, and of the page's main thread."""
    session, server = page.context.new_cdp_session(page), psutil.Process(pid)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def spent() -> Any:
        metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
        own = sum(sum(process.cpu_times()[:2]) for process in (server, *server.children(recursive=True)))
        return np.array([own, metrics["ThreadTime"]])

    before = spent()
    page.wait_for_timeout(1000 * seconds)
    return ((spent() - before) / seconds).tolist()


def zooming(bench: Bench) -> Iterator[Case]:
    """From letting go of the mouse until the points of the new range are drawn, for seven ranges, each in the last."""
    steps, times = int(1_000_000 * bench.scale), []
    write_run(bench.folder / "logs/run0", {"loss": loss_curve(0, steps, 20)})
    with bench.ours() as (url, _), bench.window("zooming-layerglass") as page:
        page.goto(f"{url}#page=runs&run=run0&tab=plots")
        page.wait_for_selector(".chart[aria-busy=false] canvas")
        box = page.locator(".chart-pointer").bounding_box()
        for start, end in [(0.08, 0.95), *[(0.3, 0.7)] * 6]:
            page.evaluate(TIME_THE_ZOOM)
            page.mouse.move(box["x"] + start * box["width"], box["y"] + 50)
            page.mouse.down()
            page.mouse.move(box["x"] + end * box["width"], box["y"] + 50)
            page.mouse.up()
            times.append(page.evaluate("zoomed"))
    with bench.theirs(1, steps) as (url, _), bench.window("zooming-tensorboard") as page:
        with page.expect_response(lambda reply: "timeSeries" in reply.url) as series:
            page.goto(url)
        kept = len(series.value.json()[0]["runToSeries"]["run0"])
        page.wait_for_function(THEIRS_DRAWN, arg=1)
    result = f"{statistics.median(times):.0f} ms, at worst {max(times):.0f}; TensorBoard has {kept:,} of the points"
    yield f"Zooming a curve of {steps:,} points", result, "200 ms", max(times) <= 200


def main() -> int:
    parts = {part.__name__: part for part in (charts, listing, zooming)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--scale", type=float, default=1.0, help="of the work; below 1, only to try the script")
    parser.add_argument("--shots", type=Path, metavar="FOLDER", help="keep a screenshot of each page")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {min(unknown)}")

    def cases(browser: Browser) -> Iterator[Case]:
        for name in options.parts or parts:
            with tempfile.TemporaryDirectory() as folder:
                yield from parts[name](Bench(browser, Path(folder), options.scale, options.shots))

    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        with playwright.chromium.launch(executable_path=path, args=QUIET) as browser:
            return print_table(cases(browser))


if __name__ == "__main__":
    sys.exit(main())
