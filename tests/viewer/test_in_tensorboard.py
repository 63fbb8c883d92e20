import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from playwright.sync_api import expect
from requests_to import Client
from viewed_files import FAULTY, FFN, MLP, NORM
from viewing import BLUE, SAMPLES, Screen, needs_samples

pytestmark = pytest.mark.slow

HEAD = "Module.head.Linear.forward.0"
PEER = os.environ.get("TB_GRAPH_ASCEND")


@contextlib.contextmanager
def tensorboard(program, folder, prefix=""):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [
        "--logdir",
        folder,
        "--host",
        "127.0.0.1",
        f"--port={port}",
        f"--path_prefix={prefix}",
        "--load_fast=false",
    ]
    url = f"http://127.0.0.1:{port}{prefix}/"
    with subprocess.Popen([*program, *words], stderr=subprocess.DEVNULL) as process:
        try:
            while not _answers(url):
                assert process.poll() is None
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def _answers(url):
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True


def test_tensorboard_shows_the_page_as_a_tab_in_which_matches_are_saved(page, vis):
    with tensorboard([sys.executable, "-m", "tensorboard.main"], vis.parent, "/behind/page") as url:
        page.expected_errors.append("font-roboto")  # TensorBoard asks for its own fonts without the prefix.
        with page.expect_event("framenavigated", lambda frame: "layerglass/page" in frame.url) as inner:
            page.goto(f"{url}#layerglass")
        screen = Screen(page, frame=inner.value)
        assert screen.bordered() == {FAULTY: BLUE}
        width = screen.boxes()[FAULTY]["width"]
        page.keyboard.press("w")  # The focus is still in TensorBoard's own page.
        screen.wait_until(lambda: screen.boxes()[FAULTY]["width"] > width)
        screen.double_click(NORM)
        assert "Functional.layer_norm.0.forward" in screen.boxes()
        screen.tab("Matches")
        screen.button("Match").click()
        expect(screen.panel).to_contain_text("4 unsaved")
        screen.button("Save").click()
        expect(screen.frame.locator(".notice")).to_contain_text("Saved 4 changes.")
        assert NORM in json.loads(vis.read_text())["npu_match_nodes"]
        page.close()


@needs_samples
@pytest.mark.skipif(not PEER, reason="TB_GRAPH_ASCEND does not name a tensorboard that has that plugin")
@pytest.mark.parametrize(("version", "pattern"), [("8.1.2", "*.vis"), ("8.3.3", "*.db")])
def test_tb_graph_ascend_shows_the_matches_that_were_saved_here(page, serve, tmp_path, version, pattern):
    [source] = (SAMPLES / "msprobe" / "graphs" / f"{version}_compare_stats").glob(pattern)
    (path := shutil.copyfile(source, tmp_path / source.name)).chmod(0o640)
    client = Client(serve(path))
    client.post("graphs/match", {"suspect": FFN, "golden": MLP, "children": True}, file=path.name)
    client.post("graphs/unmatch", {"suspect": HEAD, "children": False}, file=path.name)
    client.post("graphs/save", {}, file=path.name)
    page.expected_errors.append("")  # Its console is its own affair.
    page.route(lambda url: not url.startswith("http://127.0.0.1"), lambda route: route.abort())
    with tensorboard([PEER], tmp_path) as url:
        page.set_viewport_size({"width": 1500, "height": 1400})
        page.goto(f"{url}#graph_ascend")
        frame = page.frame_locator("iframe")
        block = frame.locator('text[name="N___Module.blocks.0.Block.forward.0"]').first
        block.wait_for()
        page.wait_for_timeout(1500)  # Its nodes fade in.
        block.dblclick(force=True)
        expect(frame.locator(f'rect[name="N___{FFN}"]').first).to_have_attribute("fill", "#FFFCF3")
        expect(frame.locator('rect[name="N___Module.final_norm.LayerNorm.forward.0"]').first).to_have_attribute(
            "fill", "#C7C7C7"
        )
        expect(frame.locator(f'rect[name="N___{HEAD}"]').first).to_have_attribute("fill", "#C7C7C7")
        page.wait_for_timeout(1500)
        frame.locator(f'text[name="N___{FFN}"]').first.click(force=True)
        expect(frame.get_by_text(f"标杆节点：{MLP}")).to_be_attached()
