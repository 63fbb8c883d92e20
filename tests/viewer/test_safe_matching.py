"""Matches by hand do what the card says, can be taken back, and stay in their own step and rank."""

import json

import pytest
from playwright.sync_api import expect
from requests_to import Client
from test_matching_by_hand import by_hand, pick, press, stored
from viewed_files import FAULTY, FFN, LN, MLP, NORM, comparison, write_database, write_vis

from layerglass.formats.msprobe import matching

MUL = "Tensor.__mul__.0.forward"
GRADIENTS = "Module.head.Linear.parameters_grad"


@pytest.fixture(params=["vis", "db"])
def graph(request, vis):
    return vis if request.param == "vis" else write_database(vis.with_name("all.vis.db"), {(0, 0): comparison()})


def edit(client, action, path, **body):
    return client.post(f"graphs/{action}", {"children": False, **body}, file=path.name)


def test_the_offered_partner_follows_the_node_and_a_double_click_matches_once(show, vis):
    screen = show(vis)
    card = screen.panel.locator(".match-card dd")
    pick(screen, FFN)
    expect(card).to_have_text([FFN, MLP])
    expect(screen.panel.locator(".short-list [aria-current=true] small")).to_have_text(["MLP · unmatched"] * 2)
    screen.tab("Node")
    expect(screen.panel.locator(".other-partner")).to_contain_text(f"Compared with{MLP}Error accumulated")
    screen.go_to("Functional.gelu.0.forward")
    expect(screen.panel.locator(".other-partner .facts div", has_text="introduced")).to_have_text("Error introduced0")
    pick(screen, NORM)
    expect(card).to_have_text([NORM, LN])
    pick(screen, MLP)
    expect(card).to_have_text([NORM, MLP])
    pick(screen, NORM.replace("forward", "backward"), NORM)
    expect(card).to_have_text([NORM, LN])
    screen.button("Match").dblclick(delay=150)
    expect(screen.button("Unmatch")).to_be_enabled()
    expect(screen.panel).to_contain_text("4 unsaved")
    expect(screen.page.locator(".notice")).to_contain_text("Matched 4 pairs.")


def test_edits_are_undone_one_action_at_a_time_or_discarded(show, graph):
    screen = show(graph)
    for name, count in ((NORM, 4), (FFN, 12)):
        pick(screen, name)
        screen.button("Match").click()
        expect(screen.panel).to_contain_text(f"{count} unsaved")
    press(screen, "Undo", "Took back 8 changes.")
    expect(screen.panel).to_contain_text("4 unsaved")
    screen.button("Discard…").click()
    press(screen, "Discard all", "Took back 4 changes.")
    expect(screen.panel).to_contain_text("Unmatched in the suspect (12)")
    expect(screen.button("Save")).to_be_disabled()


def test_matching_a_pair_again_keeps_the_figures_that_only_msprobe_could_compute(serve, tmp_path):
    document = comparison(tensors=tmp_path / "dumps")
    document["NPU"]["node"][FAULTY]["output_data"][f"{FAULTY}.output.0"]["Cosine"] = "0.25"
    client = Client(serve(path := write_vis(tmp_path / "graphs" / "compare.vis", document)))
    edit(client, "unmatch", path, suspect=FAULTY)
    edit(client, "match", path, suspect=FAULTY, golden=FAULTY)
    edit(client, "match", path, suspect=NORM, golden=LN)
    assert edit(client, "save", path)["done"] == 2
    assert json.loads(path.read_text())["NPU"]["node"][FAULTY] == document["NPU"]["node"][FAULTY]


def test_the_files_of_one_comparison_share_their_unsaved_matches(show, page, tmp_path):
    files = [write_vis(tmp_path / "graphs" / f"compare_step0_rank{rank}_2026.vis") for rank in (0, 1)]
    screen = show(tmp_path / "graphs")
    pick(screen, NORM)
    press(screen, "Match", "Matched 4 pairs.")
    page.get_by_role("combobox", name="Rank", exact=True).select_option("1")
    expect(page.get_by_label("File", exact=True)).to_have_value(files[1].name)
    pick(screen, FFN)
    expect(screen.button("Step 0, rank 0: 4 unsaved")).to_be_visible()
    press(screen, "Match", "Matched 8 pairs.")
    press(screen, "Save", "Saved 12 changes.")
    assert [(NORM in by_hand(file), FFN in by_hand(file)) for file in files] == [(True, False), (False, True)]


