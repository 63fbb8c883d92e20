"""The kinds of input that fuzz/run.py has found, each made as small as it can be."""

import json
import math
import sqlite3
import struct
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

import layerglass
from layerglass import LayerglassError
from layerglass.cli import main
from layerglass.formats.calls import Place
from layerglass.formats.logs import native
from layerglass.formats.msprobe.stored import read_stored
from layerglass.formats.msprobe.tensors import read_tensor
from layerglass.training.checkpoints import open_checkpoint, write_state

HUGE = 10**400
HISTOGRAM = {"edges": [0, 1], "counts": [2], "min": 0, "max": 1, "sum": 1, "nan": 0, "pos_inf": 0, "neg_inf": 0}
STAGE = {"name": "a", "role": "dataset", "parameters": {}, "inputs": []}


def written(path, document):
    path.write_text(json.dumps(document))
    return path


def run_with(folder, kind, tag, data):
    rows = ["scalar", "loss", 0, 1.0, 0.5, b"", kind, tag, 0, 1.0, math.nan, json.dumps(data).encode()]
    (folder / "layerglass.1.rank0.a.arrows").write_bytes(native.header() + native.encode(rows))
    return CliRunner().invoke(main, ["runs", str(folder)])


def test_a_report_with_a_number_beyond_floats_is_refused(tmp_path):
    stored = json.loads((Path(__file__).parents[2] / "cli/report_v1.json").read_bytes())
    with pytest.raises(LayerglassError, match="damaged"):
        layerglass.Report.load(written(tmp_path / "report.json", stored | {"coverage": HUGE}))


@pytest.mark.parametrize("change", [{"node": []}, {"golden_node": 1}, {"region": [{}]}, {"step": "a"}])
def test_a_report_whose_culprit_has_a_field_of_another_type_is_refused(tmp_path, change):
    stored = json.loads((Path(__file__).parents[2] / "cli/report_v1.json").read_bytes())
    stored["culprits"][0] |= change
    with pytest.raises(LayerglassError, match="damaged"):
        layerglass.Report.load(written(tmp_path / "report.json", stored))


def test_a_report_with_named_axes_can_be_exported(tmp_path):
    report = layerglass.Report.load(Path(__file__).parents[2] / "cli/report_v1.json")
    for value in report.graph.values:
        value.shape = ("batch", None, "length")
    report.save(tmp_path / "report.vis")
    assert layerglass.diff(tmp_path / "report.vis").verdict == report.verdict


def test_a_checkpoint_with_a_number_beyond_floats_is_refused(tmp_path):
    write_state(tmp_path / "saved", {}, {"metrics": {"loss": HUGE}})
    with pytest.raises(LayerglassError, match="damaged"):
        open_checkpoint(tmp_path / "saved")


@pytest.mark.parametrize("shape", [[math.inf], [HUGE], [-2], [2**62, 2**62], [1] * 65])
def test_a_dump_with_an_impossible_shape_is_refused(tmp_path, shape):
    tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": shape, "Max": 1, "Min": 0, "Norm": 1}
    written(tmp_path / "dump.json", {"data": {"Torch.relu.0.forward": {"output": [tensor]}}})
    with pytest.raises(LayerglassError, match="not an msprobe dump"):
        layerglass.diff(tmp_path, tmp_path)


def test_a_name_that_is_no_valid_text_can_be_exported(tmp_path):
    tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], "Max": 1, "Min": 0, "Norm": 1}
    written(tmp_path / "dump.json", {"data": {"\ud800": {"output": [tensor]}}})
    layerglass.diff(tmp_path, tmp_path).save(tmp_path / "both.vis.db")
    assert [node.name for node in layerglass.open_graph(tmp_path / "both.vis.db").nodes] == [r"\ud800"]


@pytest.mark.parametrize("change", [{"Max": HUGE}, {"shape": f"[{HUGE}]"}])
def test_a_vis_graph_with_a_number_beyond_floats_is_refused(tmp_path, change):
    slot = {"dtype": "float32", "shape": "[2]", "Max": 1, "Min": 0, "Mean": 0, "Norm": 1} | change
    nodes = {"root": {"subnodes": ["a"]}, "a": {"output_data": {"a.output.0": slot}}}
    with pytest.raises(LayerglassError, match=r"not a \.vis graph"):
        layerglass.diff(written(tmp_path / "graph.vis", {"root": "root", "node": nodes}))


def test_a_database_with_a_nameless_node_is_refused(tmp_path):
    written(tmp_path / "dump.json", {"data": {"Torch.relu.0.forward": {}}})
    layerglass.diff(tmp_path, tmp_path).save(path := tmp_path / "both.vis.db")
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE tb_nodes SET node_name = x'00' WHERE node_type = '1'")
    for read in (layerglass.open_graph, lambda path: read_stored(path, Place(0, 0))):
        with pytest.raises(LayerglassError, match="name is not text"):
            read(path)


