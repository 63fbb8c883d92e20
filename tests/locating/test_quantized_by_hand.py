"""The judge on whole models: quantization written in PyTorch, GPTQ, narrow sums and faults in one token."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn

import layerglass
from layerglass.locating.noise import rounding
from layerglass.runtimes import InputSpec, Model, Runtime, StepError, Trace, registry

HEALTHY = ("noise", "degraded")


class Packed(nn.Module):
    """Eight 4-bit levels to an int32, with a scale and a zero point for each group."""

    def __init__(self, linear, samples=None):
        super().__init__()
        groups = linear.weight.detach().reshape(linear.out_features, -1, 16)
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        scales = (high - low) / 15
        zeros = (-low / scales).round()
        if samples is None:
            levels = ((groups / scales).round() + zeros).clamp(0, 15)
        else:
            levels = gptq(groups.flatten(1), *(x.expand_as(groups).flatten(1) for x in (scales, zeros)), samples)
        self.register_buffer("shifts", torch.arange(0, 32, 4, dtype=torch.int32))
        words = (levels.reshape(linear.out_features, -1, 8).int() << self.shifts).sum(-1, dtype=torch.int32)
        self.register_buffer("words", words)
        self.register_buffer("scales", scales)
        self.register_buffer("zeros", zeros)
        self.bias = copy.deepcopy(linear.bias)

    def forward(self, x):
        levels = (self.words[..., None] >> self.shifts & 15).reshape(len(self.words), -1, 16)
        return F.linear(x, ((levels - self.zeros) * self.scales).flatten(1), self.bias)


def gptq(weight, scales, zeros, samples):
    """Rounds one column at a time, and moves the later columns to make up for it."""
    hessian = samples.T @ samples
    hessian += 0.01 * hessian.diag().mean() * torch.eye(len(hessian))
    inverse, weight = torch.linalg.cholesky(torch.linalg.inv(hessian), upper=True), weight.clone()
    levels = torch.zeros_like(weight)
    for at in range(weight.shape[1]):
        levels[:, at] = ((weight[:, at] / scales[:, at]).round() + zeros[:, at]).clamp(0, 15)
        error = (weight[:, at] - (levels[:, at] - zeros[:, at]) * scales[:, at]) / inverse[at, at]
        weight[:, at:] -= error[:, None] * inverse[at, at:]
    return levels


class ScaledAfter(nn.Module):
    """int8 weights whose scale is applied to the product."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scales", linear.weight.detach().abs().amax(1) / 127)
        self.register_buffer("levels", (linear.weight.detach() / self.scales[:, None]).round().to(torch.int8))
        self.bias = copy.deepcopy(linear.bias)

    def forward(self, x):
        return F.linear(x, self.levels.to(x.dtype)) * self.scales + self.bias


class BothInt8(ScaledAfter):
    """The activations are rounded too, each token on its own scale."""

    def forward(self, x):
        step = x.abs().amax(-1, keepdim=True) / 127
        levels = (x / step).round().clamp(-127, 127).to(torch.int8)
        return (levels.int() @ self.levels.int().T).float() * step * self.scales + self.bias


class Unsigned(ScaledAfter):
    """The activations have a zero point, and one scale for all."""

    def forward(self, x):
        step = x.abs().max() / 127
        return super().forward((((x / step).round() + 128).clamp(0, 255) - 128) * step)


class FusedAttention(zoo.Attention):
    def __init__(self, apart):
        super().__init__(32)
        self.all, self.out = nn.Linear(32, 96), apart.out
        for name in ("weight", "bias"):
            getattr(self.all, name).data = torch.cat([getattr(x, name) for x in (apart.query, apart.key, apart.value)])
        del self.query, self.key, self.value

    def project(self, x):
        return self.all(x).chunk(3, -1)


def replaced(model, inputs, kind):
    model, samples = copy.deepcopy(model), {}
    linears = {name: part for name, part in model.named_modules() if isinstance(part, nn.Linear)}
    if kind == "gptq":
        hooks = [
            part.register_forward_pre_hook(lambda part, x: samples.update({part: x[0]})) for part in linears.values()
        ]
        with torch.no_grad():
            model(**{name: torch.randn(64, *x.shape[1:]) for name, x in inputs.items()})
        for hook in hooks:
            hook.remove()
    for name, part in linears.items():
        made = Packed(part, samples[part].flatten(0, -2)) if samples else KINDS[kind](part)
        model.set_submodule(name, made)
    return model


KINDS = {"packed": Packed, "gptq": Packed, "scaled after": ScaledAfter, "both int8": BothInt8, "unsigned": Unsigned}
LAYER = "blocks.1.mlp.0"


def pair(kind, seed=0):
    golden, inputs = zoo.build("vit", seed)
    return golden, replaced(golden, inputs, kind), inputs


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [0, 1])
def test_a_healthy_copy_has_no_culprit(kind, seed):
    golden, suspect, inputs = pair(kind, seed)
    report = layerglass.diff(golden, suspect, inputs)
    assert report.verdict in HEALTHY, str(report)
    assert report.coverage == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["lost bias", "scales", "one token"])
