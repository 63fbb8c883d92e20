import enum
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import zoo
from recorded import dumped, ported

import layerglass
from layerglass import LayerglassError, Report
from layerglass.formats.msprobe.tensors import read_tensor
from layerglass.formats.pytorch.tensors import to_array

FAULT = "Module.blocks.1.attention.Attention.forward.0"
HEAD = "Module.head.Linear.forward.0"


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    golden, inputs, port = ported()
    return {
        mode: tuple(dumped(m, inputs, folder / mode / side, mode) for m, side in ((golden, "bench"), (port, "debug")))
        for mode in ("statistics", "md5", "tensor")
    }


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(("mode", "caveat"), [("statistics", "permutation"), ("md5", "no size"), ("tensor", "larger")])
def test_two_dumps_name_the_fault(dumps, mode, caveat):
    bench, debug = dumps[mode]
    report = layerglass.diff(bench, debug)
    assert [(c.node, c.module, c.source) for c in report.culprits] == [
        (FAULT, "blocks.1.attention", "/home/someone/model.py:7")
    ]
    assert any(caveat in note for note in report.notes)
    assert layerglass.diff(debug, debug).verdict == "match"
    assert layerglass.summary(debug).to_dict()["ops"]["Linear"] == 19


def test_tensors_are_read_without_pytorch(dumps):
    code = "import sys; sys.modules['torch'] = None; from layerglass.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "diff", *dumps["tensor"], "--json"], capture_output=True)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["output_error"] > 0


def test_a_checksum_shows_the_reordering_that_statistics_miss(tmp_path):
    (golden, inputs), (suspect, _) = zoo.build("mlp"), zoo.build("mlp")
    golden[2], suspect[2] = zoo.Apply(torch.clone), zoo.Apply(lambda x: x.flip(-1))
    for mode, blamed in (("md5", "2"), ("tensor", "2"), ("statistics", "3")):
        sides = (dumped(m, inputs, tmp_path / mode / side, mode) for m, side in ((golden, "a"), (suspect, "b")))
        assert zoo.modules(layerglass.diff(*sides)) == [blamed]


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("layers.YAML", "Attention:\r\n  query: key\r\n  key: query\r\n"),
        ("pairs.json", '{"blocks.0.attention.key": "blocks.0.attention.query"}'),
        (
            "graph.vis.config",
            '{"Module.blocks.0.attention.query.Linear.forward.0": "Module.blocks.0.attention.key.Linear.forward.0",'
            '"of the other side": "x"}',
        ),
    ],
)
def test_mapping_files_override_the_alignment(dumps, tmp_path, name, content, start):
    (tmp_path / name).write_bytes(start + content.encode())
    bench = dumps["statistics"][0]
    culprit = layerglass.diff(bench, bench, mapping=tmp_path / name).culprits[0]
    assert (culprit.module, culprit.golden_node) == (
        "blocks.0.attention.query",
        "Module.blocks.0.attention.key.Linear.forward.0",
    )


def test_a_misspelt_name_in_a_layer_mapping_is_told(dumps, tmp_path):
    (tmp_path / "map.yaml").write_text("Block:\n  mlp: MLP\n")
    bench = dumps["statistics"][0]
    report = layerglass.diff(bench, bench, mapping=tmp_path / "map.yaml")
    assert "The layer mapping names what was not recorded: the golden's 'MLP'." in report.notes


@pytest.mark.parametrize("name", ["résultat.vis", "RESULT.VIS.DB"])
def test_a_written_graph_gives_the_same_answer_and_reading_leaves_no_trace(dumps, tmp_path, cli, name):
    first = cli("diff", *dumps["statistics"], "-o", tmp_path / name, "--json")
    before = listing(tmp_path)
    assert cli("diff", tmp_path / name, "--json").stdout == first.stdout
    assert zoo.nodes(layerglass.diff(tmp_path / name, step=0)) == [FAULT]  # Compared anew, from its statistics.
    assert cli("summary", tmp_path / name).exit_code == cli("render", tmp_path / name).exit_code == 0
    assert listing(tmp_path) == before


