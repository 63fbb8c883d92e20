"""Flax Linen, Flax NNX and Keras models, which run in JAX."""

import functools
import json
import os

import numpy as np
import ports
import pytest
from ports import assert_blames, assert_passes

import layerglass
from layerglass.runtimes.conformance import RuntimeConformance
from layerglass.runtimes.jax import RUNTIME

jax = pytest.importorskip("jax", reason="JAX is not installed")
linen = pytest.importorskip("flax.linen", reason="Flax is not installed")
nnx = pytest.importorskip("flax.nnx", reason="Flax is not installed")
os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras", reason="Keras is not installed")

GOLDEN, WEIGHTS, INPUTS = ports.cnn()
KERNELS = {name: WEIGHTS[f"{name}.weight"].transpose(2, 3, 1, 0) for name in ("stem", "mix")}
KERNELS["head"] = WEIGHTS["head.weight"].T
PARAMS = {name: {"kernel": kernel.copy(), "bias": WEIGHTS[f"{name}.bias"]} for name, kernel in KERNELS.items()}
PARAMS["bn"] = {"scale": WEIGHTS["bn.weight"], "bias": WEIGHTS["bn.bias"]}
STATISTICS = {"mean": WEIGHTS["bn.running_mean"], "var": WEIGHTS["bn.running_var"]}
VARIABLES = {"params": PARAMS, "batch_stats": {"bn": STATISTICS}}
COUNT = sum(parameter.numel() for parameter in GOLDEN.parameters())


class LinenCnn(linen.Module):
    padding: str | int = 1
    pool: str = "max_pool"

    @linen.compact
    def __call__(self, image):
        x = linen.Conv(6, (3, 3), 2, self.padding, name="stem")(image)
        x = getattr(linen, self.pool)(linen.relu(linen.BatchNorm(True, name="bn")(x)), (2, 2), (2, 2))
        return linen.Dense(5, name="head")(linen.silu(linen.Conv(8, (1, 1), name="mix")(x)).mean((1, 2)))


class NnxCnn(nnx.Module):
    def __init__(self, padding=1, running=True, deterministic=True):
        rngs = nnx.Rngs(0)

        def given(name, own=None):
            arrays = (own or PARAMS[name]).items()
            return {f"{key}_init": lambda *_, array=array: jax.numpy.asarray(array) for key, array in arrays}

        self.stem = nnx.Conv(3, 6, (3, 3), 2, padding=padding, rngs=rngs, **given("stem"))
        self.bn = nnx.BatchNorm(6, use_running_average=running, rngs=rngs, **given("bn"))
        self.bn.mean[...], self.bn.var[...] = STATISTICS.values()
        self.mix = nnx.Conv(6, 8, (1, 1), rngs=rngs, **given("mix"))
        self.drop = nnx.Dropout(0.25, deterministic=deterministic, rngs=rngs)
        self.head = nnx.Linear(8, 5, rngs=rngs, **given("head"))

    def __call__(self, image):
        x = nnx.max_pool(nnx.relu(self.bn(self.stem(image))), (2, 2), (2, 2))
        return self.head(self.drop(nnx.silu(self.mix(x))).mean((1, 2)))


def keras_cnn(**epsilon):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            layers.ZeroPadding2D(1),
            layers.Conv2D(6, 3, 2, name="stem", kernel_initializer="zeros"),
            layers.BatchNormalization(name="bn", **epsilon),
            layers.ReLU(),
            layers.MaxPool2D(),
            layers.Conv2D(8, 1, activation="silu", name="mix", kernel_initializer="zeros"),
            layers.Dropout(0.25),
            layers.GlobalAveragePooling2D(),
            layers.Dense(5, name="head", kernel_initializer="zeros"),
        ]
    )
    for name, own in PARAMS.items():
        model.get_layer(name).set_weights([*own.values(), *(STATISTICS.values() if name == "bn" else ())])
    return model


RIGHT = {
    "linen": lambda: LinenCnn().bind(VARIABLES),
    "nnx": NnxCnn,
    "keras": functools.partial(keras_cnn, epsilon=1e-5),
}


