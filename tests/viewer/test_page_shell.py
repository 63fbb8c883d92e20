import base64
import json

from playwright.sync_api import expect
from requests_to import Client
from viewed_files import FAULTY, NORM, stack
from viewing import Screen

_DROP = """([name, content]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def test_language_and_theme_are_switched_and_remembered_by_the_next_viewer(show, vis, page):
    screen = show(vis)
    light = screen.pixel(2, 100)
    for name in ("Switch between light and dark", "中文"):
        with page.expect_response(lambda response: "preferences" in response.url):
            screen.button(name).click()
    screen = show(vis)
    expect(page.get_by_role("region", name="结论")).to_contain_text("存在偏差")
    assert (light, screen.pixel(2, 100)) == ("#f6f7f9", "#11151b")


def test_preferences_of_a_newer_version_are_left_alone(serve, vis, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "layerglass").mkdir()
    (tmp_path / "layerglass" / "viewer.json").write_text(newer := json.dumps({"version": 2, "settings": {}}))
    assert "upgrade" in Client(serve(vis)).post("preferences", {"key": "theme", "value": "dark"}, 400)["error"]
    assert (tmp_path / "layerglass" / "viewer.json").read_text() == newer


def test_an_empty_page_says_what_to_do_and_takes_opened_and_dropped_files(page, serve, tmp_path, vis):
    page.goto(serve().url)
    expect(page.locator(".state")).to_contain_text("Drop an ONNX")
    model = stack(tmp_path / "模型.onnx", save_as_external_data=True, location="weights.data")
    with page.expect_file_chooser() as chooser:
        page.locator(".state").get_by_role("button", name="Open file").click()
    chooser.value.set_files([tmp_path / "weights.data", model])
    screen = Screen(page)
    screen.click("/layers.0/mlp/MatMul")
    screen.button("Show values").click()
    expect(screen.panel).to_contain_text("Elements1,024")
    page.evaluate(_DROP, [vis.name, base64.b64encode(vis.read_bytes()).decode()])
    expect(screen.selected()).to_have_text(FAULTY)
    screen.click(NORM)
    screen.tab("Matches")
    screen.button("Match").click()
    expect(screen.panel).to_contain_text("4 unsaved")
    with page.expect_download() as saved:
        screen.button("Save").click()
    assert NORM in json.loads(saved.value.path().read_text())["npu_match_nodes"]


def test_one_broken_file_costs_one_entry(page, serve, vis):
    vis.with_name("a.vis").write_text(vis.read_text()[:999])
    vis.with_name("b.onnx").write_bytes(b"")
    vis.with_name("notes.json").write_text("{}")
    vis.with_name("a.vis").chmod(0o640)
    stack(vis.with_name("stack.onnx"))
    page.expected_errors.append("400")
    screen = Screen(page, serve(vis.parent).url)
    picker = page.get_by_label("File", exact=True)
    listed = ["a.vis (cannot be read)", "b.onnx (cannot be read)", "compare.vis", "stack.onnx"]
    expect(picker.locator("option")).to_have_text(listed)
    picker.select_option("a.vis")
    expect(page.get_by_role("alert")).to_contain_text("a.vis: truncated or not a .vis graph")
    picker.select_option("stack.onnx")
    assert "gate" in screen.boxes()


def test_loading_and_a_server_that_is_gone_are_told(page, serve, model):
    viewer, held = serve(model), []
    page.route("**/graphs/sheet*", lambda route: held.append(route))
    page.goto(viewer.url)
    expect(page.get_by_role("status")).to_have_text("Reading stack.onnx…")
    while not held:
        page.wait_for_timeout(20)
    page.expected_errors.append("net::ERR")
    viewer.stop()
    held[0].continue_()
    expect(page.get_by_role("alert")).to_contain_text("Start it again")
