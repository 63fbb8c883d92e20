import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import layerglass
from layerglass.graph import Graph, Node, Value


def cost(*steps, given):
    """Each step is an operator, the shapes of its other inputs, the shape of its output, and its attributes."""
    graph = Graph(values=[Value("x", "float32", given)], inputs={"x": 0})
    last = 0
    for op, others, result, attributes in steps:
        inputs = (last, *(graph.add_value(Value("w", "float32", shape)) for shape in others))
        last = graph.add_value(Value("y", "float32", result))
        graph.nodes.append(Node("", op, inputs, (last,), attributes=attributes))
    graph.outputs["y"] = last
    return layerglass.summary(graph).multiply_adds


FIRST, LAST = (1, 4, 7, 7), (1, 7, 7, 4)
CONVOLUTION, DEPTHWISE, TRANSPOSED = 25 * 8 * 4 * 9, 25 * 8 * 9, 49 * 4 * 8 * 9


@pytest.mark.parametrize(
    ("op", "given", "others", "result", "attributes", "expected"),
    [
        ("Conv", FIRST, [(8, 4, 3, 3)], (1, 8, 5, 5), {}, CONVOLUTION),
        ("QLinearConv", FIRST, [(), (), (8, 4, 3, 3)], (1, 8, 5, 5), {}, CONVOLUTION),
        ("Conv2D", LAST, [(3, 3, 4, 8)], (1, 5, 5, 8), {}, CONVOLUTION),
        ("CONV_2D", LAST, [(8, 3, 3, 4)], (1, 5, 5, 8), {}, CONVOLUTION),
        ("qnn.conv2d", LAST, [(3, 3, 4, 8)], (1, 5, 5, 8), {"data_layout": "NHWC"}, CONVOLUTION),
        ("Convolution", FIRST, [(8, 1, 3, 3)], (1, 8, 5, 5), {}, DEPTHWISE),
        ("DepthwiseConv2dNative", LAST, [(3, 3, 4, 2)], (1, 5, 5, 8), {}, DEPTHWISE),
        ("DEPTHWISE_CONV_2D", LAST, [(1, 3, 3, 8)], (1, 5, 5, 8), {}, DEPTHWISE),
        ("nn.conv2d", FIRST, [(4, 2, 3, 3)], (1, 8, 5, 5), {}, DEPTHWISE),
        ("ConvTranspose", FIRST, [(4, 8, 3, 3)], (1, 8, 9, 9), {}, TRANSPOSED),
        ("TRANSPOSE_CONV", (4,), [(8, 3, 3, 4), LAST], (1, 9, 9, 8), {}, TRANSPOSED),
        ("nn.conv2d_transpose", FIRST, [(4, 8, 3, 3)], (1, 8, 9, 9), {}, TRANSPOSED),
        ("Gemm", (3, 2), [(5, 3)], (2, 5), {"transA": 1, "transB": 1}, 30),
        ("BatchMatMulV2", (7, 3, 2), [(7, 3, 5)], (7, 2, 5), {"adj_x": True}, 210),
        ("Einsum", (7, 2, 3), [(1, 3, 5)], (7, 2, 5), {"equation": "...ij, ...jk -> ...ik"}, 210),
        ("scaled_dot_product_attention", (2, 3, 4), [(2, 5, 4), (2, 5, 6)], (2, 3, 6), {}, 2 * 3 * 5 * (4 + 6)),
        ("LSTM", (5, 2, 3), [(1, 16, 3), (1, 16, 4)], (5, 1, 2, 4), {"hidden_size": 4}, 10 * 16 * (3 + 4)),
        ("Relu", FIRST, [], FIRST, {}, 0),
        ("Conv", FIRST, [], FIRST, {}, None),
    ],
)
def test_each_formats_layout_gives_the_same_count(op, given, others, result, attributes, expected):
    assert cost((op, others, result, attributes), given=given) == expected


def test_a_dynamic_batch_counts_as_one_even_after_it_is_merged_with_another_axis():
    steps = ("Reshape", [], (None, 3), {}), ("MatMul", [(3, 5)], (None, 5), {})
    assert cost(*steps, given=("batch", 7, 3)) == 7 * 3 * 5


def test_other_dynamic_sizes_are_not_guessed():
    assert cost(("MatMul", [(3, 5)], ("batch", "words", 5), {}), given=("batch", "words", 3)) is None
    steps = ("NonMaxSuppression", [], (None, 3), {}), ("MatMul", [(3, 5)], (None, 5), {})
    assert cost(*steps, given=("batch", 3)) is None


def test_the_count_is_half_of_pytorchs_own_flops():
    model = nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.ConvTranspose2d(6, 2, 3, stride=2), nn.Linear(11, 3))
    with FlopCounterMode(display=False) as counter:
        model(data := torch.ones(2, 4, 7, 7))
    assert 2 * layerglass.summary((model, data)).multiply_adds == counter.get_total_flops()
