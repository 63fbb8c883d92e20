import json
import re

import pytest
from playwright.sync_api import expect
from requests_to import Client
from viewed_files import EXCHANGE, FAULTY, FFN, MLP, NORM, comparison, write_database, write_vis
from viewing import BLUE, CULPRIT, GREY, LIGHT_BLUE, SAMPLES, Screen, needs_samples

from layerglass.viewer.graphs import recordings, vis_document

BLOCK = "Module.blocks.0.Block.forward.0"


def test_a_comparison_opens_at_the_fault_with_both_sides_figures(show, tmp_path):
    document = comparison()
    document["NPU"]["node"][FAULTY]["data"]["Device Self Duration(us)"] = "12.5"
    screen = show(write_vis(tmp_path / "graphs" / "compare.vis", document))
    assert (screen.bordered(0), screen.bordered(1)) == ({FAULTY: BLUE}, {FAULTY: LIGHT_BLUE})
    assert screen.boxes()[FAULTY]["fill"] == CULPRIT
    suspect, golden = (document[side]["node"][FAULTY]["output_data"][f"{FAULTY}.output.0"] for side in ("NPU", "Bench"))
    row = screen.panel.locator(".tensor", has_text="output.0").get_by_role("row", name="Max")
    expect(row).to_have_text(f"Max{suspect['Max']}{golden['Max']}295%")
    for text in ("input.0", "/project/port.py, line 7", "/project/model.py", "Device Self Duration(us)12.5"):
        expect(screen.panel).to_contain_text(text)


def test_a_large_comparison_is_drawn_first_and_then_goes_to_its_fault(show, vis, page, monkeypatch):
    monkeypatch.setattr(recordings, "_QUICKLY_JUDGED", 0)
    with (
        page.expect_response(re.compile("patient=0")) as first,
        page.expect_response(re.compile("patient=1")) as second,
    ):
        screen = show(vis)
    assert first.value.json()["pending"] and "names" not in second.value.json()["trees"][0]
    expect(screen.selected()).to_have_text(FAULTY)
    assert screen.is_in_sight(FAULTY)


@pytest.mark.parametrize("with_tensors", [False, True])
def test_a_verdict_that_starts_before_a_large_file_is_read_still_uses_its_tensors(
    serve, tmp_path, monkeypatch, with_tensors
):
    monkeypatch.setattr(recordings, "_QUICKLY_JUDGED", 0)
    monkeypatch.setattr(vis_document, "_SLOWLY_JUDGED", 0)
    path = write_vis(tmp_path / "graphs" / "compare.vis", comparison(tensors=tmp_path / "dumps"))
    client = Client(serve(path, *[tmp_path / "dumps"] * with_tensors))
    [culprit] = client.get("graphs/sheet", file=path.name, patient=1)["report"]["culprits"]
    assert (culprit["node"], "statistics" not in culprit["explanation"]) == (FAULTY, with_tensors)


def test_a_right_click_opens_the_other_side_at_the_partner_and_selects_it(show, vis, page):
    screen = show(vis)
    for kind in ("frame", "group"):
        screen.double_click(BLOCK)
        assert screen.boxes(1)[BLOCK]["kind"] == kind
    screen.button("Open groups on both sides").click()
    screen.double_click(BLOCK)
    screen.click("Tensor.__mul__.0.forward")
    assert screen.bordered(1) == {BLOCK: LIGHT_BLUE}
    screen.click("Tensor.__mul__.0.forward", button="right")
    assert screen.bordered(1) == {"Tensor.__mul__.0.forward": BLUE}
    assert screen.bordered(0) == {"Tensor.__mul__.0.forward": LIGHT_BLUE}
    screen.click(FFN, button="right")
    expect(page.locator(".notice")).to_contain_text("no partner")
    screen.button("Show the golden too").click()
    expect(page.locator(".pane")).to_have_count(1)


def test_unmatched_nodes_are_grey_and_listed(show, vis):
    screen = show(vis)
    assert screen.boxes()[NORM]["fill"] == GREY
    screen.tab("Matches")
    screen.panel.locator(".section", has_text="Unmatched in the golden (12)").get_by_text(MLP, exact=True).click()
    assert screen.boxes(1)[MLP]["fill"] == GREY


def test_precision_bands_and_overflow_levels_filter_with_next_and_previous(show, tmp_path, page):
    document = comparison()
    for name, level in (("Functional.gelu.1.forward", "critical"), (EXCHANGE, "high"), (NORM, "medium")):
        document["NPU"]["node"][name]["data"]["overflow_level"] = level
    screen = show(write_vis(tmp_path / "graphs" / "compare.vis", document))
    screen.colour_by("Precision index")
    assert screen.boxes()[FAULTY]["fill"] == "#FF704D"
    screen.band("wrong ≥ 0.8").click()
    expect(screen.panel.locator(".entry-list b")).to_have_text([FAULTY])
    screen.colour_by("Overflow level")
    assert screen.boxes()["Module.blocks.1.mlp.MLP.forward.0"]["fill"] == "#4668b8"  # That of its worst member.
    screen.band("critical").click()
    screen.band("high").click()
    for key, name in (("n", "Functional.gelu.1.forward"), ("n", EXCHANGE), ("p", "Functional.gelu.1.forward")):
        page.keyboard.press(key)
        expect(screen.selected()).to_have_text(name)


