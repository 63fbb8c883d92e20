"""The best value, tags, colours, shared charts, differences, weights and profiles."""

import re

import numpy as np
from dashboards import chart, names, settles, visit, write_run
from playwright.sync_api import expect

import layerglass
from layerglass.training import CheckpointListener, ProfileListener, UIListener
from layerglass.viewer.dashboard.notes import read_notes

_CUT = """(selector) => [...document.querySelectorAll(selector)]
    .filter((part) => {
        const { left, right } = part.getBoundingClientRect();
        const room = (part.closest(".run-differences td, section") ?? document.body).getBoundingClientRect();
        const isBroken = /^[-.\\de]+$/.test(part.textContent) && part.getClientRects().length > 1;
        return isBroken || left < room.left - 1 || right > Math.min(room.right, innerWidth) + 1;
    })
    .map((part) => part.textContent)"""


def test_the_best_is_marked_only_where_the_direction_is_sure_or_chosen(page, serve, tmp_path):
    lower = ["val/mape", "fid_score", "dice_loss", "top1_error", "loss/auto"]
    higher = ["val/acc_top5", "mAP@0.5", "macro_f1", "rollout/reward_mean"]
    unsure = ["score", "loss_scale", "grad_accum", "neg_mse", "reward_std", "d_loss", "loss/ssim", "attention_map"]
    for name, value in (("low", 1), ("high", 2)):
        write_run(tmp_path / name, **{tag: [value] for tag in (*lower, *higher, *unsure)})
    visit(page, serve(tmp_path))
    page.get_by_role("button", name="Charts").click()
    page.get_by_role("button", name="Columns").click()
    page.locator(".runs-menu").evaluate("""async (menu) => {
        for (const box of menu.querySelectorAll("[type=checkbox]:not(:checked)")) await box.click();
    }""")
    page.keyboard.press("Escape")

    def marked():
        return page.locator("td.best").evaluate_all("""(cells) => Object.fromEntries(cells.map((cell) =>
            [cell.closest("table").rows[0].cells[cell.cellIndex].lastChild.textContent, cell.textContent]))""")

    sure = dict.fromkeys(lower, "1") | dict.fromkeys(higher, "2")
    settles(page, marked, sure)
    for label in ("score: It is not known", "score: The lowest"):
        with page.expect_response(lambda response: "preferences" in response.url):
            page.get_by_label(re.compile(f"^{label}")).click()
    page.reload()
    settles(page, marked, sure | {"score": "2"})


def test_a_typed_tag_is_kept_however_the_field_is_left(page, serve, tmp_path):
    run = write_run(tmp_path / "a", loss=[2, 1])
    visit(page, serve(tmp_path), "view=lineage")
    ways = {"blur": page.get_by_label("Note", exact=True).click, "escape": lambda: page.keyboard.press("Escape")}
    page.get_by_role("button", name="Edit the tags").click()
    for tag, leave in ways.items():
        page.get_by_label("Add a tag").fill(tag)
        leave()
        settles(page, lambda: read_notes(run)["tags"][-1:], [tag])
    for tag, leave in (("back", page.go_back), ("reload", page.reload)):
        names(page).get_by_role("link").click()
        page.get_by_label("Add a tag").fill(tag)
        leave()
        settles(page, lambda: read_notes(run)["tags"][-1:], [tag])


def test_a_setting_is_found_wherever_each_run_keeps_it(page, serve, tmp_path):
    for name, config in (("named", {"optimizer": "sgd"}), ("capital", {"Optimizer": "adamw"}), ("recorded", {})):
        with layerglass.Run(tmp_path / name, config) as run:
            run.describe(**{} if config else {"optimizer": "AdamW"})
            run.log({"loss": 1}, 1)
    visit(page, serve(tmp_path))
    expect(page.get_by_role("row", name="recorded")).to_contain_text("AdamW")
    for text, found in (("optimizer=adamw", ["capital", "recorded"]), ("optimizer!=adamw", ["named"])):
        page.get_by_label("Search runs").fill(text)
        expect(names(page)).to_have_text(found)


def test_runs_keep_their_colours_and_those_drawn_together_differ(page, serve, tmp_path):
    for at in range(22):
        write_run(tmp_path / f"r{at:02}", loss=[at])
    viewer = serve(tmp_path)

    def colours(selector=".run-table .run-name"):
        read = "(names) => Object.fromEntries(names.map((name) => [name.title, name.firstChild.style.background]))"
        return page.locator(selector).evaluate_all(read)

    visit(page, viewer)
    expect(names(page)).to_have_count(22)
    before = colours()
    assert len(set(before.values())) == 20
    write_run(tmp_path / "a-new-one", loss=[1])
    expect(names(page)).to_have_count(23)
    live = colours()
    page.reload()
    settles(page, colours, live)
    assert live.items() >= before.items()
    visit(page, viewer, "view=compare&runs=r00,r01,r20,r21")
    expect(page.locator(".run-differences th .run-name")).to_have_count(4)
    assert len(set(colours(".run-differences th .run-name").values())) == 4


