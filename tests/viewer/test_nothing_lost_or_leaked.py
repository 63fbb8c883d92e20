"""Saves beside other writers, files that vanish, and where the token goes."""

import json
import shutil
import stat
import threading
import webbrowser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from browser import ready
from requests_to import Client
from viewed_files import FFN, LN, MLP, NORM, comparison, write_database, write_vis
from werkzeug.test import Client as WsgiClient

import layerglass
from layerglass.base.files import locked
from layerglass.formats.calls import Place
from layerglass.formats.msprobe import matching, stored
from layerglass.viewer import preferences


def match(client, path, suspect, golden):
    client.post("graphs/match", {"suspect": suspect, "golden": golden, "children": False}, file=path.name)


def by_hand(path):
    return matching.manual_pairs(stored.read_stored(path, Place(0, 0)))


@pytest.fixture(params=["vis", "db"])
def graph(request, vis):
    return vis if request.param == "vis" else write_database(vis.with_name("all.vis.db"), {(0, 0): comparison()})


def test_a_save_waits_for_the_lock_in_the_files_folder_and_clears_partial_files(serve, graph):
    (partial := graph.with_name(f".{'a' * 16}.partial")).touch()
    match(client := Client(serve(graph)), graph, FFN, MLP)
    saving = threading.Thread(target=client.post, args=("graphs/save", {}), kwargs={"file": graph.name})
    with locked(graph):
        saving.start()
        saving.join(0.5)
        assert not by_hand(graph)
    saving.join()
    assert by_hand(graph)[FFN] == MLP
    assert not partial.exists()


def test_a_change_that_leaves_size_and_time_alike_is_not_overwritten(serve, vis, monkeypatch):
    monkeypatch.setattr("layerglass.viewer.graphs.vis_edits.stamp_of", lambda path: [])
    first, second = Client(serve(vis)), Client(serve(vis))
    match(first, vis, FFN, MLP)
    match(second, vis, NORM, LN)
    for client in (first, second):
        client.post("graphs/save", {}, file=vis.name)
    assert json.loads(vis.read_text())["npu_match_nodes"].keys() >= {FFN, NORM}


def test_a_save_refuses_if_a_program_without_the_lock_writes_meanwhile(serve, vis, monkeypatch):
    match(client := Client(serve(vis)), vis, FFN, MLP)
    update = stored._update_json

    def interrupted(*arguments):
        write_vis(vis, comparison() | {"vendor_key": "theirs"})
        monkeypatch.setattr(stored, "_update_json", update)
        update(*arguments)

    monkeypatch.setattr(stored, "_update_json", interrupted)
    assert "save again" in client.post("graphs/save", {}, 400, file=vis.name)["error"]
    client.post("graphs/save", {}, file=vis.name)
    assert by_hand(vis)[FFN] == MLP
    assert json.loads(vis.read_text())["vendor_key"] == "theirs"


def test_a_config_that_changed_after_the_question_is_asked_about_again(serve, vis):
    match(client := Client(serve(vis)), vis, FFN, MLP)
    (config := vis.with_name("compare.vis.config")).write_text("{}")
    assert not client.post("graphs/export", {"overwrite": False}, file=vis.name)["written"]
    config.write_text('{"a": "b"}')
    assert not client.post("graphs/export", {"overwrite": True}, file=vis.name)["written"]
    assert config.read_text() == '{"a": "b"}'
    assert client.post("graphs/export", {"overwrite": True}, file=vis.name)["written"]


def test_matches_that_were_not_saved_can_be_applied_in_the_next_viewer(serve, graph, capsys):
    match(Client(viewer := serve(graph)), graph, FFN, MLP)
    viewer.stop()
    assert not by_hand(graph)
    client = Client(serve(graph))
    [name] = client.get("graphs/sheet", file=graph.name)["editing"]["configs"]
    assert name in capsys.readouterr().err
    client.post("graphs/import", {"name": name, "content": ""}, file=graph.name)
    client.post("graphs/save", {}, file=graph.name)
    assert by_hand(graph)[FFN] == MLP


