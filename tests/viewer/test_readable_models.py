"""Models open with their shapes, their values and true counts, and stay right when their file changes."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from playwright.sync_api import expect
from requests_to import Client
from viewed_files import stack
from viewing import BLUE, SAMPLES, Screen, needs_samples

import layerglass
from layerglass.formats.onnx.symbolic import inferred_types


def save(path, nodes, inputs, weights=(), opset=11):
    infos = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()]
    result = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "g", infos, [result], list(weights))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=7), path)
    return path


def node(op, *inputs, name=None, **attributes):
    return helper.make_node(op, inputs, [name or op.lower()], name or op.lower(), **attributes)


def drop(page, path):
    """As the system does it: a page cannot make a folder's entry by itself."""
    session, data = page.context.new_cdp_session(page), {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 300, "y": 300, "data": data})


def test_shapes_that_the_model_computes_come_after_the_first_picture(show, page, tmp_path):
    weights = {"first": np.array([0, 1]), "heads": np.array([12, 32]), "w": np.ones((384, 384), "f")}
    nodes = [node("MatMul", "x", "w", name="q"), node("Shape", "q"), node("Gather", "shape", "first")]
    nodes += [node("Concat", "gather", "heads", axis=0), node("Reshape", "q", "concat")]
    nodes += [node("Transpose", "reshape", name=n, perm=p) for n, p in (("a", [0, 2, 1, 3]), ("b", [0, 2, 3, 1]))]
    nodes += [node("MatMul", "a", "b"), node("Softmax", "matmul", axis=3), node("Mystery", "softmax", domain="vendor")]
    stored = (numpy_helper.from_array(array, name) for name, array in weights.items())
    path = save(tmp_path / "attention.onnx", nodes, {"x": ["batch", "sequence", 384]}, stored)
    with page.expect_response(lambda response: "patient=0" in response.url) as first:
        screen = show(path, at="#node=softmax")
    assert first.value.json()["shapesPending"]
    expect(screen.panel.locator(".tensor").last).to_contain_text("batch×12×sequence×sequence")
    screen.click("mystery")
    expect(screen.panel.locator(".tensor").last).to_contain_text("shape unknown")


def test_a_large_model_is_drawn_before_its_types_are_inferred(serve, model, monkeypatch):
    monkeypatch.setattr("layerglass.formats.onnx.model._QUICKLY_INFERRED", 10)
    client = Client(serve(model))
    entry = client.get("graphs/sheet", file=model.name)["trees"][0]["names"].index("/layers.3/Add")

    def result():
        return client.get("graphs/details", file=model.name, entry=entry)["tensors"]["outputs"][0]["fields"]

    assert result() == [{}]
    client.get("graphs/shapes", file=model.name)
    assert result() == [{"dtype": "float32", "shape": "4×32"}]


def test_plain_types_are_kept_if_symbolic_inference_fails(tmp_path, monkeypatch):
    (package := tmp_path / "site" / "onnxruntime").mkdir(parents=True)
    (package / "__init__.py").touch()  # One without its tools.
    monkeypatch.syspath_prepend(package.parent)
    path = save(tmp_path / "odd.onnx", [node("Relu", "x"), node("Mystery", "relu", domain="vendor")], {"x": [4]})
    assert inferred_types(path)["relu"].shape == (4,)


def test_a_link_names_its_node_and_a_changed_file_is_offered_again(show, model, page):
    page.expected_errors.append("409")
    screen = show(model)
    screen.go_to("/layers.7/mlp/MatMul")
    assert "node=%2Flayers.7%2Fmlp%2FMatMul" in page.url
    changed = onnx.load(model)
    changed.graph.node.insert(0, node("Abs", "x"))
    changed.graph.node[1].input[0] = "abs"
    onnx.save(changed, model)
    screen.click("/layers.7/Add")
    expect(screen.panel).to_contain_text("has changed on the disk")
    expect(screen.panel.locator(".tensor")).to_have_count(0)
    screen.button("Load it again").click()
    expect(screen.panel.locator(".tensor b").last).to_have_text("/layers.7/Add_out")
    assert screen.bordered() == {"/layers.7/Add": BLUE}
    stack(model, layers=3)
    screen.button("Load it again").click()
    expect(screen.panel).to_contain_text("There is no node named /layers.7/Add here.")


