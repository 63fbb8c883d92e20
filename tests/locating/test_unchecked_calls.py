"""A call that was not compared gives no pass, unless the values show that it does no harm."""

import json
from collections import Counter

import pytest
import torch
import zoo
from recorded import captured, dumped, ported
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerglass

LAYERS = [("linear", 0, 1), ("gelu", 1, 2), ("linear", 2, 3), ("mul", 3, 4), ("add", 4, 5), ("softmax", 5, 6)]


def tensor(size, elements=6):
    fields = {"Max": 1.5 + size, "Min": -1.25 - size, "Mean": 0.25, "Norm": 2.5 + 2 * size}
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [elements], **fields}


def dump(folder, rows, backward=(), sort=False):
    """Each row is an operator, and the sizes of its input and output. `backward` has a row for each, in reverse."""
    data, counts = {}, Counter()
    for op, taken, *given in rows:
        data[f"Torch.{op}.{counts[op]}.forward"] = {"input_args": [tensor(taken)], "output": [tensor(*given)]}
        counts[op] += 1
    for op, taken, given in backward:
        counts[op] -= 1
        data[f"Torch.{op}.{counts[op]}.backward"] = {"input": [tensor(taken)], "output": [tensor(given)]}
    folder.mkdir(parents=True)
    (folder / "dump.json").write_text(json.dumps({"level": "L1", "data": data}, sort_keys=sort))
    return folder


def chain(ops, start, fault=None):
    sizes = [(start + at) * (4 if fault is not None and at > fault else 1) for at in range(len(ops) + 1)]
    return list(zip(ops, sizes, sizes[1:], strict=False))


