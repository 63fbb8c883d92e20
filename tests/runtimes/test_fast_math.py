"""Settings under which PyTorch multiplies float32 tensors in a narrower float."""

import contextlib
import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import zoo
from torch import nn

import layerglass
from layerglass.runtimes.torch.fast_math import allowed_dtype

FAMILIES = ("matmul", "conv", "rnn")
SETTINGS = {
    "pass": ["conv", "rnn"],
    "cudnn.allow_tf32 = False; cuda.matmul.allow_tf32 = True": ["matmul"],
    "torch.set_float32_matmul_precision('high')": ["matmul", "conv", "rnn"],
    "cuda.matmul.fp32_precision = 'tf32'; cudnn.conv.fp32_precision = 'ieee'": ["matmul", "rnn"],
}


@pytest.mark.parametrize(("setting", "expected"), SETTINGS.items())
def test_either_way_of_allowing_tf32_is_seen(setting, expected):
    """Each in a process of its own, because reading the old setting raises once the new one was used."""
    program = f"""
import torch
from torch.backends import cuda, cudnn
from layerglass.runtimes.torch.fast_math import allowed_dtype
{setting}
print(*(family for family in {FAMILIES} if allowed_dtype(family, "cuda") == "tfloat32"))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == expected


@contextlib.contextmanager
def multiplying_in(precision, family):
    settings = getattr(torch.backends.mkldnn, family)
    before, settings.fp32_precision = settings.fp32_precision, precision
    try:
        yield
    finally:
        settings.fp32_precision = before


def network(family):
    torch.manual_seed(0)
    layers = [nn.Linear(64, 64) if family == "matmul" else nn.Conv1d(64, 64, 3, padding=1) for _ in range(3)]
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2]), torch.randn(8, 64, 64)


def is_followed(precision, family):
    model, x = network(family)
    exact = model(x)
    with multiplying_in(precision, family):
        return not torch.allclose(model(x), exact, atol=1e-5)


@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("family", ["matmul", "conv"])
def test_bfloat16_inside_a_captured_operator_is_noise_and_hides_no_fault(tmp_path, family, level, tensors):
    if not is_followed("bf16", family):
        pytest.skip("this processor does not multiply in bfloat16")
    model, x = network(family)
    near, wrong = copy.deepcopy(model), copy.deepcopy(model)
    near[0].weight.data *= 1 + 2e-7 * torch.randn_like(near[0].weight)
    wrong[2].weight.data *= 1.2

    def captured(name, module, precision):
        with multiplying_in(precision, family), layerglass.capture(module, tmp_path / name, level, tensors):
            module(x)
        return tmp_path / name

    exact, fast = captured("exact", model, "ieee"), captured("fast", model, "bf16")
    for pair in [(exact, fast), (fast, exact), (fast, captured("near", near, "bf16")), *[(model, fast)] * tensors]:
        report = layerglass.diff(*pair)
        assert report.verdict in ("match", "noise"), str(report)
    assert zoo.modules(layerglass.diff(exact, captured("wrong", wrong, "bf16"))) == ["2"]


def test_a_setting_that_the_processor_ignores_hides_no_small_fault():
    if is_followed("tf32", "matmul"):
        pytest.skip("this processor multiplies in TF32")
    model, x = network("matmul")
    wrong = copy.deepcopy(model)
    wrong[2].weight.data *= 1.0003
    with multiplying_in("tf32", "matmul"):
        assert zoo.modules(layerglass.diff(model, wrong, (x,))) == ["2"]


@pytest.mark.parametrize(("matmul", "expected"), [(False, ["conv"]), (True, ["matmul", "conv", "rnn"])])
def test_an_npus_hf32_is_seen(matmul, expected, monkeypatch):
    npu = SimpleNamespace(conv=SimpleNamespace(allow_hf32=True), matmul=SimpleNamespace(allow_hf32=matmul))
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    assert [family for family in FAMILIES if allowed_dtype(family, "npu")] == expected
