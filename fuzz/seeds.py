"""Valid inputs to start from: made by code, and taken from ../shared/samples where that is present."""

from __future__ import annotations

import io
import json
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import layerglass

SAMPLES = Path(__file__).resolve().parents[2] / "shared/samples"
VIS_TABLES = ("tb_nodes", "tb_stack", "tb_config")
TABLE = b"""# layerglass-operators 1
op,domain,opsets,dtypes,supported,subject,test,operand
MatMul,,1-8 13+,float32 int8,1,,,
Relu,ai.onnx,*,,yes,,,
Conv,,11,float16,1,attr.group,in,1 2
Conv,,,,,rank(input0),max,4
Convolution,,,,,shape(input0)[2:],range,1 64
Convolution,,,,,product(attr.kernel_size),min,1
ReLU,,,,,input0,constant,
"""
ATC_OUTPUT = b"""ATC start working now, please wait for a moment.
E19010: No parser is registered for Op [crop_1, optype [ai.onnx::18::CenterCropPad]].
EZ3002: Optype [Unique] of Ops kernel [AIcoreEngine] is unsupported. Reason: 3.
        No supported Ops kernel and engine are found for [dedupe], optype [Unique].
        IR for Op [own, optype [Own]], is not registered.
"""
_ATTRIBUTES = [
    {"key": "_ge_attr_op_kernel_lib_name", "value": {"s": "AIcoreEngine"}},
    {"key": "_datadump_original_op_names", "value": {"list": {"s": ["a", "b"]}}},
]
ATC_LISTING = {"graph": [{"op": [{"name": "a", "type": "Relu", "attr": _ATTRIBUTES}, {"name": "c", "type": "Cast"}]}]}
STORE = {"Relu": {"input0": {"dtype": "float16,float"}}, "AddD": {"input0": {"type": "DT_INT32,all"}}}
_BRANCHES = """<ir_version: 10, opset_import: ["" : 17, "own" : 1]>
g (float[n, 2, 5, 5] x, bool flag) => (float[n, 3, 3, 3] y) <int64 turns = {2}, float[3] b = {1, 2, 3}> {
  c = Conv<group = 1, strides = [1, 1], kernel_shape = [3, 3]>(x, w, b)
  k = Constant<value = float[3, 3] {1, 2, 3, 4, 5, 6, 7, 8, 9}>()
  e = Einsum<equation = "abcd,de->abce">(c, k)
  m = MatMul(e, k)
  t = own.twice(m)
  l = Loop(turns, flag, t) <body = turn (int64 i, bool on, float[] v) => (bool go, float[] u) {
    go = Identity(on)
    u = Gemm<transB = 1>(v, k)
  }>
  y = If(flag) <then_branch = yes () => (float[] a) { a = Relu(l) }, else_branch = no () => (float[] z) { z = Neg(l) }>
}
<domain: "own", opset_import: ["" : 17]> twice (p) => (q) { q = Add(p, p) }
"""


def samples(*patterns: str) -> list[bytes]:
    return [path.read_bytes() for pattern in patterns for path in SAMPLES.glob(pattern) if path.stat().st_size < 50_000]


def as_json(*documents: Any) -> list[bytes]:
    return [json.dumps(document).encode() for document in documents]


def onnx_models() -> list[Any]:
    import onnx
    from small_models import ONNX_TEXT

    branches = onnx.parser.parse_model(_BRANCHES)
    branches.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((3, 2, 3, 3), np.float32), "w"))
    for node in branches.graph.node:
        node.name = f"/block.0/{node.op_type}"
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'block.0', 'add']")
    large = onnx.parser.parse_model(ONNX_TEXT)
    large.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((3, 400), np.float32), "weight"))
    return [branches, large]


def onnx_texts() -> list[bytes]:
    from google.protobuf import json_format, text_format

    model = onnx_models()[0]
    return [text_format.MessageToBytes(model), json_format.MessageToJson(model).encode()]