@pytest.mark.parametrize("pairs", [{MUL: FAULTY}, {MUL: FAULTY, FAULTY: MUL}], ids=["moved", "swapped"])
def test_a_config_carries_corrections_of_msprobes_own_pairs(serve, graph, tmp_path, pairs):
    (fresh := tmp_path / graph.name).write_bytes(graph.read_bytes())
    client = Client(serve(graph))
    for name in (MUL, FAULTY, "Functional.gelu.1.forward"):
        edit(client, "unmatch", graph, suspect=name)
    for suspect, golden in pairs.items():
        edit(client, "match", graph, suspect=suspect, golden=golden)
    edit(client, "save", graph)
    config = edit(Client(serve(graph)), "export", graph, overwrite=False)
    other = Client(serve(fresh))
    other.post("files/trust", {"trusted": True})
    assert not edit(other, "import", fresh, **config)["skipped"]
    edit(other, "save", fresh)
    partners = [
        [{n: node.partner for n, node in side.node.items()} for side in stored(f).sides] for f in (graph, fresh)
    ]
    assert partners[0] == partners[1]
    assert matching.corrections(stored(fresh)).items() >= {**pairs, "Functional.gelu.1.forward": ""}.items()


def test_each_step_and_rank_has_its_own_verdict_and_figures(show, page, vis):
    places = {(0, 0): comparison(), (0, 1): comparison(fault=None), (0, 2): comparison()}
    for slot in places[0, 2]["NPU"]["node"][FAULTY]["output_data"].values():
        slot |= {name: f"{2 * float(slot[name]):.6f}" for name in ("Max", "Min", "Mean", "Norm")}
    screen = show(write_database(vis.with_name("all.vis.db"), places))
    verdict, rank = page.locator(".verdict-word"), page.get_by_role("combobox", name="Rank", exact=True)
    expect(screen.panel.locator(".culprit-card")).to_contain_text("Introduces 295%")
    rank.select_option("2")
    expect(screen.panel.locator(".culprit-card")).to_contain_text("Introduces 689%")
    expect(screen.panel.locator(".facts").first).to_contain_text("culprit, 689%")
    rank.select_option("1")
    expect(verdict).to_have_text("Match")
    expect(screen.panel.locator(".places li")).to_contain_text(["0Diverged", "1Match", "2Diverged"])
    page.get_by_role("button", name="1 fault elsewhere").click()
    expect(rank).to_have_value("0")
    expect(screen.selected()).to_have_text(FAULTY)


def test_a_match_in_one_rank_leaves_the_verdict_of_the_others(serve, vis):
    path = write_database(vis.with_name("all.vis.db"), {(0, rank): comparison(fault=None) for rank in (0, 1)})
    edit(client := Client(serve(path)), "match", path, suspect=NORM, golden=MLP)
    sheets = [client.get("graphs/sheet", file=path.name, rank=rank) for rank in (0, 1)]
    assert [sheet["report"]["verdict"] == "match" for sheet in sheets] == [False, True]


def test_gradients_with_nan_stay_red_after_a_match_and_under_the_users_metric(show, page, tmp_path):
    document = comparison()
    for side, number in (("NPU", "nan"), ("Bench", "0.5")):
        nodes = document[side]["node"]
        slot = {"dtype": "torch.float32", "shape": "[4]", **dict.fromkeys(("Max", "Min", "Mean", "Norm"), number)}
        nodes[GRADIENTS] = {"node_type": 0, "upnode": "DefaultModel", "input_data": {f"{GRADIENTS}.weight": slot}}
        nodes["DefaultModel"]["subnodes"].append(GRADIENTS)
    screen = show(write_vis(tmp_path / "graphs" / "compare.vis", document), at="#colour=precision")
    screen.tab("Matches")
    for listed in screen.panel.locator(".short-list").get_by_text(GRADIENTS, exact=True).all():
        listed.click()
    press(screen, "Match", "Matched 1 pair.")
    screen.wait_until(lambda: screen.boxes()[GRADIENTS]["fill"] == "#FF704D")
    screen.button("Bands and colours").click()
    page.get_by_role("dialog").get_by_label("Mean").check()
    page.get_by_role("dialog").get_by_role("button", name="Apply").click()
    expect(page.get_by_role("combobox", name="Colour by").locator(":checked")).to_have_text("Your metric (Mean)")
    assert screen.boxes()[GRADIENTS]["fill"] == "#FF704D"
    expect(screen.band("wrong")).to_have_count(0)


def test_figures_against_two_partners_are_kept_apart(show, tmp_path):
    document = comparison(fault=None)
    for side, name, partner in (("NPU", MUL, FAULTY), ("Bench", FAULTY, MUL)):
        document[side]["node"][name]["matched_node_link"] = ["DefaultModel", partner]
        document[side]["node"][partner]["matched_node_link"] = []
    document["NPU"]["node"][MUL]["data"]["precision_index"] = 0.87
    screen = show(write_vis(tmp_path / "graphs" / "compare.vis", document), at=f"#node={MUL}")
    expect(screen.panel.locator(".facts").first).to_contain_text(f"Golden{FAULTY}Precision index0.87")
    expect(screen.panel.locator(".other-partner")).to_contain_text(f"Compared with{MUL}Error introduced 0")
