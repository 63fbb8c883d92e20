"""What the dashboard's tests share."""

import time

from browser import ready
from playwright.sync_api import expect

import layerglass
from layerglass.viewer.access import Access
from layerglass.viewer.app import create_app
from layerglass.viewer.workspace import Workspace


def write_run(folder, config=None, **curves):
    with layerglass.Run(folder, config) as run:
        for tag, values in curves.items():
            for step, value in enumerate(values, 1):
                run.log({tag: value}, step)
    return folder


def visit(page, viewer, place=""):
    page.goto(f"{viewer.url}#page=runs&{place}")
    ready(page, "runs")
    expect(page.get_by_text("Reading logs")).to_have_count(0)  # The page is ready with its first few runs.


def chart(page, title):
    found = page.get_by_role("figure", name=title, exact=True)
    found.scroll_into_view_if_needed()
    expect(found).to_have_attribute("aria-busy", "false")
    return found


def settles(page, read, expected):
    """`expect`, for what no locator shows, such as the pixels of a canvas."""
    deadline = time.monotonic() + 20
    while (found := read()) != expected:
        assert time.monotonic() < deadline, (found, expected)
        page.wait_for_timeout(50)


def span(figure):
    return [float(end) for end in (figure.get_attribute("data-span") or "").split()]


def drag(page, element, start, end):
    """Between two places, each given as shares of the element's width and height."""
    box = element.bounding_box()
    for (across, down), action in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"], steps=2)
        action()


def names(page):
    return page.locator(".run-table td.name")


class Api:
    """The routes, without a browser."""

    def __init__(self, *paths):
        self.client = create_app(Workspace(paths), Access(None)).test_client()

    def get(self, route, **query):
        return self.client.get(f"/api/runs/{route}", query_string=query)

    def post(self, route, **body):
        return self.client.post(f"/api/runs/{route}", json=body)

    def listing(self, until=lambda listing: True):
        deadline = time.monotonic() + 30
        while True:
            listing = self.get("list").json
            listing["rows"] = {row["name"]: row for row in listing["rows"] if row["name"] in listing["names"]}
            if not listing["unread"] and until(listing):
                return listing
            assert time.monotonic() < deadline, listing
            time.sleep(0.05)

    def rows(self, until=lambda rows: True):
        return self.listing(lambda listing: until(listing["rows"]))["rows"]
