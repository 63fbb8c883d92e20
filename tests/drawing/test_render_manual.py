"""What the manual says of text trees, parsers and plotters."""

import dataclasses
import re
from pathlib import Path

import onnx
import pytest
from sketches import diagram_of, lenet5, parts, svg_texts, transformer

import layerglass
from layerglass import LayerglassError, drawing, render

DOCS = Path(__file__).parents[2] / "docs/reference"
MANUAL = (DOCS / "render.md").read_text(encoding="utf-8")
EXTENDING = (DOCS / "extending.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


class LayersOnly:
    """Leaves out activations, and writes shapes on the edges."""

    def parse(self, part):
        edges = [edge._replace(label="x".join(map(str, edge.value.shape))) for edge in part.edges]
        if part.kind != "call":
            return drawing.TextParser().parse(part)[0], edges
        is_shown = part.nodes[0].op not in ("Relu", "Flatten")
        return drawing.Box(part, title=part.nodes[0].op, color="#d8ecff") if is_shown else None, edges


def test_a_custom_parser_works_with_the_manuals_plotter_and_with_ours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(lenet5(), "model.onnx")
    exec(re.search(r"```python\n(class Mermaid.*?)```", EXTENDING, re.DOTALL)[1], names := {"layerglass": layerglass})
    chart = render("model.onnx", parser=LayersOnly(), plotter=names["Mermaid"](), fold_constants=True).splitlines()
    assert chart[:4] == ["flowchart TD", "  n0[input]", "  n1[Conv]", "  n3[MaxPool]"]
    assert "  n1 --> n3" in chart
    texts = svg_texts(render("model.onnx", format="svg", parser=LayersOnly()).encode())
    assert (texts.count("Conv"), texts.count("Relu"), texts.count("1x400")) == (2, 0, 1)


def test_the_text_tree_is_as_in_the_manual(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18]>
        block (float[1, 8] x) => (float[1, 8] y) { a = Relu(x) b = Gemm<transB = 1>(a, weight) y = Add(b, a) }
    """)
    model.graph.initializer.append(onnx.helper.make_tensor("weight", onnx.TensorProto.FLOAT, [8, 8], [0] * 64))
    for node, name in zip(model.graph.node, ["act", "dense", "skip"], strict=True):
        node.name = name
    onnx.save(model, tmp_path / "block.onnx")
    assert render(tmp_path / "block.onnx") == blocks("text")[0]


def test_every_public_name_and_field_is_described():
    words = [*drawing.__all__, *drawing.Edge._fields, *drawing.Finding._fields]
    words += [field.name for kind in (drawing.Part, drawing.Box, drawing.Diagram) for field in dataclasses.fields(kind)]
    assert [word for word in words if not re.search(rf"`(layerglass\.)?{word}\b", MANUAL + EXTENDING)] == []


def test_the_members_of_a_frame_with_no_box_move_to_the_frame_around_it():
    class NoAttentionFrames(drawing.PictureParser):
        def parse(self, part):
            return (None, []) if part.name.endswith("attention") else super().parse(part)

    diagram = diagram_of(transformer(2), parser=NoAttentionFrames())
    around = [diagram.boxes[part.parent].part.name for part in parts(diagram, "call") if "Softmax" in part.name]
    assert around == ["layers.0", "layers.1"]


def test_an_edge_to_no_part_is_refused():
    class Astray:
        def parse(self, part):
            return drawing.Box(part, "box"), [drawing.Edge(10_000, part.id)]

    with pytest.raises(LayerglassError, match="use the parts' ids"):
        render(transformer(1), parser=Astray())