@pytest.mark.parametrize("sorts", [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_sorted_keys_change_no_diagnosis(tmp_path, sorts, stage):
    ops = [op for op, _, _ in LAYERS] * 6  # Past ten, the counters sort as text.

    def run(name, sort, fault=None):
        faults = (fault, None) if stage == "forward" else (None, fault)
        return dump(tmp_path / name, chain(ops, 1, faults[0]), chain(ops[::-1], 100, faults[1]), sort)

    golden, plain = run("golden", sorts[0]), run("plain", False)
    assert layerglass.diff(golden, run("healthy", sorts[1])).verdict == "match"
    for fault in (0, 3, 32, 35):
        [expected] = layerglass.diff(plain, run(f"as written {fault}", False, fault)).culprits
        report = layerglass.diff(golden, run(f"fault {fault}", sorts[1], fault))
        assert [culprit.node for culprit in report.culprits] == [expected.node]
        assert expected.node.endswith(stage)
        assert report.recorded["unmatched"] == {"suspect": [], "golden": []}


@pytest.mark.parametrize("files", ["dump.json", "construct.json", "*.json"])
def test_sorted_keys_change_no_diagnosis_of_modules(tmp_path, files):
    golden, inputs, port = ported()
    sides = dumped(golden, inputs, tmp_path / "a"), dumped(port, inputs, tmp_path / "b")
    expected = layerglass.diff(*sides)
    for side in sides:
        for path in side.rglob(files):
            path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
        report = layerglass.diff(*sides)
        assert report.culprits == expected.culprits
        assert report.recorded["renamed"] == expected.recorded["renamed"]
        assert sorted(report.recorded["unmatched"]["suspect"]) == sorted(expected.recorded["unmatched"]["suspect"])


def beside(row, at=3):
    return [*LAYERS[:at], row, *LAYERS[at:]]


UNCHECKED = {
    "another operator on a side branch": (
        beside(("tanh", 3, 10)),
        beside(("sigmoid", 3, 40)),
        "suspect's Torch.sigmoid",
    ),
    "another operator before an input from elsewhere": (
        [*LAYERS[:3], ("tanh", 3, 10), ("exp", 50, 51), *LAYERS[3:]],
        [*LAYERS[:3], ("sigmoid", 3, 40), ("exp", 50, 51), *LAYERS[3:]],
        "suspect's Torch.sigmoid",
    ),
    "a side branch more": (LAYERS, beside(("sigmoid", 3, 40)), "suspect's Torch.sigmoid"),
    "another auxiliary loss": (beside(("mean", 3, 10, 1)), beside(("sum", 3, 40, 1)), "suspect's Torch.sum"),
    "the last operator is missing": (LAYERS, LAYERS[:-1], "golden's Torch.softmax"),
    "the last result has another size": (LAYERS, [*LAYERS[:-1], ("softmax", 5, 6, 7)], "could not be compared"),
}


@pytest.mark.parametrize("case", UNCHECKED)
def test_a_result_that_nothing_covers_is_not_passed(tmp_path, case):
    golden, suspect, words = UNCHECKED[case]
    report = layerglass.diff(dump(tmp_path / "a", golden), dump(tmp_path / "b", suspect))
    assert report.verdict == "inconclusive"
    assert words in report.headline


HEALTHY = {
    "fused in the middle": [*LAYERS[:3], ("addcmul", 3, 5), LAYERS[5]],
    "fused at the end": [*LAYERS[:4], ("masked_softmax", 4, 6)],
    "split at the end": [*LAYERS[:5], ("exp", 5, 30), ("div", 30, 6)],
    "a number for the log": [*LAYERS[:3], ("abs", 3, 20), ("max", 20, 21, 1), *LAYERS[3:]],
    "a copy at the end": [*LAYERS, ("clone", 6, 6)],
}


@pytest.mark.parametrize("case", HEALTHY)
def test_other_calls_that_come_to_the_same_values_pass(tmp_path, case):
    sides = dump(tmp_path / "a", LAYERS), dump(tmp_path / "b", HEALTHY[case])
    assert [layerglass.diff(*pair).verdict for pair in (sides, sides[::-1])] == ["match", "match"]


@pytest.mark.parametrize(("result", "blamed"), [(10, []), (40, ["Torch.tanh.0.forward"])])
def test_an_independent_call_is_compared_wherever_it_runs(tmp_path, result, blamed):
    sides = dump(tmp_path / "a", beside(("tanh", 1, 10), 1)), dump(tmp_path / "b", beside(("tanh", 1, result), 6))
    report = layerglass.diff(*sides)
    assert ([culprit.node for culprit in report.culprits], report.coverage) == (blamed, 1)


def test_an_unmatched_call_at_the_end_of_the_backward_pass_is_not_passed(tmp_path):
    backward = chain([op for op, _, _ in LAYERS[::-1]], 100)
    golden = dump(tmp_path / "a", [("tanh", 0, 0), *LAYERS], [*backward, ("tanh", 106, 107)])
    suspect = dump(tmp_path / "b", [("clamp", 0, 0), *LAYERS], [*backward, ("clamp", 106, 400)])
    (suspect / "dump.json").write_text((suspect / "dump.json").read_text().replace("clamp.0.forward", "tanh.0.forward"))
    assert "Torch.clamp.0.backward has no partner" in layerglass.diff(golden, suspect).headline
    assert layerglass.diff(golden, suspect, ignore=["Torch.clamp", "Torch.tanh.0.backward"]).verdict == "match"


def test_a_step_without_a_golden_is_not_passed_unless_it_is_left_out(tmp_path):
    for side, steps in (("a", 1), ("b", 2)):
        for step in range(steps):
            dump(tmp_path / side / f"step{step}" / "rank0", LAYERS)
    assert "no golden for step 1, rank 0" in layerglass.diff(tmp_path / "a", tmp_path / "b").headline
    assert layerglass.diff(tmp_path / "a", tmp_path / "b").verdict == "inconclusive"
    assert layerglass.diff(tmp_path / "a", tmp_path / "b", step=0).verdict == "match"


class Heads(nn.Module):
    def __init__(self, fused, slope=1.0):
        super().__init__()
        torch.manual_seed(0)
        weight, bias = torch.randn(16, 8), torch.randn(16)
        parts = {"both": slice(16)} if fused else {"first": slice(8), "second": slice(8, 16)}
        for name, rows in parts.items():
            self.add_module(name, layer := nn.Linear(8, len(weight[rows])))
            layer.weight.data, layer.bias.data = weight[rows].clone(), bias[rows].clone()
        self.slope = slope

    def forward(self, x):
        result = torch.cat([layer(x) for layer in self.children()], -1)
        return result * self.slope + (result * (1 - self.slope)).detach()


@pytest.mark.parametrize("level", ["module", "op"])
@pytest.mark.parametrize("slope", [1.0, 2.0])
def test_the_gradient_of_a_fused_weight_is_compared_with_those_of_its_parts(tmp_path, level, slope):
    inputs = {"input": torch.randn(4, 8, generator=torch.Generator().manual_seed(1))}
    sides = []
    for heads in (Heads(False), Heads(True, slope)):
        torch.manual_seed(2)
        model = nn.Sequential(heads, nn.Tanh(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4))
        sides.append(captured(model, inputs, tmp_path / str(len(sides)), level))
    assert (layerglass.diff(*sides).verdict == "match") == (slope == 1)


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_weight_that_gets_no_gradient_is_not_passed(tmp_path, level):
    (golden, inputs), (suspect, _) = zoo.build("mlp"), zoo.build("mlp")
    suspect[4].weight.requires_grad = False
    report = layerglass.diff(
        captured(golden, inputs, tmp_path / "a", level), captured(suspect, inputs, tmp_path / "b", level)
    )
    assert report.verdict not in ("match", "noise")


def test_gradients_that_come_in_another_order_are_compared(tmp_path):
    model, inputs = zoo.build("vit")
    sides = [captured(model, inputs, tmp_path / str(on), "module", autocast=on) for on in (False, True)]
    graph = layerglass.diff(*sides).graph
    gradients = [index for index, node in enumerate(graph.nodes) if "gradient of" in node.name]
    assert gradients
    assert all(index in graph.overlays["error"] for index in gradients)


def test_a_real_gradient_after_one_that_cancels_out_is_not_passed(tmp_path):
    for name, nudge, weight in (("golden", 1.0, 1.0), ("suspect", 1 + 2e-7, 3.0)):
        model, inputs = zoo.build("mlp")
        model.append(nn.LayerNorm(64))
        with layerglass.capture(model, tmp_path / name, "module"):
            (model(inputs["input"] * nudge).sum() * 0.3).backward()
            (model(inputs["input"])[..., 0].sum() * weight).backward()
    assert layerglass.diff(tmp_path / "golden", tmp_path / "suspect").verdict == "inconclusive"


@pytest.mark.parametrize("level", ["module", "op"])
def test_a_capture_of_chosen_modules_passes_against_a_whole_one(tmp_path, level):
    (golden, inputs), (suspect, _) = zoo.build("vit"), zoo.build("vit")
    chosen = captured(suspect, inputs, tmp_path / "b", level, modules=["blocks.1"])
    assert layerglass.diff(captured(golden, inputs, tmp_path / "a", level), chosen).verdict == "match"


def test_what_checkpointing_computes_again_passes(tmp_path):
    def block(x):
        return x + (x * 2).tanh()

    inputs = {"input": torch.randn(4, 8, generator=torch.Generator().manual_seed(1))}
    for name, way in (("a", block), ("b", lambda x: checkpoint(block, x, use_reentrant=True))):
        torch.manual_seed(0)
        captured(nn.Sequential(nn.Linear(8, 8), zoo.Apply(way), nn.Linear(8, 8)), inputs, tmp_path / name)
    assert layerglass.diff(tmp_path / "a", tmp_path / "b").verdict == "match"


def test_under_vmap_the_operators_stand_for_their_module(tmp_path):
    x = torch.randn(3, 4)
    for name, function in (("golden", torch.tanh), ("suspect", lambda x: torch.tanh(x) * 1.1)):
        with layerglass.capture(model := zoo.Apply(function), tmp_path / name, "op"):
            torch.vmap(model)(x)
    assert layerglass.diff(tmp_path / "golden", tmp_path / "golden").verdict == "match"
    assert layerglass.diff(tmp_path / "golden", tmp_path / "suspect").verdict == "inconclusive"
    assert layerglass.diff(tmp_path / "suspect", tmp_path / "golden").verdict == "inconclusive"