class TestConformance(RuntimeConformance):
    runtime = RUNTIME

    @pytest.fixture(autouse=True, params=["nnx", "keras"])
    def _model(self, request):
        self.kind = request.param

    def example(self):
        return RIGHT[self.kind](), {"image": INPUTS["image"].transpose(0, 2, 3, 1)}


@pytest.mark.parametrize("kind", RIGHT)
def test_a_right_port_matches_either_way_round_with_its_gradients(kind):
    report = layerglass.diff(GOLDEN, RIGHT[kind](), INPUTS, backward=True)
    assert_passes(report)
    assert "gradient of stem.kernel" in str(report.to_dict()["outputs"])
    assert_passes(layerglass.diff(RIGHT[kind](), GOLDEN, INPUTS))


def test_moving_the_channels_is_noted():
    assert "the channels were moved last" in " ".join(layerglass.diff(GOLDEN, NnxCnn(), INPUTS).notes)


def closed_over(model):
    return jax.jit(lambda image: model(image.transpose(0, 2, 3, 1)))


@pytest.mark.parametrize(
    ("build", "module", "kind", "argument"),
    [
        (lambda: functools.partial(LinenCnn("SAME").apply, VARIABLES), "stem", "padding", "padding=1"),
        (lambda: closed_over(NnxCnn("SAME")), "stem", "padding", "padding=1"),
        (lambda: NnxCnn(running=False), "bn", "statistics", "use_running_average=True, or call eval()"),
        (keras_cnn, "bn", "epsilon", "epsilon=1e-5"),
    ],
)
def test_a_default_is_named_with_the_argument_to_pass(build, module, kind, argument):
    report = layerglass.diff(GOLDEN, build(), INPUTS)
    assert_blames(report, [module], kind, "by default", argument=argument)
    assert report.culprits[0].module == module
    assert build is keras_cnn or "test_flax_and_keras.py:" in report.culprits[0].source


def test_dropout_that_is_on_is_named_and_the_model_is_left_as_it_was():
    model = NnxCnn(running=False, deterministic=False)
    before = jax.tree.map(lambda x: str(x), nnx.state(model))
    culprit = layerglass.diff(GOLDEN, model, INPUTS).culprits[-1]
    assert (culprit.module, culprit.cause.details["argument"]) == ("drop", "deterministic=True")
    assert jax.tree.map(lambda x: str(x), nnx.state(model)) == before
    assert "in_scope" not in nnx.Conv.__call__.__code__.co_name


@pytest.mark.parametrize(("change", "module", "kind"), [({"padding": "SAME"}, "stem", "padding")])
def test_a_golden_with_channels_last_explains_a_pytorch_port(change, module, kind):
    report = layerglass.diff(LinenCnn(**change).bind(VARIABLES), GOLDEN, INPUTS)
    assert_blames(report, [module], kind)


def test_another_pooling_is_named_with_channels_last():
    report = layerglass.diff(RIGHT["linen"](), LinenCnn(pool="avg_pool").bind(VARIABLES), INPUTS)
    assert_blames(report, [""], "pooling", "the average")


def test_same_padding_is_found_where_the_shape_does_not_show_the_layout():
    golden, _, inputs = ports.cnn(size=12)  # The stem gives 6 channels of 6 by 6.
    report = layerglass.diff(golden, NnxCnn("SAME"), inputs)
    assert_blames(report, ["stem"], "padding", argument="padding=1")


def test_a_pair_with_no_pytorch_works():
    report = layerglass.diff(NnxCnn(), keras_cnn(), INPUTS)
    assert_blames(report, ["bn"], "epsilon", argument="epsilon=1e-5")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (LinenCnn, r"model\.bind\(variables\)"),
        (lambda: keras.Sequential([keras.layers.Dense(2)]), "no weights yet"),
        (lambda: closed_over(NnxCnn(running=False)), "pass that model itself"),
    ],
)
def test_a_model_that_cannot_run_says_what_to_do(build, message):
    with pytest.raises(layerglass.LayerglassError, match=message):
        layerglass.diff(GOLDEN, build(), INPUTS)


