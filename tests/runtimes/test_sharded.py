"""FSDP2 and tensor parallelism, in real processes on gloo."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
RIGHT = {"healthy": ["match"], "faulty": ["diverged", "2"], "unchanged": [True, True]}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sharded_model_is_judged_or_refused_and_trains_as_before(ranks, tmp_path):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    job = subprocess.run(
        [sys.executable, *launch, Path(__file__).with_name("sharded_job.py"), tmp_path], capture_output=True, text=True
    )
    assert not job.returncode, job.stderr[-3000:]
    for rank in range(ranks):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["fsdp"] == RIGHT
        assert "capture its backward pass" in found["backward"]
        if ranks == 1:
            assert found["tensor"] == RIGHT
        else:
            assert "only a part of 0.weight" in found["tensor"]["healthy"]
            assert found["tensor"]["unchanged"] == [True, True]
