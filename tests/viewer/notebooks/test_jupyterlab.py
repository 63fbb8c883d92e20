import json
import signal
from urllib.error import HTTPError

import psutil
import pytest
import zoo
from lab import TOKEN, Lab, ask
from playwright.sync_api import expect

import layerglass

pytestmark = pytest.mark.slow

PATIENCE = 60_000


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    top = tmp_path_factory.mktemp("top")
    for name in ("work/first", "work/sweep é/second", "elsewhere/third"):
        with layerglass.Run(top / name) as run:
            run.log({"loss": 1.0})
    lab = Lab(tmp_path_factory.mktemp("jupyter"), top / "work")
    yield lab
    lab.stop()


@pytest.fixture
def window(lab, chromium):
    lab.ask("layerglass/api/close", {"ids": [viewer["id"] for viewer in running(lab)]})
    context = chromium.new_context(viewport={"width": 1440, "height": 1000}, locale="en-US")
    context.set_default_timeout(PATIENCE)
    page, elsewhere, errors = context.new_page(), [], []
    context.route(
        lambda url: url.startswith("http") and "//127.0.0.1:" not in url, lambda route: elsewhere.append(route.abort())
    )
    page.on(
        "pageerror",
        lambda error: any(sign in (error.stack or "") for sign in ("layerglass", "srcdoc")) and errors.append(error),
    )
    yield page
    context.close()
    assert (elsewhere, errors) == ([], [])


def running(lab):
    return lab.ask("layerglass/api/viewers")["viewers"]


def click_tile(lab, page):
    page.goto(f"{lab.url}lab?reset&token={TOKEN}")
    page.locator(".jp-LauncherCard", has_text="layerglass").click()
    return page.frame_locator("iframe[src*='layerglass']")


def start(hub, path):
    hub.get_by_label("Folder to view").fill(str(path))
    hub.get_by_role("button", name="Start viewer").click()


def expect_run(hub, name):
    viewer = hub.frame_locator("iframe")
    viewer.locator("body[data-ready=runs]").wait_for(state="attached")
    expect(viewer.get_by_text(name).first).to_be_visible()


