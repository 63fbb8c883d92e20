"""A fault in compiled code is named by its layer, and by the pass or the kernel that brings it in."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
import zoo
from click.testing import CliRunner
from older_releases import SHOWS_INSIDE
from torch import nn

import layerglass
from layerglass.cli.diff import command

aten = torch.ops.aten
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not SHOWS_INSIDE, reason="this PyTorch shows only the outputs of compiled code"),
]
WRONG_RELU = {"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


class Gate(nn.Module):
    def forward(self, x):
        return torch.sigmoid(x) * x.exp()


def block(**more):
    layers = {"first": nn.Linear(32, 64), "gate": Gate(), **more, "second": nn.Linear(64, 32), "rectifier": nn.ReLU()}
    return nn.Sequential(OrderedDict(layers, norm=nn.LayerNorm(32))).eval()


def inputs():
    return {"input": torch.randn(48, 32)}


def rewriting(target, rewrite, backward=False):
    def run(graph):
        if any("tangents" in node.name for node in graph.nodes) == backward:
            for node in graph.find_nodes(op="call_function", target=target)[:1]:
                rewrite(node)

    return {"post_grad_custom_post_pass": run}


@pytest.fixture
def scaled_exp(monkeypatch):
    """Makes the code generator's exp too large by a factor, optionally only in a kernel that also has a sigmoid."""
    from torch._inductor.codegen.cpp import CppVecOverrides

    def plant(factor, only_fused=False):
        from torch._inductor.virtualized import V

        def exp(x):
            is_wrong = not only_fused or "decltype" in V.kernel.compute.getvalue()
            return f"{x}.exp()" + f" * decltype({x})({factor})" * is_wrong

        monkeypatch.setattr(CppVecOverrides, "exp", staticmethod(exp))

    with torch._inductor.config.patch(fx_graph_cache=False):
        yield plant


def test_a_wrong_operator_is_found_among_those_that_share_its_kernel():
    model, given = nn.Sequential(block()), inputs()
    suspect = torch.compile(model, options=WRONG_RELU)
    report = layerglass.diff(model, suspect, given)
    (culprit,) = report.culprits
    assert (culprit.module, culprit.node, culprit.stage) == ("0.rectifier", "0.rectifier/relu", "optimized")
    with open(culprit.compiled["file"]) as file:  # noqa: PTH123
        assert f"{culprit.compiled['kernel']}(" in file.read()
    assert "layer_norm" in culprit.compiled["kernel"]
    assert (report.proof.complete, layerglass.diff(model, suspect, given, ignore="0.rectifier").culprits) == (True, [])


def test_a_small_fault_in_a_bfloat16_kernel_is_not_taken_for_rounding(scaled_exp):
    model = block().bfloat16()
    scaled_exp(1.02)
    report = layerglass.diff(model, torch.compile(model), inputs())
    assert report.output_error < 0.01
    assert zoo.modules(report) == ["gate"]
    assert report.culprits[0].source.startswith(__file__)
    assert report.culprits[0].operator == "exp"


def test_a_fault_that_needs_the_fusion_names_the_kernel_and_its_operators(scaled_exp):
    model = block()
    scaled_exp(1.5, only_fused=True)
    (culprit,) = layerglass.diff(model, torch.compile(model), inputs()).culprits
    assert (culprit.module, culprit.region) == ("gate", ["gate/sigmoid", "gate/exp", "gate/mul"])
    assert "alone" not in culprit.explanation


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pass_is_named_with_the_cause(dtype):
    model = block().to(dtype)
    wrong = rewriting(aten.add.Tensor, lambda node: node.update_arg(1, 1e-3))
    (culprit,) = layerglass.diff(model, torch.compile(model, options=wrong), inputs()).culprits
    assert (culprit.module, culprit.cause.kind) == ("norm", "epsilon")
    assert culprit.compiled["stage"] == "Inductor's pass post_grad_custom_post_pass"


def test_a_pass_that_is_wrong_in_the_backward_graph():
    model, given = block(), inputs()
    wrong = rewriting(aten.sub.Tensor, lambda node: setattr(node, "target", aten.add.Tensor), backward=True)
    suspect = torch.compile(model, options=wrong)
    assert layerglass.diff(model, suspect, given).verdict == "match"
    (culprit,) = layerglass.diff(model, suspect, given, backward=True).culprits
    assert (culprit.module, "backward" in culprit.node) == ("norm", True)
    assert "post_grad_custom_post_pass" in culprit.explanation


