import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends signals and forks")
SPAWNING = """
import torch

def train(rank):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(9):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        print(step, flush=True)

torch.multiprocessing.start_processes(train, start_method="fork")
print("goes on without the results")
"""


def captured(folder, code, *options):
    command = [sys.executable, "-m", "layerglass", "capture", "-o", folder, *options, "--", sys.executable, "-c", code]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, start_new_session=True, **pipes)


def test_a_script_that_spawns_its_ranks_stops_with_them(tmp_path):
    job = captured(tmp_path, SPAWNING, "--steps", "2")
    printed, said = job.communicate(timeout=200)
    assert (job.returncode, printed) == (0, "0\n1\n")
    assert "Captured steps 0 to 1 of 1 rank" in said
    again = captured(tmp_path, "print('ran')")
    printed, said = again.communicate(timeout=200)
    assert (again.returncode, printed) == (2, "")
    assert "already holds a capture" in said


@pytest.mark.parametrize(("status", "expected"), [(0, 2), (7, 7)])
def test_output_and_status_are_passed_on_and_no_model_is_said(tmp_path, status, expected):
    job = captured(tmp_path, f"print('hello'); raise SystemExit({status})")
    printed, said = job.communicate(timeout=200)
    assert (job.returncode, printed) == (expected, "hello\n")
    assert "no PyTorch model ran" in said


@pytest.mark.parametrize(
    ("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: sys.exit(5)", 5)], ids=["dies", "handles"]
)
def test_a_signal_reaches_the_job(tmp_path, handler, status):
    code = f"import signal, sys, time; signal.signal(signal.SIGTERM, {handler}); print(flush=True); time.sleep(100)"
    job = captured(tmp_path, code)
    job.stdout.readline()
    job.terminate()
    job.communicate(timeout=60)
    assert job.returncode == status
