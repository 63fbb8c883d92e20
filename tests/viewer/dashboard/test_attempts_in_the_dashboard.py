"""A folder's attempts can be seen and compared, and none shows another's values."""

import re
import subprocess
import sys
import tracemalloc

import numpy as np
from dashboards import Api, chart, names, settles, span, visit, write_run
from playwright.sync_api import expect

import layerglass
from layerglass.training import read_runs
from layerglass.viewer.dashboard import folder_rows

SCRIPT = """
import sys, torch, layerglass
from layerglass.training import CheckpointListener, ProfileListener, UIListener

folder, lr, steps = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
is_first = steps == 40
torch.manual_seed(0)
model, x = torch.nn.Linear(4, 1), torch.randn(32, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=lr)
saving = CheckpointListener(f"{folder}/saved-{lr}", every_steps=20 if is_first else 9)
listeners = [UIListener(), saving] + [ProfileListener()] * is_first
with layerglass.watch(model, optimizer, folder, listeners, config={"lr": lr}) as training:
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        training.step(loss)
    training.run.log_text("sample", f"trained at {lr}", steps)
    if is_first:
        training.run.log({"accuracy": 0.875}, steps)
        raise KeyboardInterrupt
"""


def train(folder, lr, steps):
    return subprocess.run([sys.executable, "-c", SCRIPT, folder, str(lr), str(steps)], capture_output=True, check=False)


def attempt(folder, lr, losses):
    with layerglass.Run(folder, {"lr": lr}) as run:
        for step, loss in enumerate(losses, 1):
            run.log({"loss": loss}, step)
        run.log_text("sample", f"trained at {lr}", 1)
        run.log_image("picture", np.zeros((len(losses), len(losses), 3), np.uint8), 1)


def values(api, run):
    return [each["ys"] for each in api.post("curves", lines=[{"run": run, "tag": "loss"}]).json[0]]


def tab(page, name):
    page.locator(".runs-head").get_by_role("link", name=re.compile(f"^{name}")).click()


def test_a_script_that_is_stopped_and_run_again_leaves_two_attempts_to_compare(page, new_page, serve, tmp_path):
    assert b"KeyboardInterrupt" in train(tmp_path / "a", 0.05, 40).stderr
    viewer, table = serve(tmp_path), new_page()
    visit(table, viewer)
    visit(page, viewer, "run=a")
    config, last = (page.get_by_role("region", name=name) for name in ("Config", "Last values"))
    expect(config).to_contain_text("0.05")
    assert train(tmp_path / "a", 0.02, 10).returncode == 0

    # Neither window is loaded again.
    expect(config).to_contain_text("0.02")
    expect(page.locator(".run-title")).to_contain_text("Finished")
    expect(last).not_to_contain_text("accuracy")
    assert span(chart(page, "loss"))[1] == 10
    expect(page.get_by_role("link", name="Profile")).to_have_class("vacant")
    tab(page, "Checkpoints")
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(["9"])
    page.get_by_label("Attempt", exact=True).select_option("a@1")
    expect(page.locator("tbody td:nth-child(2)")).to_have_text(["40", "20"])
    expect(page.locator(".run-title")).to_contain_text("Killed")
    expect(page.get_by_role("link", name="Profile")).not_to_have_class("vacant")
    tab(page, "Text")
    expect(page.locator(".run-text")).to_have_text("trained at 0.05")
    tab(page, "Findings")
    expect(config).to_contain_text("0.05")
    expect(last).to_contain_text("0.875")
    assert span(chart(page, "loss"))[1] == 40

    page.get_by_role("link", name="Compare attempts").click()
    expect(page.get_by_role("row", name=re.compile("^config.lr")).get_by_role("cell")).to_have_text(["0.05", "0.02"])
    expect(chart(page, "loss").locator("figcaption span")).to_have_text(["a@1", "a"])

    table.bring_to_front()
    expect(names(table)).to_have_text(["a1 earlier attempt"])
    settles(table, lambda: span(chart(table, "loss"))[1], 10)
    table.get_by_role("button", name="1 earlier attempt").click()
    expect(names(table).get_by_role("link")).to_have_text(["a", "a@1"])
    settles(table, lambda: span(chart(table, "loss"))[1], 40)


def test_an_open_tab_drops_the_text_and_the_image_of_the_attempt_that_lost_the_name(page, new_page, serve, tmp_path):
    attempt(tmp_path / "a", 0.1, [3, 2])
    viewer, other = serve(tmp_path), new_page()
    visit(page, viewer, "run=a&tab=text")
    visit(other, viewer, "run=a&tab=images")
    expect(page.locator(".run-text")).to_have_text("trained at 0.1")
    expect(other.get_by_text("2 × 2")).to_be_visible()
    attempt(tmp_path / "a", 0.2, [9, 8, 7])
    expect(page.locator(".run-text")).to_have_text("trained at 0.2")
    expect(other.get_by_text("3 × 3")).to_be_visible()


