import json

import layerglass


def test_a_dumps_backward_pass_is_one_chain_after_the_forward_pass(tmp_path):
    def slots(name, role, number):
        statistics = dict.fromkeys(("Max", "Min", "Mean", "Norm"), str(number))
        return {f"{name}.{role}.0": {"dtype": "torch.float32", "shape": "[2, 3]", **statistics}}

    # Between the two backward calls autograd adds a gradient that no record shows.
    flow = {
        "a.Linear.forward": (1, 2),
        "b.Linear.forward": (2, 3),
        "b.Linear.backward": (4, 5),
        "a.Linear.backward": (6, 7),
    }
    nodes = {
        (name := f"Module.{stem}.0"): {
            "input_data": slots(name, "input", given),
            "output_data": slots(name, "output", made),
        }
        for stem, (given, made) in flow.items()
    }
    (path := tmp_path / "build.vis").write_text(
        json.dumps({"root": "top", "node": {"top": {"subnodes": list(nodes)}, **nodes}})
    )
    graph = layerglass.open_graph(path)
    producers = graph.producers()
    assert [node.scope for node in graph.nodes] == [("a",), ("b",), ("backward", "b"), ("backward", "a")]
    assert [[producers[value] for value in node.inputs] for node in graph.nodes[1:]] == [[0], [1], [2]]
    assert layerglass.render(path, format="dot").count("->") == 5
