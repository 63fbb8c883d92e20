import runpy
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def own_folders(tmp_path_factory, monkeypatch):
    for name in ("LAYERGLASS_CACHE", "LAYERGLASS_DATA"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("own")))


@pytest.fixture(scope="package")
def trained_sweep(tmp_path_factory):
    import torch

    folder, threads = tmp_path_factory.mktemp("sweep"), torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["sweep.py", str(folder)])
        runpy.run_path(str(ROOT / "examples/digits_sweep.py"))
    torch.set_num_threads(threads)
    return folder


@pytest.fixture
def sweep(trained_sweep, tmp_path):
    """The example's eight real runs. The sixth has a learning rate of 1."""
    return shutil.copytree(trained_sweep, tmp_path / "sweep")


@pytest.fixture
def samples():
    folder = ROOT.parent / "shared/samples/runs"
    if not folder.is_dir():
        pytest.skip("the sample logs are not here")
    return folder
