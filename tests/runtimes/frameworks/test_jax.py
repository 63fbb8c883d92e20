"""JAX functions, as the golden and as the suspect."""

import functools
import inspect

import numpy as np
import ports
import pytest
import torch
from ports import HEADS, assert_blames, assert_passes

import layerglass
from layerglass.runtimes import Placement
from layerglass.runtimes.conformance import RuntimeConformance
from layerglass.runtimes.jax import RUNTIME

jax = pytest.importorskip("jax", reason="JAX is not installed")
jnp, lax = jax.numpy, jax.lax
GOLDEN, WEIGHTS, INPUTS = ports.decoder()
X = {"x": np.random.default_rng(0).standard_normal((5, 8), np.float32)}
W, V = (np.random.default_rng(seed).standard_normal((8, 8), np.float32) / 3 for seed in (1, 2))


def port(fault=None, scan=False, dtype=np.float32, gelu=None):
    weights = {name: array.astype(dtype) for name, array in WEIGHTS.items()}
    if fault == "transposed":
        weights["blocks.1.out.weight"] = weights["blocks.1.out.weight"].T.copy()
    names = [name.removeprefix("blocks.0.") for name in weights if name.startswith("blocks.0.")]
    blocks = [{name: weights[f"blocks.{number}.{name}"] for name in names} for number in range(2)]
    stacked = jax.tree.map(lambda *same: np.stack(same), *blocks)
    params = {"embed": {"weight": weights["embed.weight"]}, "blocks": stacked if scan else blocks}

    def block(x, own):
        def dense(name, x):
            return x @ own[f"{name}.weight"].T + own[f"{name}.bias"]

        wide = x.astype(jnp.float32)
        unit = (wide - wide.mean(-1, keepdims=True)) * lax.rsqrt(
            wide.var(-1, keepdims=True) + (1e-6 if fault == "epsilon" else 1e-5)
        )
        normal = (unit * own["norm.weight"] + own["norm.bias"]).astype(dtype)
        q, k, v = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(dense("qkv", normal), 3, -1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (x.shape[-1] if fault == "scale" else q.shape[-1]) ** -0.5
        if fault != "mask":
            scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
        x = x + dense("out", jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape))
        up = dense("up", x)
        return x + dense("down", gelu(up) if gelu else jax.nn.gelu(up, fault == "gelu")), None  # The activation.

    def forward(ids):
        table = params["embed"]["weight"]
        x = jnp.take(table, ids, 0)
        if scan:
            return lax.scan(block, x, params["blocks"])[0] @ table.T
        for own in params["blocks"]:
            x = block(x, own)[0]
        return x @ table.T

    return forward


def control_flow(x):
    grown = lax.while_loop(lambda y: jnp.abs(y).max() < 20, lambda y: y @ W + 2 * y, x)
    return lax.cond(x.sum() > 0, lambda y: jnp.tanh(y @ V / 20), lambda y: jnp.sin(y @ V / 20), grown)


class ControlFlow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.v = (torch.nn.Parameter(torch.tensor(array)) for array in (W, V))

    def forward(self, x):
        y = x
        while y.abs().max() < 20:
            y = y @ self.w + 2 * y
        return torch.tanh(y @ self.v / 20) if x.sum() > 0 else torch.sin(y @ self.v / 20)


def python_control_flow(x, factor=2):
    y = x
    while jnp.abs(y).max() < 20:
        y = y @ W + factor * y
    return jnp.tanh(y @ V / 20) if x.sum() > 0 else jnp.sin(y @ V / 20)


class TestConformance(RuntimeConformance):
    runtime = RUNTIME

    @pytest.fixture(autouse=True, params=["scan", "python"])
    def _model(self, request):
        self.kind = request.param

    def example(self):
        if self.kind == "python":
            return (lambda x: jnp.tanh(x @ W) @ (V if x.sum() > 0 else W)), X
        return jax.jit(port(scan=True)), INPUTS


