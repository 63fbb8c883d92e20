import re
import subprocess
import sys

import numpy as np
from dashboards import chart, names, visit, write_run
from playwright.sync_api import expect
from torch.utils.tensorboard import SummaryWriter

import layerglass

TRAINING = """
import sys, time, torch, layerglass
from layerglass.training import UIListener
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.0002)
with layerglass.watch(model, optimizer, sys.argv[1], [UIListener(histograms=5)]) as training:
    for step in range(6000):
        x = torch.randn(64, 4) * (float("nan") if (training.run.folder / "spoil").exists() else 1)
        loss = (model(x) - x.sum(1, True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        training.step(loss)
        time.sleep(0.05)
"""


def test_three_clicks_lead_from_the_sweep_to_the_cause(page, serve, sweep):
    page.goto(serve(sweep).url)
    expect(page.locator("tr:has(a.chip) td.name")).to_have_text(["trial-6"])
    page.get_by_role("link", name="Divergence").click()
    apart = page.get_by_role("region", name="What sets this run apart")
    expect(apart.locator("tbody td")).to_have_text(["lr", "1", "0.001 – 0.03"])
    apart.get_by_role("link", name="Compare with trial-7").click()
    differences = page.get_by_role("region", name="What differs").locator("tbody tr")
    expect(differences.filter(has_text="config.")).to_have_text(["config.lr0.011"])
    expect(page.get_by_role("region", name="Where they split")).to_contain_text("splits at step 1")


def test_the_list_is_searched_filtered_and_sorted(page, serve, sweep):
    visit(page, serve(sweep))
    headings = page.locator("thead th.figure > button:last-child")
    expect(headings).to_have_text(["loss", "val/loss", "val/accuracy", "lr", "channels", "batch_size", "noise", "Step"])
    searches = {
        "lr <= 3e-3 channels=16": "24",
        "findings=divergence": "6",
        "dead": "6",
        "name=*-1": "1",
        "noise!=0.2": "145",
    }
    for text, numbers in searches.items():
        page.get_by_label("Search runs").fill(text)
        expect(names(page)).to_have_text([f"trial-{number}" for number in numbers])
    page.get_by_label("Search runs").fill("rl<1")
    expect(page.get_by_text("No run has a setting or a metric named “rl”")).to_be_visible()
    page.get_by_role("button", name="Show all runs").click()
    page.get_by_role("button", name="lr", exact=True).click()
    expect(names(page).last).to_have_text("trial-6")
    page.get_by_role("button", name="lr", exact=True).click()
    expect(names(page).first).to_have_text("trial-6")
    page.get_by_role("button", name="With findings").click()
    expect(names(page)).to_have_text(["trial-6"])
    page.get_by_role("button", name="Columns").click()
    page.get_by_label("gradient_norm").check()
    page.get_by_label("noise").uncheck()
    expect(headings.filter(has_text="noise")).to_have_count(0)
    page.reload()
    expect(headings.filter(has_text="gradient_norm")).to_be_visible()
    expect(headings.filter(has_text="noise")).to_have_count(0)
    chart(page, "gradient_norm")


def test_a_run_that_is_training_is_followed_without_a_reload(page, serve, tmp_path):
    visit(page, serve(tmp_path))
    expect(page.get_by_text("No runs here yet")).to_be_visible()
    with subprocess.Popen([sys.executable, "-c", TRAINING, tmp_path / "live"], stderr=subprocess.DEVNULL) as training:
        try:
            expect(page.locator(".run-status")).to_have_text("Running", timeout=90_000)
            page.get_by_role("link", name="Compare").first.click()
            loss = chart(page, "loss")
            expect(loss).not_to_have_attribute("data-span", loss.get_attribute("data-span"))
            page.get_by_role("link", name="Lineage").click()
            last = page.locator("td.figure").first
            expect(last).not_to_have_text(last.inner_text())
            page.get_by_role("table").get_by_role("link", name="live").click()
            page.get_by_role("link", name="Graph", exact=True).click()
            expect(page.locator(".legend select")).to_have_value("given")
            step = page.locator("output")
            expect(step).not_to_have_text(step.inner_text())
            page.get_by_role("link", name="Histograms").click()
            ridges = chart(page, "parameters/weight").locator(".ridge")
            expect(ridges.nth(min(ridges.count(), 15))).to_be_attached()
            page.get_by_role("link", name="Plots").click()
            loss = chart(page, "loss")
            expect(loss).not_to_have_attribute("data-span", loss.get_attribute("data-span"))
            page.get_by_role("link", name="Findings").click()
            (tmp_path / "live/spoil").touch()
            finding = page.get_by_role("region", name="NaN or Inf")
            expect(finding).to_contain_text("batch.safetensors")
        finally:
            training.kill()
    expect(page.locator(".run-status")).to_have_text("Killed")


