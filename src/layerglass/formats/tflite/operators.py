"""LiteRT's names for the canonical operators."""

from layerglass.graph.operators import Op, OperatorTable, Setting

_FUSED = {"fused_activation_function": ("NONE", "RELU", "RELU6")}
_CORNERS = {"align_corners": (False, True), "half_pixel_centers": (False, True)}

LITERT_OPERATORS = OperatorTable(
    operators={
        Op.MATMUL: "batchmatmul|stablehlodotgeneral",
        Op.LINEAR: "fullyconnected",
        Op.CONV: r"(depthwise)?conv\dd",
        Op.CONV_TRANSPOSE: "transposeconv|conv3dtranspose|convolution2dtransposebias",
        Op.ATTENTION: ".*attention",
        Op.RECURRENT: ".*(lstm|rnn)|svdf",
        Op.OTHER_PRODUCT: "stablehloconvolution",
        Op.RELU: "relu.*",
        Op.SIGMOID: "logistic",
        Op.OTHER_ACTIVATION: "elu|prelu|hardswish",
        Op.SOFTMAX: "logsoftmax",
        Op.WHERE: "select(v2)?",
        Op.FFT: "rfft2d",
        Op.MAX_POOL: "maxpool2d",
        Op.POOL: ".*pool2d",
        Op.REDUCE_SUM: "sum",
        Op.REDUCE_MEAN: "mean",
        Op.RESIZE: "resize.*",
        Op.PAD: "(mirror)?pad(v2)?",
        Op.GATHER: "gather(nd)?|embeddinglookup",
        Op.CONCAT: "concatenation",
        Op.STACK: "pack",
        Op.SPLIT: "splitv|unpack",
        Op.SLICE: "stridedslice",
        Op.RANDOM: "random.*|multinomial",
        Op.OTHER: "where",  # It lists the positions that are true.
    },
    settings={
        Setting.PADDING: "pads",
        Setting.PADDING_MODE: "padding",
        Setting.RESULT_FORM: "keep(num)?dims|potscaleint16|asymmetricquantizeinputs",
    },
    choices={
        **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD"), _FUSED),
        **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _CORNERS),
        "GELU": {"approximate": (False, True)},
    },
)
