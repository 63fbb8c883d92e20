"""ggml's operators: their canonical names, and the settings in their parameters."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from layerglass.graph.operators import Op, OperatorTable, Setting
from layerglass.runtimes.llama_cpp.records import Operator

OPERATORS = OperatorTable(
    operators={
        Op.MATMUL: "mulmat",
        Op.OTHER_PRODUCT: "mulmatid|outprod",
        Op.ATTENTION: "flashattnext",
        Op.RECURRENT: "ssmscan|rwkvwkv.|gatedlinearattn|gateddeltanet",
        Op.CONV: "ssmconv|conv2d.*",
        Op.LAYER_NORM: "norm",
        Op.GELU: "gelu.*",
        Op.OTHER_ACTIVATION: ".*glu.*|elu|hardswish|hardsigmoid|softplus|xielu",
        Op.CLIP: "clamp",
        Op.ADD: "add1|addid",
        Op.MUL: "scale",
        Op.POW: "sqr",
        Op.REDUCE_SUM: "sum|sumrows",
        Op.REDUCE_MEAN: "mean",
        Op.GATHER: "getrows",
        Op.TRANSPOSE: "permute",
        Op.SLICE: "view",
    },
    settings={Setting.EPSILON: "eps", Setting.MINIMUM: "min", Setting.MAXIMUM: "max", Setting.SOFT_CAP: "logitsoftcap"},
    choices={"ROPE": {"n_dims": tuple(range(8, 257, 8))}},
    labels={"RMSNorm": "rmsnorm", "LayerNorm": "norm", "Softmax": "softmax", "Flash attention": "flashattnext"},
)

# Each parameter takes four bytes. An underscore is one that is no setting.
_ROPE = "_ n_dims mode _ n_ctx_orig freq_base freq_scale ext_factor attn_factor beta_fast beta_slow"
_PARAMETERS = {
    **dict.fromkeys(("RMS_NORM", "NORM", "L2_NORM"), ("f", "eps")),
    "GROUP_NORM": ("if", "n_groups eps"),
    "SCALE": ("ff", "scale bias"),
    "CLAMP": ("ff", "min max"),
    "LEAKY_RELU": ("f", "negative_slope"),
    "SOFT_MAX": ("ff", "scale max_bias"),
    "FLASH_ATTN_EXT": ("fff", "scale max_bias logit_softcap"),
    "ROPE": ("iiiiiffffff", _ROPE),
    "SWIGLU_OAI": ("iiff", "_ _ alpha limit"),
}


def settings_of(operator: Operator) -> dict[str, Any]:
    layout, names = _PARAMETERS.get(operator.name, ("", ""))
    values = zip(names.split(), struct.unpack_from(layout, operator.parameters), strict=True)
    return {name: float(str(np.float32(x))) if isinstance(x, float) else x for name, x in values if name != "_"}


def with_settings(operator: Operator, settings: Mapping[str, Any]) -> Operator:
    """Raises ValueError for a setting that it does not have, or cannot hold."""
    layout, names = _PARAMETERS.get(operator.name, ("", ""))
    parameters = bytearray(operator.parameters)
    for name, setting in settings.items():
        place = names.split().index(name)
        try:
            struct.pack_into(layout[place], parameters, 4 * place, setting)
        except (struct.error, OverflowError) as error:
            raise ValueError(f"{name} cannot be {setting}") from error
    return operator._replace(parameters=bytes(parameters))