@pytest.mark.parametrize("kind", RIGHT)
def test_summary_counts_weights_and_multiply_adds_as_for_pytorch(kind):
    own, theirs = (layerglass.summary((model, INPUTS)).to_dict() for model in (GOLDEN, RIGHT[kind]()))
    assert (theirs["format"], theirs["parameters"], theirs["multiply_adds"]) == ("jax", COUNT, own["multiply_adds"])


def test_a_model_without_inputs_shows_its_weights():
    assert layerglass.summary(NnxCnn()).to_dict()["parameters"] == COUNT
    assert layerglass.summary(keras_cnn()).to_dict()["ops"]["conv_general_dilated"] == 2


def test_the_commands_take_a_model_from_a_file(cli, tmp_path):
    (tmp_path / "port.py").write_text(
        "import runpy\n"
        f"parts = runpy.run_path({__file__!r})\n"
        "golden = parts['GOLDEN']\n"
        "def build():\n"
        "    return parts['NnxCnn']('SAME'), parts['INPUTS']\n"
    )
    golden, port = f"{tmp_path}/port.py:golden", f"{tmp_path}/port.py:build"
    assert json.loads(cli("summary", port, "--json").stdout)["parameters"] == COUNT
    assert "stem" in cli("render", port).stdout
    assert cli("capture", port, "-o", tmp_path / "run").exit_code == 0
    np.savez(tmp_path / "x.npz", **INPUTS)
    (culprit,) = json.loads(cli("diff", golden, port, "--json").stdout)["culprits"]
    assert (culprit["module"], culprit["cause"]["details"]["argument"]) == ("stem", "padding=1")
    (culprit,) = json.loads(cli("diff", golden, tmp_path / "run", "--json").stdout)["culprits"]
    assert (culprit["module"], culprit["cause"]["details"]["argument"]) == ("stem", "padding=1")


@pytest.mark.parametrize("kind", ["nnx", "keras", "function"])
def test_a_capture_records_the_users_own_call(kind, tmp_path):
    model = {"nnx": NnxCnn("SAME"), "keras": keras_cnn(), "function": closed_over(NnxCnn("SAME"))}[kind]
    image = jax.numpy.asarray(INPUTS["image"])
    with layerglass.capture(model, tmp_path) as recording:
        recording.run({"image": image}) if kind == "function" else model(image.transpose(0, 2, 3, 1))
    (culprit,) = layerglass.diff(GOLDEN, tmp_path).culprits
    expected = ("bn", "epsilon=1e-5") if kind == "keras" else ("stem", "padding=1")
    assert (culprit.module, culprit.cause.details["argument"]) == expected


class Layer(nnx.Module):
    def __init__(self, rngs, epsilon, slope):
        self.norm, self.mix = nnx.LayerNorm(8, epsilon=epsilon, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.slope = slope

    def __call__(self, x):
        return nnx.leaky_relu(self.mix(self.norm(x)), self.slope)


class Layers(nnx.Module):
    def __init__(self, epsilon=1e-6, slope=0.01, stacks=False):
        rngs = nnx.Rngs(0)
        self.blocks, self.stacks = nnx.List([Layer(rngs, epsilon, slope) for _ in range(2)]), stacks

    def __call__(self, x):
        if self.stacks:
            stacked = jax.tree.map(lambda *same: jax.numpy.stack(same), *self.blocks)
            return jax.lax.scan(lambda x, block: (block(x), None), x, stacked)[0]
        for block in self.blocks:
            x = nnx.jit(lambda block, x: block(x))(block, x)
        return x


ROWS = {"x": jax.numpy.asarray(np.random.default_rng(0).standard_normal((6, 8), np.float32))}


def test_modules_keep_their_paths_inside_nnx_transforms():
    report = layerglass.diff(Layers(slope=0.2), Layers(), ROWS)
    assert_blames(report, ["blocks.0", "blocks.1"], "activation", argument="negative_slope=0.2")


def test_an_epsilon_below_rounding_is_read_from_the_suspect():
    culprit = layerglass.diff(Layers(epsilon=1e-2), Layers(), ROWS).culprits[0]
    assert (culprit.cause.details["suspect"], culprit.cause.details["argument"]) == (1e-6, "epsilon=0.01")


def test_a_model_may_stack_its_own_modules():
    assert layerglass.diff(Layers(), Layers(stacks=True), ROWS).verdict == "match"