def test_only_the_culprit_is_red_in_a_live_comparison(tmp_path):
    golden, inputs, port = ported()
    report = layerglass.diff(golden, port, inputs)
    report.save(tmp_path / "live.vis")
    nodes = json.loads((tmp_path / "live.vis").read_text())["NPU"]["node"]
    red = [name for name, node in nodes.items() if node["data"].get("precision_index") == 1]
    assert sorted(red) == sorted(report.culprits[0].region)
    assert layerglass.diff(tmp_path / "live.vis") == report


def test_a_saved_report_keeps_what_the_recordings_showed(dumps, tmp_path):
    report = layerglass.diff(*dumps["md5"])
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json").to_dict() == report.to_dict()
    assert "attention" in str(layerglass.render(tmp_path / "report.json"))


def test_edits_that_are_still_in_the_journal_count(dumps, tmp_path):
    bench = dumps["statistics"][0]
    layerglass.diff(bench, bench).save(path := tmp_path / "graph.vis.db")
    viewer = sqlite3.connect(path)
    viewer.execute("PRAGMA journal_mode = WAL")
    query, key = (f"Module.blocks.0.attention.{name}.Linear.forward.0" for name in ("query", "key"))
    link = "UPDATE tb_nodes SET modified = 1, matched_node_link = ? WHERE node_name = ? AND data_source = 'NPU'"
    viewer.execute(link, (json.dumps([key]), query))
    viewer.commit()
    before = listing(tmp_path)
    assert layerglass.diff(path, step=0).culprits[0].golden_node == key
    assert listing(tmp_path) == before
    viewer.close()


def test_a_graph_takes_its_tensors_from_the_folders_given(dumps, tmp_path):
    layerglass.diff(*dumps["tensor"]).save(path := tmp_path / "graph.vis")
    document = json.loads(path.read_text())
    for side, folder in (("Bench", "bench"), ("NPU", "debug")):
        document[side]["dump_data_dir"] = f"/far/away/{folder}/step0/rank/dump_tensor_data"
        for name, node in document[side]["node"].items():
            for slot in (
                node["output_data"].values()
                if name.endswith(("head.Linear.forward.0", "fier.Linear.forward.0"))
                else ()
            ):
                slot["data_name"] = f"{name}.output.output.pt"
    path.write_text(json.dumps(document))
    exact = layerglass.diff(*dumps["tensor"]).output_error
    assert layerglass.diff(path, step=0).output_error is None
    assert layerglass.diff(path, tensors=dumps["tensor"][0].parent).output_error == exact
    assert layerglass.diff(path, tensors=dumps["tensor"]).output_error == exact
    with pytest.raises(LayerglassError, match="--tensors twice"):
        layerglass.diff(path, tensors=dumps["tensor"][0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e4m3fn])
def test_saved_tensors_come_back_as_they_were(tmp_path, dtype):
    whole = torch.arange(24).reshape(2, 3, 4).to(dtype)
    for tensor in (whole, whole.permute(2, 0, 1)[1:], whole[0, 1, 2], whole[:0], torch.nn.Parameter(whole, False)):
        torch.save(tensor, tmp_path / "x.pt")
        np.testing.assert_array_equal(read_tensor(tmp_path, "x.pt"), to_array(tensor), strict=True)


