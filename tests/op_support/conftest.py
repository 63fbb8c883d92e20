import sys

import pytest
from click.testing import CliRunner
from support_models import Run

from layerglass.cli import main


@pytest.fixture(autouse=True)
def no_toolkit(tmp_path, monkeypatch):
    """The tests give the same results on a machine that has CANN."""
    for name in ("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH", "ASCEND_OPP_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setitem(sys.modules, "acl", None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(tmp_path):
    """Runs the command on a path, a ModelProto or a text file's name and contents."""

    def invoke(model, *flags):
        path = model
        if hasattr(model, "SerializeToString"):
            (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        elif isinstance(model, tuple):
            (path := tmp_path / model[0]).write_text(model[1], encoding="utf-8")
        arguments = ["analyze", "-gm", str(path), "-o", str(tmp_path / "out"), *map(str, flags)]
        return Run(CliRunner().invoke(main, arguments, catch_exceptions=False), tmp_path / "out")

    return invoke