def test_a_search_finds_an_attempt_that_is_folded_away(page, serve, tmp_path):
    for lr in (0.1, 0.2, 0.3):
        attempt(tmp_path / "a", lr, [lr])
    visit(page, serve(tmp_path))
    page.get_by_label("Search runs").fill("lr=0.2")
    expect(names(page)).to_have_text(["a@2"])


def test_an_id_stays_with_its_attempt_when_the_name_passes_on(tmp_path):
    attempt(tmp_path / "a", 0.1, [3, 2])
    api = Api(tmp_path)
    first = api.rows()["a"]
    attempt(tmp_path / "a", 0.2, [9])
    rows = api.rows(until=lambda rows: len(rows) == 2)
    assert (rows["a@1"]["id"], rows["a@1"]["config"]) == (first["id"], {"lr": 0.1})
    assert [values(api, run) for run in (first["id"], "a@1", "a")] == [[[3, 2]], [[3, 2]], [[9]]]
    assert api.post("points", lines=[{"run": first["id"], "tag": "loss"}]).text.splitlines()[1].startswith("a@1,")


def test_the_list_names_attempts_as_read_runs_does_from_the_logs_and_from_the_cache(tmp_path):
    for lr in (0.1, 0.2, 0.3):
        attempt(tmp_path / "a", lr, [lr])
    expected = [(run.name, run.config) for run in read_runs(tmp_path)]
    for _ in ("from the logs", "from the cache"):
        api = Api(tmp_path)
        assert [(name, row["config"]) for name, row in api.rows().items()] == expected
        assert values(api, "a@2") == [[0.2]]


def test_a_growing_attempt_leaves_the_earlier_one_alone(tmp_path, monkeypatch):
    attempt(tmp_path / "a", 0.1, [3, 2])
    with layerglass.Run(tmp_path / "a", {"lr": 0.2}) as run:
        run.log({"loss": 9}, 1)
        run.flush()
        api = Api(tmp_path)
        before, read, original = api.rows(), [], folder_rows.summarize
        monkeypatch.setattr(folder_rows, "summarize", lambda log: read.append(log.name) or original(log))
        run.log({"loss": 8}, 2)
    after = api.rows(until=lambda rows: rows["a"]["status"] == "finished")
    assert (set(read), after["a@1"]["version"]) == ({"a"}, before["a@1"]["version"])


def test_a_folder_that_is_named_like_an_attempt_hides_none(tmp_path):
    for lr in (0.1, 0.2):
        attempt(tmp_path / "a", lr, [lr])
    api = Api(tmp_path)
    api.rows()
    write_run(tmp_path / "a@1", loss=[7])
    rows = api.rows(until=lambda rows: len(rows) == 3)
    assert {name: values(api, name) for name in rows} == {"a": [[0.2]], "a/@1": [[0.1]], "a@1": [[7]]}


def test_the_list_keeps_no_copy_of_the_curve_for_each_attempt(tmp_path):
    write_run(tmp_path, loss=[1.0] * 20_000)
    for start in range(20_000, 20_020):
        with layerglass.Run(tmp_path) as run:
            for step in (start, start + 1):
                run.log({"loss": 1.0}, step)
    folder_rows.FolderRows("a", tmp_path, lambda _: True).update()  # For what it imports.
    run = folder_rows.FolderRows("a", tmp_path, lambda _: True)
    tracemalloc.start()
    try:
        run.update()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(run.rows) == 21
    assert held < 6 * 20_000 * 32


def test_a_job_that_is_preempted_twenty_times_is_one_row_and_one_curve(page, serve, tmp_path):
    for start in range(1, 211, 10):
        run = layerglass.Run(tmp_path / "a", {"lr": 0.1})
        for step in range(start, start + 13):  # The last three are lost with each preemption.
            run.log({"loss": 1 / step}, step)
        run.close(KeyboardInterrupt() if start < 201 else None)
    api = Api(tmp_path)
    api.rows()
    assert values(api, "a") == [[1 / step for step in range(1, 214)]]
    visit(page, serve(tmp_path))
    expect(names(page)).to_have_text(["a20 earlier attempts"])
    assert span(chart(page, "loss")) == [1, 213]
    expect(page.get_by_role("button", name="Failed or killed")).to_have_count(0)
    page.get_by_role("link", name="Compare").first.click()
    expect(page.locator(".run-chooser li")).to_have_count(1)
    page.get_by_role("button", name="20 earlier attempts").click()
    expect(page.locator(".run-chooser li")).to_have_count(21)
