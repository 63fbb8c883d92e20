import copy
import json
import time

import pytest
import torch
import zoo
from planted import DELAY, kinds, rows, stack
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerglass
from layerglass import LayerglassError
from layerglass.graph import Graph
from layerglass.profiling.measured import PYTHON, Layer, Measured, Place, Step
from layerglass.profiling.torch.trace import TraceReader
from layerglass.profiling.totals import to_profile

X = torch.ones(4, 8)


@pytest.mark.parametrize("way", ["forward", "backward"])
def test_a_delay_is_put_down_to_its_module_and_its_pass(way):
    profile = layerglass.profile(stack(way), X, backward=True, steps=3)
    assert max(profile.modules, key=lambda row: row.self_seconds).module == "1.1"
    assert getattr(rows(profile)["1"], f"{way}_seconds") >= DELAY > profile.seconds - rows(profile)["1"].seconds
    assert max(profile.phases, key=profile.phases.get) == way
    assert any(advice.message.startswith("1.1 (Slow) alone takes") for advice in profile.advice)
    assert ("backward" in kinds(profile), "python" in kinds(profile)) == (way == "backward", False)
    times = profile.graph.overlays["time"]
    assert profile.graph.nodes[max(times, key=times.get)].scope == ("1", "1")


@pytest.mark.parametrize("name", zoo.NAMES)
def test_the_figures_add_up_and_the_model_is_left_as_it_was(name):
    model, inputs = zoo.build(name)
    before, random = copy.deepcopy(model.train().state_dict()), torch.get_rng_state()
    first, *others = model.parameters()
    first.grad = gradient = torch.zeros_like(first)
    profile = layerglass.profile(model, inputs, optimizer="AdamW", steps=2)
    assert list(profile.phases) == ["forward", "backward", "optimizer", "other"]
    passes = profile.phases["forward"] + profile.phases["backward"]
    assert sum(row.seconds for row in profile.operators) == pytest.approx(passes)
    assert sum(row.self_seconds for row in profile.modules) == pytest.approx(rows(profile)[""].seconds)
    assert rows(profile)[""].seconds == pytest.approx(passes)
    assert profile.seconds == pytest.approx(sum(profile.step_seconds) / 2, rel=0.01)
    assert rows(profile)[""].weight_bytes == sum(weight.nbytes for weight in model.parameters())
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d | nn.LSTM) and path in rows(profile):
            assert rows(profile)[path].backward_seconds > 0
            on_graph = [
                profile.graph.overlays["time"].get(at, 0)
                for at, node in enumerate(profile.graph.nodes)
                if ".".join(node.scope) == path
            ]
            assert sum(on_graph) == pytest.approx(rows(profile)[path].seconds)
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    assert torch.equal(random, torch.get_rng_state())
    assert first.grad is gradient
    assert not gradient.any()
    assert all(weight.grad is None for weight in others)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_memory_is_counted_by_module_to_the_byte():
    scratch = zoo.Apply(lambda x: x + torch.ones(1_000_000).sum())
    profile = layerglass.profile(nn.Sequential(nn.Linear(8, 1000, bias=False), scratch), X, backward=True, steps=1)
    linear, wasteful, result = rows(profile)["0"], rows(profile)["1"], 4 * 1000 * 4
    assert (linear.kept_bytes, linear.weight_bytes, linear.bytes) == (result, 32_000, result + 32_000)
    assert (wasteful.kept_bytes, wasteful.bytes) == (result, 4_000_000 + 4 + result)
    assert profile.peak_bytes == 4_000_000 + 4 + result


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_module_pays_again_in_the_backward_pass(tmp_path, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = nn.Linear(8, 8), stack("forward")

        def forward(self, x):
            return checkpoint(self.rest, self.first(x), use_reentrant=reentrant)

    slow = rows(layerglass.profile(Checkpointed(), X, backward=True, steps=1))["rest.1.1"]
    assert (slow.calls, slow.forward_seconds >= DELAY, slow.backward_seconds >= DELAY) == (1, True, True)


def test_a_module_that_is_called_twice_counts_twice():
    shared = nn.Linear(8, 8)
    profile = layerglass.profile(nn.Sequential(shared, nn.ReLU(inplace=True), shared), X, steps=2)
    assert rows(profile)["0"].calls == 2
    assert {row.operator: row.calls for row in profile.operators} == {"linear": 2, "relu_": 1, "(Python)": 0}
    products = [at for at, node in enumerate(profile.graph.nodes) if node.op == "addmm"]
    assert [profile.graph.overlays["memory"][at] for at in products] == [X.nbytes, X.nbytes]


def test_copies_that_dominate_are_named():
    model = nn.Sequential(*(zoo.Apply(lambda x: x.t().contiguous()) for _ in range(6)))
    advice = {one.kind: one.message for one in layerglass.profile(model, torch.ones(1500, 1500), steps=3).advice}
    assert "contiguous" in advice["copies"]


def test_failures_are_explained_and_leave_no_profiler_running():
    with pytest.raises(LayerglassError, match=r"does not run on the inputs \w+ \[\d"):
        layerglass.profile(stack(), torch.ones(4, 9))
    with pytest.raises(LayerglassError, match=r"no optimizer 'adma'.*AdamW"):
        layerglass.profile(stack(), X, optimizer="adma")
    with pytest.raises(LayerglassError, match="no weight takes a gradient"):
        layerglass.profile(stack().requires_grad_(False), X, backward=True)
    with torch.profiler.profile(), pytest.raises(LayerglassError, match="another profiler"):
        layerglass.profile(stack(), X)
    assert layerglass.profile(stack(), X, steps=1).steps == 1


def test_on_an_accelerator_a_layer_costs_the_kernels_that_it_launched():
    """A trace as PyTorch writes it for CUDA: kernels run late, and the backward pass has its own thread."""

    def event(name, start, length, kind="cpu_op", thread=1, **facts):
        facts = {key.replace("_", " ").capitalize(): fact for key, fact in facts.items()}
        return {"name": name, "cat": kind, "tid": thread, "ts": start, "dur": length, "args": facts}

    events = [
        event("layerglass step", 0, 1000, "user_annotation"),
        event("module: a", 10, 100, "user_annotation"),
        event("aten::mm", 20, 80, external_id=1, sequence_number=5),
        event("module: b", 120, 10, "user_annotation"),
        event("aten::relu", 122, 5, external_id=2, sequence_number=6),
        event("autograd::engine::evaluate_function: MmBackward0", 200, 20, thread=2, sequence_number=5),
        event("aten::mm", 205, 10, thread=2, external_id=3),
        event("module: a", 100, 10, "gpu_user_annotation", 7),
        *(event("k", 300 * at, length, "kernel", 7, external_id=at) for at, length in ((1, 10), (2, 200), (3, 30))),
    ]
    reading = TraceReader(json.dumps({"traceEvents": events}).encode(), Graph(), on_host=False, wanted=[True])
    profile = to_profile(
        Measured("m", "pytorch", "cuda", reading.steps, {"a": Layer("A"), "b": Layer("B")}, Graph(), b"", [])
    )
    assert {row.module: round(row.seconds * 1e6) for row in profile.modules} == {"": 240, "a": 40, "b": 200}
    assert profile.phases == pytest.approx({"forward": 210e-6, "backward": 30e-6, "other": 760e-6})
    assert kinds(profile) == ["idle"]


@pytest.mark.parametrize(("plain_seconds", "expected"), [(0.95, ["python"]), (0.55, [])])
def test_the_profilers_own_work_is_not_blamed_on_python(plain_seconds, expected):
    step = Step(1.0)
    for operator in (PYTHON, "relu"):
        step.costs[Place("forward", "", operator)].seconds = 0.5
    measured = Measured("model", "pytorch", "cpu", [step], {}, Graph(), b"", [], True, plain_seconds)
    assert [advice.kind for advice in to_profile(measured).advice] == expected


@pytest.mark.parametrize("way", ["wrapper", "in place", "forward", "part"])
def test_a_compiled_model_is_timed_as_it_is_deployed(way):
    graphs = []

    def slow_backend(graph, _):
        graphs.append(graph)
        return lambda *args: time.sleep(DELAY) or graph(*args)

    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 8), zoo.Apply(lambda x: x.sin().cos()))
    if way == "wrapper":
        model = torch.compile(model, backend=slow_backend)
    elif way == "forward":
        model = model[1]
        model.forward = torch.compile(model.forward, backend=slow_backend)
    else:
        model[1].compile(backend=slow_backend)
        model = model if way == "part" else model[1]
    profile = layerglass.profile(model, X, steps=2)
    assert (len(graphs), rows(profile)[""].forward_seconds >= DELAY) == (1, True)
    assert list(rows(profile)) == (["", "0"] if way == "part" else [""])
    assert ("such as 1, counts" if way == "part" else "not split by module") in " ".join(profile.notes)
