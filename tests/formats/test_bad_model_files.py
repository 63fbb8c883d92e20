"""Text variants read alike; truncated, empty, cyclic and absurdly nested files are refused in one line."""

import re

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from safetensors.numpy import save
from small_models import (
    CAFFE,
    GRAPH_DEF,
    ONNX_TEXT,
    RELAY,
    binary_graph_def,
    caffemodel,
    field,
    onnx_model,
    tflite_model,
)

import layerglass
from layerglass import LayerglassError

TEXTS = {
    "m.prototxt": CAFFE,
    "m.pbtxt": GRAPH_DEF,
    "m.relay": RELAY,
    "m.onnxtxt": ONNX_TEXT,
    "m.textproto": str(onnx.parser.parse_model(ONNX_TEXT)),
}
FILES = {name: text.encode() for name, text in TEXTS.items()} | {
    "m.onnx": onnx.parser.parse_model(ONNX_TEXT).SerializeToString(),
    "m.caffemodel": caffemodel(),
    "m.pb": binary_graph_def(),
    "m.tflite": tflite_model(),
    "m.safetensors": save({"w": np.zeros(100)}),
}
DEEP = 20_000


@pytest.fixture
def refusal(saved):
    def message(name, content):
        path = saved(name, content)
        with pytest.raises(LayerglassError) as caught:
            layerglass.summary(path)
        assert str(caught.value).startswith(f"{path}: ")
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return message


@pytest.mark.parametrize("name", TEXTS)
def test_line_ends_a_bom_comments_and_other_scripts_change_nothing(summarized, name):
    mark = "//" if name == "m.relay" else "#"
    lines = [f'{line} {mark} "层 {{ layer' for line in re.sub(r"\bdata\b", "输入_é", TEXTS[name]).splitlines()]
    varied = summarized(name, f"\ufeff{mark} début\r\n" + "\r\n".join(lines)).to_dict()
    assert varied["inputs"][0]["name"] == "输入_é"
    varied["inputs"][0]["name"] = "data"
    assert varied == summarized(name, TEXTS[name]).to_dict()


@pytest.mark.parametrize("name", [*FILES, "m.pt2"])
def test_an_empty_file_is_refused(refusal, name):
    assert "empty" in refusal(name, b"")


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_of_blanks_and_comments_is_refused(refusal, name):
    assert "truncated" in refusal(name, "\n  # nothing\n")


@pytest.mark.parametrize("share", [0.31, 0.6, 0.97])
@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_refused(refusal, name, share):
    assert "truncated" in refusal(name, FILES[name][: int(share * len(FILES[name]))])


CYCLES = {
    "m.onnx": (onnx_model([make_node("Neg", ["b"], ["a"]), make_node("Neg", ["a"], ["b"])], {}, ["b"]), "cycle"),
    "m.pbtxt": ('node { name: "a" op: "Neg" input: "b" } node { name: "b" op: "Neg" input: "^a" }', "cycle"),
    "m.tflite": (tflite_model(first_input=4), "cycle"),
    "m.prototxt": (CAFFE.replace('bottom: "data"', 'bottom: "classes"'), "no earlier layer makes"),
    "m.relay": ("def @main() { %0 = abs(%1); %1 = abs(%0); %1 }", "not defined before its use"),
}


@pytest.mark.parametrize("name", CYCLES)
def test_a_cycle_is_refused(refusal, name):
    content, cause = CYCLES[name]
    assert cause in refusal(name, content)


def nested_branches():
    graph = b""
    for _ in range(500):
        graph = field(1, field(4, "If"), field(5, field(1, "then_branch"), field(6, graph)))
    return field(1, 8) + field(7, graph)


def doubling_calls():
    calls = [f"def @f{n}(%x) {{ @f{n + 1}(@f{n + 1}(%x)) }}" for n in range(40)]
    return "\n".join([*calls, "def @f40(%x) { abs(%x) }", "def @main(%x) { @f0(%x) }"])


NESTED = {
    "branches.onnx": nested_branches(),
    "fields.prototxt": "layer {" * DEEP,
    "fields.pbtxt": 'node { name: "a" op: "A" ' + "x {" * DEEP + "}" * DEEP + "}",
    "fields.textproto": "ir_version: 8 graph {" + "node { attribute { g {" * DEEP,
    "calls.relay": "def @main(%x) {" + "abs(" * DEEP + "%x" + ")" * DEEP + "}",
    "brackets.relay": "def @main(%x) {" + "(" * DEEP,
    "items.relay": "def @main(%x) { abs(%x)" + ".0" * DEEP + "}",
    "functions.relay": "def @main() {" + "fn () {" * DEEP,
    "types.relay": "def @main(%x: " + "(" * DEEP,
    "attributes.relay": "def @main(%x) { abs(%x, a=" + "[" * DEEP,
    "doubling.relay": doubling_calls(),
}


@pytest.mark.parametrize("name", NESTED)
def test_absurd_nesting_is_refused(refusal, name):
    assert "nested too deeply" in refusal(name, NESTED[name])


def chains(length):
    steps = range(length)
    nodes = [make_node("Relu", [f"v{n}"], [f"v{n + 1}"]) for n in steps]
    return {
        "m.onnx": onnx_model(nodes, {"v0": [1]}, [f"v{length}"]),
        "m.relay": "def @main(%v0) {" + "".join(f"let %v{n + 1} = Relu(%v{n});" for n in steps) + f"%v{length} }}",
        "m.pbtxt": "".join(f'node {{ name: "v{n + 1}" op: "Relu" input: "v{n}" }}\n' for n in reversed(steps)),
        "m.prototxt": 'input: "v"\n' + 'layer { type: "Relu" bottom: "v" top: "v" }\n' * length,
    }


def test_a_chain_longer_than_the_recursion_limit_is_no_nesting(summarized):
    for name, content in chains(3000).items():
        assert summarized(name, content).ops == {"Relu": 3000}


CUT = {name: TEXTS[name] for name in ("m.prototxt", "m.pbtxt", "m.relay", "m.textproto")} | {
    "expression.relay": '#[version = "0.0.5"]\nfree_var %x;\nfree_var %y;\n%0 = fn (%z) { abs(%z) };\n%0(add(%x, %y))',
    "calls.relay": '#[version = "0.0.5"]\ndef @main(%x) { @later(%x) }\ndef @later(%x) { abs(%x) }',
}


@pytest.mark.parametrize("name", CUT)
def test_text_that_is_cut_anywhere_is_refused_unless_it_ends_with_a_whole_node_or_definition(saved, name):
    text = CUT[name].rstrip()
    for end in range(1, len(text)):
        try:
            graph = layerglass.open_graph(saved(name, text[:end]))
        except LayerglassError:
            continue
        assert graph.nodes
        assert text[:end].rstrip().endswith("}")
        assert not name.endswith(".relay") or "may be cut off" in graph.metadata["missing"]
