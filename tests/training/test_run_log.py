import argparse
import io
import json
import multiprocessing
import resource
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
import PIL.Image
import pyarrow as pa
import pytest
import torch

from layerglass import LayerglassError, Run, read_run
from layerglass.training.masking import masked_command, plain


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def test_every_kind_of_entry_comes_back(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    with Run(tmp_path, config=argparse.Namespace(lr=0.1, out=tmp_path)) as run:
        run.log({"loss": 0.1, "损失": torch.tensor([2.0]), "val": {"acc": np.float32(0.5)}, "note": "=1\n<b>"}, step=3)
        run.log_histogram("h", [0, 1, 1, 4, np.nan, np.inf], bins=4)
        run.log_image("hwc", pixels)
        run.log_image("chw", torch.from_numpy(pixels).permute(2, 0, 1) / 255)
        run.log_image("batch", torch.zeros(10, 1, 4, 5))
        run.log_tensor("t", tensor)
        run.log_graph(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), torch.ones(1, 2))
    log = read_run(tmp_path)
    assert (log.status, log.config) == ("finished", {"lr": 0.1, "out": str(tmp_path)})
    assert {tag: log.entry(tag, "scalar", 3) for tag in log.tags()} == {"loss": 0.1, "损失": 2, "val/acc": 0.5}
    assert log.entry("note", "text") == "=1\n<b>"
    histogram = log.entry("h", "histogram", 3)
    assert (histogram.counts.tolist(), histogram.size, histogram.nan, histogram.max) == ([1, 2, 0, 1], 6, 1, 4)
    for tag in ("hwc", "chw"):
        assert np.array_equal(PIL.Image.open(io.BytesIO(log.entry(tag, "image").encoded)), pixels)
    assert (log.entry("batch", "image").height, log.entry("batch", "image").width) == (8, 40)
    assert log.entry("t", "tensor").astype(float).tolist() == tensor.tolist()
    assert log.graph().nodes[-1].op == "relu"
    assert log.lineage["packages"]["torch"] == torch.__version__


def test_a_run_imports_no_framework(tmp_path):
    code = "import sys, layerglass; layerglass.Run(sys.argv[1]).log({'a': 1}); print(*sys.modules)"
    assert not {"torch", "pandas", "onnx", "onnxruntime"} & set(python(code, tmp_path).stdout.split())
    assert read_run(tmp_path).status == "finished"


@pytest.mark.parametrize(
    ("ending", "status"),
    [("1 / 0", "failed"), ("os.kill(os.getpid(), 9)", "killed"), ("raise KeyboardInterrupt", "killed")],
)
def test_the_status_tells_how_the_process_ended(tmp_path, ending, status):
    python(f"import os, sys, layerglass; run = layerglass.Run(sys.argv[1]); {ending}", tmp_path)
    assert read_run(tmp_path).status == status
    with Run(tmp_path):
        assert read_run(tmp_path).status == "running"
    assert read_run(tmp_path).status == "finished"


def test_ranks_share_a_run(tmp_path, monkeypatch):
    runs = []
    for rank in (1, 0):
        monkeypatch.setenv("RANK", str(rank))
        runs.append(Run(tmp_path))
        runs[-1].log({"loss": rank, f"own{rank}": 1}, step=1)
    runs[1].close()
    assert read_run(tmp_path).status == "running"
    runs[0].close(ValueError("out of memory"))
    log = read_run(tmp_path)
    assert (log.status, log.lineage["error"]) == ("failed", "ValueError: out of memory")
    assert (log.tags(), log.scalar("loss")[1][0], log.scalar("loss", rank=1)[1][0]) == (["loss", "own0", "own1"], 0, 1)


def test_a_forked_worker_logs_without_repeating_its_parent(tmp_path):
    with Run(tmp_path) as run:
        run.log({"parent": 1}, step=1)
        worker = multiprocessing.get_context("fork").Process(target=run.log, args=({"worker": 2}, 1))
        worker.start()
        worker.join()
        run.log({"parent": 2}, step=2)
    log = read_run(tmp_path)
    assert (log.status, log.tags(), len(log.steps("parent"))) == ("finished", ["parent", "worker"], 2)


def test_a_disk_that_fills_warns_once_and_loses_nothing_when_it_frees_up(tmp_path):
    code = f"""if True:
        import resource, sys, layerglass
        run = layerglass.Run(sys.argv[1])
        resource.setrlimit({resource.RLIMIT_FSIZE}, (5000, -1))
        for step in range(100):
            run.log({{"loss": step / 7}}, step)
            run.flush()
        resource.setrlimit({resource.RLIMIT_FSIZE}, (-1, -1))
    """
    done = python(code, tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1)
    log = read_run(tmp_path)
    assert (len(log.steps("loss")), log.problems) == (100, [])


