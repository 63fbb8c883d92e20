import numpy as np
import pytest
from browser import ready
from playwright.sync_api import expect

import layerglass
from layerglass.training import CheckpointListener

pytestmark = pytest.mark.slow


def test_the_dashboard_follows_a_bucket_through_an_outage(server, page, serve, tmp_path):
    weights, listeners = {"w": np.ones(3)}, [layerglass.training.UIListener(), CheckpointListener(every_steps=1)]
    with layerglass.watch(weights, None, tmp_path / "a", listeners) as training:
        for loss in (3.0, 2.0):
            weights["w"] = 2 * weights["w"]
            training.step(loss)
    url = server.upload(tmp_path, "dashboard")
    page.goto(serve(url).url)
    ready(page, "runs")
    page.get_by_role("link", name="a", exact=True).click()
    page.get_by_label("Add a tag").fill("remote")
    page.keyboard.press("Enter")
    expect(page.locator(".run-tag")).to_have_text("remote")
    page.get_by_role("link", name="Checkpoints").click()
    for step in (1, 2):
        page.get_by_label(f"step {step}").check()
    expect(page.get_by_role("cell", name="100%")).to_be_visible()
    page.get_by_role("link", name="All runs").click()
    server.stop()
    try:
        expect(page.get_by_role("alert")).to_contain_text("s3://runs", timeout=60_000)
        expect(page.locator("td.name")).to_have_text(["a"])
    finally:
        server.start()
    with layerglass.Run(tmp_path / "a") as run:
        run.log({"loss": 0.125}, 3)
    server.upload(tmp_path, "dashboard")
    expect(page.get_by_role("cell", name="0.125")).to_be_visible(timeout=60_000)
    expect(page.get_by_role("alert")).to_have_count(0)
    with layerglass.Run(tmp_path / "a", {"lr": 0.5}) as run:
        run.log({"loss": 0.75}, 1)
    server.upload(tmp_path, "dashboard")
    page.get_by_role("button", name="1 earlier attempt").click(timeout=60_000)
    for name, loss in (("a", "0.75"), ("a@1", "0.125")):
        row = page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))
        expect(row.get_by_role("cell", name=loss)).to_be_visible()
