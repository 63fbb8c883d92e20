"""Two right implementations match, however differently they are built."""

import numpy as np
import pytest
import torch
import zoo
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import layerglass


class FusedAttention(zoo.Attention):
    def __init__(self, separate):
        super().__init__(32)
        parts = (separate.query, separate.key, separate.value)
        del self.query, self.key, self.value
        self.qkv, self.out = nn.Linear(32, 96), separate.out
        self.qkv.load_state_dict({key: torch.cat([p.state_dict()[key] for p in parts]) for key in ("weight", "bias")})

    def project(self, x):
        return self.qkv(x).chunk(3, -1)


def with_fused_projections():
    model, inputs = zoo.build("vit")
    for block in model.blocks:
        block.attention = FusedAttention(block.attention)
    return model, inputs


def test_one_projection_against_three():
    fused, inputs = with_fused_projections()
    separate, _ = zoo.build("vit")
    for pair in ((fused, separate), (separate, fused)):
        report = layerglass.diff(*pair, inputs)
        assert (report.verdict, report.coverage) == ("match", 1)
    zoo.change(separate, "blocks.1.attention.value.weight", torch.t)
    assert zoo.modules(layerglass.diff(fused, separate, inputs)) == ["blocks.1.attention.value"]
    zoo.change(fused, "blocks.2.attention.qkv.weight", lambda w: w.roll(32, 0))
    assert zoo.modules(layerglass.diff(zoo.build("vit")[0], fused, inputs)) == ["blocks.2.attention.qkv"]


@pytest.mark.parametrize("side", [6, 4])  # At 4, every axis has the same size.
def test_channels_last_against_channels_first(side, tmp_path):
    torch.manual_seed(0)
    golden = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Conv2d(4, 4, 1))
    weights = {f"w{i}": golden[i].weight.detach().numpy()[:, :, 0, 0].T for i in (0, 2, 4)}
    weights |= {f"b{i}": golden[i].bias.detach().numpy() for i in (0, 2, 4)}
    text = f"""nhwc (float[2, 4, {side}, {side}] input) => (float[2, 4, {side}, {side}] y) {{
        x = Transpose <perm = [0, 2, 3, 1]> (input)
        p0 = MatMul(x, w0)  s0 = Add(p0, b0)  t0 = Tanh(s0)
        p2 = MatMul(t0, w2)  s2 = Add(p2, b2)  t2 = ACTIVATION(s2)
        p4 = MatMul(t2, w4)  s4 = Add(p4, b4)
        y = Transpose <perm = [0, 3, 1, 2]> (s4) }}"""
    inputs = {"input": zoo.normal(2, 4, side, side)}
    healthy = zoo.write_onnx(tmp_path / "a.onnx", text.replace("ACTIVATION", "Tanh"), **weights)
    assert layerglass.diff(golden, healthy, inputs).verdict == "match"
    faulty = zoo.write_onnx(tmp_path / "b.onnx", text.replace("ACTIVATION", "Softsign"), **weights)
    assert zoo.nodes(layerglass.diff(golden, faulty, inputs)) == ["t2"]


def test_an_unrolled_recurrence_against_a_fused_one():
    class Unrolled(nn.Module):
        def __init__(self, fused):
            super().__init__()
            self.cell = nn.LSTMCell(8, 12)
            self.cell.load_state_dict({key.removesuffix("_l0"): value for key, value in fused.state_dict().items()})

        def forward(self, input):
            state, outputs = None, []
            for x in input:
                state = self.cell(x, state)
                outputs.append(state[0])
            return torch.stack(outputs)

    torch.manual_seed(0)
    fused, inputs = nn.LSTM(8, 12), {"input": torch.randn(20, 3, 8)}
    assert layerglass.diff(fused, Unrolled(fused), inputs).verdict == "match"
    assert layerglass.diff(Unrolled(fused), fused, inputs).verdict == "match"


