"""For each parser: where to start, how to mutate, how an input becomes files, and what a user does with those."""

from __future__ import annotations

import contextlib
import json
import sqlite3
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import posting
import seeds
import traces
from mutations import document, fields_of, message, raw, text
from seeds import as_json, samples

import layerglass
from layerglass.base.files import to_json
from layerglass.base.processes import Worker
from layerglass.formats.assembly import all_graphs
from layerglass.formats.calls import Place
from layerglass.formats.logs import native, records
from layerglass.formats.msprobe import matching
from layerglass.formats.msprobe.stored import read_stored, write_changes
from layerglass.formats.msprobe.tensors import read_tensor
from layerglass.formats.onnx.model import describe, open_file
from layerglass.locating.recorded.mapping import read_overrides
from layerglass.op_support.ascend import atc
from layerglass.op_support.ascend.stores import Stores
from layerglass.profiling.comparison import compare_profiles
from layerglass.profiling.result import Profile
from layerglass.runtimes.inputs.files import read_inputs
from layerglass.training import listing
from layerglass.training import text as run_text
from layerglass.training.checkpoints import open_checkpoint
from layerglass.viewer import preferences
from layerglass.viewer.dashboard.notes import edit_notes

Write = Callable[[bytes, Path], Path]
HOME = Path(__file__).resolve().parents[1] / "build/fuzz"
_WORKER = Worker()
_OUR_LOG = "layerglass.1.rank0.a.arrows"
_EVENTS = "events.out.tfevents.1.host"


class Target(NamedTuple):
    seeds: Callable[[Path], list[bytes]]
    mutate: Callable[..., bytes]
    write: Write
    use: Callable[[Path], Any]


def _file(name: str, convert: Callable[[bytes], bytes] = bytes) -> Write:
    def write(data: bytes, folder: Path) -> Path:
        (folder / name).write_bytes(convert(data))
        return folder / name

    return write


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict | list) else value


def _framed(data: bytes) -> bytes:
    """With right checksums. A short record is repeated, as it is in the long logs that are read as tables."""
    log = b""
    for _, payload in fields_of(data):
        length = struct.pack("<Q", len(payload))
        sums = [struct.pack("<I", records.checksum(part)) for part in (length, payload)]
        log += (length + sums[0] + payload + sums[1]) * (30 if len(payload) < 64 and len(data) % 2 else 1)
    return log


def _batch(data: bytes) -> bytes:
    cells = [cell for *row, last in json.loads(data) for cell in (*row, _cell(last).encode("latin1"))]
    return native.header() + native.encode(cells)


def _safetensors(data: bytes) -> bytes:
    header, tensors = json.loads(data)
    header["__metadata__"] = {key: _cell(value) for key, value in header["__metadata__"].items()}
    encoded = json.dumps(header).encode()
    return struct.pack("<Q", len(encoded)) + encoded + bytes.fromhex(tensors)


def _write_capture(data: bytes, folder: Path) -> Path:
    header, lines, tensors = json.loads(data)
    (folder / "capture.json").write_text(json.dumps(header))
    (folder / "step0.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (folder / "step0.bin").write_bytes(bytes.fromhex(tensors))
    return folder


def _write_dump(data: bytes, folder: Path) -> Path:
    documents = json.loads(data)
    for name in documents.keys() & {"dump.json", "construct.json", "stack.json"}:
        (folder / name).write_text(json.dumps(documents[name]))
    return folder


def _write_database(data: bytes, folder: Path) -> Path:
    with contextlib.closing(sqlite3.connect(folder / "graph.vis.db")) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        tables = json.loads(data)
        for name in tables.keys() & seeds.VIS_TABLES:
            rows = tables[name]
            columns = [column for column in rows[0] if column.isidentifier()]
            database.execute(f"CREATE TABLE {name} ({', '.join(columns)})")
            cells = [[_cell(row.get(column)) for column in columns] for row in rows]
            database.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})", cells)
    return folder / "graph.vis.db"


def _archive(name: str, members: Callable[[bytes], dict[str, Any]]) -> Write:
    def write(data: bytes, folder: Path) -> Path:
        with zipfile.ZipFile(folder / name, "w") as archive:
            for member, content in members(data).items():
                archive.writestr(member, _cell(content))
        return folder / name

    return write


def _by_first_byte(*names: str) -> Write:
    return lambda data, folder: _file(names[data[0] % len(names)])(data[1:], folder)


def _show(model: Any) -> None:
    graph = layerglass.open_graph(model)
    summary = layerglass.summary(graph)
    to_json(summary.to_dict())
    for shown in (str(summary), *(layerglass.render(graph, format=format) for format in ("txt", "svg"))):
        shown.encode()
    for value in (value for part in all_graphs(graph) for value in part.values if value.load):
        value.load()


def _show_onnx(path: Path) -> None:
    """Without shape inference, whose child process would slow the fuzzer tenfold."""
    _show(describe(open_file(path), infer=lambda model, _: model))


def _analyze(path: Path) -> None:
    _show(path)
    _tell(layerglass.analyze(path, ["ascend"], atc=False))


