"""MindSpore's names for the canonical operators: those of its primitives, and of its cells."""

import re

from layerglass.graph.operators import Op, OperatorTable, Setting, plain_name
from layerglass.runtimes.trace import Kind

MINDSPORE_OPERATORS = OperatorTable(
    operators={
        Op.OTHER: ".*grad",
        Op.RESIZE: "resize.*|upsample.*",
        Op.MATMUL: "(batch)?matmul(ext)?|mm(ext)?",
        Op.LINEAR: "dense|addmm",
        Op.ADD_MATMUL: "baddbmm",
        Op.EINSUM: "einsum.*",
        Op.CONV: r"conv\dd(ext|padding)?|convolution(str)?",
        Op.CONV_TRANSPOSE: r"conv\ddtranspose|convtranspose\dd|conv2dbackpropinput",
        Op.ATTENTION: ".*attention.*",
        Op.RECURRENT: ".*(lstm|gru|rnn).*",
        Op.OTHER_PRODUCT: ".*(matmul|conv|linear).*",
        Op.LAYER_NORM: "layernorm(ext|v3)",
        Op.BATCH_NORM: r"batchnorm(ext|\dd)",
        Op.RELU: "inplacerelu",
        Op.LEAKY_RELU: "leakyreluext",
        Op.GELU: "geluext",
        Op.OTHER_ACTIVATION: "(c|s|pr)?elu(ext)?|relu6|hswish|hsigmoid|fastgelu|mish(ext)?|softplus(ext)?|softsign",
        Op.SOFTMAX: "logsoftmax(ext)?",
        Op.CLIP: "clamp(scalar|tensor|min)|clipbyvalue|hardtanh",
        Op.ADD: "(inplace)?adds?(ext|scalar|n)?|biasadd",
        Op.SUB: "(inplace)?subs?(ext|scalar)?",
        Op.MUL: "(inplace)?muls?",
        Op.DIV: "(inplace|real)?divs?",
        Op.POW: "pow(tensorscalar)?|square",
        Op.WHERE: "select(v2)?",
        Op.MASKED_FILL: "(inplace)?maskedfill.*",
        Op.MAX_POOL: ".*maxpool.*",
        Op.POOL: ".*pool.*",
        Op.REDUCE_SUM: "sumext",
        Op.REDUCE_MEAN: "meanext",
        Op.PAD: ".*pad.*",
        Op.GATHER: "embedding(lookup)?|gather(d|nd)|indexselect",
        Op.TRANSPOSE: "transpose(ext)?(view)?|text",
        Op.STACK: "stackext",
        Op.SPLIT: "(split|chunk|unstack).*",
        Op.SLICE: "getitem|stridedslice|(slice|select)ext(view)?|narrow(view)?",
        Op.DROPOUT: "dropout(ext|2d|3d)",
        Op.BERNOULLI: "bernoulliext|dropoutgenmask.*",
        Op.RANDOM: "rand.*|standardnormal|(inplace)?(uniform|normal).*|multinomial.*",
    },
    settings={
        Setting.AXIS: "dims?|beginnormaxis",
        Setting.STRIDE: "strides",
        Setting.EPSILON: "eps",
        Setting.TRAINING: "istraining",
        Setting.OPERAND: "other|exponent|value|y",
        Setting.MINIMUM: "min",
        Setting.MAXIMUM: "max",
        Setting.PROBABILITY: "keepprob|p",
        Setting.RESULT_FORM: "keepdims?",
    },
)

_MOVES = re.compile(
    "reshape|view(as)?|flatten(ext)?|squeeze|expanddims(view)?|broadcastto(view)?|tile|contiguous|clone|identity"
    "|stopgradient|depend|reversev2|setitem|roll|repeat.*|assign|inplacecopy"
)
_MOVING = (Op.TRANSPOSE, Op.CONCAT, Op.STACK, Op.SPLIT, Op.SLICE, Op.CAST, Op.GATHER, Op.PAD)
_SHAPES = re.compile("(zeros|ones|full|empty)like(ext)?|new(zeros|ones|full|empty)|tensorshape")


def kind_of(op: str) -> Kind:
    canonical, name = MINDSPORE_OPERATORS.canonical(op), plain_name(op)
    if canonical in (Op.DROPOUT, Op.BERNOULLI, Op.RANDOM):
        return Kind.RANDOM
    if _SHAPES.fullmatch(name):
        return Kind.SHAPE
    return Kind.MOVE if canonical in _MOVING or _MOVES.fullmatch(name) else Kind.ARITHMETIC
