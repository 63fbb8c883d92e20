"""Where the defaults of JAX, Flax and Keras differ from those of other frameworks."""

from layerglass.runtimes.defaults import EXACT_GELU, TANH_GELU, Default, leaky_slopes

_TANH, _EXACT = {"suspect": TANH_GELU, "golden": EXACT_GELU}, {"suspect": EXACT_GELU, "golden": TANH_GELU}
_FLAX = r"flax\.(linen|nnx)\."

DEFAULTS = (
    Default(r"jax\.nn\.gelu", "activation", _TANH, "approximate=True", "approximate=False"),
    Default(r"keras\.(activations|ops)\.gelu", "activation", _EXACT, "approximate=False", "approximate=True"),
    Default(
        r"keras\.layers\..*",
        "activation",
        _EXACT,
        "approximate=False",
        "lambda x: keras.activations.gelu(x, approximate=True) as the activation",
        'The activation "gelu"',
    ),
    Default.of_number(_FLAX + "(Layer|RMS|Group|Instance)Norm", "epsilon", "epsilon", 1e-6),
    Default.of_number(_FLAX + "BatchNorm", "epsilon", "epsilon", 1e-5),
    Default.of_number(r"jax\.nn\.standardize", "epsilon", "epsilon", 1e-5),
    Default.of_number(r"keras\.layers\.(Layer|Batch|Group)Normalization", "epsilon", "epsilon", 1e-3),
    Default.of_number(r"keras\.layers\.RMSNormalization", "epsilon", "epsilon", 1e-6),
    Default(_FLAX + "Conv", "padding", {"same_padding": True, "uniform": True}, 'padding="SAME"', "padding={golden}"),
    Default(
        r"flax\.nnx\.BatchNorm",
        "statistics",
        {"golden": "running"},
        "use_running_average=False",
        "use_running_average=True, or call eval()",
    ),
    Default(r"flax\.nnx\.Dropout", "training-mode", {}, "deterministic=False", "deterministic=True"),
    Default(
        r"flax\.linen\.avg_pool",
        "pooling",
        {"suspect": "the average, counting the padding", "golden": "the average, not counting the padding"},
        "count_include_pad=True",
        "count_include_pad=False",
    ),
    Default(
        r"jax\.image\.resize",
        "resize",
        {"suspect": "linear with antialiasing", "golden": "linear with half-pixel centres"},
        "antialias=True",
        "antialias=False",
    ),
    *leaky_slopes(r"jax\.nn\.leaky_relu", "negative_slope", 0.01),
    *leaky_slopes(r"keras\.layers\.LeakyReLU", "negative_slope", 0.3),
    *leaky_slopes(r"keras\.(activations|ops)\.leaky_relu", "negative_slope", 0.2),
)