def _analyze_onnx(path: Path) -> None:
    """One child process serves all inputs, since starting it would slow the fuzzer tenfold."""
    lent = SimpleNamespace(start=_WORKER.start, call=_WORKER.call, close=lambda: None)
    with mock.patch("layerglass.op_support.api.Worker", lambda: lent):
        _tell(layerglass.analyze(path, ["ascend", "tensorrt", "cuda", "coreml"], atc=False))


def _tell(result: Any) -> None:
    to_json(result.to_dict())
    str(result).encode()


def _use_report(path: Path) -> None:
    _tell(report := layerglass.Report.load(path))
    _show(path)
    report.save(path.with_name("again.vis"))


def _use_profile(path: Path) -> None:
    _tell(profile := Profile.load(path))
    _tell(compare_profiles(profile, profile))
    _show(path)


def _use_trace(read: Callable[[Path], Profile], path: Path) -> None:
    """What was measured is printed, and what is saved opens again."""
    _tell(profile := read(path))
    profile.save(saved := path.with_name("profile.json"))
    _use_profile(saved)


def _diagnose(path: Path) -> None:
    _show(path)
    _tell(layerglass.diff(path, jobs=1))


def _compare_with(target: str) -> Callable[[Path], None]:
    """Beside its unchanged seed, on either side, a recording gets as far as the blame and the exported graph."""

    def compare(path: Path) -> None:
        _diagnose(path)
        (unchanged := path / "unchanged").mkdir()
        TARGETS[target].write((HOME / target / "corpus/seed0").read_bytes(), unchanged)
        for sides in ((unchanged, path), (path, unchanged)):
            _tell(report := layerglass.diff(*sides, jobs=1))
        report.save(path / "both.vis.db")

    return compare


def _use_graph(path: Path) -> None:
    """The viewer has a reader of its own, which keeps every field, and matches nodes by hand."""
    with contextlib.suppress(layerglass.LayerglassError):
        stored = read_stored(path, Place(0, 0))
        to_json(stored.bands())
        nodes = stored.sides[0].node if stored.sides[1:] else {}
        for name, partner in [(name, node.partner) for name, node in nodes.items() if node.partner][:3]:
            for edit in matching.unmatching(stored, name, True):
                matching.apply(stored, edit, ())
            for edit in matching.matching(stored, name, partner, True):
                matching.apply(stored, edit, ())
        if stored.changed:
            write_changes(path, {Place(0, 0): stored})
    _diagnose(path)


def _list_run(path: Path) -> None:
    run = layerglass.read_run(path)
    entries = [run.to_dict()]
    to_json(entries)
    run_text.listing(entries, ()).encode()
    listing.as_csv(entries)
    _ = run.restarts, run.to_arrow()
    for kind in ("histogram", "image", "text", "tensor"):
        for tag in run.tags(kind):
            with contextlib.suppress(layerglass.LayerglassError):
                run.entry(tag, kind)
    for graph in filter(None, (run.graph(), run.pipeline())):
        _show(graph)


def _use_tensor(path: Path) -> None:
    np.array(read_tensor(path.parent, path.name))


def _use_checkpoint(path: Path) -> None:
    _show(path)
    open_checkpoint(path).state()


def _use_table(path: Path) -> None:
    """On a Caffe net, which needs no child process."""
    net = path.with_name("net.prototxt")
    net.write_bytes(*_small("CAFFE"))
    _tell(layerglass.analyze(net, [path]))


def _write_store(data: bytes, folder: Path) -> Path:
    home = folder / "built-in/op_impl/ai_core/tbe/config/ascend310"
    home.mkdir(parents=True)
    (home / "aic-ascend310-ops-info.json").write_bytes(data)
    return folder


def _use_store(folder: Path) -> None:
    with contextlib.suppress(ValueError):  # Its documented refusal, which becomes a note.
        stores = Stores(folder, "Ascend310")
        _ = stores.kernels("Relu"), stores.kernels("Add"), stores.is_rewritten(native.Relu)


def _use_preferences(path: Path) -> None:
    with mock.patch.object(preferences, "_path", lambda: path):
        preferences.write("language", "zh")
        to_json(preferences.read())


def _small(*names: str) -> list[bytes]:
    import small_models

    made = (getattr(small_models, name) for name in names)
    return [seed() if callable(seed) else seed.encode() for seed in made]


def _samediff(_: Path) -> list[bytes]:
    from test_other_tools_logs import samediff_log

    return [samediff_log(2)]


def _onnx(_: Path) -> list[bytes]:
    return [model.SerializeToString() for model in seeds.onnx_models()] + samples("msit/*.onnx")