def run_cells(lab, page, name, *sources):
    cells = [
        {"cell_type": "code", "source": text, "metadata": {}, "outputs": [], "execution_count": None}
        for text in sources
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    (lab.root / name).write_text(json.dumps({"cells": cells, "metadata": kernel, "nbformat": 4, "nbformat_minor": 4}))
    page.goto(f"{lab.url}lab/tree/{name}?reset&token={TOKEN}")
    page.get_by_text("| Idle").wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu-item[data-command='runmenu:run-all']").click()
    return page.locator(".jp-CodeCell")


def test_the_tile_opens_the_working_folder_and_from_there_any_other(lab, window):
    hub = click_tile(lab, window)
    expect_run(hub, "first")
    start(hub, "../elsewhere")
    expect_run(hub, "third")
    start(hub, f' "{lab.root / "sweep é"}" ')
    expect_run(hub, "second")
    start(hub, "<b>absent</b>")
    expect(hub.get_by_role("alert")).to_contain_text("<b>absent</b>: no such file or folder")
    hub.get_by_role("button", name="Viewers: 3 of 10").click()
    hub.get_by_role("row", name="elsewhere").get_by_role("button", name="Shut down").click()
    expect(hub.get_by_role("row")).to_have_count(2)
    (first, _) = running(lab)
    hub.get_by_role("button", name="Shut down all").click()
    expect(hub.get_by_text("No viewer is shown")).to_be_visible()
    with pytest.raises(HTTPError, match="404"):
        lab.ask(f"layerglass/{first['id']}/api/session")


def test_an_open_path_brings_a_question_and_the_eleventh_viewer_another(lab, window):
    hub = click_tile(lab, window)
    expect_run(hub, "first")
    start(hub, "first/../")
    hub.get_by_role("dialog", name="This path is already open").get_by_text("Use the open viewer").click()
    expect(hub.get_by_role("dialog")).to_have_count(0)
    assert len(running(lab)) == 1
    for count in range(2, 11):
        start(hub, lab.root)
        hub.get_by_text("Start a new viewer").click()
        expect(hub.get_by_text(f"Viewers: {count} of 10")).to_be_visible()
    start(hub, "../elsewhere")
    dialog = hub.get_by_role("dialog", name="10 viewers are running")
    expect(dialog.get_by_role("row")).to_have_count(10)
    assert {viewer["path"] for viewer in running(lab)} == {str(lab.root)}
    dialog.get_by_role("button", name="Shut down", exact=True).first.click()
    expect_run(hub, "third")
    assert len(running(lab)) == 10


def test_the_magic_needs_no_loading_and_shares_the_tiles_viewers(lab, window):
    cells = run_cells(lab, window, "sweep é/magic.ipynb", "%layerglass ../../elsewhere", "%layerglass absent")
    expect_run(cells.first.frame_locator("iframe"), "third")
    expect(cells.last).to_contain_text("sweep é/absent: no such file or folder")
    cells.first.locator("iframe").evaluate(
        "frame => new Promise((done) => { frame.onload = () => done(); frame.contentWindow.location.reload(); })"
    )
    expect_run(cells.first.frame_locator("iframe"), "third")  # The same output again is no new request.
    cells = run_cells(lab, window, "again.ipynb", "%layerglass ../elsewhere")
    expect(cells.first.frame_locator("iframe").get_by_text("This path is already open")).to_be_visible(timeout=PATIENCE)
    assert [viewer["path"] for viewer in running(lab)] == [str(lab.root.parent / "elsewhere")]


def test_results_show_in_their_cells(lab, window):
    for name, op in (("a", "Tanh"), ("b", "Sigmoid")):
        zoo.write_onnx(lab.root / f"{name}.onnx", f"net (float[64] x) => (float[64] y) {{ h = Neg(x) y = {op}(h) }}")
    texts = {
        "import layerglass\nlayerglass.open_graph('a.onnx')": "2 nodes",
        "layerglass.diff('a.onnx', 'b.onnx')": "DIVERGED",
        "layerglass.profile('a.onnx', steps=1)": "a step",
        "layerglass.view('a.onnx')": "Open in a browser tab",
    }
    cells = run_cells(lab, window, "results.ipynb", *texts)
    window.set_viewport_size({"width": 1200, "height": 4000})  # Jupyter draws only the cells in view.
    for at, text in enumerate(texts.values()):
        cells.nth(at).frame_locator("iframe").locator("body[data-ready=graph]").wait_for(state="attached")
        expect(cells.nth(at).locator(".jp-OutputArea")).to_contain_text(text)


def test_only_jupyters_user_and_the_pages_own_requests_get_in(lab, window):
    with pytest.raises(HTTPError, match="403"):
        ask(f"http://127.0.0.1:{lab.hub().cmdline()[-1]}/api/viewers")
    with pytest.raises(HTTPError, match="403"):
        lab.ask("layerglass/api/open", {"path": "", "if_open": "new", "cell": ""}, **{"Sec-Fetch-Site": "cross-site"})
    window.goto(f"{lab.url}layerglass/api/viewers")
    assert "/login" in window.url
    window.goto(f"{lab.url}layerglass/?path=first&token={TOKEN}")
    expect(window.get_by_label("Folder to view")).to_have_value("first")
    assert running(lab) == []


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_viewer_outlives_jupyter(tmp_path, ending):
    lab = Lab(tmp_path, tmp_path)
    try:
        assert "id" in lab.ask("layerglass/api/open", {"path": "", "if_open": "new", "cell": ""})
        started = psutil.Process(lab.process.pid).children(recursive=True)
        assert lab.hub() in started
    finally:
        lab.process.send_signal(ending)
        lab.process.wait(60)
    for _ in range(60):
        _, alive = psutil.wait_procs(started, timeout=0.5)
        if not (started := [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]):
            break
    assert started == []