def test_an_onnx_golden_against_a_pytorch_suspect(tmp_path):
    model, inputs = zoo.build("vit")
    golden = zoo.export(model, inputs, tmp_path / "golden.onnx")
    assert layerglass.diff(golden, model, inputs).verdict == "match"
    model.blocks[1].norm1.eps = 0.01
    assert zoo.modules(layerglass.diff(golden, model, inputs)) == ["blocks.1.norm1"]


def test_scopes_and_source_lines_of_the_newer_exporter(tmp_path):
    golden, inputs = zoo.build("encoder")
    suspect, _ = zoo.build("encoder")
    suspect.blocks[1].attention.scale = 1.0
    (culprit,) = layerglass.diff(golden, zoo.export(suspect, inputs, tmp_path / "m.onnx", dynamo=True), inputs).culprits
    assert culprit.module == "blocks.1.attention"
    assert "zoo.py:" in culprit.source


class Masked(nn.Module):
    def __init__(self, fill, junk=0.0, leak=False):
        super().__init__()
        torch.manual_seed(0)
        self.fill, self.junk, self.leak = fill, junk, leak
        self.embed, self.mix, self.out = nn.Embedding(60, 16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, input_ids, attention_mask):
        padded = attention_mask == 0
        x = self.mix(self.embed(input_ids).masked_fill(padded[..., None], self.junk))
        scores = (x @ x.transpose(1, 2)).masked_fill(padded[:, None] & (not self.leak), self.fill)
        return self.out(scores.softmax(-1) @ x)


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min, -1e4])
def test_masks_of_any_depth_are_no_fault(fill):
    _, inputs = zoo.build("encoder")
    assert layerglass.diff(Masked(-torch.inf), Masked(fill), inputs).verdict == "match"
    assert layerglass.diff(Masked(-torch.inf), Masked(fill, leak=True), inputs).verdict == "diverged"


def test_padded_positions_may_differ_unless_that_leaks():
    _, inputs = zoo.build("encoder")
    report = layerglass.diff(Masked(-torch.inf), Masked(-torch.inf, junk=3.0), inputs)
    assert report.verdict == "match"
    assert any("padded positions" in note for note in report.notes)
    leaking = layerglass.diff(Masked(0.0, leak=True), Masked(0.0, junk=3.0, leak=True), inputs)
    assert zoo.nodes(leaking) == ["masked_fill"]


def test_a_tie_may_go_either_way(tmp_path):
    text = """pick (float[4, 3] x) => (float[4, 8] y) {
        best = ArgMax <axis = 1, keepdims = 0, select_last_index = LAST> (x)
        rows = Gather(table, best)
        y = Tanh(rows) }"""
    first, last = (
        zoo.write_onnx(tmp_path / f"{i}.onnx", text.replace("LAST", str(i)), table=zoo.normal(3, 8)) for i in (0, 1)
    )
    tied = np.array([[1, 2, 2], [3, 1, 0], [0, 5, 1], [0, 1, 4]], np.float32)
    report = layerglass.diff(first, last, {"x": tied})
    assert (report.verdict, report.culprits) == ("noise", [])
    assert any("nearly tied" in note for note in report.notes)
    lowest = text.replace("LAST", "0").replace("ArgMax", "ArgMin")
    wrong = zoo.write_onnx(tmp_path / "wrong.onnx", lowest, table=zoo.normal(3, 8))
    assert zoo.nodes(layerglass.diff(first, wrong, {"x": tied})) == ["best"]


def test_dropout_draws_the_same_numbers_on_both_sides():
    model, inputs = zoo.build("mlp")
    model.insert(3, nn.Dropout(0.3))
    assert layerglass.diff(model, zoo.copy.deepcopy(model), inputs).verdict == "match"
    assert zoo.modules(layerglass.diff(zoo.copy.deepcopy(model).eval(), model, inputs)) == ["3"]


