import json

import pytest
from click.testing import CliRunner
from rich.cells import cell_len

import layerglass
from layerglass.cli import main
from layerglass.graph import Graph, Node, Value


def stack(ops, name="layers", dtype="float16"):
    """One block of a MatMul and another operator for each of `ops`."""
    graph = Graph(format="test")
    last = graph.inputs["x"] = graph.add_value(Value("x", dtype, (2, 3)))
    for number, second in enumerate(ops):
        weight = graph.add_value(Value("w", dtype, (3, 3), constant=True))
        for op, inputs in (("MatMul", (weight,)), (second, ())):
            made = graph.add_value(Value("h", dtype, (2, 3)))
            graph.nodes.append(Node("", op, (last, *inputs), (made,), (name, str(number))))
            last = made
    graph.outputs["y"] = last
    return graph


def scope_lines(graph, **options):
    return [" ".join(line.split()) for line in str(layerglass.summary(graph, **options)).split("\n\n")[-1].splitlines()]


def test_equal_layers_share_a_line_and_a_different_one_has_its_own():
    assert scope_lines(stack(["Relu"] * 20 + ["Gelu"] + ["Relu"] * 27)) == [
        "Scope Nodes Parameters Multiply-adds",
        "layers 96 432 864",
        "0 to 19 (× 20, each) 2 9 18",
        "20 2 9 18",
        "21 to 47 (× 27, each) 2 9 18",
    ]


@pytest.mark.parametrize(("depth", "rows"), [(0, 0), (1, 1), (2, 61), (9, 61), (None, 1)])
def test_depth_limits_the_scopes_and_by_default_they_fit_a_screen(depth, rows):
    assert len(layerglass.summary(stack([f"Op{number}" for number in range(60)]), depth).scopes) == rows


@pytest.mark.parametrize(("dtype", "size"), [("float16", 18), ("int4", 5), ("bool", 9), ("string", None)])
def test_bytes_follow_the_dtype(dtype, size):
    assert layerglass.summary(stack(["Relu"], dtype=dtype)).dtypes == {
        dtype: {"tensors": 1, "parameters": 9, "bytes": size}
    }


def test_what_is_unknown_never_reads_as_a_total():
    graph = stack(["Relu"] * 2)
    graph.values[graph.nodes[0].inputs[1]].shape = graph.values[graph.nodes[0].outputs[0]].shape = None
    facts = layerglass.summary(graph)
    assert (facts.parameters, facts.multiply_adds, facts.uncounted_nodes) == (None, 18, 1)
    assert scope_lines(graph)[1:3] == ["layers 4 ? 18+", "0 2 ? ?"]


def test_a_function_costs_once_for_each_call_and_weighs_once():
    body, graph = stack(["Relu"]), Graph(values=[Value("x"), Value("h"), Value("y")], outputs={"y": 2})
    graph.nodes = [Node("", "Call", (n,), (n + 1,), subgraphs={"body": body}) for n in range(2)]
    graph.functions["body"] = body
    facts = layerglass.summary(graph)
    assert (facts.parameters, facts.multiply_adds, facts.function_ops["MatMul"]) == (9, 36, 1)


def test_names_stay_text_and_columns_stay_aligned():
    text = str(layerglass.summary(stack(["Relu"], name="[bold]层\x1b[2J\n")))
    assert "[bold]层\\x1b[2J\\n" in text
    assert len({cell_len(line) for line in text.split("\n\n")[-1].splitlines()}) == 1


def test_the_command_prints_what_the_function_gives(tmp_path):
    path = tmp_path / "m.relay"
    path.write_text("def @main(%x: Tensor[(?, 3), float32]) { nn.relu(%x) }")
    facts = layerglass.summary(path)
    document = json.loads(CliRunner().invoke(main, ["summary", str(path), "--json"]).stdout)
    assert document == facts.to_dict()
    assert (document["ops"], document["inputs"][0]["shape"]) == ({"nn.relu": 1}, [None, 3])
    assert CliRunner().invoke(main, ["summary", str(path)]).stdout == f"{facts}\n"


def test_what_a_model_prints_stays_out_of_the_json(tmp_path):
    (path := tmp_path / "net.py").write_text("import torch\nprint('building')\nnet = torch.nn.Linear(3, 2)\n")
    done = CliRunner().invoke(main, ["summary", f"{path}:net", "--json"])
    assert (json.loads(done.stdout)["parameters"], done.stderr) == (8, "building\n")


def test_bad_input_exits_2_with_one_line(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(b"\x08\x07\x3a\x7f")
    done = CliRunner().invoke(main, ["summary", str(path), "--json"])
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert str(path) in done.stderr
