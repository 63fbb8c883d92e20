import html
import re
import weakref

import zoo
from IPython.core.interactiveshell import InteractiveShell
from playwright.sync_api import expect
from traitlets.config import Config

import layerglass
from layerglass.viewer.access import Access
from layerglass.viewer.notebooks.viewers import Viewers


def test_the_magic_serves_from_the_kernel(tmp_path, monkeypatch, new_page):
    for name in ("IPYTHONDIR", "LAYERGLASS_CACHE", "LAYERGLASS_DATA"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("LAYERGLASS_JUPYTER_PID", raising=False)
    with layerglass.Run(tmp_path / "runs & more/first") as run:
        run.log({"loss": 1.0})
    shell = InteractiveShell(
        config=Config(HistoryManager={"enabled": False}), user_ns={"folder": tmp_path / "runs & more"}
    )
    shell.run_line_magic("load_ext", "layerglass")
    output = shell.run_line_magic("layerglass", "{folder}").data
    page = new_page()
    page.goto(html.unescape(re.search('href="([^"]*)"', output)[1]))
    page.get_by_role("button", name="Start viewer").click()
    expect(page.frame_locator("iframe").get_by_text("first").first).to_be_visible()


def test_a_models_names_stay_text_in_a_cell(tmp_path):
    graph = layerglass.open_graph(
        zoo.write_onnx(tmp_path / "a.onnx", "net (float[4] x) => (float[4] y) { y = Neg(x) }")
    )
    graph.name = '"></iframe><img src=x>'
    assert re.findall("<[a-z]+", graph._repr_html_()) == ["<pre", "<iframe"]


def test_a_viewer_that_is_shut_down_lets_go_of_its_runs(tmp_path, monkeypatch):
    for name in ("LAYERGLASS_CACHE", "LAYERGLASS_DATA"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with layerglass.Run(tmp_path / "runs/first") as run:
        run.log({"loss": 1.0})
    viewers = Viewers(tmp_path, Access(None))
    key = viewers.open("runs", "ask", "")["id"]
    assert viewers.running[key].app.test_client().get("/api/runs/list?since=0").status_code == 200
    app = weakref.ref(viewers.running[key].app)
    viewers.close([key])
    assert app() is None
