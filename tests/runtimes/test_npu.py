import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_an_npu_is_seeded_restored_checkpointed_and_profiled():
    done = subprocess.run([sys.executable, Path(__file__).with_name("npu_job.py")], capture_output=True, text=True)
    assert done.stdout.split() == ["generator", "checkpoint", "profiler"], done.stderr
