import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """The folder with a capture of the test file's SCRIPT for each name in its RUNS."""
    if sys.platform == "win32":
        pytest.skip("the jobs are forked")
    folder = tmp_path_factory.mktemp("runs")
    script, names = HERE / request.module.SCRIPT, dict.fromkeys(request.module.RUNS)
    command = [sys.executable, HERE / "forked_jobs.py", script, folder, *names]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return folder