def test_nodes_that_share_a_name_have_links_of_their_own(show, page, tmp_path):
    nodes = [helper.make_node("Elu", ["x"], ["a"], alpha=2.0), helper.make_node("Elu", ["a"], ["b"], alpha=3.0)]
    screen = show(save(tmp_path / "unnamed.onnx", nodes, {"x": [4]}), at="#node=Elu&nth=1")
    expect(screen.panel).to_contain_text("alpha2")
    page.keyboard.press("ArrowDown")
    page.reload()
    expect(screen.panel).to_contain_text("alpha3")


def test_a_dropped_folder_opens_and_a_failed_drop_says_only_what_is_wrong(page, serve, tmp_path):
    page.expected_errors.append("400")
    (folder := tmp_path / "served" / "1").mkdir(parents=True)
    graph = 'node { name: "x" op: "Placeholder" } node { name: "y" op: "Relu" input: "x" }'
    (folder / "saved_model.pbtxt").write_text(f"meta_graphs {{ graph_def {{ {graph} }} }}")
    (broken := tmp_path / "broken.onnx").write_bytes(b"\x08\x07\x3a\xff")
    page.goto(serve().url)
    expect(page.locator(".state")).to_contain_text("Drop an ONNX")
    drop(page, broken)
    expect(page.locator(".failure p")).to_contain_text("broken.onnx: truncated")
    assert page.locator(".failure p").inner_text().startswith("broken.onnx")
    expect(page.locator(".notice")).to_have_count(0)
    drop(page, folder.parent)
    expect(page.locator(".notice")).to_contain_text("Opened a copy of served/1.")
    assert "y" in Screen(page).boxes()


def test_a_model_that_lacks_a_tensor_is_drawn_and_says_so(show, tmp_path):
    screen = show(save(tmp_path / "incomplete.onnx", [node("Add", "x", "ghost")], {"x": [4]}))
    expect(screen.panel).to_contain_text("nothing in the file makes ghost")
    assert "add" in screen.boxes()


def test_the_list_of_unsupported_operators_follows_the_chosen_target(show, model):
    graph = layerglass.open_graph(model)
    words = {"A": {0: "unsupported", 1: "supported"}, "B": {0: "supported", 1: "unsupported"}}
    graph.overlays = {f"support:{target}": found for target, found in words.items()}
    graph.overlays["support"] = dict.fromkeys((0, 1), "unsupported")
    screen = show(graph)
    listed = screen.panel.locator(".section", has_text="Unsupported or unknown").locator("b")
    expect(listed).to_have_count(2)
    screen.colour_by("Support on B")
    expect(listed).to_have_text(["/layers.0/mlp/LeakyRelu"])


def test_the_counts_are_those_of_summary_and_an_operator_finds_only_itself(show, model, page):
    screen, facts = show(model), layerglass.summary(model)
    expect(screen.panel.locator(".tally")).to_have_text([f"{op}{count}" for op, count in facts.ops.items()])
    expect(screen.panel).to_contain_text(f"Nodes{sum(facts.ops.values())}Parameters{facts.parameters:,}")
    screen.search("Mul")
    expect(page.locator(".result-count")).to_have_text("– / 13")
    for op in ("Mul", "Shape"):
        screen.tab("Model")
        screen.button(f"{op} {facts.ops[op]}").click()
        expect(page.locator(".result-count")).to_have_text(f"– / {facts.ops[op]}")


def test_relays_weights_go_with_their_layers(show, tmp_path):
    weights = "".join(f", %p{n}: Tensor[(8, 8), float32]" for n in range(12))
    body = "".join(f"%{n + 1} = nn.dense(%{n}, %p{n}, units=8);" for n in range(12))
    text = f"def @main(%x: Tensor[(1, 8), float32]{weights}) {{ %0 = nn.relu(%x); {body} tanh(%12) }}"
    (path := tmp_path / "net.relay").write_text(text)
    screen = show(path)
    assert [name for name, box in screen.boxes().items() if box["kind"] == "input" or name == "inputs"] == ["x"]
    screen.click("%1")
    expect(screen.panel.locator(".tensor header")).to_have_text(["%01×8", "p0float32 8×8", "%11×8"])
    assert "p7" not in layerglass.render(path, format="dot").replace("p7 float32", "")