def test_what_cannot_be_logged_costs_one_warning_and_nothing_else(tmp_path, caplog):
    with Run(tmp_path) as run:
        for step in range(3):
            run.log({"vector": np.ones(3), "fine": 1}, step)
            run.log({"fine": 2}, step=0.5)
            run.log_image("picture", np.ones(4))
    assert len(caplog.records) == 3
    assert read_run(tmp_path).scalar("fine")[1].tolist() == [1, 1, 1]


@pytest.mark.parametrize("filler", [b"", bytes(4096)], ids=["torn", "zeros"])
def test_a_bad_tail_is_never_data(tmp_path, filler):
    with Run(tmp_path) as run:
        (path,) = tmp_path.glob("*.arrows")
        ends = []
        for step in range(3):
            run.log({"loss": step + 0.1}, step)
            run.flush()
            ends.append(path.stat().st_size)
    whole = path.read_bytes()
    for cut in range(0, len(whole), 3):
        path.write_bytes(kept := whole[:cut] + filler)
        log = read_run(tmp_path)
        values = log.scalar("loss")[1].tolist() if log.tags() else []
        assert values == [step + 0.1 for step, end in enumerate(ends) if kept[:end] == whole[:end]]


def test_damage_in_the_middle_costs_one_batch_and_is_reported(tmp_path):
    with Run(tmp_path) as run:
        (path,) = tmp_path.glob("*.arrows")
        ends = []
        for step in range(3):
            run.log({"loss": 1.0}, step)
            run.flush()
            ends.append(path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[ends[1] - 20] ^= 1
    path.write_bytes(data)
    log = read_run(tmp_path)
    assert log.steps("loss").tolist() == [0, 2]
    assert "damaged" in log.problems[0]


def test_points_reach_the_disk_by_themselves(tmp_path):
    with Run(tmp_path) as run:
        run.log({"loss": 1.0}, 0)
        log, deadline = read_run(tmp_path), time.monotonic() + 20
        while not log.tags() and time.monotonic() < deadline:
            time.sleep(0.05)
            log.refresh()
        assert log.tags() == ["loss"]


def test_pandas_and_duckdb_read_the_file_as_it_is(tmp_path):
    with Run(tmp_path) as run:
        for step in range(4):
            run.log({"loss": step}, step)
    rows = pa.ipc.open_stream(next(tmp_path.glob("*.arrows"))).read_all()
    assert rows.to_pandas().query("tag == 'loss'").value.tolist() == [0, 1, 2, 3]
    assert duckdb.from_arrow(read_run(tmp_path).to_arrow()).sum("value").fetchall() == [(6,)]


def test_version_1_opens_and_a_later_version_is_refused(tmp_path):
    stored = Path(__file__).with_name("version1")
    log = read_run(stored)
    assert (log.config, log.scalar("loss")[1].tolist(), log.status) == ({"lr": 0.1}, [2, 1], "finished")
    assert log.entry("h", "histogram").size == 3
    assert log.lineage["checkpoints"][0]["step"] == 2
    later = pa.schema({"other": pa.int8()}, metadata={"format": "layerglass-run", "version": "2"})
    (tmp_path / "layerglass.1.rank0.ab.arrows").write_bytes(later.serialize().to_pybytes())
    with pytest.raises(LayerglassError, match=r"newer layerglass \(version 2"):
        read_run(tmp_path)


def test_secrets_are_masked_and_tokens_of_text_are_not():
    hidden = {
        "hubToken": "hunter2",
        "db": {"password": "hunter2", "url": "postgres://me:hunter2@db/x"},
        "AWS_SECRET_ACCESS_KEY": "hunter2",
        "note": "use hf_" + "hunter2" * 5,
        "link": "https://store/x?a=1&sig=hunter2",
        "args": ["--api-key", "hunter2"],
    }
    shown = {"max_tokens": 5, "tokenizer": "bpe", "eos_token": "</s>", "pad_token_id": 0, "author": "me", "key": "a"}
    command = ["train.py", "--token", "hunter2", "--password=a hunter2", "wandb.api_key=hunter2", "--lr", "0.1"]
    assert "hunter2" not in json.dumps([plain(hidden), masked_command(command)])
    assert (plain(shown), masked_command(command)[-2:]) == (shown, ["--lr", "0.1"])


def test_a_secret_never_reaches_the_file(tmp_path):
    python(
        "import sys, layerglass; layerglass.Run(sys.argv[1], {'api_key': 'hun' + 'ter2'})",
        tmp_path,
        "--token",
        "hunter2",
    )
    data = b"".join(pa.ipc.open_stream(next(tmp_path.glob("*.arrows"))).read_all()["data"].to_pylist())
    assert b"--token" in data
    assert b"hunter2" not in data