def small_module() -> tuple[Any, dict[str, Any]]:
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()), {"input": torch.ones(2, 3)}


def _report() -> Any:
    import copy

    golden, inputs = small_module()
    suspect = copy.deepcopy(golden)
    suspect[0].bias.data += 1
    return layerglass.diff(golden, suspect, inputs)


def report(folder: Path) -> list[bytes]:
    _report().save(folder / "report.json")
    return [(folder / "report.json").read_bytes()]


def profile(folder: Path) -> list[bytes]:
    layerglass.profile(*small_module()).save(folder / "profile.json")
    return [(folder / "profile.json").read_bytes()]


def program(folder: Path) -> list[bytes]:
    import torch

    module, inputs = small_module()
    torch.export.save(torch.export.export(module, tuple(inputs.values())), folder / "model.pt2")
    with zipfile.ZipFile(folder / "model.pt2") as archive:
        return as_json({name: json.loads(archive.read(name)) for name in archive.namelist() if name.endswith(".json")})


def capture(folder: Path) -> list[bytes]:
    from recorded import captured

    home = captured(*small_module(), folder / "capture", tensors=True) / "rank0"
    lines = list(map(json.loads, (home / "step0.jsonl").read_bytes().splitlines()))
    return as_json([json.loads((home / "capture.json").read_bytes()), lines, (home / "step0.bin").read_bytes().hex()])


def dump(folder: Path) -> list[bytes]:
    from recorded import dumped

    home = dumped(*small_module(), folder / "dump", "md5") / "step0/rank"
    return as_json({path.name: json.loads(path.read_bytes()) for path in home.glob("*.json")})


def compared_dumps(folder: Path, name: str) -> Path:
    from recorded import dumped

    sides = (dumped(*small_module(), folder / side) for side in ("golden", "suspect"))
    layerglass.diff(*sides).save(folder / name)
    return folder / name


def vis(folder: Path) -> list[bytes]:
    ours = json.loads(compared_dumps(folder, "both.vis").read_bytes())
    theirs = {key: part for key, part in ours.items() if key != "layerglass"}
    return as_json(ours, theirs) + samples("msprobe/public/mock_single*.vis")


def vis_tables(folder: Path) -> list[bytes]:
    """The rows of each table, with the JSON in a cell unpacked so that it is mutated as JSON."""
    with closing(sqlite3.connect(compared_dumps(folder, "both.vis.db"))) as database:
        database.row_factory = sqlite3.Row
        tables = {name: database.execute(f"SELECT * FROM {name}").fetchall() for name in VIS_TABLES}
    return as_json({name: [dict(zip(r.keys(), map(_opened, r), strict=True)) for r in t] for name, t in tables.items()})


def _opened(cell: Any) -> Any:
    return json.loads(cell) if isinstance(cell, str | bytes) and cell[:1] in ("[", "{", b"[", b"{") else cell


def tensor_pickles(folder: Path) -> list[bytes]:
    import torch

    pickles = []
    for tensor in (torch.ones(2, 3).T, torch.nn.Parameter(torch.ones(4)), torch.ones(3).to(torch.uint16)):
        torch.save(tensor, file := io.BytesIO())
        pickles.append(zipfile.ZipFile(file).read("archive/data.pkl"))
    return pickles


def input_files(folder: Path) -> list[bytes]:
    """The first byte chooses the suffix."""
    from safetensors.numpy import save

    array = np.ones((2, 3), np.float32)
    np.save(single := io.BytesIO(), array)
    np.savez_compressed(several := io.BytesIO(), data=array)
    files = single.getvalue(), several.getvalue(), save({"data": array}), b'{"data": [[1, 2.5, 3]], "more": {"n": 2}}'
    return [bytes([kind]) + file for kind, file in enumerate(files)]