def test_a_number_in_place_of_a_databases_colours_is_left_out(tmp_path):
    written(tmp_path / "dump.json", {"data": {"Torch.relu.0.forward": {}}})
    layerglass.diff(tmp_path, tmp_path).save(path := tmp_path / "both.vis.db")
    with closing(sqlite3.connect(path)) as database:
        database.executescript(
            "DROP TABLE tb_config; CREATE TABLE tb_config AS SELECT '' task, 3 node_colors, 4 tool_tip"
        )
    assert read_stored(path, Place(0, 0)).bands() == []


def test_profiles_with_a_name_that_is_no_valid_text_can_be_compared():
    import torch

    from layerglass.profiling.comparison import compare_profiles

    profile = layerglass.profile(torch.nn.ReLU(), {"input": torch.ones(2)}, steps=1)
    object.__setattr__(profile, "model", "\udce9.py")
    assert "\\udce9.py" in json.dumps(compare_profiles(profile, profile).to_dict())


def test_a_profile_with_a_number_beyond_floats_is_refused(tmp_path):
    path = written(tmp_path / "profile.json", {"format": "layerglass-profile", "version": 1, "peak_bytes": HUGE})
    with pytest.raises(LayerglassError, match="over 64 bits"):
        layerglass.open_graph(path)


def test_a_database_does_not_get_its_own_query_run(tmp_path):
    with closing(sqlite3.connect(tmp_path / "graph.vis.db")) as database:
        database.execute(
            "CREATE VIEW tb_nodes AS WITH RECURSIVE n(step, rank) AS "
            "(SELECT 0, 0 UNION ALL SELECT step + 1, 0 FROM n LIMIT 1000) SELECT * FROM n"
        )
    with pytest.raises(LayerglassError, match=r"not authorized|prohibited"):
        layerglass.open_graph(tmp_path / "graph.vis.db")


@pytest.mark.parametrize(
    "pickled",
    [b"\x80\x02Nr" + struct.pack("<I", 2**22) + b".", b"\x80\x02N" + b"2\x86" * 20 + b"."],
    ids=["a far memo slot", "a tuple that doubles"],
)
def test_a_short_pickle_cannot_ask_for_much(tmp_path, pickled):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickled)
    with pytest.raises(LayerglassError, match="more than one tensor"):
        read_tensor(tmp_path, "a.pt")


@pytest.mark.parametrize(
    ("kind", "tag", "data"),
    [
        ("histogram", "w", HISTOGRAM | {"nan": {}}),
        ("histogram", "w", HISTOGRAM | {"nan": -1}),
        ("histogram", "w", HISTOGRAM | {"counts": [HUGE]}),
        ("histogram", "w", HISTOGRAM | {"counts": [math.nan]}),
        ("histogram", "w", HISTOGRAM | {"edges": [0]}),
        ("finding", "nonfinite", {"evidence": 1}),
        ("finding", "nonfinite", []),
    ],
)
def test_a_damaged_entry_is_named_and_the_run_still_listed(tmp_path, kind, tag, data):
    result = run_with(tmp_path, kind, tag, data)
    assert result.exit_code == 0
    assert f"the {kind} at byte" in result.stderr
    assert "loss" in result.stdout


@pytest.mark.parametrize(
    "facts",
    [
        {"pipeline": [STAGE | {"name": 1}]},
        {"pipeline": [STAGE | {"parameters": 1}]},
        {"pipeline": [STAGE | {"inputs": [5]}]},
        {"checkpoint_folders": 3},
        {"checkpoints": [{"path": None}]},
    ],
)
def test_a_fact_that_only_has_the_name_of_one_of_ours_is_kept_as_a_note(tmp_path, facts):
    assert run_with(tmp_path, "lineage", "", facts).exit_code == 0
    run, ((name, fact),) = layerglass.read_run(tmp_path), facts.items()
    assert (run.lineage[f"{name}_note"], run.pipeline()) == (fact, None)


@pytest.mark.parametrize("content", [b"", b"\x93NUMPY\1\0\2\0{\n"])
def test_a_logged_tensor_without_a_whole_header_is_refused(tmp_path, content):
    rows = ["tensor", "t", 0, 1.0, math.nan, content]
    (tmp_path / "layerglass.1.rank0.a.arrows").write_bytes(native.header() + native.encode(rows))
    with pytest.raises(LayerglassError, match="the tensor at byte"):
        layerglass.read_run(tmp_path).entry("t", "tensor")


def test_a_lone_run_of_which_nothing_but_scalars_is_known_is_listed(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 0.25, 1)
    result = CliRunner().invoke(main, ["runs", str(tmp_path)])
    assert (result.exit_code, "0.25" in result.stdout) == (0, True)