def test_a_kernel_that_is_wrong_in_the_backward_pass(monkeypatch):
    from torch._inductor.codegen.cpp import CppVecOverrides

    class Wave(nn.Module):
        def forward(self, x):
            return x.sin()

    monkeypatch.setattr(CppVecOverrides, "cos", staticmethod(lambda x: f"{x}.cosh()"))
    model = nn.Sequential(nn.Linear(32, 32), Wave(), nn.Linear(32, 32))
    with torch._inductor.config.patch(fx_graph_cache=False):
        (culprit,) = layerglass.diff(model, torch.compile(model), inputs(), backward=True).culprits
    assert (culprit.module, culprit.operator, "backward pass" in culprit.explanation) == ("1", "cos", True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_model_agrees_with_its_compiled_self(dtype):
    report = layerglass.diff(block().to(dtype), inputs=inputs(), backward=True, suspect_compile=True)
    assert (report.verdict, report.output_error > 0) == ("match" if dtype == torch.float32 else "noise", True)
    assert not any("Only the outputs" in note for note in report.notes)


def test_the_backward_code_gets_the_memory_layouts_that_it_was_made_for():
    model = nn.Sequential(nn.Conv2d(16, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3), nn.Tanh()).bfloat16()
    report = layerglass.diff(model, inputs=torch.randn(2, 16, 8, 8), backward=True, suspect_compile=True)
    assert report.verdict in ("match", "noise") and not any("Only the outputs" in note for note in report.notes)


def test_the_command_compiles_the_golden(tmp_path):
    source = "import torch\ndef build():\n    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU())\n"
    (tmp_path / "net.py").write_text(source)
    with torch._inductor.config.patch(WRONG_RELU):
        result = CliRunner().invoke(command, [f"{tmp_path}/net.py:build", "--suspect-compile"])
    assert (result.exit_code, "1/relu" in result.output, "cpp_fused_relu" in result.output) == (1, True, True)


def test_each_graph_between_breaks_is_seen():
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after = block(), block()

        def forward(self, input):
            x = self.before(input)
            return self.after(x.tanh() if x.sum().item() < 1e9 else x)

    model = Broken()
    report = layerglass.diff(model, torch.compile(model, options=WRONG_RELU), inputs())
    assert zoo.modules(report) == ["before.rectifier", "after.rectifier"]


def test_blocks_that_share_their_compiled_code_keep_their_own_names():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = block()

        def forward(self, x):
            return x + self.inner(x)

    golden = nn.Sequential(Residual(), Residual(), Residual())
    suspect = copy.deepcopy(golden)
    for part in suspect[1:]:
        part.compile(options=WRONG_RELU)
    assert zoo.modules(layerglass.diff(golden, suspect, inputs())) == ["1.inner.rectifier", "2.inner.rectifier"]


def test_a_back_end_that_runs_no_pytorch_is_narrowed_by_compiling_each_operator():
    def in_numpy(module, example):
        class Runner(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                if "sigmoid" in str(target):
                    return torch.from_numpy(np.tanh(args[0].detach().numpy()))
                return target(*args, **kwargs)

        return lambda *given: Runner(module).run(*given)

    model = block()
    (culprit,) = layerglass.diff(model, torch.compile(model, backend=in_numpy), inputs()).culprits
    assert (culprit.node, "in_numpy" in culprit.explanation) == ("gate/sigmoid", True)


def test_code_that_differs_while_it_is_compiled_is_put_down_to_the_capture():
    class Scale(nn.Module):
        def forward(self, x):
            return x * (0.5 if torch.compiler.is_compiling() else 0.25)

    model = block(scale=Scale())
    (culprit,) = layerglass.diff(model, torch.compile(model, backend="aot_eager"), inputs()).culprits
    assert (culprit.module, culprit.compiled["stage"]) == ("scale", "Dynamo's capture")


def test_the_users_compiled_code_stays_as_it_was():
    model, given = nn.Sequential(block()), inputs()
    suspect = torch.compile(model, options=WRONG_RELU)
    with torch.no_grad():
        before = suspect(**given)
        for _ in range(2):
            assert layerglass.diff(model, suspect, given).verdict == "diverged"
        assert torch.equal(suspect(**given), before)


def test_without_a_private_api_the_outputs_are_still_compared(monkeypatch):
    from torch.fx.passes import graph_transform_observer

    model = block()
    suspect = torch.compile(model, backend=lambda module, _: lambda *given: [2 * x for x in module(*given)])
    monkeypatch.delattr(graph_transform_observer, "GraphTransformObserver")
    report = layerglass.diff(model, suspect, inputs())
    assert [culprit.node for culprit in report.culprits] == ["compiled code"]
    assert any("lacks a private API" in note for note in report.notes)


def test_a_package_of_aotinductor_is_compared_by_its_outputs(tmp_path):
    model, given, file = block().bfloat16(), {"input": torch.randn(48, 32).bfloat16()}, tmp_path / "block.pt2"
    torch._inductor.aoti_compile_and_package(torch.export.export(model, (given["input"],)), package_path=str(file))
    with pytest.raises(layerglass.LayerglassError, match="native code; if you trust it, write aoti:"):
        layerglass.diff(model, file, given)
    assert layerglass.diff(model, f"aoti:{file}", given).verdict == "noise"
    zoo.change(model, "second.weight", lambda weight: 1.0 - weight)
    report = layerglass.diff(model, f"aoti:{file}", given)
    assert (report.verdict, "--suspect-compile" in str(report)) == ("diverged", True)
    with pytest.raises(layerglass.LayerglassError, match="does not run on these inputs"):
        layerglass.diff(model, f"aoti:{file}", {"input": torch.randn(4, 32)})
