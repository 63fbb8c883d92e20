"""Kernels that get pointers, as Triton's and CUDA's do. The dispatcher shows nothing of what they read or write."""

import ctypes

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import layerglass
from layerglass.runtimes.torch.model import TorchModel

X = (torch.randn(12, 32, generator=torch.Generator().manual_seed(1)),)


def by_python(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())).reshape(
        tensor.shape
    )


def by_extension(tensor):
    """C++ takes the pointer, so Python sees no call."""
    with torch._C.DisableTorchFunction():
        return by_python(tensor)


def network(middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), middle(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))


class InPlace(nn.Module):
    def __init__(self, memory, factor, columns=slice(None)):
        super().__init__()
        self.memory, self.factor, self.columns = memory, factor, columns

    def forward(self, x):
        self.memory(x)[:, self.columns] *= self.factor
        return x


@pytest.mark.parametrize(
    ("memory", "columns"), [(by_python, slice(3, 4)), (by_extension, slice(8)), (by_python, slice(None))]
)
@pytest.mark.parametrize("plain_golden", [False, True])
def test_a_kernel_that_works_in_place_is_a_step(memory, columns, plain_golden):
    gains = torch.ones(32)
    gains[columns] = 2
    golden = network(lambda: zoo.Apply(lambda x: x * gains) if plain_golden else InPlace(memory, 2, columns))
    assert layerglass.diff(golden, network(lambda: InPlace(memory, 2, columns)), X).verdict == "match"
    assert zoo.modules(layerglass.diff(golden, network(lambda: InPlace(memory, 2.1, columns)), X)) == ["1"]
    before = network(lambda: InPlace(memory, 2, columns))
    before[0].bias.data += 0.1
    report = layerglass.diff(golden, before, X)
    assert zoo.modules(report) == ["0"]
    assert report.proof.complete


class AddsToResidual(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x, residual):
        by_extension(residual)[:] += by_extension(x) * self.factor
        return x.tanh()


class Residual(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.inner, self.add = nn.Linear(32, 32), AddsToResidual(factor)

    def forward(self, x):
        return self.add(self.inner(x), x) * x


def test_an_argument_that_is_written_and_not_returned_is_followed():
    assert layerglass.diff(network(lambda: Residual(1)), network(lambda: Residual(1)), X).verdict == "match"
    assert zoo.modules(layerglass.diff(network(lambda: Residual(1)), network(lambda: Residual(1.1)), X)) == ["1.add"]


class FillsForChild(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.out = factor, nn.Linear(32, 32)

    def forward(self, x):
        by_python(y := torch.zeros_like(x))[:] = np.sin(by_python(x)) * self.factor
        return self.out(y)


def test_a_child_is_not_blamed_for_its_parents_kernel():
    golden = network(lambda: FillsForChild(1))
    assert layerglass.diff(golden, network(lambda: FillsForChild(1)), X).verdict == "match"
    assert zoo.modules(layerglass.diff(golden, network(lambda: FillsForChild(1.1)), X)) == ["1"]


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x):
        by_python(self.total)[:] += by_python(x).mean(0)
        return x - self.total


def test_a_buffer_that_a_kernel_writes_comes_back_as_it_was():
    golden, suspect = network(Counts), network(Counts)
    suspect[0].weight.data *= 1.1
    assert zoo.modules(layerglass.diff(golden, suspect, X)) == ["0"]
    assert not golden[1].total.any()
    assert not suspect[1].total.any()


class RmsNormFunction(torch.autograd.Function):
    """As fused norms are written: it saves a statistic, and puts the input's gradient in the place of the result's."""

    @staticmethod
    def forward(ctx, x, weight, memory, faults):
        y, scale = torch.empty_like(x), x.new_empty(len(x), 1)
        memory(scale)[:] = (np.mean(memory(x) ** 2, -1, keepdims=True) + 1e-6) ** -0.5
        memory(y)[:] = memory(x) * memory(scale) * memory(weight) * faults.get("forward", 1)
        ctx.save_for_backward(x, weight, scale)
        ctx.memory, ctx.faults = memory, faults
        return y

    @staticmethod
    def backward(ctx, gradient):
        gradient, of_weight = gradient.contiguous(), torch.empty(32)
        x, weight, scale = map(ctx.memory, ctx.saved_tensors)
        given, normed = ctx.memory(gradient), x * scale
        ctx.memory(of_weight)[:] = (given * normed).sum(0) * ctx.faults.get("weight", 1)
        given *= weight
        given -= normed * np.mean(given * normed, -1, keepdims=True) * ctx.faults.get("input", 1)
        given *= scale
        return gradient, of_weight, None, None


rms_norm = RmsNormFunction.apply


class Norm(nn.Module):
    def __init__(self, memory, **faults):
        super().__init__()
        self.memory, self.faults = memory, faults
        self.before, self.weight = nn.Linear(32, 32), nn.Parameter(torch.linspace(0.5, 1.5, 32))

    def forward(self, x):
        x = self.before(x)
        if self.memory is None:
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight
        return rms_norm(x, self.weight, self.memory, self.faults)


@pytest.mark.parametrize("memory", [by_python, by_extension])
@pytest.mark.parametrize("plain_golden", [False, True])
def test_each_pass_of_an_autograd_function_is_a_step(memory, plain_golden):
    def compared(suspect):
        return layerglass.diff(network(lambda: Norm(None if plain_golden else memory)), suspect, X, backward=True)

    report = compared(network(lambda: Norm(memory)))
    assert report.verdict == "match", str(report)
    for fault, stage in (("input", "backward"), ("weight", "backward"), ("forward", "forward")):
        report = compared(network(lambda fault=fault: Norm(memory, **{fault: 1.2})))
        assert zoo.modules(report) == ["1"], str(report)
        assert (report.culprits[0].stage, "RmsNormFunction" in report.culprits[0].operator) == (stage, True), str(
            report
        )
    for path in ("1.before", "2"):
        suspect = network(lambda: Norm(memory))
        suspect.get_submodule(path).weight.data *= 1.1
        assert zoo.modules(compared(suspect)) == [path]


def test_a_trace_leaves_autograd_as_it_was():
    classes = torch.autograd.Function.__mro__[1], torch.autograd.function.BackwardCFunction
    before = [dict(vars(each)) for each in classes]
    TorchModel(network(lambda: Norm(by_python)), "model").trace({"input": X[0].numpy()}, keep_all=False)
    assert [dict(vars(each)) for each in classes] == before


def test_a_pointer_that_is_only_read_hides_no_step():
    def looks(x):
        assert by_python(x).shape == x.shape
        return x.sin().exp()

    report = layerglass.diff(network(lambda: zoo.Apply(lambda x: x.cos().exp())), network(lambda: zoo.Apply(looks)), X)
    assert zoo.nodes(report) == ["1/sin"]
