"""TensorBoard logs come from PyTorch's real writer. The others are encoded here from their schemas."""

import json
import struct

import flatbuffers
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import masked_crc32c
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import scalar

from layerglass import Run, read_run
from layerglass.formats.logs import tensorboard
from layerglass.training import logfiles, read_runs


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + struct.pack("<I", masked_crc32c(length)) + payload + struct.pack("<I", masked_crc32c(payload))


def event(tag, step, value, **style):
    return framed(Event(wall_time=1e9 + step, step=step, summary=scalar(tag, value, **style)).SerializeToString())


def test_all_that_pytorch_writes_is_read(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())
    with SummaryWriter(tmp_path / "a") as writer:
        writer.add_scalar("loss", 0.5, 1)
        writer.add_histogram("w", torch.arange(10.0), 1)
        writer.add_image("i", torch.zeros(3, 4, 6), 1)
        writer.add_text("note", "héllo", 1)
        writer.add_tensor("t", torch.eye(2), 1)
        writer.add_graph(model, torch.ones(1, 2))
        writer.add_hparams({"lr": 0.1, "depth": 3, "kind": "sgd"}, {"score": 1})
    (log,) = read_runs(tmp_path)
    assert (log.name, log.status, log.tags()) == ("a", "unknown", ["loss", "score"])
    assert log.config == {"lr": 0.1, "depth": 3, "kind": "sgd"}
    histogram = log.entry("w", "histogram")
    assert (histogram.size, histogram.sum, histogram.edges[0], histogram.edges[-1]) == (10, 45, 0, 9)
    assert (log.entry("i", "image").width, log.entry("note/text_summary", "text")) == (6, "héllo")
    assert log.entry("t", "tensor").tolist() == [[1, 0], [0, 1]]
    assert ("aten::relu", ("1",)) in [(node.op, node.scope) for node in log.graph().nodes]


