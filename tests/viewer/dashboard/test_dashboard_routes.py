import csv
import io
import json
import os
import shutil

import numpy as np
import pytest
import torch
from dashboards import Api, write_run
from torch.utils.tensorboard import SummaryWriter

import layerglass
from layerglass.training import CheckpointListener, read_runs
from layerglass.viewer.dashboard import folder_rows


def test_the_list_agrees_with_the_runs_command_on_the_samples(samples):
    rows = Api(samples).rows()
    runs = read_runs(samples)
    assert list(rows) == [run.name for run in runs]
    for run in runs:
        assert [finding["kind"] for finding in rows[run.name]["findings"]] == [found.kind for found in run.findings()]
        assert rows[run.name]["curves"] == run.tags()


def test_only_what_changed_is_sent_again(tmp_path):
    write_run(tmp_path / "old", loss=[1])
    write_run(tmp_path / "gone", loss=[1])
    api = Api(tmp_path)
    version = api.listing()["version"]
    assert "rows" not in api.get("list", since=version).json
    shutil.rmtree(tmp_path / "gone")
    write_run(tmp_path / "new", loss=[1])
    api.rows(until=lambda rows: list(rows) == ["new", "old"])
    changes = api.get("list", since=version).json
    assert (changes["names"], [row["name"] for row in changes["rows"]]) == (["new", "old"], ["new"])


def test_a_second_viewer_reads_only_the_runs_that_have_changed(tmp_path, monkeypatch):
    for name in "ab":
        write_run(tmp_path / name, loss=[3, 2])
    Api(tmp_path).rows()
    with layerglass.Run(tmp_path / "b") as run:
        run.log({"loss": 1}, 3)
    read, original = [], folder_rows.RunLog
    monkeypatch.setattr(folder_rows, "RunLog", lambda path, name: read.append(name) or original(path, name))
    assert {name: row["metrics"]["loss"] for name, row in Api(tmp_path).rows().items()} == {"a": 2, "b": 1}
    assert read == ["b"]


def test_a_broken_run_costs_one_row(tmp_path):
    write_run(tmp_path / "good", loss=[1])
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/events.out.tfevents.1.host").write_bytes(b"\xff" * 9000)
    api = Api(tmp_path)
    rows = api.rows()
    assert (rows["good"]["problems"], "damaged" in rows["bad"]["problems"][0]) == ([], True)
    assert api.get("run", run="bad").json["problems"] == rows["bad"]["problems"]


def test_links_out_of_the_folder_are_named_and_not_followed(tmp_path):
    outside = write_run(tmp_path / "outside", {"private": "word"}, loss=[1])
    inside = write_run(tmp_path / "logs/own", loss=[1]).parent
    (inside / "folder").symlink_to(outside)
    (inside / "latest").symlink_to(inside / "own")
    (inside / "file").mkdir()
    log = next(outside.iterdir())
    (inside / "file" / log.name).symlink_to(log)
    api = Api(inside)
    listing = api.listing()
    assert list(listing["rows"]) == ["file", "own"]
    assert "private" not in json.dumps(listing)
    assert "outside" in listing["rows"]["file"]["problems"][0]
    assert listing["problems"][0].startswith(str(inside / "folder"))
    assert api.get("run", run="file").status_code == api.get("run", run="../outside").status_code == 400
    assert Api(inside, outside).rows()["outside"]["config"] == {"private": "word"}


def test_runs_of_several_folders_and_odd_names_stay_apart(tmp_path):
    for name in ("x/logs/a", "y/logs/a", "other/a"):
        write_run(tmp_path / name, loss=[1])
    (tmp_path / "other/a").rename(tmp_path / "other" / os.fsdecode(b"caf\xe9"))
    api = Api(tmp_path / "x/logs", tmp_path / "y/logs", tmp_path / "other")
    assert list(api.rows()) == [f"{tmp_path}/x/logs/a", f"{tmp_path}/y/logs/a", "other/caf\\udce9"]
    assert api.get("run", run="other/caf\\udce9").json["loss"] == "loss"


def test_hyperparameters_in_a_subfolder_belong_to_their_run(tmp_path):
    with SummaryWriter(tmp_path / "a") as writer:
        writer.add_scalar("loss", 1, 1)
        writer.add_hparams({"lr": 0.1}, {"score": 1})
    for _ in ("from the logs", "from the cache"):
        assert {name: row["config"] for name, row in Api(tmp_path).rows().items()} == {"a": {"lr": 0.1}}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("curves", {"lines": [{"run": "a", "tag": "loss"}], "columns": 0}),
        ("curves", {"lines": [{"run": "a", "tag": "loss", "rank": 7}]}),
        ("curves", {"lines": [{"run": "b", "tag": "loss"}]}),
        ("comparison", {"runs": []}),
        ("notes", {"run": "a", "add": "tag"}),
    ],
)
def test_a_bad_request_gets_a_reason(tmp_path, route, body):
    api = Api(write_run(tmp_path / "a", loss=[1]).parent)
    api.rows()
    answer = api.post(route, **body)
    assert (answer.status_code, ";" in answer.json["error"]) == (400, True)


def test_the_csv_has_every_point_and_no_formula(tmp_path):
    values = [*np.random.default_rng(0).random(60_000).tolist(), float("inf")]
    api = Api(write_run(tmp_path / "=1+1", **{'a,"b"': values}).parent)
    api.rows()
    rows = list(csv.DictReader(io.StringIO(api.post("points", lines=[{"run": "=1+1", "tag": 'a,"b"'}]).text)))
    assert [float(row["value"]) for row in rows] == values
    assert (rows[0]["run"], rows[0]["tag"], rows[-1]["step"]) == ("'=1+1", 'a,"b"', "60001")


