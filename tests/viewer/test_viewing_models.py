from xml.etree import ElementTree

import onnx
import pytest
from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import expect
from requests_to import Client
from viewed_files import stack
from viewing import BLUE, SAMPLES, Screen, command, needs_samples

import layerglass
from layerglass.cli import main

MATMUL, RUN = "/layers.0/mlp/MatMul", "layers.1–11"


def test_the_command_prints_a_link_that_opens_its_one_file_and_loads_nothing_from_elsewhere(page, model):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with command("view", model, "--no-browser") as process:
        assert {"x", MATMUL, "y"} <= Screen(page, process.url).boxes().keys()
        assert all(url.startswith((process.url.partition("?")[0], "data:")) for url in asked)
        page.close()
        process.terminate()
        assert process.wait(20) == 0


def test_equal_blocks_are_folded_and_groups_open_and_close(show, model):
    screen = show(model)
    assert screen.boxes()[RUN]["kind"] == "group"
    screen.double_click(RUN)
    assert screen.boxes()["layers.7"]["kind"] == "group"
    top = screen.point("layers.7")[1]
    screen.double_click("layers.7")
    assert "/layers.7/Add" in screen.boxes()
    expect(screen.panel.locator(".tensor b")).to_have_text(["/layers.6/Add_out", "/layers.7/Add_out"])
    assert screen.point("layers.7")[1] == pytest.approx(top, abs=2)
    screen.double_click("layers.7")
    assert "/layers.7/Add" not in screen.boxes()
    screen.button("Close all groups").click()
    assert "frame" not in {box["kind"] for box in screen.boxes().values()}


def test_a_click_selects_and_the_panel_has_attributes_and_weights_on_demand(show, model):
    screen = show(model)
    screen.click("/layers.0/mlp/LeakyRelu")
    box = screen.boxes()["/layers.0/mlp/LeakyRelu"]
    assert screen.pixel(box["x"] + box["width"] / 4, box["y"] - 1.5) == BLUE
    expect(screen.panel).to_contain_text("alpha0.125")
    screen.button(f"↑ {MATMUL}").click()
    expect(screen.panel.locator(".tensor", has_text="w0")).to_contain_text("float32 32×32")
    screen.button("Show values").click()
    weight = onnx.numpy_helper.to_array(onnx.load(model).graph.initializer[0])
    expect(screen.panel.locator(".tensor-preview")).to_contain_text(f"Max{weight.max():.4g}")
    expect(screen.panel.get_by_role("img", name="Histogram")).to_be_visible()


def test_keys_wheel_dragging_and_the_minimap_move_the_camera(show, model, page):
    screen = show(model)
    screen.double_click(RUN)
    page.mouse.move(*screen.point(MATMUL))
    pane = screen.canvas().bounding_box()

    def after(action):
        before = screen.boxes()[MATMUL]
        action()
        return before, screen.boxes()[MATMUL]

    x = screen.point(MATMUL)[0] - pane["x"]
    for key, grows in (("w", True), ("s", False)):
        before, now = after(lambda key=key: page.keyboard.press(key))
        assert (now["width"] > before["width"]) == grows
        assert (x - now["x"]) / now["width"] == pytest.approx((x - before["x"]) / before["width"], abs=0.02)
    for key, way in (("a", 1), ("d", -1)):
        before, now = after(lambda key=key: page.keyboard.press(key))
        assert way * (now["x"] - before["x"]) > 0
    before = now
    page.mouse.wheel(0, 100)
    screen.wait_until(lambda: screen.boxes()[MATMUL]["y"] != before["y"])
    now = screen.boxes()[MATMUL]
    assert (now["y"] - before["y"], now["width"]) == pytest.approx((-100, before["width"]))
    page.mouse.move(100, 400)
    before, now = after(lambda: (page.mouse.down(), page.mouse.move(140, 430), page.mouse.up()))
    assert (now["x"] - before["x"], now["y"] - before["y"]) == pytest.approx((40, 30))
    assert not screen.is_in_sight("y")
    page.locator(".minimap").click(position={"x": 38, "y": 160})
    assert screen.is_in_sight("y")
    page.keyboard.press("f")
    assert screen.is_in_sight("x") and screen.is_in_sight("y")


def test_search_reaches_into_folded_blocks_with_next_and_previous(show, model, page):
    screen = show(model)
    page.keyboard.press("/")
    page.keyboard.type("SIGMOID layers.1")
    expect(page.locator(".result-count")).to_have_text("– / 3")
    screen.button("Previous").click()
    assert screen.bordered() == {"/layers.11/mlp/Sigmoid": BLUE}
    assert screen.is_in_sight("/layers.11/mlp/Sigmoid")
    screen.button("Next").click()
    expect(screen.selected()).to_have_text("/layers.1/mlp/Sigmoid")
    screen.search("no such node")
    expect(screen.panel).to_contain_text("No node fits")


def test_arithmetic_on_shapes_is_folded_until_it_is_asked_for(show, model, page):
    screen = show(model)
    assert "/head/Shape" not in screen.boxes()
    page.get_by_label("operators on constants and shapes").click()
    expect(page.get_by_label("operators on constants and shapes")).to_be_checked()
    assert "/head/Shape" in Screen(page).boxes()