def test_the_names_of_one_loss_share_a_chart_and_any_others_can(page, serve, tmp_path):
    write_run(tmp_path / "a", loss=[3, 2], **{"val/loss": [3, 3]}, accuracy=[0, 1])
    write_run(tmp_path / "b", **{"train/loss": [2, 0.5], "eval/loss": [2, 2]})
    write_run(tmp_path / "c", **{"loss/auto": [4, 1]})
    visit(page, serve(tmp_path))
    chart(page, "loss · loss/auto · train/loss")
    chart(page, "accuracy")
    expect(page.locator("td.best")).to_have_text(["0.5", "2"])
    page.get_by_role("link", name="Compare").first.click()
    expect(page.locator(".chart h3")).to_have_text(
        ["loss · loss/auto · train/loss", "accuracy", "val/loss · eval/loss"]
    )
    expect(page.locator("figcaption").first.locator("span")).to_have_text(
        ["a · loss", "b · train/loss", "c · loss/auto"]
    )
    page.get_by_label("Find a tag").fill("auto | acc")
    page.get_by_role("button", name="In one chart").click()
    page.reload()
    expect(page.locator("figcaption span")).to_have_text(["a · accuracy", "c · loss/auto"])
    page.get_by_role("link", name="a", exact=True).first.click()
    page.get_by_role("link", name="Plots").click()
    page.get_by_label("Find a tag").fill("val|acc")
    page.get_by_role("button", name="In one chart").click()
    expect(page.locator("figcaption span")).to_have_text(["val/loss", "accuracy"])


def test_no_figure_of_a_comparison_is_cut_at_any_width(page, serve, tmp_path):
    for at in range(9):
        config = {"lr": (at + 1) / 3e4, "optimizer.weight_decay_of_embeddings": 0.1 + at * 1e-9}
        write_run(tmp_path / f"a-long-name-of-a-run-{at}", config, loss=[2, 1 + at / 3e4])
    viewer, parts = serve(tmp_path), ".run-differences td > :last-child, .run-splits td, .chart, .runs-segments"
    for tab, search in (
        ("charts", "lr<7e-5"),
        ("charts", "lr<1.4e-4"),
        ("differences", "lr<7e-5"),
        ("differences", ""),
    ):
        visit(page, viewer, f"view=compare&tab={tab}&search={search}")
        expect(page.locator(".run-differences td > :last-child")).to_contain_text(["3.33333e-5", "0.100000001"])
        for width in (1280, 900, 390):
            page.set_viewport_size({"width": width, "height": 800})
            settles(page, lambda: page.evaluate(_CUT, parts), [])
        assert page.locator(".run-differences").bounding_box()["width"] > 340


def test_weights_come_before_statistics_and_the_slowest_layer_comes_first(page, serve, tmp_path):
    import torch

    layers = [torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8), torch.nn.Sequential(torch.nn.Linear(8, 8))]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    listeners = [UIListener(), CheckpointListener(every_steps=3), ProfileListener(after=1, steps=3)]
    with layerglass.watch(model, optimizer, tmp_path / "a", listeners) as training:
        for _ in range(6):
            loss = model(5 * torch.randn(64, 8) + 3).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            training.step(loss)
    visit(page, serve(tmp_path), "run=a&tab=checkpoints")
    for step in (3, 6):
        page.get_by_label(f"step {step}").check()
    page.get_by_role("button", name="Largest change").click()
    page.reload()
    tensors = page.get_by_role("region", name="Layer by layer").locator("tbody td:first-child")
    expect(tensors).to_have_text([re.compile("(weight|bias) *$")] * 6 + [re.compile("statistic$")] * 3)

    page.get_by_role("link", name="Profile").click()
    page.get_by_role("button", name="Slowest layers").click()
    page.reload()
    layers = page.locator("tbody td:first-child")
    slowest = sorted(layerglass.read_run(tmp_path / "a").profile().modules, key=lambda row: -row.self_seconds)
    expect(layers).to_contain_text([f"{row.module or '(model)'} {row.type}" for row in slowest if row.self_seconds])
    page.get_by_role("button", name="Module", exact=True).dblclick()
    expect(layers.filter(has_text="Linear")).to_have_text(["2.0 Linear", "1 Linear"])
    page.get_by_role("button", name="Modules").click()
    expect(layers).to_contain_text(["(model)", "2 Sequential", "1 Linear", "0 BatchNorm1d"])
    page.get_by_role("button", name="Operators").click()
    page.get_by_role("button", name="Calls").click()
    expect(page.get_by_role("columnheader", name="Calls")).to_have_attribute("aria-sort", "descending")
    calls = [float(text) for text in page.locator("tbody td:last-child").all_inner_texts()]
    assert (np.diff(calls) <= 0).all() and calls[0] > calls[-1]


def test_shortcuts_work_while_a_picker_has_the_focus(page, serve, sweep):
    viewer = serve(sweep)
    for place, picker in (("view=lineage", "select"), ("run=trial-1&tab=graph", "[type=range]")):
        visit(page, viewer, place)
        page.locator(picker).first.press("?")
        expect(page.get_by_role("dialog", name="Help")).to_be_visible()
        page.keyboard.press("Escape")
    step = page.locator("output").inner_text()
    page.get_by_role("slider").press("ArrowLeft")
    expect(page.locator("output")).not_to_have_text(step)
