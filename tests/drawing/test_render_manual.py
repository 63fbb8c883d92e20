"""docs/reference/render.md is run, so that it stays true."""

import dataclasses
import re
from pathlib import Path

import onnx
import pytest
from sketches import diagram_of, lenet5, parts, svg_texts, transformer

from layerglass import LayerglassError, drawing, render
from layerglass.cli.render import command

DOCS = Path(__file__).parents[2] / "docs/reference"
MANUAL = (DOCS / "render.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def test_the_custom_parser_and_plotter_print_what_the_manual_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(lenet5(), "lenet5.onnx")
    [example] = blocks("python")
    exec(example, {})
    assert capsys.readouterr().out == blocks("text")[-1]
    texts = svg_texts(Path("layers.svg").read_bytes())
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


def test_every_option_public_name_and_field_is_described():
    words = [flag for option in command.params[1:] for flag in (*option.opts, *option.secondary_opts)]
    words += [*drawing.__all__, *drawing.Edge._fields, *drawing.Finding._fields]
    words += [field.name for kind in (drawing.Part, drawing.Box, drawing.Diagram) for field in dataclasses.fields(kind)]
    assert [word for word in words if not re.search(rf"`(layerglass\.)?{word}\b", MANUAL)] == []


def test_every_link_leads_to_a_file():
    assert [link for link in re.findall(r"\]\(([^)]+)\)", MANUAL) if not (DOCS / link).is_file()] == []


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
