import copy
import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zoo
from recorded import captured, loss_of, tree_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerglass
from layerglass import LayerglassError
from layerglass.formats.recordings import open_recording


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.first = nn.Sequential(nn.Linear(16, 32), nn.ReLU(inplace=True), nn.Dropout(0.2))
        self.blocks = nn.ModuleList(zoo.Block(32) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(lambda x, block=block: block(x)[0], x, use_reentrant=self.reentrant)
        return x


def places(folder):
    return list(open_recording(folder).parts)


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("name", [*zoo.NAMES, "reentrant", "checkpointed"])
def test_capturing_changes_no_result(tmp_path, name, level):
    built = zoo.build(name) if name in zoo.NAMES else (Checkpointed(name == "reentrant"), {"x": torch.randn(2, 5, 16)})

    def trained(model, step):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(model.train().parameters())
        for _ in range(2):
            with torch.autocast("cpu", enabled=name in ("vit", "checkpointed")):
                loss = loss_of(model(**built[1]))
            loss.backward()
            optimizer.step()
            step()
        return [loss, torch.rand(1), *model.state_dict().values()]

    plain, model = trained(copy.deepcopy(built[0]), lambda: None), built[0]
    with layerglass.capture(model, tmp_path, level) as recording:
        watched = trained(model, recording.step)
    assert all(map(torch.equal, plain, watched))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert places(tmp_path) == [(0, 0), (1, 0)]
    assert layerglass.diff(tmp_path, tmp_path).verdict == "match"


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_capture_holds_tensors_gradients_stacks_and_times(tmp_path, level):
    model, inputs = zoo.build("vit")
    calls = {call.name: call for call in tree_of(captured(model, inputs, tmp_path, level, True)).root.walk()}
    head, result = calls["head"], model(**inputs).detach().numpy()
    np.testing.assert_array_equal(head.outputs[0].load(), result)
    np.testing.assert_array_equal(head.parameters[0].load(), model.head.weight.detach())
    np.testing.assert_array_equal(calls["head/backward/gradient of weight"].outputs[0].load(), model.head.weight.grad)
    slot = head.outputs[0]
    expected = [result.max(), result.min(), result.mean(), np.linalg.norm(result)]
    assert [slot.max, slot.min, slot.mean, slot.norm] == pytest.approx(expected, abs=1e-5)
    assert "zoo.py:" in head.stack[0]
    assert head.seconds > 0
    assert calls["blocks.0.mlp.1"].inputs[0].value == calls["blocks.0.mlp.0"].outputs[0].value
    assert layerglass.summary(tmp_path).to_dict()["parameters"] == sum(p.numel() for p in model.parameters())
    assert "blocks" in str(layerglass.render(tmp_path))


def _in_inference_mode(model, x):
    with torch.inference_mode():
        return model(x)


def _twice_differentiated(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(model.parameters()))[0]


def _differentiated(model, x):
    model(x).abs().sum().backward()
    return next(model.parameters()).grad.to_dense()


UNUSUAL = {
    "inference": (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), _in_inference_mode),
    "second order": (lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()), _twice_differentiated),
    "sparse": (
        lambda: nn.Sequential(zoo.Apply(lambda x: x.argmax(-1)), nn.Embedding(4, 3, sparse=True)),
        _differentiated,
    ),
    "complex": (lambda: nn.Sequential(nn.Linear(4, 4), zoo.Apply(lambda x: torch.fft.fft(x).conj())), _differentiated),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(3)), _differentiated),
    "empty": (lambda: nn.Sequential(nn.Linear(4, 4), zoo.Apply(lambda x: x[:0])), _differentiated),
    "vmap": (lambda: nn.Sequential(nn.Linear(4, 4)), lambda model, x: torch.vmap(model)(x)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), _differentiated),
    "compiled": (lambda: nn.Linear(4, 4), lambda model, x: _differentiated(torch.compile(model, backend="eager"), x)),
}


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_runs_are_captured_unchanged(tmp_path, name, level):
    make, run = UNUSUAL[name]
    torch.manual_seed(0)
    plain = run(make(), torch.randn(3, 4))
    torch.manual_seed(0)
    with layerglass.capture(model := make(), tmp_path, level):
        watched = run(model, torch.randn(3, 4))
    assert torch.equal(plain, watched)
    assert layerglass.diff(tmp_path, tmp_path).verdict == (
        "inconclusive" if name == "vmap" and level == "module" else "match"
    )


