import contextlib
import json
import shutil
import sqlite3
import stat
import threading
import time

import pytest
from playwright.sync_api import expect
from requests_to import Client
from viewed_files import FAULTY, FFN, LN, MLP, NORM, comparison, write_database, write_vis
from viewing import GREY, LIGHT_BLUE, SAMPLES, Screen, command, needs_samples

from layerglass.formats.calls import Place
from layerglass.formats.msprobe import matching, scoring
from layerglass.formats.msprobe.stored import read_stored, slots_of

FC = "Module.blocks.0.ffn.fc.Linear.forward.0"


def stored(path):
    return read_stored(path, Place(0, 0))


def by_hand(path):
    return matching.manual_pairs(stored(path))


def match(client, path, suspect, golden, children=True, status=200):
    return client.post(
        "graphs/match", {"suspect": suspect, "golden": golden, "children": children}, status, file=path.name
    )


def pick(screen, *names):
    screen.tab("Matches")
    for name in names:
        screen.panel.locator(".short-list").get_by_text(name, exact=True).click()


def press(screen, button, notice):
    screen.button(button).click()
    expect(screen.page.locator(".notice")).to_contain_text(notice)


@pytest.fixture(params=["vis", "db"])
def graph(request, vis):
    return vis if request.param == "vis" else write_database(vis.with_name("all.vis.db"), {(0, 0): comparison()})


def test_matching_with_children_recomputes_errors_and_save_keeps_all_else(show, vis):
    before, screen = json.loads(vis.read_text()), show(vis)
    pick(screen, NORM, LN)
    press(screen, "Match", "Matched 4 pairs.")
    expect(screen.panel).to_contain_text("4 unsaved")
    assert screen.bordered(0) == {NORM: LIGHT_BLUE}
    assert screen.boxes()[NORM]["fill"] != GREY
    assert json.loads(vis.read_text()) == before
    press(screen, "Save", "Saved 4 changes.")
    after = json.loads(vis.read_text())
    node = after["NPU"]["node"][NORM]
    assert (node["matched_node_link"], node["data"]) == (["None", "DefaultModel", LN], {"precision_index": 1.0})
    own, theirs = node["output_data"][f"{NORM}.output.0"], before["Bench"]["node"][LN]["output_data"][f"{LN}.output.0"]
    assert own["MaxAbsErr"] == pytest.approx(float(own["Max"]) - float(theirs["Max"]))
    assert after["npu_match_nodes"][NORM] == LN and after["bench_match_nodes"][LN] == NORM
    assert (after["vendor_key"], node["vendor_note"]) == ("stays", {"kept": [1, 2.5]})
    assert sum(node != before["NPU"]["node"][name] for name, node in after["NPU"]["node"].items()) == 4
    assert stat.S_IMODE(vis.stat().st_mode) == 0o640


def test_two_nodes_alone_are_matched_and_unmatched_and_the_likely_partner_is_offered(show, graph):
    screen = show(graph)
    pick(screen, FFN)
    expect(screen.panel.locator(".match-card")).to_contain_text(MLP)
    screen.page.get_by_label("With their children").uncheck()
    press(screen, "Match", "Matched 2 pairs.")
    screen.go_to(FAULTY)
    screen.tab("Matches")
    screen.page.get_by_label("With their children").uncheck()
    press(screen, "Unmatch", "Unmatched 2 pairs.")
    press(screen, "Save", "Saved 4 changes.")
    assert by_hand(graph) == {FFN: MLP, FFN.replace("forward", "backward"): MLP.replace("forward", "backward")}
    suspect, golden = (side.node[FAULTY] for side in stored(graph).sides)
    assert (suspect.partner, golden.partner, suspect.data.get("precision_index")) == (None, None, None)