def test_tracing_lights_only_what_feeds_a_node_or_what_it_feeds(show, model):
    screen = show(model)
    screen.click("/layers.0/mlp/LeakyRelu")
    screen.button("Trace upstream").click()
    assert screen.lit() == {"x", "layers.0", "layers.0.mlp", MATMUL, "/layers.0/mlp/LeakyRelu"}
    screen.button("Trace downstream").click()
    assert {"/layers.0/Add", RUN, "y"} <= screen.lit()
    assert screen.lit().isdisjoint({"x", "gate", MATMUL, "/layers.0/mlp/Sigmoid"})


def test_the_url_holds_the_view_for_other_windows_and_the_back_button(show, model, page, new_page):
    screen = show(model)
    screen.double_click(RUN)
    screen.colour_by("Parameters")
    screen.click("layers.3")
    expect(screen.panel).to_contain_text("1,024")
    other = Screen(new_page(), page.url)
    assert other.bordered() == {"layers.3": BLUE}
    assert other.boxes()["layers.3"]["fill"] == screen.boxes()["layers.3"]["fill"]
    other.click("layers.2")
    assert screen.bordered() == {"layers.3": BLUE}
    for _ in range(3):
        page.go_back()
    screen.wait_until(lambda: "layers.3" not in screen.boxes())
    other.page.close()


def test_the_keyboard_alone_walks_the_graph_and_opens_the_help(show, model, page):
    screen = show(model)
    for key, name in (("ArrowDown", "x"), ("ArrowDown", "gate"), ("ArrowDown", "layers.0")):
        page.keyboard.press(key)
        expect(screen.selected()).to_have_text(name)
    page.keyboard.press("Enter")
    assert MATMUL not in screen.boxes()
    page.keyboard.press("ArrowRight")
    assert MATMUL in screen.boxes()
    page.keyboard.press("?")
    expect(page.get_by_role("dialog")).to_contain_text("Zoom at the pointer")


def test_the_graph_is_exported_as_svg_and_png_with_shapes_on_its_edges(show, model, page):
    screen = show(model)
    with page.expect_download() as svg:
        screen.button("SVG").click()
    drawing = ElementTree.parse(svg.value.path()).getroot()
    assert svg.value.suggested_filename == "stack.svg"
    assert {"LeakyRelu", "4×32", "× 11"} <= set(drawing.itertext())
    with page.expect_download() as png:
        screen.button("PNG").click()
    picture = Image.open(png.value.path())
    assert picture.height == int(2 * float(drawing.get("height")))
    assert (0xCF, 0xE0, 0xFA) in {colour for _, colour in picture.convert("RGB").getcolors(2**24)}


def test_a_long_flat_model_comes_in_parts_so_that_no_scene_is_large(show, tmp_path):
    screen = show(stack(tmp_path / "flat.onnx", layers=400, scoped=False))
    screen.go_to("Sigmoid_1502")
    assert screen.bordered() == {"Sigmoid_1502": BLUE}
    assert len(screen.boxes()) < 100


def test_a_capture_of_an_onnx_model_has_the_models_groups(show, model, tmp_path):
    assert CliRunner().invoke(main, ["capture", str(model), "-o", str(tmp_path / "run")]).exit_code == 0
    screen = show(tmp_path / "run")
    screen.double_click("layers.3.mlp")
    assert "/layers.3/mlp/MatMul" in screen.boxes()


def test_a_folder_lists_saved_profiles_and_a_capture_shows_the_steps_that_came_since(serve, model, tmp_path):
    import zoo

    layerglass.profile(model, steps=1).save(tmp_path / "profile.json")
    client, (module, inputs) = Client(serve(tmp_path)), zoo.build("mlp")
    with layerglass.capture(module, tmp_path / "run", "module") as recorder:
        counts = []
        for _ in range(2):
            module(**inputs)
            recorder.step()
            counts.append(len(client.get("graphs/sheet", file="run")["places"]))
    assert counts[1] == counts[0] + 1
    assert {file["key"] for file in client.get("files/list")["files"]} == {"profile.json", "run", "stack.onnx"}


def test_a_profile_lists_its_slowest_nodes_and_goes_to_them(show, model):
    profile = layerglass.profile(model, steps=1)
    times = profile.graph.overlays["time"]
    times[next(index for index in times if profile.graph.nodes[index].name == "/layers.7/mlp/MatMul")] = 9.0
    screen = show(profile)
    screen.panel.locator(".section", has_text="Slowest nodes").get_by_role("button").first.click()
    assert screen.bordered() == {"/layers.7/mlp/MatMul": BLUE}


def test_view_shows_a_live_model_without_blocking(show):
    import zoo

    assert "blocks.0.attention" in show(zoo.build("vit")).boxes()


@needs_samples
def test_every_sample_model_is_drawn_and_every_node_has_a_panel(serve):
    client = Client(serve(SAMPLES / "models"))
    files = client.get("files/list")["files"]
    assert len(files) > 5
    for key in (file["key"] for file in files):
        [tree] = client.get("graphs/sheet", file=key)["trees"]
        everything = range(1, len(tree["names"]))
        scene = client.get("graphs/scene", file=key, open=".".join(map(str, everything)))
        assert sorted(box["entry"] for box in scene["boxes"]) == list(everything)
        for entry in everything[:: 1 + len(everything) // 10]:
            assert "tensors" in client.get("graphs/details", file=key, entry=entry)
