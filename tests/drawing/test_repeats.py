import random

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sketches import Sketch, diagram_of, links, ops, parts, transformer

from layerglass.graph.groups import Group, group_nodes, nodes_of


def counts(diagram):
    return [part.count for part in parts(diagram, "frame", "group") if part.count > 1]


def odd_ops(diagram):
    return [part.nodes[0].op for part in parts(diagram, "call") if part.differs]


@pytest.mark.parametrize("flat", [False, True])
def test_48_equal_layers_are_drawn_once(flat):
    diagram = diagram_of(transformer(48, flat))
    assert counts(diagram) == [48]
    assert ops(diagram) == [node.op for node in transformer(1).nodes]
    assert odd_ops(diagram) == []


def test_a_run_is_named_by_its_ends():
    assert [part.name for part in parts(diagram_of(transformer(48), depth=1), "group")] == ["layers.0–47"]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("change", "marked"),
    [({"activation": "Relu"}, ["Relu"]), ({"epsilon": 1e-3}, ["Add"]), ({"width": 16}, ["MatMul", "MatMul"])],
)
def test_a_layer_that_differs_stands_out(flat, change, marked):
    diagram = diagram_of(transformer(12, flat, {4: change}))
    assert counts(diagram) == [4, 7]
    assert odd_ops(diagram) == marked


def test_the_same_operators_wired_otherwise_differ():
    graph = transformer(9)
    [scores] = [node for node in graph.nodes if node.scope == ("layers", "4", "attention") and node.op == "MatMul"]
    scores.inputs = (scores.inputs[0], scores.inputs[0])
    diagram = diagram_of(graph)
    assert counts(diagram) == [4, 4]
    assert [part.name for part in parts(diagram, "call") if part.differs] == [scores.name]


def test_a_number_that_every_layer_has_learned_for_itself_is_no_difference():
    diagram = diagram_of(transformer(8, changes={number: {"epsilon": 0.1 * number} for number in range(8)}))
    assert (counts(diagram), odd_ops(diagram)) == ([8], [])


def test_weights_that_are_computed_count_by_their_own_shape():
    sketch = Sketch()
    x = sketch.input()
    for width in (8, 8, 8, 8, 16, 16, 16, 16, 16):
        weight = sketch.call("ConstantOfShape", sketch.weight(2))
        sketch.graph.values[weight].shape = (width, width)
        x = sketch.call("MatMul", x, weight)
    assert counts(diagram_of(sketch.done(x), fold_repeats=True)) == [4, 5]


def test_layers_that_alternate_repeat_in_pairs():
    diagram = diagram_of(transformer(12, changes={number: {"width": 16} for number in range(0, 12, 2)}))
    assert (counts(diagram), odd_ops(diagram)) == ([6], [])


def test_repeats_are_found_when_the_file_lists_the_nodes_in_another_order():
    graph, chance = transformer(20, flat=True), random.Random(0)
    made, pending, graph.nodes = {*graph.inputs.values()}, graph.nodes, []
    while pending:
        ready = [node for node in pending if all(v in made or graph.values[v].constant for v in node.inputs)]
        graph.nodes.append(node := chance.choice(ready))
        pending.remove(node)
        made.update(node.outputs)
    assert counts(diagram_of(graph)) == [20]


def test_repeats_nest():
    sketch = Sketch()
    x = sketch.input()
    for _ in range(5):
        for _ in range(4):
            x = sketch.call("Relu", sketch.call("Conv", x, sketch.weight(8, 8, 3, 3)))
        x = sketch.call("MaxPool", x)
    diagram = diagram_of(sketch.done(x))
    assert (counts(diagram), ops(diagram)) == ([5, 4], ["Conv", "Relu", "MaxPool"])


@pytest.mark.parametrize(("names", "expected"), [(["query", "key", "value"], []), (["e0", "e1", "e2"], [3])])
def test_side_by_side_blocks_fold_only_if_they_are_numbered(names, expected):
    sketch = Sketch()
    x = sketch.input()
    ends = [
        sketch.call("Relu", sketch.call("MatMul", x, sketch.weight(8, 8), scope=name), scope=name) for name in names
    ]
    assert counts(diagram_of(sketch.done(sketch.call("Concat", *ends)), fold_repeats=True)) == expected