@pytest.mark.parametrize(("scan", "backward"), [(False, True), (True, False), (True, True)])
def test_a_right_port_matches_either_way_round(scan, backward):
    right = jax.jit(port(scan=scan))
    for pair in ((GOLDEN, right), (right, GOLDEN)):
        report = layerglass.diff(*pair, INPUTS, backward)
        assert (report.verdict, report.coverage > 0.8) == ("match", True), str(report)
        assert ("gradient of embed.weight" in str(report.to_dict()["outputs"])) == backward


def test_a_right_port_in_bfloat16_is_noise():
    assert_passes(layerglass.diff(GOLDEN, jax.jit(port(dtype=jnp.bfloat16)), INPUTS), "noise")


def test_a_fault_shows_through_bfloat16():
    report = layerglass.diff(GOLDEN, jax.jit(port("scale", dtype=jnp.bfloat16)), INPUTS)
    assert_blames(report, ["blocks.0", "blocks.1"][: len(report.culprits) or 1], "scale")


@pytest.mark.parametrize(
    ("fault", "module", "kind", "words", "argument"),
    [
        ("gelu", "blocks.0.act", "activation", "jax.nn.gelu has approximate=True by default", "approximate=False"),
        ("epsilon", "blocks.0.norm", "epsilon", "1e-6 where the golden uses 1e-5", None),
        ("scale", "blocks.0", "scale", "1/√16", None),
        ("mask", "blocks.0", "mask", "", None),
        ("transposed", "blocks.1.out", "weight-transposed", "blocks.1.out.weight", None),
    ],
)
def test_a_fault_in_a_port_is_named(fault, module, kind, words, argument):
    report = layerglass.diff(GOLDEN, port(fault, scan=fault != "transposed"), INPUTS)
    assert_blames(report, [module], kind, words, argument=argument)


def test_the_users_line_is_named_inside_a_jitted_scan():
    lines, first = inspect.getsourcelines(port)
    line = first + next(number for number, text in enumerate(lines) if "# The activation." in text)
    (culprit,) = layerglass.diff(GOLDEN, jax.jit(port("gelu", scan=True)), INPUTS).culprits
    assert (culprit.node, culprit.source.rpartition("/")[2]) == ("scan[0]/gelu", f"test_jax.py:{line}")


def test_a_functions_weights_name_its_modules():
    (culprit,) = layerglass.diff(GOLDEN, port("transposed"), INPUTS).culprits
    assert culprit.module == "blocks.1.out"


@pytest.mark.parametrize(
    ("fault", "kind", "argument"),
    [("gelu", "activation", 'approximate="tanh"'), ("epsilon", "epsilon", "eps=1e-6"), ("scale", "scale", None)],
)
def test_a_jax_golden_explains_a_pytorch_port(fault, kind, argument):
    report = layerglass.diff(port(fault), GOLDEN, INPUTS)
    expected = {"gelu": "blocks.{}.act", "epsilon": "blocks.{}.norm", "scale": "blocks.{}"}[fault]
    assert [culprit.module for culprit in report.culprits] in ([expected.format(0)], [*map(expected.format, (0, 1))])
    assert {(c.cause.kind, c.cause.details.get("argument")) for c in report.culprits} == {(kind, argument)}


def test_a_wrong_custom_derivative_is_blamed_on_the_backward_pass():
    @jax.custom_jvp
    def gelu(x):
        return jax.nn.gelu(x, False)

    gelu.defjvp(lambda primals, tangents: (gelu(*primals), tangents[0] * jax.nn.sigmoid(*primals)))
    assert_passes(layerglass.diff(GOLDEN, port(gelu=gelu), INPUTS))
    report = layerglass.diff(GOLDEN, port(gelu=gelu), INPUTS, backward=True)
    assert {(c.stage, c.golden_module[-3:]) for c in report.culprits} == {("backward", "act")}, str(report)


