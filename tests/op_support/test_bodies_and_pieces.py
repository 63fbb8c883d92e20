import itertools
import random

import pytest
from support_models import model

import layerglass
from layerglass.graph import Graph, Node, Value
from layerglass.op_support.pieces import count_pieces

BRANCHES = """(bool c, float[4,4] x) => (float y) {
    [before] a = Relu(x)
    [choice] y = If(c) <
        then_branch = yes () => (float t) { [inner] t = Det(a) },
        else_branch = no () => (float e) { [lost] s = Add(a, nowhere) [sum] e = ReduceSum<keepdims = 0>(s) }>
}"""
FUNCTIONS = """(float[4] x, uint8[4] i) => (float[4] y) {{ [call] y = mine.Outer<slope = 0.5>(x) {} }}
<domain: "mine", opset_import: ["" : 17, "mine" : 1]>
Outer <slope> (a) => (b) {{ [leaky] m = LeakyRelu<alpha: float = @slope>(a) [nested] b = mine.Inner(m) }}
<domain: "mine", opset_import: ["" : 17]>
Inner (a) => (b) {{ [abs] b = Abs(a) }}
<domain: "mine", opset_import: ["" : 17]>
Unused (a) => (b) {{ [idle] b = Odd(a) }}"""


def with_functions(extra=""):
    return model(FUNCTIONS.format(extra), domains=', "mine" : 1')


def test_operators_in_subgraphs_get_all_three_checks(run):
    result = run(model(BRANCHES), "--target", "tensorrt", "--json")
    assert result.column("ori_op_name") == ["before", "choice", "inner", "lost", "sum"]
    assert result.verdicts == ["True", "True", "False", "False", "True"]
    assert result.facts["problems"][0]["examples"] == ["inner in choice/then_branch"]
    assert result.facts["pieces"]["if_unknown_runs"] == {"device": 1, "cpu": 1}
    graph = layerglass.analyze("model.onnx", "tensorrt").graph
    assert graph.overlays["support:tensorrt-10.15"] == {0: "supported", 1: "unsupported"}
    assert graph.nodes[1].subgraphs["else_branch"].overlays["support"] == {0: "unsupported", 1: "supported"}


@pytest.mark.parametrize("target", ["tensorrt", "cpu"])
def test_a_function_is_listed_once_and_takes_its_dtypes_from_the_call(run, target):
    result = run(with_functions(), "--target", target)
    assert result.column("ori_op_name") == ["call", "leaky", "nested", "abs", "idle"]
    assert result.verdicts == ["True", "True", "True", "True", "False"]


def test_a_function_is_judged_for_each_way_of_calling_it(run):
    result = run(with_functions("[bytes] z = mine.Inner(i)"), "--target", "tensorrt")
    assert result.row("abs")["is_supported"] == result.row("bytes")["is_supported"] == "False"
    assert "not uint8" in result.row("abs")["details"]
    assert result.row("call")["is_supported"] == result.row("nested")["is_supported"] == "True"


def test_a_calls_attributes_reach_the_constraints(run, tmp_path):
    (tmp_path / "chip.csv").write_text("op,subject,test,operand\nAbs\nLeakyRelu,attr.alpha,max,0.25\n")
    assert (
        "alpha of LeakyRelu must be at most 0.25"
        in run(with_functions(), "--target", "chip.csv").row("leaky")["details"]
    )


def test_where_functions_may_not_be_expanded_inlining_is_the_remedy(run):
    result = run(with_functions(), "--json")
    assert result.row("call")["is_supported"] == "Unknown"
    [remedy] = result.facts["remedies"]
    assert (remedy["kind"], remedy["cures"], remedy["leaves"]) == ("inline", {"Outer": 1, "Inner": 1}, [])


def test_the_number_of_pieces_is_the_least_of_any_order_of_running():
    generator = random.Random(0)
    for _ in range(60):
        reads = [tuple(value for value in range(index) if generator.random() < 0.4) for index in range(6)]
        graph = Graph(nodes=[Node("", "Op", inputs, (index,)) for index, inputs in enumerate(reads)])
        graph.values = [Value("")] * 6
        sides = {index: generator.random() < 0.5 for index in range(6)}
        orders = (
            o for o in itertools.permutations(range(6)) if all(set(reads[n]) <= set(o[:i]) for i, n in enumerate(o))
        )
        assert sum(count_pieces(graph, sides)) == min(len(list(itertools.groupby(o, sides.get))) for o in orders)