def test_a_growing_tensorboard_log_is_followed(page, serve, tmp_path):
    with SummaryWriter(tmp_path / "a") as writer:
        for step in range(3):
            writer.add_scalar("loss", 3 - step, step)
        writer.flush()
        visit(page, serve(tmp_path))
        expect(chart(page, "loss")).to_have_attribute("data-span", "0 2")
        writer.add_scalar("loss", 0.25, 10)
    expect(page.get_by_role("cell", name="0.25")).to_be_visible()
    expect(chart(page, "loss")).to_have_attribute("data-span", "0 10")


def test_the_rows_stay_when_the_server_goes(page, serve, tmp_path):
    viewer = serve(write_run(tmp_path / "a", loss=[1, 2]).parent)
    visit(page, viewer)
    chart(page, "loss")
    page.expected_errors.append("ERR_")
    viewer.stop()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(names(page)).to_have_text(["a"])


def test_names_stay_text_and_odd_numbers_are_drawn(page, serve, tmp_path):
    name, tag = "<img src=x onerror=alert(1)>, 50% & #1 é", "<b>constructor</b>"
    curves = {tag: [1, 2], "__proto__": [0, 0], "huge": [1.7e308, -1.7e308], "tiny": [5e-324, 1e-320], "one": [3]}
    write_run(tmp_path / name, {"toString": "<i>x</i>"}, loss=[np.nan, np.inf, -np.inf], close=[1, 1 + 2e-16], **curves)
    write_run(tmp_path / "plain", {"toString": 2**63 + 1}, loss=[1])
    visit(page, serve(tmp_path))
    page.get_by_label("Choose all").check()
    page.get_by_role("link", name="Compare 2").last.click()
    for scale in ("linear", "log"):
        for title in ("loss", "close", *curves):
            expect(chart(page, title).locator("canvas").first, f"{title}, {scale}").to_be_visible()
        page.get_by_role("button", name="Log scale").click()
    expect(page.get_by_role("cell", name="<i>x</i>")).to_be_visible()
    expect(page.get_by_role("cell", name=str(2**63 + 1))).to_be_visible()
    page.get_by_role("link", name="Lineage").click()
    page.get_by_role("table").get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    expect(page.locator("main img")).to_have_count(0)


def test_a_runs_own_name_is_no_lead_though_some_runs_have_none(page, serve, tmp_path):
    for name, rate, last in (("a", 0.1, 1), ("b", 0.1, 1), ("bad", 9, np.nan)):
        write_run(tmp_path / name, {"name": name, "lr": rate}, loss=[2, last])
    write_run(tmp_path / "unnamed", {"lr": 0.1}, loss=[2, 1])
    visit(page, serve(tmp_path), "run=bad")
    expect(page.get_by_role("region", name="What sets this run apart").locator("tbody td")).to_have_text(
        ["lr", "9", "0.1"]
    )


def test_a_config_that_was_not_logged_is_no_lead(page, serve, tmp_path):
    for name, config, size, last in (("a", {"lr": 0.1}, 8, 1), ("b", {"lr": 0.2}, 8, 1), ("bad", None, 64, np.nan)):
        with layerglass.Run(tmp_path / name, config) as run:
            run.describe(batch_size=size)
            run.log({"loss": last}, 1)
    visit(page, serve(tmp_path), "run=bad")
    expect(page.get_by_role("region", name="What sets this run apart").locator("tbody td")).to_have_text(
        ["batch_size", "64", "8"]
    )


def test_the_page_speaks_chinese(page, serve, sweep):
    visit(page, serve(sweep))
    page.get_by_role("button", name="中文").click()
    page.get_by_role("link", name="发散").click()
    expect(page.get_by_role("region", name="发散")).to_contain_text("降低学习率")
    for finding in page.locator(".run-finding-text > p:not([class])").all_inner_texts():
        assert not re.search(r"[a-z]+ [a-z]+ ", finding), finding
    expect(page.get_by_role("region", name="发散")).to_contain_text("且没有回落。")
