import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import layerglass

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = Path(__file__).with_name("ddp_job.py")
    environment = {**os.environ, **({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})}
    command = [sys.executable, "-m", *launch, "--local-addr=127.0.0.1", script, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return folder


def found(report):
    return [(culprit["step"], culprit["rank"], culprit["module"]) for culprit in report["culprits"]]


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("fault", ["scaled", "nan"])
def test_a_fault_in_one_rank_is_diagnosed_to_its_step_rank_and_module(job, level, fault):
    report = layerglass.diff(job / level / "golden", job / level / fault)
    assert found(report.to_dict()) == [(2, 1, "module.2")]
    assert [row["verdict"] for row in report.recorded["places"][:4]] == ["match"] * 4
    assert "The first is in step 2, rank 1." in report.headline
    assert ["1", *["ok"] * 7] in [line.split() for line in str(report).splitlines()]


@pytest.mark.parametrize(("level", "step"), [("op", 2), ("module", 3)])
def test_a_nan_is_traced_to_the_rank_that_made_it(job, level, step):
    """Operators show the collective. Modules show only the weights that it has spoiled, a step later."""
    for sides in ([job / level / "golden", job / level / "nan"], [job / level / "nan"]):
        report = layerglass.diff(*sides, step=step, rank=0)
        assert (report.verdict, report.culprits) == ("inconclusive", [])
        origin = report.recorded["overflow_routes"][0]["origin"]
        assert (origin["step"], origin["rank"]) == (2, 1)


def test_other_processes_give_the_same_report(job):
    sides = job / "op/golden", job / "op/scaled"
    assert layerglass.diff(*sides, jobs=2).to_dict() == layerglass.diff(*sides, jobs=1).to_dict()


def test_a_dask_cluster_gives_the_same_report_although_a_worker_is_killed(job, tmp_path, cli):
    marker = tmp_path / "killed"

    class KillsOneWorker(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "executing":
                try:
                    marker.touch(exist_ok=False)
                except FileExistsError:
                    return
                os.kill(os.getpid(), 9)

    sides = job / "op/golden", job / "op/scaled"
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster, Client(cluster) as client:
        client.register_plugin(KillsOneWorker())
        result = cli("diff", *sides, "--scheduler", cluster.scheduler_address, "--json")
    assert marker.exists()
    assert json.loads(result.stdout) == layerglass.diff(*sides).to_dict()
    assert found(json.loads(result.stdout)) == [(2, 1, "module.2")]