def test_data_that_is_only_named_like_a_weight_stays_an_input(serve, tmp_path):
    inputs = {"x": ["batch", 4], "past": [1, 4], "mask": [1, 4], "sample_weight": [1, 4], "position_bias": ["batch", 4]}
    path = save(tmp_path / "decoder.onnx", [node("Sum", *inputs)], inputs)
    [tree] = Client(serve(path)).get("graphs/sheet", file=path.name)["trees"]
    assert tree["names"][1:6] == list(inputs)


def test_a_graph_opens_on_its_nodes_even_if_its_first_input_lies_apart_or_its_tab_is_hidden(show, page, tmp_path):
    ops = ["Relu", "Tanh", "Exp", "Neg", "Abs", "Sin", "Cos", "Floor", "Ceil", "Sqrt", "Log", "Erf", "Sign"]
    nodes = [node("Identity", "x", name="n0")]
    for at, op in enumerate(ops):
        nodes += [node(op, f"n{at}", name=f"side{at}"), node("Add", f"n{at}", f"side{at}", name=f"n{at + 1}")]
    page.set_viewport_size({"width": 1440, "height": 60})
    screen = show(save(tmp_path / "late.onnx", [*nodes, node("Mul", "n13", "late")], {"late": [4], "x": [4]}))
    page.set_viewport_size({"width": 1440, "height": 700})
    screen.wait_until(lambda: sum(map(screen.is_in_sight, screen.boxes())) >= 8)


def test_a_graph_with_no_inputs_opens_at_its_start(show, tmp_path):
    ops = ["Relu", "Tanh", "Exp", "Neg", "Abs", "Sin", "Cos", "Floor", "Ceil", "Sqrt", "Log", "Erf", "Sign"]
    nodes = [node("RandomNormal", name="n0", shape=[4])]
    for at, op in enumerate(ops):
        nodes += [node(op, f"n{at}", name=f"side{at}"), node("Add", f"n{at}", f"side{at}", name=f"n{at + 1}")]
    assert show(save(tmp_path / "noise.onnx", nodes, {})).is_in_sight("side0")


def test_safetensors_show_their_values(show, tmp_path):
    from safetensors.numpy import save_file

    save_file({"fc.weight": np.arange(1200, dtype="f").reshape(40, 30)}, path := tmp_path / "model.safetensors")
    screen = show(path)
    screen.go_to("fc")
    screen.tab("Node")
    screen.button("Show values").click()
    expect(screen.panel).to_contain_text("Elements1,200Min0Max1199")


def test_shortcuts_work_while_a_picker_has_the_focus(show, vis, page):
    screen = show(vis)
    (picker := page.get_by_role("combobox", name="Colour by")).focus()
    page.keyboard.press("p")  # Not "Precision index".
    page.keyboard.press("x")
    screen.wait_until(lambda: BLUE in screen.bordered(1).values())
    expect(picker).to_have_value("error")


@needs_samples
def test_real_models_show_their_weights_variables_and_small_constants(show, page):
    for file, name, text in [
        ("caffe/mtcnn_det1.caffemodel", "conv3", "Elements4,608"),
        ("tflite/hello_world_float.tflite", "op:FULLY_CONNECTED", "Elements16"),
        ("tf/fsrcnn_small_x2.pb", "op:Transpose", "value[0, 3, 1, 2]"),
        ("tf/half_plus_two_tf2", "op:Mul", "value0.5"),
    ]:
        screen = show(SAMPLES / "models" / file)
        screen.go_to(name)
        screen.tab("Node")
        if text.startswith("Elements"):
            screen.button("Show values").first.click()
        expect(screen.panel).to_contain_text(text)