def test_trials_logged_through_one_writer_stay_apart(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for rate in (1, 2):
            writer.add_hparams({"lr": rate}, {"score": rate})
    assert [log.config for log in read_runs(tmp_path)] == [{}, {"lr": 1}, {"lr": 2}]


@pytest.mark.parametrize("purge", [5, None])
def test_a_resume_leaves_what_came_after_its_step_to_an_earlier_attempt(tmp_path, purge):
    with SummaryWriter(tmp_path) as writer:
        for step in range(10):
            writer.add_scalar("loss", 1, step)
            if step % 4 == 0:
                writer.add_scalar("rare", 1, step)
    with SummaryWriter(tmp_path, purge_step=purge) as writer:
        for step in (5, 6):
            writer.add_scalar("loss", 2, step)
    log, earlier = read_runs(tmp_path)
    assert (log.scalar("loss")[1].tolist(), log.steps("rare").tolist()) == ([1] * 5 + [2] * 2, [0, 4])
    assert (log.restarts, len(earlier.steps("loss")), earlier.steps("rare").tolist()) == ([5], 10, [0, 4, 8])


def test_tensorboards_repeated_steps_are_all_kept(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for at in range(150):
            writer.add_scalar("loss", at, at % 50)
            writer.add_scalar("no_step", 1.0)
    log = read_run(tmp_path)
    assert (log.scalar("loss")[1].tolist(), len(log.steps("no_step"))) == (list(range(150)), 150)


def test_a_rerun_under_tensorboard_has_its_own_hyperparameters(tmp_path):
    for rate in (1, 2):
        with SummaryWriter(tmp_path) as writer:
            for step in range(3):
                writer.add_scalar("loss", rate, step)
            writer.add_hparams({"lr": rate}, {"score": rate})
    found = [(log.name, log.config, log.scalar("score")[1].tolist()) for log in read_runs(tmp_path)]
    assert found == [(".", {"lr": 2}, [2]), (".@1", {"lr": 1}, [1])]


def test_writers_of_different_tags_and_an_idle_one_make_one_tensorboard_run(tmp_path):
    for tag in (None, "train", "val", None):
        with SummaryWriter(tmp_path) as writer:
            for step in range(3 if tag else 0):
                writer.add_scalar(tag, 1, step)
    assert [log.tags() for log in read_runs(tmp_path)] == [["train", "val"]]


@pytest.mark.parametrize(("tag", "expected"), [("other", [["loss", "other"]]), ("loss", [["loss"], ["loss"]])])
def test_tensorboards_log_beside_ours_neither_hides_it_nor_doubles_its_points(tmp_path, tag, expected):
    with Run(tmp_path, {"lr": 1}) as run, SummaryWriter(tmp_path) as writer:
        for step in range(3):
            run.log({"loss": 1.0}, step)
            writer.add_scalar(tag, 2, step)
    logs = read_runs(tmp_path)
    assert [log.tags() for log in logs] == expected
    assert (logs[0].config, logs[0].scalar("loss")[1].tolist()) == ({"lr": 1}, [1, 1, 1])


def test_every_picture_of_a_tensorflow_image_summary_is_read(tmp_path):
    tensor = (1, 7, 2, (2, (1, 4)), 8, "3", 8, "2", 8, "first", 8, "second")
    value = (1, "digits", 8, tensor, 9, (1, (1, "images")))
    (tmp_path / "events.out.tfevents.1.host").write_bytes(framed(message(1, 1.0, 2, 1, 5, (1, value))))
    log = read_run(tmp_path)
    found = {tag: log.entry(tag, "image").encoded for tag in log.tags("image")}
    assert found == {"digits": b"first", "digits/1": b"second"}


@settings(max_examples=12, deadline=None)
@given(st.lists(st.text(min_size=1, max_size=120), min_size=1, max_size=4, unique=True), st.integers(0, 2**40))
def test_the_bulk_reader_agrees_with_tensorboards_own(tmp_path_factory, tags, first):
    path = tmp_path_factory.mktemp("log") / "events.out.tfevents.1.host"
    values = [0.0, np.nan, -np.inf, 1e-30, *np.random.default_rng(first).normal(size=146)]
    styles = [{}, {"new_style": True}, {"new_style": True, "double_precision": True}, {}]
    rows = [
        (tag, first + at, x, style) for at, x in enumerate(values) for tag, style in zip(tags, styles, strict=False)
    ]
    path.write_bytes(b"".join(event(*row[:3], **row[3]) for row in rows))
    expected = {}
    for found in LegacyEventFileLoader(str(path)).Load():
        (value,) = found.summary.value
        number = [*value.tensor.float_val, *value.tensor.double_val, value.simple_value][0]
        expected.setdefault(value.tag, []).append((found.step, found.wall_time, number))
    log = read_run(path)
    assert log.tags() == sorted(expected)
    for tag, points in expected.items():
        np.testing.assert_array_equal(np.stack([log.steps(tag), log.times(tag), log.scalar(tag)[1]], 1), points)


def test_a_growing_file_gives_each_point_once_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(logfiles, "_BLOCK", 200)
    records = [event("x" * (1 + step % 2 * 300), step, step + 0.5) for step in range(60)]
    data, ends = b"".join(records), np.cumsum([len(record) for record in records])
    path = tmp_path / "events.out.tfevents.1.host"
    path.touch()
    log = read_run(tmp_path)
    for cut in [*range(0, len(data), 97), len(data)]:
        kept = data[:cut] + bytes(cut % 2 * 500)
        path.write_bytes(kept)
        log.refresh()
        assert sum(len(log.steps(tag)) for tag in log.tags()) == sum(kept[:end] == data[:end] for end in ends)


@pytest.mark.parametrize("damage", ["length", "value", "torn"])
def test_one_damaged_record_costs_one_point(tmp_path, damage):
    records = [bytearray(event("loss", step, 1.0)) for step in range(100)]
    if damage == "torn":
        del records[50][20:]
    else:
        records[50][0 if damage == "length" else -5] ^= 4
    (tmp_path / "events.out.tfevents.1.host").write_bytes(b"".join(records))
    log = read_run(tmp_path)
    assert (set(range(100)) - set(log.steps("loss")), set(log.scalar("loss")[1])) == ({50}, {1})
    assert "damaged" in log.problems[0]


def test_the_cache_is_used_but_never_for_another_file(tmp_path, monkeypatch):
    path = tmp_path / "events.out.tfevents.1.host"
    filler = framed(Event(file_version="x" * 3000).SerializeToString()) * 100
    path.write_bytes(event("loss", 1, 1.0) + filler)
    read_run(tmp_path)
    scanned, scan = [], tensorboard.scan
    monkeypatch.setattr(tensorboard, "scan", lambda block, index: scanned.append(block) or scan(block, index))
    with path.open("ab") as file:
        file.write(event("loss", 2, 2.0))
    assert (read_run(tmp_path).scalar("loss")[1].tolist(), scanned) == ([1, 2], [event("loss", 2, 2.0)])
    path.write_bytes(event("loss", 1, 7.0) + filler)
    assert read_run(tmp_path).scalar("loss")[1].tolist() == [7]


def message(*fields):
    """Protobuf, from pairs of a field's number and its content. A list of one float stands for a float32."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def encoded(number, content):
        if isinstance(content, int):
            return varint(number << 3) + varint(content)
        if isinstance(content, float):
            return varint(number << 3 | 1) + struct.pack("<d", content)
        if isinstance(content, list):
            return varint(number << 3 | 5) + struct.pack("<f", *content)
        content = message(*content) if isinstance(content, tuple) else content.encode()
        return varint(number << 3 | 2) + varint(len(content)) + content

    return b"".join(encoded(*pair) for pair in zip(fields[::2], fields[1::2], strict=True))


def test_mindspore_summaries_and_lineage(tmp_path):
    values = [(1, "loss/auto", 3, [step / 4]) for step in range(1, 41)]
    histogram = (1, "w", 9, (1, (1, 0.0, 2, 0.5, 3, 2), 1, (1, 0.5, 2, 0.5, 3, 1), 2, 1, 5, 1.0))
    tensor = (1, "t", 8, (1, 2, 2, 4, 3, [1], 3, [2]))
    node = (1, (1, "inputs0"), 1, (1, "fc.weight"), 2, "1", 3, "MatMul", 4, "Default/fc-Dense")
    summaries = [message(1, 1.0, 2, step, 5, (1, value)) for step, value in enumerate(values, 1)]
    summaries += [summaries[-1], message(1, 1.0, 2, 3, 5, (1, histogram, 1, tensor))]
    summaries += [message(4, (1, node, 3, (1, "inputs0"), 3, (1, "fc.weight")))]
    source = (2, (1, (1, "op_type", 2, "Mnist")), 4, (1, (1, (1, "sampler_name", 2, "Random"))))
    lineage = [
        message(6, (1, (1, "Adam", 2, [0.1], 8, 32), 2, (2, 48))),
        message(7, (2, json.dumps({"Accuracy": 0.5}))),
        message(10, (1, (3, (1, "hidden", 2, 8)))),
        message(9, (1, source, 2, (1, (1, "op_type", 2, "Batch"), 4, (1, "batch_size", 2, 32)))),
    ]
    for ending, payloads in (("MS", summaries), ("lineage", lineage)):
        (tmp_path / f"events.out.events.summary.1.0.host_{ending}").write_bytes(b"".join(map(framed, payloads)))
    log = read_run(tmp_path)
    assert log.scalar("loss/auto")[1].tolist() == [step / 4 for step in range(1, 41)]
    assert (log.entry("w", "histogram").edges.tolist(), log.entry("w", "histogram").size) == ([0, 0.5, 1], 4)
    assert (log.entry("t", "tensor").dtype, log.entry("t", "tensor").tolist()) == ("int32", [1, 2])
    assert (log.graph().nodes[0].scope, list(log.graph().inputs)) == (("Default", "fc"), ["inputs0"])
    assert log.config == {"optimizer": "Adam", "learning_rate": 0.1, "batch_size": 32, "hidden": 8}
    assert (log.lineage["metrics"], log.lineage["dataset"]) == ({"Accuracy": 0.5}, {"size": 48})
    assert [node.op for node in log.pipeline().nodes] == ["Random", "Mnist", "Batch"]
    assert [(found.kind, found.layer) for found in log.findings() if found.kind == "nonfinite"] == [("nonfinite", "w")]


def test_only_mindspores_identical_copy_counts_once(tmp_path):
    points = [(1, 4.0), (2, 3.0), (2, 3.0), (2, 5.0), (1, 5.0), (3, np.nan), (3, np.nan)]
    values = [(step, (1, "loss", 3, [value])) for step, value in points]
    values += [(2, (1, "t", 8, (1, 1, 2, 11, 3, [value]))) for value in (1, 1, 2)]
    records = (framed(message(1, float(at), 2, step, 5, (1, value))) for at, (step, value) in enumerate(values))
    (tmp_path / "events.out.events.summary.1.0.host_MS").write_bytes(b"".join(records))
    log = read_run(tmp_path)
    np.testing.assert_array_equal(log.scalar("loss"), [[1, 2, 2, 1, 3], [4, 3, 5, 5, np.nan]])
    assert [log.entry("t", "tensor", position=at).item() for at in range(len(log.steps("t", "tensor")))] == [1, 2]


def flat(fields):
    """A FlatBuffer, from a table's fields in the schema's order. Numbers are NumPy's, which gives their widths."""
    builder = flatbuffers.Builder(0)

    def offset(item):
        if isinstance(item, str):
            return builder.CreateString(item)
        if isinstance(item, np.ndarray):
            return builder.CreateNumpyVector(item)
        parts = [part if part is None or isinstance(part, np.integer) else offset(part) for part in item]
        if isinstance(item, list):
            builder.StartVector(4, len(parts), 4)
            for part in reversed(parts):
                builder.PrependUOffsetTRelative(part)
            return builder.EndVector()
        builder.StartObject(len(parts))
        for slot, part in enumerate(parts):
            if isinstance(part, np.integer):
                getattr(builder, f"Prepend{part.dtype.name.title()}Slot")(slot, int(part), 0)
            elif part is not None:
                builder.PrependUOffsetTRelativeSlot(slot, part, 0)
        return builder.EndObject()

    builder.Finish(offset(fields))
    return bytes(builder.Output())


def frame(header, content=None):
    header, content = flat(header), b"" if content is None else flat(content)
    return struct.pack(">ii", len(header), len(content)) + header + content


def samediff_log(steps, appended=False):
    byte, word = np.int8, np.int32
    variables = [
        (None, name, byte(role), byte(5), np.array([-1, 2])) for name, role in (("in", 3), ("w", 0), ("out", 2))
    ]
    frames = [frame((byte(0),), (["in"], None, ["out"], variables, [("mm", "matmul", ["in", "w"], ["out"])]))]
    frames = [] if appended else [*frames, frame((byte(2),))]
    for index, name in enumerate(["losses/mse", "logUpdateRatio/w"]):
        frames.append(frame((byte(0), byte(0), word(-1), np.int64(1000)), (word(index), name)))
    for step in steps:
        for index, value in enumerate([1 / (step + 1), -10]):
            array = np.array([0, 8192, 1, 99]), np.array([value], ">f8").view(np.int8), byte(6), byte(1)
            frames.append(frame((byte(1), byte(2), word(index), np.int64(2000), word(step), word(0)), array))
    return b"".join(frames)


def test_samediff_keeps_repeated_steps_and_an_appended_rerun_apart(tmp_path):
    (tmp_path / "ui.bin").write_bytes(samediff_log([0, 1, 1, 0]) + samediff_log([0, 1], appended=True))
    assert [log.steps("losses/mse").tolist() for log in read_runs(tmp_path)] == [[0, 1], [0, 1, 1, 0]]


def test_damage_that_cuts_a_samediff_log_short_is_reported(tmp_path):
    whole = samediff_log(range(2))
    (tmp_path / "ui.bin").write_bytes(whole + b"\xff" * 8 + samediff_log(range(2, 4), appended=True))
    assert f"damaged at byte {len(whole):,}" in read_run(tmp_path).problems[0]


def test_samediff_ui_log(tmp_path):
    data = samediff_log(range(4))
    (tmp_path / "ui.bin").write_bytes(data)
    (tmp_path / "weights.bin").write_bytes(bytes(range(200)))
    log = read_run(tmp_path)
    assert (log.tool, log.scalar("losses/mse")[1].tolist()) == ("samediff", [1, 1 / 2, 1 / 3, 1 / 4])
    graph = log.graph()
    assert (graph.nodes[0].op, graph.values[graph.inputs["in"]].shape, list(graph.outputs)) == (
        "matmul",
        (None, 2),
        ["out"],
    )
    assert [(found.kind, found.layer) for found in log.findings()] == [("unchanged_weights", "w")]
    for lost in range(8, 100, 7):
        (tmp_path / "ui.bin").write_bytes(data[:-lost] + bytes(lost))
        assert read_run(tmp_path).scalar("logUpdateRatio/w")[1].tolist() == [-10] * 3
    (tmp_path / "other.bin").write_bytes(samediff_log(range(2)))
    assert [log.name for log in read_runs(tmp_path)] == ["other.bin", "ui.bin"]