def test_matching_in_tensor_mode_compares_the_tensors(show, serve, tmp_path):
    path = write_vis(
        tmp_path / "graphs" / "compare.vis",
        comparison(fault="Functional.layer_norm.0.forward", tensors=tmp_path / "dumps"),
    )
    assert Client(serve(path)).get("graphs/sheet", file=path.name)["lacksTensors"]
    screen = show(path, tmp_path / "dumps")
    pick(screen, NORM, LN)
    press(screen, "Match", "Matched 4 pairs.")
    screen.tab("Node")
    expect(screen.panel.locator(".tensor", has_text="input.0")).to_contain_text("One Thousandth Err Ratio1F")
    expect(screen.panel.locator(".tensor", has_text="output.0")).to_contain_text("One Thousandth Err Ratio0F")
    expect(screen.panel).to_contain_text("Precision index1, wrong")


def test_matches_are_exported_listed_applied_and_imported(show, graph, page, tmp_path):
    screen = show(graph)
    pick(screen, FFN)
    press(screen, "Match", "Matched 8 pairs.")
    config = graph.with_name("compare.vis.config" if graph.suffix == ".vis" else "all_0_0.vis.config")
    press(screen, "Export", f"Wrote {config.name}.")
    assert json.loads(config.read_text())[FC] == FC.replace("ffn", "mlp")
    screen.button("Export").click()
    expect(screen.panel).to_contain_text(f"{config.name} exists.")
    press(screen, "Unmatch", "Unmatched 8 pairs.")
    press(screen, "Apply", "Matched 8 pairs.")
    (own := tmp_path / "own.vis.config").write_bytes(b"\xef\xbb\xbf" + json.dumps({NORM: LN, "gone": LN}).encode())
    with page.expect_file_chooser() as chooser:
        screen.button("Import…").click()
    chooser.value.set_files(own)
    expect(page.locator(".notice")).to_contain_text("Matched 1 pair. Left out 1 pair")


def test_two_windows_see_and_keep_each_others_edits(serve, new_page, vis):
    url = serve(vis).url
    first, second = Screen(new_page(), url), Screen(new_page(), url)
    pick(first, FFN)
    pick(second, NORM)
    press(first, "Match", "Matched 8 pairs.")
    press(second, "Match", "Matched 4 pairs.")
    expect(first.panel).to_contain_text("12 unsaved")
    press(first, "Save", "Saved 12 changes.")
    assert {FFN, NORM} <= by_hand(vis).keys()


def test_two_servers_that_edit_one_file_lose_neither_edit_and_a_clash_is_told(serve, graph):
    first, second, third = (Client(serve(graph)) for _ in range(3))
    match(first, graph, FFN, MLP)
    match(second, graph, NORM, LN)
    match(third, graph, NORM, MLP, children=False)
    savers = [threading.Thread(target=lambda c=c: c.post("graphs/save", {}, file=graph.name)) for c in (first, second)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, savers))
    assert third.post("graphs/save", {}, file=graph.name) == {"done": 0, "skipped": 2}
    assert (by_hand(graph)[FFN], by_hand(graph)[NORM]) == (MLP, LN)


def test_a_database_keeps_its_other_columns_and_places(serve, tmp_path):
    path = write_database(tmp_path / "all.vis.db", {(0, 0): comparison(), (0, 1): comparison()})
    client = Client(serve(path))
    client.post("files/trust", {"trusted": True})
    client.post("graphs/match", {"suspect": NORM, "golden": LN, "children": False}, file=path.name, rank=1)
    client.post("graphs/save", {}, file=path.name)
    with contextlib.closing(sqlite3.connect(path)) as database:
        asked = "SELECT rank, matched_node_link, modified, vendor_column FROM tb_nodes WHERE node_name = ?"
        assert database.execute(asked, [NORM]).fetchall() == [(0, "[]", 0, "stays"), (1, f'["{LN}"]', 1, "stays")]


@pytest.mark.parametrize(
    ("suspect", "golden", "reason"),
    [(FAULTY, LN, "matched already"), (NORM, "Functional.gelu.0.forward", "different kinds"), ("x", LN, "no node x")],
)
def test_an_impossible_match_is_refused_with_its_reason(serve, vis, suspect, golden, reason):
    assert reason in match(Client(serve(vis)), vis, suspect, golden, status=400)["error"]


