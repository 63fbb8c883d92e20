"""Where MindSpore's defaults differ from those of other frameworks."""

from layerglass.runtimes.defaults import EXACT_GELU, TANH_GELU, Default, leaky_slopes

_NN = r"mindspore\.nn\."

DEFAULTS = (
    Default(
        _NN + "GELU",
        "activation",
        {"suspect": TANH_GELU, "golden": EXACT_GELU},
        "approximate=True",
        "approximate=False",
    ),
    Default.of_number(_NN + "LayerNorm", "epsilon", "epsilon", 1e-7),
    Default.of_number(_NN + r"(Batch|Instance)Norm\dd|" + _NN + "GroupNorm", "epsilon", "eps", 1e-5),
    Default(
        _NN + r"Conv\dd",
        "padding",
        {"same_padding": True, "uniform": True},
        'pad_mode="same"',
        'pad_mode="pad", padding={golden}',
    ),
    Default(_NN + r"Conv\dd(Transpose)?", "missing-bias", {}, "has_bias=False", "has_bias=True"),
    *leaky_slopes(_NN + "LeakyReLU", "alpha", 0.2),
)