def test_the_golden_is_given_the_suspects_random_numbers(tmp_path):
    text = """noisy (float[4, 8] x) => (float[4, 8] y) {
        draw = RandomNormalLike <seed = SEED> (x)  sum = Add(x, draw)  y = MatMul(sum, w) }"""
    first, second = (
        zoo.write_onnx(tmp_path / f"{i}.onnx", text.replace("SEED", f"{i}.0"), w=zoo.normal(8, 8)) for i in (1, 2)
    )
    report = layerglass.diff(first, second)
    assert (report.verdict, report.output_error) == ("match", 0)


def test_a_model_that_draws_without_a_seed_matches_itself(tmp_path):
    text = """noisy (float[4, 8] x) => (float[4, 8] y) {
        first = RandomNormalLike(x)  second = RandomNormalLike(x)  sum = Sum(x, first, second)  y = MatMul(sum, w) }"""
    path = zoo.write_onnx(tmp_path / "noisy.onnx", text, w=zoo.normal(8, 8))
    assert layerglass.diff(path, path).verdict == "match"
    wrong = layerglass.diff(path, zoo.write_onnx(tmp_path / "wrong.onnx", text, w=zoo.normal(8, 8).T))
    assert wrong.output_error > 0.1
    assert wrong.proof.complete


def test_outputs_pair_by_value_and_an_extra_one_is_no_fault():
    class Heads(nn.Module):
        def __init__(self, names):
            super().__init__()
            torch.manual_seed(0)
            self.names, self.heads = names, nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

        def forward(self, x):
            return {name: self.heads[index](x) for name, index in self.names.items()}

    report = layerglass.diff(Heads({"a": 0, "b": 1}), Heads({"extra": 2, "second": 1, "first": 0}), torch.randn(5, 8))
    assert report.verdict == "match"
    assert [(output.golden, output.suspect) for output in report.outputs] == [("a", "first"), ("b", "second")]
    assert "the suspect's output extra, with no partner" in report.not_compared
    assert report.coverage == pytest.approx(2 / 3)
    assert layerglass.diff(Heads({"a": 0, "b": 1}), Heads({"a": 1, "b": 0}), torch.randn(5, 8)).verdict == "diverged"


def test_the_golden_follows_a_length_that_the_suspect_works_out(tmp_path):
    text = """speech (float[4, 8] x) => (float[n, 8] y) {
        h = MatMul(x, w)  sizes = Abs(h)  total = ReduceSum<keepdims = 0>(sizes)  length = Cast<to = 7>(total)
        frames = Range(zero, length, one)  times = Cast<to = 1>(frames)  column = Unsqueeze(times, last)
        waves = Mul(column, pitch)  sound = Sin(waves)  y = MatMul(sound, out) }"""
    shared = {"zero": 0, "one": 1, "last": [1], "pitch": zoo.normal(8, seed=1), "out": zoo.normal(8, 8, seed=2)}
    golden = zoo.write_onnx(tmp_path / "golden.onnx", text, w=zoo.normal(8, 8), **shared)
    suspect = zoo.write_onnx(tmp_path / "suspect.onnx", text, w=2 * zoo.normal(8, 8), **shared)
    report = layerglass.diff(golden, suspect)
    assert zoo.nodes(report) == ["h"]
    assert report.coverage == 1


def test_a_missing_block_is_named():
    golden, inputs = zoo.build("vit")
    suspect, _ = zoo.build("vit")
    del suspect.blocks[2]
    (culprit,) = layerglass.diff(golden, suspect, inputs).culprits
    assert "more in blocks.2" in culprit.explanation


def test_a_noisy_node_without_a_module_is_given_the_goldens(tmp_path):
    golden, inputs = zoo.build("mlp")
    exported = zoo.export(golden, inputs, tmp_path / "float.onnx")
    quantize_dynamic(exported, tmp_path / "int8.onnx", reduce_range=True)  # Full-range products saturate without VNNI.
    zoo.anonymous(tmp_path / "int8.onnx", tmp_path / "bare.onnx")
    report = layerglass.diff(golden, tmp_path / "bare.onnx", inputs)
    assert {step.module for step in report.contributors if step.precision == "int8"} == {"0", "3", "6", "9"}