@pytest.mark.parametrize("form", ["vis", "db"])
def test_killing_the_server_while_it_saves_leaves_a_whole_file(tmp_path, form):
    folder, document = tmp_path / "graphs", comparison(micro_steps=150)
    path = write_vis(folder / "compare.vis", document)
    if form == "db":
        path.unlink()
        path = write_database(folder / "compare.vis.db", {(0, 0): document})
    pairs = {name: name.replace("ffn", "mlp") for name in document["NPU"]["node"] if "ffn" in name}

    def state():
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in folder.iterdir()]

    with command("view", path) as process:
        client = Client(process)
        client.post("graphs/import", {"name": "pairs", "content": json.dumps(pairs)}, file=path.name)
        before = state()

        def kill_at_the_first_write():
            deadline = time.monotonic() + 30
            with contextlib.suppress(FileNotFoundError):
                while {entry for entry in state() if entry[1]} <= set(before) and time.monotonic() < deadline:
                    pass
            process.kill()

        (killer := threading.Thread(target=kill_at_the_first_write)).start()
        with contextlib.suppress(OSError):
            client.post("graphs/save", {}, file=path.name)
        killer.join()
    assert state() != before
    assert by_hand(path) in ({}, pairs)
    assert len(stored(path).sides[1].node) == len(document["Bench"]["node"])


@needs_samples
@pytest.mark.parametrize("version", ["8.1.2", "8.3.3"])
def test_tb_graph_ascends_configs_apply_and_give_its_own_figures(serve, tmp_path, version):
    graphs = SAMPLES / "msprobe" / "graphs"
    [source] = (file for file in (graphs / f"{version}_compare_stats").iterdir() if file.suffix in (".vis", ".db"))
    [config] = (graphs / f"{version}_manually_matched").glob("*.config")
    path = shutil.copyfile(source, tmp_path / source.name)
    shutil.copyfile(config, tmp_path / config.name)
    client = Client(serve(tmp_path))
    client.post("files/trust", {"trusted": True})
    assert not client.post("graphs/import", {"name": config.name, "content": ""}, file=path.name)["skipped"]
    client.post("graphs/save", {}, file=path.name)
    ours, theirs = stored(path), stored(config.with_name(source.name))
    assert by_hand(path) == matching.manual_pairs(theirs)
    for name in by_hand(path):
        own, other = ours.sides[0].node[name], theirs.sides[0].node[name]
        assert own.data["precision_index"] == pytest.approx(other.data["precision_index"], abs=1e-6)
        for slot, fields in slots_of(other.output_data).items():
            assert {key: slots_of(own.output_data)[slot][key] for key in fields} == fields
    with_children = matching.matching(stored(source), FFN, MLP, children=True)
    inside = {name: partner for name, partner in by_hand(path).items() if ".ffn." in name}
    assert inside.items() <= {edit.suspect: edit.golden for edit in with_children}.items()


@needs_samples
@pytest.mark.parametrize("version", ["8.1.2", "26.2.0"])
@pytest.mark.parametrize("task", ["stats", "md5_microsteps", "tensor"])
def test_recomputed_indexes_are_those_that_msprobe_wrote(version, task):
    [path] = (SAMPLES / "msprobe" / "graphs" / f"{version}_compare_{task}").glob(
        "*.vis" if version == "8.1.2" else "*.db"
    )
    graph, dumps = stored(path), SAMPLES / "msprobe" / "dumps" / f"{version}_tensor_L0"
    folders = [next((dumps / side).rglob("dump_tensor_data")) for side in ("debug", "bench")]
    agreeing = []
    for name, node in graph.sides[0].node.items():
        written = (node.data or {}).get("precision_index")
        if node.partner and written is not None and slots_of(node.output_data):
            scoring.score(graph, node, graph.sides[1].node[node.partner], folders)
            agreeing.append((name, node.data.get("precision_index"), written))
    off = [row for row in agreeing if row[1] != pytest.approx(row[2], abs=0.01)]
    assert len(agreeing) > 20
    assert not off