def test_each_layers_own_input_and_output_fold_with_it():
    sketch = Sketch()
    x, caches = sketch.input(), []
    for number in range(6):
        caches.append(sketch.call("Concat", sketch.input(f"past{number}"), x, name=f"join{number}"))
        x = sketch.call("Gemm", caches[-1], sketch.weight(8, 8), name=f"mix{number}")
    diagram = diagram_of(sketch.done(x, *caches), fold_repeats=True)
    ends = {part.name: part.count for part in parts(diagram, "input", "output")}
    assert ends == {"x": 1, "past0": 6, "y0": 1, "y1": 6}
    assert links(diagram) == {("x", "join0"), ("past0", "join0"), ("join0", "mix0"), ("join0", "y1"), ("mix0", "y0")}


def test_a_module_that_is_called_again_is_a_group_for_each_visit():
    sketch = Sketch()
    x = sketch.input()
    for scope in ("shared", "shared", "middle", "shared"):
        x = sketch.call("Relu", x, scope=scope)
    root = group_nodes(sketch.done(x), range(4))
    assert [(group.scope, group.members) for group in root.members] == [
        (("shared",), [0, 1]),
        (("middle",), [2]),
        (("shared",), [3]),
    ]


@st.composite
def repetitive_graphs(draw):
    """A few random blocks, each several times over, in random scopes."""
    sketch = Sketch()
    values = [sketch.input()]
    steps = st.tuples(
        st.sampled_from(["Add", "Conv", "Shape"]),
        st.lists(st.integers(0, 4), max_size=2),
        st.sampled_from(["", "a", "b", "a.b", "n{}", "n{}.a"]),
    )
    for block, times in draw(
        st.lists(st.tuples(st.lists(steps, min_size=1, max_size=4), st.integers(1, 5)), max_size=4)
    ):
        for number in range(times):
            for op, back, scope in block:
                inputs = [values[-min(distance, len(values))] if distance else sketch.weight(8) for distance in back]
                values.append(sketch.call(op, *inputs, scope=scope.format(number)))
    return sketch.done(values[-1])


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(repetitive_graphs())
def test_groups_hold_each_node_once_in_an_order_that_can_run(graph):
    root = group_nodes(graph, range(len(graph.nodes)))
    order, producers = nodes_of([root]), graph.producers()
    assert sorted(order) == list(range(len(graph.nodes)))
    for position, index in enumerate(order):
        assert {producers[value] for value in graph.nodes[index].inputs} <= {-1, *order[:position]}
    for member in root.members:
        if isinstance(member, Group):
            assert {graph.nodes[index].scope[:1] for index in nodes_of([member])} == {member.scope}


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(repetitive_graphs(), st.sampled_from([None, 1, 2]), st.sampled_from(["txt", "svg"]))
def test_folding_loses_no_node_and_makes_no_cycle(graph, depth, format):
    diagram = diagram_of(graph, format, fold_repeats=True, fold_constants=False, depth=depth)

    def times(part):
        return part.count * (1 if part.parent is None else times(diagram.boxes[part.parent].part))

    drawn = [node.op for part in parts(diagram, "call", "group") for node in part.nodes * times(part)]
    assert sorted(drawn) == sorted(node.op for node in graph.nodes)
    assert all(edge.source < edge.target for edge in diagram.edges if diagram.boxes[edge.source].part.nodes)


def test_a_dynamically_quantized_model_folds_as_its_float_form_does_and_each_product_is_one_box(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    nodes, weights, last = [], [], "x"
    for block in range(6):
        for module in ("up", "down"):
            scope = f"/layers.{block}/{module}"
            weights.append(onnx.numpy_helper.from_array(np.eye(8, dtype="f"), f"{scope}/weight"))
            for name, more in ((f"{scope}/MatMul", [f"{scope}/weight"]), (f"{scope}_act/Tanh", [])):
                op = name.rpartition("/")[2]
                nodes.append(onnx.helper.make_node(op, [last, *more], [last := f"{name}_output_0"], name))
    ends = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 8])] for name in ("x", last))
    model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "g", *ends, weights))
    quantize_dynamic(model, tmp_path / "int8.onnx")
    diagram = diagram_of(tmp_path / "int8.onnx")
    assert counts(diagram)[0] == 6
    assert not odd_ops(diagram)
    names = [box.name for box in diagram_of(tmp_path / "int8.onnx", depth=9).boxes.values()]
    assert not any("quant" in name.lower() for name in names)
    wide = diagram_of(tmp_path / "int8.onnx", fold_repeats=False)
    assert [part.short_name for part in parts(wide, "group")] == ["up", "down"] * 6
