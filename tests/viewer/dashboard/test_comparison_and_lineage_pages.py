import numpy as np
from dashboards import chart, drag, names, visit, write_run
from playwright.sync_api import expect

import layerglass
from layerglass.training import CheckpointListener


def test_the_step_at_which_runs_part(page, serve, tmp_path):
    curve = np.linspace(2, 1, 100)
    write_run(tmp_path / "a", {"clip": 1, "lr": 0.1}, loss=curve)
    write_run(tmp_path / "b", {"clip": None, "lr": 0.1}, loss=np.where(np.arange(1, 101) >= 37, curve * 1.01, curve))
    write_run(tmp_path / "c", {"clip": 1, "lr": 0.1}, loss=curve[:50])
    write_run(tmp_path / "d", {"clip": 1, "lr": 0.1}, reward=curve)
    visit(page, serve(tmp_path), "view=compare&tab=differences")
    splits = page.locator(".run-splits tbody th")
    expect(splits).to_contain_text(["b splits at step 37", "c agrees at every shared step", "d shares no step"])
    expect(page.locator(".run-capture summary")).to_have_text(["Find out why b splits"])
    expect(page.locator(".run-capture code")).to_contain_text("layerglass capture -o after --start 34 --steps 4 -- ")
    expect(page.get_by_role("rowheader", name="config.")).to_have_text(["config.clip"])
    page.get_by_role("button", name="Set baseline").first.click()
    expect(splits).to_contain_text(["a splits at step 37", "c splits at step 37", "d shares no step"])
    page.get_by_role("checkbox", name="c", exact=True).uncheck()
    page.get_by_role("button", name="Charts").click()
    expect(chart(page, "loss").locator("figcaption span")).to_have_text(["b", "a"])
    page.reload()
    expect(chart(page, "loss").locator("figcaption span")).to_have_text(["b", "a"])


def test_layers_and_checkpoints_of_two_runs_are_compared(page, serve, sweep):
    visit(page, serve(sweep))
    for name in ("trial-1", "trial-4"):
        page.get_by_label(f"Choose {name}").check()
    page.get_by_role("link", name="Compare 2").last.click()
    page.get_by_label("Find a tag").fill("update_ratio/head.w")
    expect(chart(page, "update_ratio/head.weight").locator("figcaption span")).to_have_text(["trial-1", "trial-4"])
    page.get_by_role("button", name="Checkpoints").click()
    expect(page.get_by_role("row", name="head.weight")).to_contain_text("10 × 144 → 10 × 288another shape")
    page.get_by_role("group", name="Second").get_by_role("combobox").first.select_option("trial-1")
    expect(page.get_by_text("0 of 6 tensors differ")).to_be_visible()
    page.get_by_role("group", name="First").get_by_label("Checkpoints").select_option(label="step 45")
    expect(page.get_by_text("6 of 6 tensors differ")).to_be_visible()


def test_brushes_narrow_the_table_and_the_pipelines(page, serve, sweep):
    visit(page, serve(sweep), "view=lineage")
    expect(names(page)).to_have_count(8)
    drag(page, page.locator('[data-column="config.channels"] .grip'), (0.5, 0.01), (0.5, 0.4))
    expect(names(page)).to_have_text(["trial-2", "trial-4", "trial-6", "trial-7"])
    drag(page, page.locator('[data-column="config.lr"] .grip'), (0.5, 0.99), (0.5, 0.7))
    expect(names(page)).to_have_text(["trial-2", "trial-4"])
    page.get_by_role("button", name="Data pipelines").click()
    expect(page.locator(".stage.lone strong")).to_have_text(["AddNoise"])
    expect(page.locator(".stage mark")).to_have_text(["48", "32"])
    page.get_by_role("button", name="Table").click()
    page.get_by_role("button", name="Clear ranges").click()
    expect(names(page)).to_have_count(8)


def test_the_setting_that_matters_comes_first(page, serve, tmp_path):
    random = np.random.default_rng(0)
    for trial in range(24):
        config = {"dropout": random.random(), "lr": 10 ** random.uniform(-5, -1), "norm": ["batch", "layer"][trial % 2]}
        loss = np.nan if trial == 0 else -np.log10(config["lr"]) + 0.1 * random.random()
        write_run(tmp_path / f"t{trial}", config, loss=[loss], accuracy=[trial % 2 + 0.1 * random.random()])
    visit(page, serve(tmp_path), "view=lineage")
    matters = page.get_by_role("region", name="What matters")
    expect(matters.get_by_role("button").first).to_contain_text("lr higher lowers it")
    expect(matters.get_by_role("button").first).to_contain_text("likely")
    expect(matters).to_contain_text("1 with NaN is left out")
    page.get_by_label("Metric").first.select_option(label="accuracy")
    expect(page.get_by_role("region", name="accuracy against norm").locator("circle")).to_have_count(24)


def test_who_resumed_from_whom_is_known_after_the_folder_has_moved(page, serve, tmp_path):
    for name, resume in (("base", False), ("tuned", "base"), ("longer", "tuned"), ("other", "base"), ("base", True)):
        start = resume if isinstance(resume, bool) else tmp_path / "before" / resume
        weights, listeners = {"w": np.zeros(2)}, [layerglass.training.UIListener(), CheckpointListener(every_steps=1)]
        with layerglass.watch(weights, None, tmp_path / "before" / name, listeners, resume=start) as training:
            training.step(1.0)
    visit(page, serve((tmp_path / "before").rename(tmp_path / "after")), "view=lineage&tab=family")
    expect(page.locator(".run-family > li > div .run-name")).to_have_text(["base"])
    expect(page.locator(".run-family > li > ul > li > div .run-name")).to_have_text(["other", "tuned"])
    expect(page.locator(".run-family ul ul div")).to_contain_text(["from step 2longer"])
    with layerglass.Run(tmp_path / "after/base", {"lr": 0.5}) as run:
        run.log({"loss": 9.0}, 1)
    page.get_by_label("Search runs").fill("tuned")
    expect(page.locator(".run-family > li > div .run-name")).to_have_text(["base@1"])


def test_a_tag_is_kept_and_searched(page, serve, sweep):
    visit(page, serve(sweep), "view=lineage")
    page.get_by_role("button", name="Edit the tags and note of trial-4").click()
    page.get_by_label("Add a tag").fill("for the paper, 最好")
    page.keyboard.press("Enter")
    page.get_by_label("Remove the tag 最好").click()
    expect(page.get_by_role("dialog").locator(".run-tag")).to_have_text(["for the paper"])
    visit(page, serve(sweep))
    page.get_by_role("button", name="for the paper").click()
    expect(names(page)).to_have_text(["trial-4"])