# fmt: off
TARGETS = {
    "report": Target(seeds.report, document, _file("report.json"), _use_report),
    "run-rows": Target(seeds.run_rows, document, _file(_OUR_LOG, _batch), _list_run),
    "capture": Target(seeds.capture, document, _write_capture, _compare_with("capture")),
    "dump": Target(seeds.dump, document, _write_dump, _compare_with("dump")),
    "vis": Target(seeds.vis, document, _file("graph.vis"), _use_graph),
    "vis-db": Target(seeds.vis_tables, document, _write_database, _use_graph),
    "profile": Target(seeds.profile, document, _file("profile.json"), _use_profile),
    "torch-trace": Target(traces.of_torch, document, _file("trace.json"), partial(_use_trace, traces.read_torch)),
    "onnx-trace": Target(traces.of_onnx, document, _file("trace.json"), partial(_use_trace, traces.read_onnx)),
    "graph-requests": Target(posting.graph_requests, document, partial(posting.write, "graphs"), posting.send),
    "run-requests": Target(posting.run_requests, document, partial(posting.write, "runs"), posting.send),
    "pt2": Target(seeds.program, document, _archive("model.pt2", json.loads), _show),
    "checkpoint": Target(seeds.checkpoint, document, _file("model.safetensors", _safetensors), _use_checkpoint),
    "shards": Target(
        lambda _: as_json({"weight_map": {"w": "a.safetensors"}}), document, _file("a.safetensors.index.json"), _show),
    "pt": Target(
        seeds.tensor_pickles, raw, _archive("a.pt", lambda data: {"a/data.pkl": data, "a/data/0": bytes(24)}),
        _use_tensor),
    "gguf": Target(seeds.gguf_file, raw, _file("model.gguf"), _show),
    "onnx": Target(_onnx, message, _file("model.onnx"), _show_onnx),
    "onnx-analysis": Target(_onnx, message, _file("model.onnx"), _analyze_onnx),
    "onnx-text": Target(lambda _: seeds.onnx_texts(), text, _file("model.onnxtxt"), _show_onnx),
    "caffe-text": Target(
        lambda _: _small("CAFFE") + samples("models/caffe/[cl]*.prototxt", "models/caffe/mt*.prototxt"), text,
        _file("net.prototxt"), _analyze),
    "caffe": Target(
        lambda _: _small("caffemodel") + samples("models/caffe/*.caffemodel"), message, _file("net.caffemodel"), _show),
    "tensorflow-text": Target(
        lambda _: _small("GRAPH_DEF") + samples("models/tf/*.pbtxt"), text, _file("graph.pbtxt"), _analyze),
    "tensorflow": Target(
        lambda _: _small("binary_graph_def") + samples("models/tf/**/*.pb"), message, _file("graph.pb"), _analyze),
    "tflite": Target(
        lambda _: _small("tflite_model") + samples("models/tflite/*.tflite"), raw, _file("model.tflite"), _show),
    "relay": Target(
        lambda _: _small("RELAY") + samples("models/relay/[bc]*", "models/relay/mnist*"), text, _file("model.relay"),
        _show),
    "run": Target(lambda folder: [seeds.run_file(folder).read_bytes()], raw, _file(_OUR_LOG), _list_run),
    "event-frames": Target(seeds.tensorboard_logs, raw, _file(_EVENTS), _list_run),
    "tensorboard": Target(
        lambda folder: seeds.events(*seeds.tensorboard_logs(folder)), message, _file(_EVENTS, _framed), _list_run),
    "mindspore": Target(
        lambda _: seeds.events(*seeds.mindspore_logs("_MS")), message, _file("summary.1.host_MS", _framed), _list_run),
    "mindspore-lineage": Target(
        lambda _: seeds.events(*seeds.mindspore_logs("_lineage")), message, _file("summary.1.host_lineage", _framed),
        _list_run),
    "samediff": Target(_samediff, raw, _file("ui.bin"), _list_run),
    "inputs": Target(
        seeds.input_files, raw, _by_first_byte("x.npy", "x.npz", "x.safetensors", "x.json"),
        lambda path: read_inputs([str(path)])),
    "mapping": Target(
        lambda _: [b'\0{"a.0": "b.0"}', b"\1Block:\n  a: &n b\n  0: *n\n", b'\2{"a": "b"}'], text,
        _by_first_byte("map.json", "map.yaml", "map.vis.config"), lambda path: read_overrides([path])),
    "table": Target(lambda _: [seeds.TABLE], text, _file("table.csv"), _use_table),
    "atc-output": Target(
        lambda _: [seeds.ATC_OUTPUT], text, _file("atc.log"),
        lambda path: atc.complaints_in(path.read_text(errors="replace"))),
    "atc-listing": Target(lambda _: as_json(seeds.ATC_LISTING), document, _file("model.om.json"), atc.read_listing),
    "operator-store": Target(lambda _: as_json(seeds.STORE), document, _write_store, _use_store),
    "notes": Target(
        lambda _: as_json({"format": "layerglass-notes", "version": 1, "note": "a", "tags": ["b"]}), document,
        _file("layerglass-notes.json"), lambda path: edit_notes(path.parent, ("a", "b"), ["c"], ["b"])),
    "preferences": Target(
        lambda _: as_json({"version": 1, "settings": {"theme": "dark", "colours": [{"to": 0.5}]}}), document,
        _file("viewer.json"), _use_preferences),
}
# fmt: on