def test_a_stopped_gradient_never_passes():
    report = layerglass.diff(GOLDEN, port(gelu=lambda x: lax.stop_gradient(jax.nn.gelu(x, False))), INPUTS, True)
    assert {culprit.stage for culprit in report.culprits} == {"backward"}, str(report)


@pytest.mark.parametrize("function", [control_flow, python_control_flow])
@pytest.mark.parametrize("sign", [1, -1])
def test_loops_and_branches_are_followed(function, sign):
    inputs = {"x": sign * X["x"]}
    assert_passes(layerglass.diff(ControlFlow(), function, inputs))
    assert_passes(layerglass.diff(function, ControlFlow(), inputs))


def test_a_fault_in_a_python_loop_is_found():
    report = layerglass.diff(ControlFlow(), functools.partial(python_control_flow, factor=2.05), X)
    assert [(c.operator, c.cause.kind) for c in report.culprits] == [("mul", "scale")], str(report)


def test_masks_custom_rules_and_numpy_calls_run_without_jit():
    def eager(x):
        y = jax.nn.relu(x @ W)
        return y[y > 0.1] * float(np.asarray(x).max()) + x.min().item()

    def same(x):
        return eager(x) * 1

    assert_passes(layerglass.diff(eager, same, X, backward=True))


def test_a_batched_while_loop_keeps_the_rows_that_have_finished():
    def halved(row):
        return lax.while_loop(lambda y: jnp.abs(y).max() > 0.5, lambda y: y / 2, row @ W)

    assert_passes(layerglass.diff(jax.vmap(halved), jax.jit(jax.vmap(halved)), X))


def test_a_jitted_run_that_differs_from_the_trace_never_passes():
    calls = []

    def impure(x):
        calls.append(1)
        return x @ W * len(calls)

    assert layerglass.diff(lambda x: x @ W, impure, X).verdict == "inconclusive"


def test_a_donated_input_is_left_as_it_was():
    before = X["x"].copy()
    assert_passes(layerglass.diff(lambda x: x @ W, jax.jit(lambda x: x @ W, donate_argnums=0), X))
    np.testing.assert_equal(X["x"], before)


def test_a_product_declares_the_precision_that_it_asks_for():
    def narrow(x):
        return jnp.tanh(jnp.dot(x, W, precision="BF16_BF16_F32")) @ V

    assert RUNTIME.open(narrow, Placement()).trace(X, True).compute_dtypes == {0: "bfloat16"}


@pytest.mark.parametrize(
    ("function", "inputs", "backward", "message"),
    [
        (lambda x: x @ W[:3], X, False, "does not run in JAX on these inputs"),
        (lambda x: "text", X, False, "returns no array"),
        (lambda x: x, {"x": np.array([2**40])}, False, "does not fit int32"),
        (control_flow, X, True, "JAX cannot differentiate it"),
    ],
)
def test_bad_input_gets_one_line(function, inputs, backward, message):
    with pytest.raises(layerglass.LayerglassError, match=message) as caught:
        layerglass.diff(function, function, inputs, backward)
    assert "\n" not in str(caught.value)


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr("layerglass.runtimes.jax.interpreter.MOST_TURNS", 20)
    with pytest.raises(layerglass.LayerglassError, match="still running after 20 turns"):
        layerglass.diff(endless := lambda x: lax.while_loop(lambda y: True, jnp.sin, x), endless, X)


def test_a_missing_step_before_a_logarithm_is_not_taken_for_another_activation():
    report = layerglass.diff(lambda x: jnp.log(jnp.abs(x @ W)), lambda x: jnp.log(x @ W), X)
    assert [culprit.cause.details["suspect"] for culprit in report.culprits] == [None]


def test_a_weight_that_numpy_has_sliced_gets_its_whole_gradient():
    def sliced(x):
        return jnp.concatenate([x @ W[:, :3], x @ W.T[3:].T], -1)

    report = layerglass.diff(lambda x: x @ W, sliced, X, backward=True)
    assert (report.verdict, "gradient of W" in str(report.to_dict()["outputs"])) == ("match", True), str(report)
