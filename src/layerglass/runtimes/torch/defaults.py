"""Where PyTorch's defaults differ from those of other frameworks. This file imports no PyTorch."""

from layerglass.runtimes.defaults import EXACT_GELU, TANH_GELU, Default

DEFAULTS = (
    Default(
        r"aten\.gelu",
        "activation",
        {"suspect": EXACT_GELU, "golden": TANH_GELU},
        'approximate="none"',
        'approximate="tanh"',
        "PyTorch's GELU",
    ),
    Default.of_number(r"aten\.native_layer_norm", "epsilon", "eps", 1e-5, "PyTorch's LayerNorm"),
    Default.of_number(r"aten\.native_group_norm", "epsilon", "eps", 1e-5, "PyTorch's GroupNorm"),
    Default.of_number(r"aten\..*batch_norm.*", "epsilon", "eps", 1e-5, "PyTorch's BatchNorm"),
)