def test_saved_matches_outdate_the_report_in_an_exported_graph(serve, vis):
    layerglass.diff(vis).save(exported := vis.with_name("exported.vis"), with_values=True)
    client = Client(serve(exported))
    client.post("graphs/unmatch", {"suspect": NORM, "children": True}, file=exported.name)
    client.post("graphs/unmatch", {"suspect": FFN, "children": True}, file=exported.name)
    match(client, exported, NORM, MLP)
    client.post("graphs/save", {}, file=exported.name)
    assert layerglass.diff(exported).recorded["renamed"]["norm"] == "blocks.0.mlp"


def test_preferences_from_several_windows_are_all_kept(serve):
    clients = Client(serve()), Client(serve())

    def choose(at):
        clients[at % 2].post("preferences", {"key": "bands", "value": {str(at): [at]}, "was": {}})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(choose, range(20)))
    clients[0].post("preferences", {"key": "bands", "value": {"1": [1]}, "was": {"0": [0], "1": [1]}})
    assert preferences.read()["bands"] == {str(at): [at] for at in range(1, 20)}


def test_damaged_preferences_are_set_aside(serve):
    (path := preferences._path()).parent.mkdir()
    path.write_text('{"settings": {"theme": "dark",}}')
    Client(serve()).post("preferences", {"key": "theme", "value": "light"})
    assert "dark" in path.with_name("viewer.json.damaged").read_text()
    assert preferences.read() == {"theme": "light"}


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("with_folder", [False, True])
def test_a_deleted_file_is_said_to_be_gone_and_keeps_its_edits(serve, graph, tmp_path, alone, with_folder):
    match(client := Client(serve(graph if alone else graph.parent)), graph, FFN, MLP)
    gone = graph.parent if with_folder else graph
    gone.rename(tmp_path / "away")
    for _ in ("before the list is read again", "and after"):
        assert "No such file" in client.get("graphs/sheet", 400, file=graph.name)["error"]
        assert "No such file" in client.post("graphs/save", {}, 400, file=graph.name)["error"]
        assert not any(file["problems"] for file in client.get("files/list")["files"])
    (tmp_path / "away").rename(gone)
    client.post("graphs/save", {}, file=graph.name)
    assert by_hand(graph)[FFN] == MLP


def test_a_step_still_opens_when_another_steps_file_is_deleted(serve, vis):
    first, second = (shutil.copy(vis, vis.with_name(f"g_step{step}_rank0.vis")) for step in (0, 1))
    match(client := Client(serve(vis.parent)), first, FFN, MLP)
    second.unlink()
    assert client.get("graphs/sheet", file=first.name)["report"]["verdict"] == "diverged"


def test_the_browser_gets_a_private_file_in_place_of_the_token(serve, page, model, monkeypatch):
    given = Queue()
    monkeypatch.setenv("BROWSER", "true")
    monkeypatch.setattr(webbrowser, "open", given.put)
    (viewer := serve(model)).open_browser()
    link = given.get(timeout=10)
    assert viewer.token not in link
    file = Path(urlsplit(link).path)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    page.goto(link, wait_until="commit")
    ready(page)
    page.close()
    viewer.stop()
    assert not file.parent.exists()


@pytest.mark.parametrize(
    ("host", "bind_all", "behind_proxy", "status"),
    [
        (None, False, "", 403),
        ("::1", False, "", 403),
        (None, False, "1", 200),
        (None, True, "", 200),
        ("0.0.0.0", False, "", 200),
    ],
)
def test_a_tensorboard_on_loopback_refuses_other_host_names(vis, monkeypatch, host, bind_all, behind_proxy, status):
    from layerglass.integrations.tensorboard import Plugin

    monkeypatch.setenv("LAYERGLASS_BEHIND_PROXY", behind_proxy)
    plugin = Plugin(SimpleNamespace(logdir=str(vis.parent), flags=SimpleNamespace(host=host, bind_all=bind_all)))
    client = WsgiClient(plugin.get_plugin_apps()["/page/*"])
    for path in ("/page/index", "/page/api/files/list"):
        assert client.get(path, headers={"Host": "rebound.example:6006"}).status_code == status
        assert client.get(path, headers={"Host": "localhost:6006"}).status_code == 200
