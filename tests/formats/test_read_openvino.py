import pytest
from small_models import OPENVINO, value

import layerglass
from layerglass import LayerglassError


def test_every_layer_counts_and_the_weights_need_not_be_there(summarized):
    facts = summarized("m.xml", OPENVINO)
    assert facts.ops == {"Parameter": 1, "Const": 1, "Convert": 1, "MatMul": 1, "Result": 1}
    assert facts.dtypes == {"int4": {"tensors": 1, "parameters": 6, "bytes": 3}}
    assert facts.to_dict()["multiply_adds"] == 6


def test_names_shapes_settings_and_modules(opened):
    graph = opened("m.xml", OPENVINO)
    assert (list(graph.inputs), list(graph.outputs)) == (["données"], ["output_0"])
    assert (value(graph, "données").shape, graph.nodes[3].attributes["transpose_b"]) == ((None, 3), True)
    assert [node.scope for node in graph.nodes] == [(), *[("net", "head")] * 3, ()]


def test_four_bits_are_read_with_their_sign_from_optimums_folder(saved):
    saved("export/openvino_model.bin", b"\x21\xf3\x78")
    graph = layerglass.open_graph(saved("export/openvino_model.xml", OPENVINO).parent)
    assert value(graph, "self.head.weight").load().tolist() == [[1, 2, 3], [-1, -8, 7]]


def test_a_bom_and_other_line_ends_change_nothing(summarized):
    saved_on_windows = "\ufeff" + OPENVINO.replace("\n", "\r\n")
    assert summarized("M.XML", saved_on_windows).to_dict() == summarized("M.XML", OPENVINO).to_dict()


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("</net>", "", "truncated or not an OpenVINO IR"),
        ('version="11"', 'version="7"', "no longer reads IR version 7"),
        ('from-layer="2"', 'from-layer="9"', "has no edge"),
        ('from-layer="1" from-port="0"', 'from-layer="3" from-port="2"', "cycle"),
        ('offset="0"', 'offset="2"', "m.bin: it ends before the weight self.head.weight"),
        ("<net ", '<!DOCTYPE net [<!ENTITY a "b">]><net ', "declares a document type"),
    ],
)
def test_a_bad_file_gets_its_reason(saved, opened, old, new, reason):
    saved("m.bin", bytes(3))
    with pytest.raises(LayerglassError, match=reason):
        opened("m.xml", OPENVINO.replace(old, new))