def test_a_fault_far_below_the_rounding_error_is_found(kind, fault):
    golden, suspect, inputs = pair(kind)
    layer = suspect.get_submodule(LAYER)
    if fault == "lost bias":
        layer.bias = nn.Parameter(torch.zeros_like(layer.bias))
    elif fault == "scales":
        layer.scales *= 1.05
    else:
        factors = torch.ones(2, 16, 1)
        factors[1, 7] = 1.05
        layer.register_forward_hook(lambda _, __, result: result * factors)
    assert zoo.modules(layerglass.diff(golden, suspect, inputs)) == [LAYER]


def test_a_wrong_zero_point_is_named():
    golden, suspect, inputs = pair("packed")
    suspect.get_submodule(LAYER).zeros += 1
    report = layerglass.diff(golden, suspect, inputs)
    assert zoo.modules(report) == [LAYER]
    assert "zero point" in report.culprits[0].cause.text


@pytest.mark.parametrize("fused", ["golden", "suspect"])
def test_weights_that_only_one_side_has_fused(fused):
    apart, inputs = zoo.build("vit")
    together = copy.deepcopy(apart)
    for block in together.blocks:
        block.attention = FusedAttention(block.attention)
    golden, source, name = (together, apart, "value") if fused == "golden" else (apart, together, "all")
    suspect = replaced(source, inputs, "packed")
    assert layerglass.diff(golden, suspect, inputs).verdict in HEALTHY
    suspect.get_submodule(name := f"blocks.1.attention.{name}").bias.data[-1] += 0.01
    assert zoo.modules(layerglass.diff(golden, suspect, inputs)) == [name]


def test_a_zero_point_beside_a_massive_channel_is_no_fault():
    torch.manual_seed(0)
    golden, inputs = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), {"input": torch.randn(8, 64)}
    golden[0].bias.data[5], golden[1].weight.data[:, 5] = 300, 0
    assert layerglass.diff(golden, replaced(golden, inputs, "unsigned"), inputs).verdict == "degraded"


@pytest.mark.parametrize("other", ["float", "scaled after", "packed"])
def test_a_quantized_golden(other):
    exact, golden, inputs = pair("packed")
    suspect = exact if other == "float" else replaced(exact, inputs, other)
    assert layerglass.diff(golden, suspect, inputs).verdict in ("match", *HEALTHY)
    suspect.blocks[1].norm2.eps = 0.05
    assert zoo.modules(layerglass.diff(golden, suspect, inputs)) == ["blocks.1.norm2"]


@pytest.mark.parametrize("seed", range(4))
def test_experts_that_bfloat16_chooses_otherwise_are_no_fault(seed):
    model, inputs = zoo.build("moe", seed)
    report = layerglass.diff(model, model, inputs, suspect_dtype="bfloat16")
    assert report.verdict in HEALTHY, str(report)


class SumsInFloat16(Model):
    def __init__(self, weight, declared, factor=1.0):
        super().__init__("a chip")
        self.weight, self.declared, self.factor = weight, declared, np.float32(factor)

    def input_specs(self):
        return [InputSpec("input", "float32")]

    def product(self, inputs, exact=False):
        x, weight = inputs
        if exact:
            return [x @ weight.T * self.factor]
        total = np.zeros((len(x), len(weight)), np.float16)
        for at in range(x.shape[1]):
            total = (total + np.outer(x[:, at], weight[:, at])).astype(np.float16)
        return [total.astype(np.float32) * self.factor]

    def run(self, feeds):
        return {"output": self.product([feeds["input"], self.weight])[0]}

    def trace(self, feeds, keep_all):
        trace = Trace(accumulators={0: "float16"} if self.declared else {})
        reads = [trace.add_input("input", feeds["input"]), trace.add_weight("weight", self.weight)]
        (value,) = trace.record("product", "linear", reads, [self.run(feeds)["output"]], kernel=self.product)
        trace.add_output("output", value)
        return trace


@pytest.mark.parametrize(
    ("declared", "factor", "verdicts"), [(True, 1, HEALTHY), (False, 1, ("diverged",)), (True, 1.01, ("diverged",))]
)
def test_a_narrow_accumulator_is_rounding_only_if_it_is_declared(declared, factor, verdicts, monkeypatch):
    chip = Runtime("chip", lambda thing: isinstance(thing, SumsInFloat16), lambda thing, _: thing)
    installed = [chip, *registry.runtimes()]
    monkeypatch.setattr(registry, "installed", lambda *_: installed)
    torch.manual_seed(0)
    golden = nn.Linear(2048, 32, bias=False)
    suspect = SumsInFloat16(golden.weight.detach().numpy(), declared, factor)
    report = layerglass.diff(golden, suspect, {"input": torch.randn(16, 2048)})
    assert report.verdict in verdicts, str(report)


def test_a_simulation_that_fails_is_not_compared(monkeypatch):
    def fails(*_):
        raise StepError("no memory")

    monkeypatch.setattr(rounding.Shadow, "run", fails)
    torch.manual_seed(0)
    golden = nn.Linear(64, 32)
    suspect = nn.Sequential(golden, zoo.Apply(lambda x: x * (1 + 1e-4)))
    report = layerglass.diff(golden, suspect, (torch.randn(16, 64),))
    assert (report.verdict, report.culprits) == ("inconclusive", []), str(report)