def test_the_users_metric_bands_and_colours_are_remembered_by_the_next_viewer(show, vis, page):
    screen = show(vis, at="#colour=precision")
    screen.button("Bands and colours").click()
    page.get_by_role("dialog").get_by_label("Norm").check()
    page.get_by_label("From").last.fill("0.2")
    expect(screen.button("Apply")).to_be_disabled()
    page.get_by_label("From").last.fill("0.9")
    page.get_by_role("dialog").get_by_label("Colour", exact=True).last.fill("#123456")
    with (
        page.expect_response(lambda response: '"statistics"' in (response.request.post_data or "")),
        page.expect_response(lambda response: '"bands"' in (response.request.post_data or "")),
    ):
        screen.button("Apply").click()
    screen = show(vis, at="#colour=precision")
    expect(screen.band("0.2 – 0.9")).to_have_text("0.2 – 0.9 0")
    # The file gives it 0.5, but its norm is four times too large.
    screen.wait_until(lambda: screen.boxes()[EXCHANGE]["fill"] == "#123456")
    screen.button("Bands and colours").click()
    screen.button("Reset").click()
    screen.wait_until(lambda: screen.boxes()[EXCHANGE]["fill"] == "#FFDC7F")


@pytest.mark.parametrize("form", ["vis", "db"])
def test_steps_ranks_and_micro_steps_are_picked_and_exchanges_link_to_other_ranks(show, tmp_path, page, form):
    places = {(step, rank): comparison(2, FAULTY if step and rank else None) for step in (0, 1) for rank in (0, 1)}
    for (_, rank), document in places.items():
        peers = {"communications_type": "send_receive", "nodes_info": {str(1 - rank): ["0.5", EXCHANGE]}}
        document["NPU"]["node"][EXCHANGE]["matched_distributed"] = peers
    folder = tmp_path / "graphs"
    folder.mkdir(mode=0o755)
    if form == "db":
        screen = show(write_database(folder / "compare.vis.db", places))
    else:
        for (step, rank), document in places.items():
            write_vis(folder / f"compare_step{step}_rank{rank}_2026.vis", document)
        screen = show(folder)
        for axis in ("Step", "Rank"):
            page.get_by_role("combobox", name=axis, exact=True).select_option("1")
            expect(page.get_by_role("combobox", name=axis, exact=True)).to_have_value("1")
        expect(page.get_by_label("File", exact=True)).to_have_value("compare_step1_rank1_2026.vis")
    expect(screen.selected()).to_have_text(FAULTY)
    screen.click(EXCHANGE)
    screen.panel.locator(".section", has_text="Partners in other ranks").get_by_role("button").click()
    expect(screen.panel).to_contain_text("Rank 1" + EXCHANGE)
    expect(page.get_by_role("combobox", name="Rank")).to_have_value("0")
    assert screen.bordered() == {EXCHANGE: BLUE}
    page.get_by_label("Micro step").select_option("1")
    for side in (0, 1):
        assert "Module.blocks.0.Block.forward.1" in screen.boxes(side) and BLOCK not in screen.boxes(side)


def test_a_single_graph_and_one_with_loops_and_missing_nodes_are_drawn(show, tmp_path, page):
    graph = comparison()["NPU"]
    graph["node"][BLOCK]["subnodes"] += ["gone", BLOCK, "DefaultModel"]
    path = write_vis(tmp_path / "graphs" / "build.vis", graph)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"2.5", b"NaN", 1).replace(b"\n", b"\r\n"))
    assert FFN in show(path).boxes()
    expect(page.locator(".pane")).to_have_count(1)


@needs_samples
def test_every_sample_graph_opens_and_those_with_a_fault_name_it(serve):
    client = Client(serve(SAMPLES / "msprobe" / "graphs", SAMPLES / "msprobe" / "public"))
    files = client.post("files/trust", {"trusted": True})["files"]
    assert len(files) > 20
    for key in (file["key"] for file in files):
        sheet = client.get("graphs/sheet", file=key, patient=1)
        assert "trouble" not in sheet
        for side, tree in enumerate(sheet["trees"]):
            assert client.get("graphs/scene", file=key, side=side, open=".".join(map(str, tree["opened"])))["boxes"]
            assert "tensors" in client.get("graphs/details", file=key, side=side, entry=len(tree["names"]) - 1)
        if "_compare_stats" in key:
            assert sheet["report"]["culprits"][0]["module"] == "blocks.1.attn"


@needs_samples
def test_a_sample_in_tensor_mode_finds_its_tensors_in_the_folders_given(page, serve):
    graphs, dumps = (SAMPLES / "msprobe" / part for part in ("graphs/8.1.2_compare_tensor", "dumps/8.1.2_tensor_L0"))
    viewer = serve(graphs, dumps / "bench", dumps / "debug")
    Client(viewer).post("files/trust", {"trusted": True})
    screen = Screen(page, viewer.url)
    truth = json.loads((SAMPLES / "msprobe" / "truth.json").read_text())
    expect(page.get_by_role("region", name="Verdict")).to_contain_text("blocks.1.attn")
    screen.go_to(truth["precision_fault"]["first_bad_module"])
    screen.button("Show values").last.click()
    expect(screen.panel.locator(".worst tbody tr")).to_have_count(8)
