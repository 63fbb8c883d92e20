import json
import shutil
import struct
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sketches import Sketch, diagram_of, lenet5, svg_texts, transformer

from layerglass import LayerglassError, open_graph, render
from layerglass.drawing import placement

HOSTILE = ['say "hi" \\N \\', "<script>alert(1)</script>", "&amp; ]]> {a|b}", "[bold]卷积层[/bold] Ωμέγα", '"];x->y//']
ONNX_MODELS = sorted(Path(onnx.__file__).parent.glob("backend/test/data/**/*.onnx"))


def named(name):
    """The name is that of the model, an input, a scope, a node, an operator, and an attribute's value."""
    sketch = Sketch()
    x = sketch.call("Conv", sketch.call(name, sketch.input(name), name=name, note=name), name=name)
    graph = sketch.done(sketch.call("Conv", x))
    graph.name = name
    for node in graph.nodes[:2]:
        node.scope = (name,)
    return graph


@pytest.mark.parametrize("name", HOSTILE)
def test_quotes_and_markup_stay_text(name):
    svg = render(named(name), format="svg")
    assert svg_texts(svg).count(name) >= 4
    tags = {element.tag.partition("}")[2] for element in ElementTree.fromstring(svg).iter()}
    assert tags <= {"svg", "defs", "pattern", "rect", "g", "path", "text", "title"}
    assert f"Conv {name}:" in render(named(name))


def test_dot_escapes_quotes_backslashes_and_entities():
    assert r'label="Conv \"a\\N&amp;lt;\\"' in render(named('"a\\N&lt;\\'), format="dot")


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", HOSTILE)
def test_graphviz_reads_back_the_names_as_they_were(name):
    dot = render(named(name), format="dot").encode()
    drawn = json.loads(subprocess.run(["dot", "-Tjson"], input=dot, capture_output=True, check=True).stdout)
    assert f"Conv {name}" in [step.get("text") for item in drawn["objects"] for step in item["_ldraw_"]]
    assert len(drawn["edges"]) == 4


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.text(st.characters(codec=None) | st.sampled_from("\x1b\n\r\0\x9b\u202e\ud800\uffff/."), max_size=12))
def test_no_name_can_steer_a_terminal_or_break_a_document(name):
    text, dot, svg = (render(named(name), format=format) for format in ("txt", "dot", "svg"))
    assert len(text.splitlines()) == 6
    assert set("\x1b\r\0\x9b\u202e").isdisjoint(text + dot + svg)
    assert "Conv" in svg_texts(svg.encode())


def test_lenet5_is_labelled_with_weights_settings_and_shapes():
    texts = svg_texts(render(lenet5(), format="svg"))
    assert {"weights 16×6×5×5", "→ 1×16×10×10", "kernel_shape 2, strides 2", "float32 1×1×32×32"} <= set(texts)


def test_an_activation_is_a_strip_under_its_layer_unless_another_node_reads_that_layer():
    sketch = Sketch()
    first = sketch.call("Conv", sketch.input())
    second = sketch.call("Conv", sketch.call("Relu", first))
    graph = sketch.done(sketch.call("Add", second, sketch.call("Relu", second)))
    stacks = [[box.title for box in stack] for stack, _ in placement.place(diagram_of(graph)).stacks]
    assert stacks == [["x"], ["Conv", "Relu"], ["Conv"], ["Relu"], ["Add"], ["y0"]]


def test_arithmetic_shows_on_which_side_its_number_is():
    sketch = Sketch()
    graph = sketch.done(sketch.call("Div", sketch.call("Sub", sketch.number(1), sketch.input()), sketch.number(8)))
    assert {"1 − x", "x / 8"} <= set(svg_texts(render(graph, format="svg")))


def test_a_box_grows_for_wide_letters():
    assert placement.text_width("卷积层", 10) >= 30 > placement.text_width("abc", 10) > placement.text_width("iii", 10)


def test_png_has_twice_the_size_of_the_svg():
    root = ElementTree.fromstring(render(lenet5(), format="svg"))
    size = struct.unpack(">II", render(lenet5(), format="png")[16:24])
    assert size == (2 * int(root.get("width")), 2 * int(root.get("height")))


def test_a_picture_too_large_for_png_is_refused_with_advice():
    with pytest.raises(LayerglassError, match="too large for PNG; choose SVG, a scope or a depth"):
        render(transformer(120, flat=True), format="png", fold_repeats=False)


def test_the_same_model_gives_the_same_picture():
    assert render(transformer(5, flat=True), format="svg") == render(transformer(5, flat=True), format="svg")


@pytest.mark.parametrize("path", ONNX_MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_onnxs_own_models_render(path):
    graph = open_graph(path)
    text = render(graph)
    assert all(node.op in text for node in graph.nodes)
    assert len(svg_texts(render(graph, format="svg"))) > len(graph.outputs)