@pytest.mark.parametrize("as_enum", [False, True])
def test_a_tensor_that_torch_npu_saved(tmp_path, monkeypatch, as_enum):
    """torch_npu pickles through a function of its own, which is only named here."""

    def _rebuild_npu_tensor(*_):
        raise AssertionError("it was called")

    formats = enum.IntEnum("Format", {"FRACTAL_NZ": 29}, module="torch_npu.npu._format")
    _rebuild_npu_tensor.__module__, _rebuild_npu_tensor.__qualname__ = "torch_npu.utils.storage", "_rebuild_npu_tensor"
    stand_in = types.SimpleNamespace(_rebuild_npu_tensor=_rebuild_npu_tensor, Format=formats)
    for name in ("torch_npu", "torch_npu.utils.storage", "torch_npu.npu._format"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    tensor = torch.arange(24.0).reshape(4, 6).T

    class OnNpu:
        def __reduce__(self):
            return _rebuild_npu_tensor, (*tensor.__reduce_ex__(2)[1][:6], formats(29) if as_enum else 29)

    torch.save(OnNpu(), tmp_path / "x.pt")
    np.testing.assert_array_equal(read_tensor(tmp_path, "x.pt"), tensor.numpy(), strict=True)


def test_a_tensor_file_runs_no_code_and_leads_nowhere_else(dumps, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    bench = dumps["tensor"][0]
    dump = shutil.copytree(bench, tmp_path / "dump")
    records = dump / "step0/rank/dump.json"
    name = f"{HEAD}.output.output.pt"
    file, text = records.with_name("dump_tensor_data") / name, records.read_text()
    outside = shutil.move(file, tmp_path / "outside.pt")
    assert any("could not be found" in note for note in layerglass.diff(bench, dump).notes)
    for path in ("../../../../outside.pt", str(outside), "link.pt"):
        if path == "link.pt":
            file.with_name(path).symlink_to(outside)
        records.write_text(text.replace(name, path))
        with pytest.raises(LayerglassError, match="outside this folder"):
            layerglass.diff(bench, dump)
    records.write_text(text)
    torch.save(MakesAFolder(), file)
    with pytest.raises(LayerglassError, match="mkdir, which is not loaded"):
        layerglass.diff(bench, dump)
    assert not (tmp_path / "ran").exists()


def operator_dump(folder, rows):
    """Each row is an operator's name, the size of its input and that of its output."""

    def tensor(size):
        return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4], "Max": size, "Min": -size, "Norm": size}

    folder.mkdir(parents=True)
    data = {f"{name}.forward": {"input_args": [tensor(a)], "output": [tensor(b)]} for name, a, b in rows}
    (folder / "dump.json").write_text(json.dumps({"level": "L1", "data": data}))
    return folder


def test_one_more_call_shifts_the_counters_and_loses_nothing(tmp_path):
    rows = [(f"Torch.mul.{index}", index + 1, index + 2) for index in range(400)]
    shifted = [
        (f"Torch.mul.{index + 1}", a * (1 + (a > 301)), b * (1 + (a > 300))) for index, (_, a, b) in enumerate(rows)
    ]
    report = layerglass.diff(
        operator_dump(tmp_path / "a", rows), operator_dump(tmp_path / "b", [("Torch.mul.0", 1, 1), *shifted])
    )
    assert [(c.node, c.golden_node) for c in report.culprits] == [("Torch.mul.301.forward", "Torch.mul.300.forward")]


def test_a_nan_is_followed_through_a_chain_of_ranks(tmp_path):
    nan = float("nan")
    operator_dump(tmp_path / "step0/rank0", [("Torch.add.0", 1, 2), ("Distributed.all_reduce.0", 2, nan)])
    operator_dump(tmp_path / "step0/rank1", [("Distributed.recv.0", 0, nan), ("Distributed.all_reduce.0", nan, nan)])
    operator_dump(tmp_path / "step0/rank2", [("Torch.log.0", 1, nan), ("Distributed.send.0", nan, 0)])
    assert [(c.node, c.rank) for c in layerglass.diff(tmp_path).culprits] == [("Torch.log.0.forward", 2)]
    report = layerglass.diff(tmp_path, rank=0)
    assert report.culprits == []
    assert report.recorded["overflow_routes"][0]["origin"] == {"step": 0, "rank": 2, "node": "Torch.log.0.forward"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("g.vis", ""),
        ("g.vis", "[1]"),
        ("g.vis", '{"NPU": {"root": "a", "node": {"a": {"subnodes": 3}}}}'),
        ("g.vis", '{"root": "a", "node": {'),
        ("g.vis.db", "no database"),
        ("dump.json", '{"data": {"Torch.add.0.forward": 3}}'),
        ("dump.json", '{"data": '),
    ],
)
@pytest.mark.parametrize("command", ["diff", "summary"])
def test_a_damaged_file_gives_one_line(tmp_path, cli, name, content, command):
    (tmp_path / name).write_text(content)
    result = cli(command, tmp_path / name)
    assert result.exit_code == 2
    assert result.stderr.count("\n") == 1
    assert str(tmp_path) in result.stderr
