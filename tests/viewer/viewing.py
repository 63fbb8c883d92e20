"""Drives the graph page as a user does, and starts the command as a user does."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from browser import ready

SAMPLES = Path(os.environ.get("LAYERGLASS_SHARED", Path(__file__).parents[3] / "shared")) / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the shared samples are absent")

BLUE, LIGHT_BLUE, GREY, CULPRIT = "#1f66e5", "#7cc4fa", "#c7c7c7", "#d9480f"
_SETTLED_BOXES = """(side) => !document.querySelector(".pane[aria-busy=true]")
    && document.querySelector(`.pane[data-side='${side}'] canvas.scene`)?.boxes()"""


class Screen:
    """`frame` is the page itself, or the frame in it that holds the viewer."""

    def __init__(self, page, url=None, frame=None):
        self.page, self.frame = page, frame or page
        if url:
            page.goto(url)
        ready(self.frame)
        self.panel = self.frame.locator(".side-panel")

    def canvas(self, side=0):
        return self.frame.locator(f".pane[data-side='{side}'] canvas.scene")

    def boxes(self, side=0):
        """By name, once both sides have caught up with the last action."""
        self.frame.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return {box["name"]: box for box in self.frame.wait_for_function(_SETTLED_BOXES, arg=side).json_value()}

    def wait_until(self, condition):
        """For what follows an action only after a while, and shows on the canvas alone."""
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(20)

    def bordered(self, side=0):
        return {name: box["border"] for name, box in self.boxes(side).items() if box["border"]}

    def lit(self, side=0):
        return {name for name, box in self.boxes(side).items() if box["lit"]}

    def is_in_sight(self, name, side=0):
        box, pane = self.boxes(side)[name], self.canvas(side).bounding_box()
        return 0 <= box["x"] <= pane["width"] - box["width"] and 0 <= box["y"] <= pane["height"] - box["height"]

    def point(self, name, side=0):
        """A place on the box's title bar, after scrolling it into the middle."""
        box, pane = self.boxes(side)[name], self.canvas(side).bounding_box()
        if not 50 < box["y"] < pane["height"] - 50:
            self.canvas(side).dispatch_event("wheel", {"deltaY": box["y"] - pane["height"] / 2})
            box = self.boxes(side)[name]
        return pane["x"] + box["x"] + box["width"] - 12, pane["y"] + box["y"] + 8

    def click(self, name, side=0, **options):
        self.page.mouse.click(*self.point(name, side), **options)

    def double_click(self, name, side=0):
        self.page.mouse.dblclick(*self.point(name, side))

    def pixel(self, x, y, side=0):
        read = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
        return "#" + bytes(self.canvas(side).evaluate(read, [x, y])[:3]).hex()

    def button(self, name):
        return self.frame.get_by_role("button", name=name, exact=True)

    def tab(self, name):
        self.frame.get_by_role("tab", name=name).click()

    def band(self, label):
        return self.frame.locator("button.band", has_text=label)

    def colour_by(self, label):
        self.frame.get_by_role("combobox", name="Colour by").select_option(label=label)

    def search(self, text):
        self.frame.get_by_role("searchbox").fill(text)

    def go_to(self, name):
        self.search(name)
        self.panel.locator(".entry-list button").first.click()
        self.button("Clear the search and the filter").click()

    def selected(self):
        return self.frame.locator("[aria-live]")


@contextlib.contextmanager
def command(*words, prefix=(), **options):
    """Yields the process, with the first link that it prints as `url`."""
    words = [*prefix, sys.executable, "-m", "layerglass", *map(str, words)]
    quiet = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")}
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=quiet, **options) as process:
        try:
            process.url = next(line.strip() for line in process.stdout if line.startswith("http"))
            yield process
        finally:
            process.kill()
