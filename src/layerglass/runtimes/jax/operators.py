"""JAX's names for the canonical operators: those of its primitives, and of the functions that stay one step."""

from layerglass.graph.operators import Op, OperatorTable, Setting
from layerglass.runtimes.trace import Kind

JAX_OPERATORS = OperatorTable(
    operators={
        Op.MATMUL: "dotgeneral",
        Op.CONV: "convgeneraldilated",
        Op.OTHER_PRODUCT: "raggeddot.*|scaleddot",
        Op.SIGMOID: "logistic",
        Op.ERF: "erfc",
        Op.OTHER_ACTIVATION: "[cs]?elu|relu6|mish|softplus|softsign|logsigmoid|hard(sigmoid|silu|tanh)",
        Op.SOFTMAX: "logsoftmax",
        Op.ADD: "addany",
        Op.POW: "integerpow|square",
        Op.WHERE: "selectn",
        Op.MAX_POOL: "reducewindowmax",
        Op.POOL: "reducewindow.*",
        Op.GATHER: "take(alongaxis)?",
        Op.CONCAT: "concatenate",
        Op.SPLIT: "unstack",
        Op.SLICE: "dynamicslice",
        Op.CAST: "convertelementtype|reduceprecision",
        Op.RANDOM: "randombits|uniform|normal|truncatednormal|gumbel|randint",
    },
    settings={Setting.AXIS: "axes|dimension", Setting.KERNEL_SIZE: "windowdimensions", Setting.STRIDE: "windowstrides"},
    labels={
        "Conv": "convgeneraldilated",
        "MatMul": "dotgeneral",
        "MaxPool": "reducewindowmax",
        "Pooling": "reducewindowsum",
    },
)

_WHOLE = """relu relu6 silu sigmoid elu celu selu mish softplus soft_sign log_sigmoid hard_sigmoid hard_silu hard_tanh
    leaky_relu where clip take take_along_axis pad resize tril triu
    bernoulli uniform normal truncated_normal gumbel randint"""
WHOLE_FUNCTIONS = frozenset(_WHOLE.split())
"""JAX jits these itself. Each stays one step, since people and hypotheses know them by these names."""

_MOVES = """reshape transpose broadcast_in_dim squeeze slice dynamic_slice dynamic_update_slice concatenate split stack
    view unstack rev tile pad gather take take_along_axis convert_element_type"""
MOVES = frozenset(_MOVES.split())

COPIES = frozenset(("copy", "copy_p", "stop_gradient", "device_put", "sharding_constraint", "reshard", "name", "stage"))
"""Their results are their inputs."""


def kind_of(op: str) -> Kind:
    if JAX_OPERATORS.canonical(op) in (Op.RANDOM, Op.BERNOULLI):
        return Kind.RANDOM
    return Kind.MOVE if op in MOVES else Kind.ARITHMETIC
