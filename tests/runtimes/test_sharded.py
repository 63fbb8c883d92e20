"""FSDP2 and tensor parallelism, in real processes on gloo."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
WAYS = ["fsdp", "tensor", "sequence", "by hand"]


def job(folder, ranks, *parts):
    """What each rank found."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *launch, Path(__file__).with_name("sharded_job.py"), folder, *parts]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert not done.returncode, done.stderr[-3000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return job(tmp_path_factory.mktemp("ranks"), 2, *WAYS, "between ranks")


def check_way(ranks, way):
    for found in ranks:
        for healthy in (found[way], found[f"{way}, backward"]):
            assert (healthy["verdict"], healthy["coverage"]) == ("match", 1)
        assert found[f"{way}, weight"]["culprits"] == [["down", "forward"]]
        assert "down.weight is 2 times the golden's" in found[f"{way}, weight"]["text"]
        assert found[f"{way}, gradient"]["culprits"] == [["act", "backward"]]
        assert found[f"{way}, unchanged"] == [True, True]


@pytest.mark.parametrize("way", WAYS)
def test_a_sharded_model_is_judged_forward_and_backward_and_trains_as_before(two_ranks, way):
    check_way(two_ranks, way)


def test_one_rank_is_judged_alike(tmp_path):
    found = job(tmp_path, 1, "fsdp", "tensor")
    check_way(found, "fsdp")
    check_way(found, "tensor")


def test_fsdp_over_tensor_parallelism_is_judged_on_four_ranks(tmp_path):
    check_way(job(tmp_path, 4, "both"), "both")


@pytest.mark.parametrize("case", ["mixed, backward", "bfloat16"])
def test_low_precision_on_ranks_is_noise(two_ranks, case):
    assert [found[case]["verdict"] for found in two_ranks] == ["noise"] * 2


@pytest.mark.parametrize(
    ("case", "culprit", "said"),
    [
        ("one shard", ["attn.v", "forward"], "only rank 1 differs"),
        ("one copy", ["norm", "forward"], "rank 1"),
        ("last copy", ["head", "forward"], "head.weight is 1.2 times the golden's weight. It shows on rank 1"),
        ("no sum", ["down", "forward"], "an all-reduce is missing"),
        ("no sum backward", ["up", "backward"], "an all-reduce is missing"),
        ("as the golden", ["down", "forward"], "2 times"),
        ("after a tour", ["down", "forward"], "2 times"),
        ("own data", ["down", "forward"], "averaging of FSDPNet's gradients over ranks was not run"),
    ],
)
def test_every_rank_names_the_same_fault(two_ranks, case, culprit, said):
    for found in two_ranks:
        assert found[case]["culprits"] == [culprit]
        assert said in found[case]["text"]


def test_each_kind_of_collective_is_followed_and_a_pipeline_is_refused(two_ranks):
    for found in two_ranks:
        assert found["tour"]["verdict"] == "match"
        assert found["after a tour"]["proven"]
        assert "pipeline" in found["pipeline"]["error"]


def test_ranks_that_disagree_get_errors_and_can_compare_again(two_ranks):
    first, last = two_ranks
    assert all("different inputs" in found["other inputs"]["error"] for found in two_ranks)
    assert "rank 1 has stopped comparing" in first["one fails"]["error"]
    assert "out of order" in last["one fails"]["error"]
    assert "same models and options" in first["options"]["error"]
    assert last["options"].get("verdict") != "match"
    assert "rank 1 did not come" in first["alone"]["error"]
    assert [found["afterwards"]["verdict"] for found in two_ranks] == ["match"] * 2