def save(folder, weights, place=None):
    with layerglass.watch(weights, None, folder, [CheckpointListener(place, every_steps=1)]) as training:
        training.step(1.0)


def test_checkpoints_are_compared_tensor_by_tensor(tmp_path):
    before = torch.randn(4, 3).to(torch.bfloat16)
    after, mask = before + 1, np.array([0, -np.inf])
    save(
        tmp_path / "a",
        {"w": before, "tied": before, "mask": mask, "grown": np.ones(2), "spoilt": np.ones(2), "old": mask},
    )
    save(
        tmp_path / "b", {"w": after, "tied": before, "mask": mask, "grown": np.ones(3), "spoilt": np.array([1, np.nan])}
    )
    api = Api(tmp_path)
    api.rows()
    rows = {
        row["name"]: row for row in api.get("checkpoints", first="a", first_number=1, second="b", second_number=1).json
    }
    assert rows["w"]["change"] == pytest.approx(float((after.float() - before.float()).norm() / before.float().norm()))
    assert rows["tied"]["largest"] == rows["mask"]["largest"] == 0
    assert (rows["grown"]["shapes"], rows["old"]["shapes"]) == ([[2], [3]], [[2], None])
    assert (rows["spoilt"]["nonfinite"], rows["spoilt"]["largest"]) == ([0, 1], "nan")


def test_checkpoints_outside_the_folder_are_not_read(tmp_path):
    save(tmp_path / "logs/a", {"w": np.ones(2)}, tmp_path / "elsewhere")
    api = Api(tmp_path / "logs")
    api.rows()
    assert api.get("checkpoints", first="a", first_number=1, second="a", second_number=1).status_code == 403
    details = api.get("run", run="a").json
    assert (details["checkpoints"], "elsewhere" in details["problems"][0]) == ([], True)


def test_notes_travel_with_the_run_and_no_edit_is_lost(tmp_path):
    folder = write_run(tmp_path / "logs/a", loss=[1]).parent
    one, other = Api(folder), Api(folder)
    one.rows(), other.rows()
    one.post("notes", run="a", note=["", "第一"], add=["best"])
    assert other.post("notes", run="a", note=["", "second"]).status_code == 409
    other.post("notes", run="a", add=[" two  words ", "best", ""])
    assert Api(folder.rename(tmp_path / "moved")).rows()["a"]["notes"] == {
        "note": "第一",
        "tags": ["best", "two words"],
    }


@pytest.mark.parametrize("content", ['{"version": 2, "note": "x"}', '{"note": "cut sho', '{"tags": "x"}', "[]"])
def test_notes_that_cannot_be_understood_are_left_as_they_are(tmp_path, content):
    path = write_run(tmp_path / "a", loss=[1]) / "layerglass-notes.json"
    path.write_text(content)
    api = Api(tmp_path)
    assert str(path) in api.rows()["a"]["notes"]["problem"]
    assert (api.post("notes", run="a", add=["x"]).status_code, path.read_text()) == (400, content)


def test_a_request_that_is_nested_too_deeply_is_refused(tmp_path):
    body = '{"run": "a", "more": ' + "[" * 50_000
    refusal = Api(tmp_path).client.post("/api/runs/notes", data=body, content_type="application/json")
    assert (refusal.status_code, "malformed" in refusal.json["error"]) == (400, True)


def test_notes_on_a_folder_that_cannot_be_written_go_to_the_users_data(tmp_path, monkeypatch):
    folder = write_run(tmp_path / "a", loss=[1])
    (folder / "layerglass-notes.json").write_text('\ufeff{"tags": ["theirs"]}\r\n')
    api = Api(tmp_path)
    api.rows()
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)  # Permissions do not bind root.
        api.post("notes", run="a", add=["mine"])
    assert "mine" not in (folder / "layerglass-notes.json").read_text()
    assert Api(tmp_path).rows()["a"]["notes"]["tags"] == ["theirs", "mine"]


def test_a_folder_of_models_opens_on_graphs_and_an_empty_one_on_runs(tmp_path):
    assert Api(tmp_path).client.get("/api/session").json["runs"]
    (tmp_path / "model.onnx").write_bytes(b"")
    assert not Api(tmp_path).client.get("/api/session").json["runs"]


@pytest.mark.parametrize("tool", ["layerglass", "tensorboard"])
def test_a_parameter_colours_the_operator_that_uses_it(tmp_path, tool):
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 1)), torch.ones(4, 2)
    if tool == "layerglass":
        with layerglass.Run(tmp_path / "a") as run:
            run.log_graph(model, x)
            run.log({"grad_norm/2.weight": 0.5}, 1)
    else:
        with SummaryWriter(tmp_path / "a") as writer:
            writer.add_graph(model, x)
            writer.add_scalar("grad_norm/2.weight", 0.5, 1)
    api = Api(tmp_path)
    api.rows()
    (layer,) = api.get("layers", run="a", measure="gradient_norm").json["layers"]
    nodes = {node.name: node for node in layerglass.read_run(tmp_path / "a").graph().nodes}
    assert [(nodes[name].op, nodes[name].scope) for name in layer["nodes"]] in (
        [("addmm", ("2",))],
        [("aten::linear", ("2",))],
    )