def test_the_statistics_of_an_accelerator_are_those_of_the_host(tmp_path, monkeypatch):
    """Takes the accelerators' path, which reads results late and together, with tensors on the CPU."""
    host = captured(*zoo.build("encoder"), tmp_path / "host")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    report = layerglass.diff(host, captured(*zoo.build("encoder"), tmp_path / "device"))
    assert report.verdict == "match"
    assert 0 < report.recorded["places"][0]["largest_error"] < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("last", [7.0, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("threads", [1, 8])
def test_statistics_hold_over_many_pieces(tmp_path, monkeypatch, dtype, last, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    tensor = (torch.arange(200_003) % 101 - 20).to(dtype)
    tensor[-1] = last if dtype.is_floating_point else 7
    with layerglass.capture(model := torch.nn.Identity(), tmp_path, "module", False):
        model(tensor)
    slot, exact = tree_of(tmp_path).root.children[0].outputs[0], tensor.double()
    expected = [float(figure) for figure in (exact.max(), exact.min(), exact.mean(), exact.norm())]
    assert [slot.max, slot.min, slot.mean, slot.norm] == pytest.approx(expected, rel=1e-6, nan_ok=True)


def test_steps_ranks_and_modules_can_be_chosen(tmp_path):
    model, inputs = zoo.build("vit")
    with layerglass.capture(model, tmp_path / "some", "op", False, steps=[1, 3], modules="blocks.1.*") as recording:
        for _ in range(5):
            model(**inputs), model(**inputs)
            recording.step()
    assert places(tmp_path / "some") == [(1, 0), (3, 0)]
    calls = [call for call in tree_of(tmp_path / "some", 1).root.walk() if call.outputs]
    assert all(call.module.startswith("blocks.1.") for call in calls)
    assert {call.detail.micro_step for call in calls} == {0, 1}
    assert not captured(model, inputs, tmp_path / "none", ranks=[1]).exists()
    with pytest.raises(LayerglassError, match="has no module"):
        layerglass.capture(model, tmp_path, modules=["blocks.9"])


def test_only_the_first_step_that_overflows_is_kept(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), zoo.Apply(torch.exp), nn.Linear(4, 4))
    with layerglass.capture(model, tmp_path, "module", first_overflow=True) as recording:
        for scale in (1, 1, 1e4, 1e4):
            model(scale * torch.randn(8, 4))
            recording.step()
    assert places(tmp_path) == [(2, 0)]
    report = layerglass.diff(tmp_path)
    assert [(culprit.module, culprit.step) for culprit in report.culprits] == [("1", 2)]
    assert "1" in report.recorded["overflows"]["critical"]
    assert "2" in report.recorded["overflows"]["high"]


def test_a_loop_of_captures_counts_on_and_no_step_is_replaced(tmp_path):
    model, inputs = zoo.build("mlp")
    for _ in range(2):
        captured(model, inputs, tmp_path)
    assert places(tmp_path) == [(0, 0), (1, 0)]
    with pytest.raises(LayerglassError, match="already holds a capture"):
        captured(model, inputs, tmp_path, first_step=1)


_JOB = """
import os, resource, signal, sys, torch, layerglass
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(200)))
with layerglass.capture(model, sys.argv[1]) as recording:
    for step in range(4):
        if step == 2 and sys.argv[2] == "kill":
            model[150].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        elif step == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))
        model(torch.ones(2, 16)).sum().backward()
        recording.step()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
@pytest.mark.parametrize("ending", ["kill", "no room"])
def test_finished_steps_survive_a_kill_and_a_full_disk(tmp_path, ending):
    done = subprocess.run([sys.executable, "-B", "-c", _JOB, tmp_path, ending], capture_output=True, text=True)
    assert done.returncode == (-signal.SIGKILL if ending == "kill" else 0), done.stderr
    assert ending == "kill" or "the capture ends here" in done.stderr
    report = layerglass.diff(tmp_path, tmp_path, jobs=1)
    assert [row["verdict"] for row in report.recorded["places"]] == ["match", "match", "inconclusive"]
    assert "stops in the middle" in report.headline
    assert all(slot.load() is not None for call in tree_of(tmp_path, 2).root.walk() for slot in call.outputs)


def test_the_job_keeps_room_on_a_small_disk(tmp_path, monkeypatch):
    def free():
        return 10**6 - sum(file.stat().st_size for file in tmp_path.rglob("step*"))

    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free()))
    model = torch.nn.Linear(100, 100)
    with pytest.warns(UserWarning, match="nearly full"), layerglass.capture(model, tmp_path) as recording:
        for _ in range(40):
            model(torch.ones(100))
            recording.step()
    assert 490_000 < free() < 550_000


def test_any_prefix_of_a_step_opens_and_other_damage_is_named(tmp_path):
    folder = captured(*zoo.build("mlp"), tmp_path, "module", True)
    path = folder / "rank0" / "step0.jsonl"
    whole = path.read_bytes()
    for end in range(0, len(whole) - 3, len(whole) // 40):
        path.write_bytes(whole[:end] + b"\0" * (end % 2) * 64)
        assert not tree_of(folder).finished
    path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    assert tree_of(folder).finished
    path.write_bytes(whole.replace(b'"at":0', b'"at":99999999'))
    with pytest.raises(LayerglassError, match="beyond its end"):
        layerglass.diff(folder, folder)
    path.write_bytes(b"}" + whole)
    with pytest.raises(LayerglassError, match="line 1"):
        tree_of(folder)
    path.with_name("capture.json").write_text(json.dumps({"format": "layerglass-capture", "version": 3}))
    with pytest.raises(LayerglassError, match="upgrade layerglass"):
        tree_of(folder)


def test_version_1_stays_readable(tmp_path):
    """Written as the manual describes it, with no help from the writer."""
    (tmp_path / "capture.json").write_text('{"format": "layerglass-capture", "version": 1, "rank": 3}')
    (tmp_path / "step7.bin").write_bytes(np.array([1, 2, 3, 4], "<f4").tobytes())
    (tmp_path / "step7.jsonl").write_text(
        '{"is": "tensor", "id": 0, "dtype": "float32", "shape": [2, 2], "at": 0, "strides": [1, 2]}\n'
        '{"is": "call", "id": 1, "kind": "module", "op": "Net", "module": "", "inputs": {"x": 0}}\n'
        '{"is": "return", "id": 1, "outputs": {"y": 0}}\r\n \n{"is": "end"}\n'
    )
    (call,) = tree_of(tmp_path, 7, 3).root.children
    assert call.outputs[0].load().tolist() == [[1, 3], [2, 4]]