def gguf_file(folder: Path) -> list[bytes]:
    import gguf

    writer, kind = gguf.GGUFWriter(folder / "seed.gguf", "llama"), gguf.GGMLQuantizationType.Q8_0
    writer.add_rope_freq_base(1e4)
    writer.add_token_list(["a", "b"])
    writer.add_tensor("blk.0.ffn_up.weight", gguf.quantize(np.ones((2, 32), np.float32), kind), raw_dtype=kind)
    writer.add_tensor("output_norm.weight", np.ones(2, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return [(folder / "seed.gguf").read_bytes()]


def run_file(folder: Path) -> Path:
    module, inputs = small_module()
    with layerglass.Run(folder / "run", {"lr": 0.1, "seed": 1}) as run:
        for step in range(3):
            run.log({"loss": 1 / (step + 1)}, step)
        run.log_histogram("weights/0", np.arange(5.0), bins=3)
        run.log_text("note", "a note")
        run.log_tensor("tensor", np.ones(2))
        run.log_graph(module, inputs)
        run.describe(pipeline=[{"name": "a", "role": "source", "parameters": {}, "inputs": []}], metrics={"a": 1})
        run.describe(checkpoints=[{"path": "a"}], checkpoint_folders=["a"], seeds={"torch": 1})
        run.restart(2)
    return next((folder / "run").glob("*.arrows"))


def run_rows(folder: Path) -> list[bytes]:
    import pyarrow as pa

    rows = pa.ipc.open_stream(run_file(folder).read_bytes()).read_all().to_pylist()
    opened = [[*list(row.values())[:-1], _opened(row["data"])] for row in rows]
    opened.append(["finding", "nonfinite", 1, 1.0, 0.0, {"evidence": "NaN", "layer": "0", "batch": "a"}])
    return as_json([[cell.decode("latin1") if isinstance(cell, bytes) else cell for cell in row] for row in opened])


def events(*logs: bytes) -> list[bytes]:
    """Records without their framing, as the repeated field 1 of a message: a few of each length."""
    from small_models import field

    seeds = []
    for log in logs:
        at, by_length = 0, {}
        while at < len(log):
            length = int.from_bytes(log[at : at + 8], "little")
            by_length.setdefault(length, log[at + 12 : at + 12 + length])
            at += length + 16
        payloads = [field(1, payload) for payload in by_length.values() if len(payload) < 30_000]
        seeds += [b"".join(payloads[start : start + 4]) for start in range(0, len(payloads), 4)]
    return seeds


def tensorboard_logs(folder: Path) -> list[bytes]:
    from torch.utils.tensorboard import SummaryWriter

    module, inputs = small_module()
    with SummaryWriter(folder / "events") as writer:
        for step in range(30):
            writer.add_scalar("loss", 1 / (step + 1), step)
        writer.add_scalar("new", 1.0, 1, new_style=True)
        writer.add_histogram("weights", np.arange(5.0), 1, bins=3)
        writer.add_text("note", "a note")
        writer.add_tensor("tensor", inputs["input"])
        writer.add_graph(module, inputs["input"])
        writer.add_hparams({"lr": 0.1}, {"accuracy": 1})
    return [path.read_bytes() for path in (folder / "events").rglob("*tfevents*")]


def mindspore_logs(suffix: str) -> list[bytes]:
    return [path.read_bytes() for path in SAMPLES.glob(f"runs/mindspore/*/*{suffix}")]


def checkpoint(folder: Path) -> list[bytes]:
    from layerglass.training.checkpoints import write_state

    facts = {"number": 1, "step": 2, "epoch": 0, "time": 1.0, "metrics": {"loss": 1.0}, "run": "a"}
    write_state(folder / "saved", {"model": {"w": np.ones(2, np.float32)}, "more": (1, [b"a"], {2: None})}, facts)
    content = (folder / "saved").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header["__metadata__"] = {key: _opened(text) for key, text in header["__metadata__"].items()}
    return as_json([header, content[end:].hex()])
