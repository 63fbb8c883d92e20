"""What other libraries would stop doing without an error. Private names that we call fail loudly in other tests."""

import mmap
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch.torch_version import TorchVersion

from layerglass import LayerglassError
from layerglass.runtimes.inputs.files import read_tensors
from layerglass.runtimes.onnx import optimizer

SETTINGS = (
    optimizer.OPTION,
    "session.disable_prepacking",
    "session.intra_op.allow_spinning",
    "session.optimized_model_external_initializers_file_name",
)
if hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"):
    SETTINGS += ("session.record_ep_graph_assignment_info",)


def test_onnx_runtime_knows_the_settings_and_rules_that_we_name():
    """It ignores those that it does not know, and lists them nowhere."""
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/onnxruntime_pybind11_state*")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
        assert [name for name in (*SETTINGS, *optimizer.RULES) if code.find(name.encode()) < 0] == []


def test_pytorch_has_the_private_attributes_that_we_only_look_for():
    module = torch.nn.BatchNorm1d(2)
    assert torch.compile(module, backend="eager")._orig_mod is module
    assert module.state_dict()._metadata[""]["version"]
    assert torch.export.export(torch.nn.ReLU(), (torch.ones(2),)).module()._in_spec.num_leaves == 1
    sources = Path(torch.__file__).parent / "distributed"
    assert "_is_fsdp_managed_module" in (sources / "fsdp/_dynamo_utils.py").read_text(encoding="utf-8")
    assert "_local_tensor" in (sources / "tensor/_api.py").read_text(encoding="utf-8")


def test_a_pickle_is_not_given_to_a_pytorch_that_could_run_it(tmp_path, monkeypatch):
    torch.save(torch.ones(2), tmp_path / "x.pt")
    assert read_tensors(tmp_path / "x.pt").tolist() == [1, 1]
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cpu"))
    with pytest.raises(LayerglassError, match="can run code"):
        read_tensors(tmp_path / "x.pt")
