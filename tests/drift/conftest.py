import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """The folder with a capture of train.py for each name in the test file's RUNS."""
    if sys.platform == "win32":
        pytest.skip("the jobs are forked")
    folder = tmp_path_factory.mktemp("runs")
    command = [sys.executable, HERE / "forked_jobs.py", HERE / "train.py", folder, *dict.fromkeys(request.module.RUNS)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return folder
