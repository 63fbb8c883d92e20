import shutil

import pytest
from firefox import firefox
from viewed_files import stack
from viewing import BLUE, LIGHT_BLUE

import layerglass

PROGRAM = shutil.which("firefox-esr") or shutil.which("firefox")
CULPRIT, ENTER = "/layers.5/mlp/LeakyRelu", "\ue007"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAM, reason="Firefox is not on PATH")]


def test_an_html_report_works_from_one_file_with_no_request(tmp_path):
    report = layerglass.diff(stack(tmp_path / "golden.onnx"), stack(tmp_path / "suspect.onnx", faulty=(5, 9)))
    report.save(path := tmp_path / "report.html")
    with firefox(PROGRAM, tmp_path / "profile") as browser:

        def box(name, side=0, bordered=False):
            canvas = f"document.querySelectorAll('canvas.scene')[{side}]"
            found = browser.wait_for(
                f"!document.querySelector('.pane[aria-busy=true]') && "
                f"{canvas}.boxes().find((box) => box.name === {name!r} && (box.border || !{int(bordered)}))"
            )
            pane = browser.wait_for(f"{canvas}.getBoundingClientRect()")
            return {**found, "point": (pane["x"] + found["x"] + found["width"] - 12, pane["y"] + found["y"] + 8)}

        def shows(selector, text):
            return browser.wait_for(f"document.querySelector({selector!r}).textContent.includes({text!r})")

        browser.open(path.as_uri())
        assert [box(CULPRIT, side)["border"] for side in (0, 1)] == [BLUE, LIGHT_BLUE]
        assert shows(".verdict", report.headline) and shows(".side-panel", "alpha0.50.125")
        assert shows(".culprit-card", "Introduces")
        browser.click(*box("/layers.5/Add")["point"])
        assert shows(".node-name", "/layers.5/Add") and shows(".side-panel", "float32 4×32")
        browser.type("f")
        browser.click(*box("layers.6–8")["point"], times=2)
        assert box("layers.7")["kind"] == "group"
        browser.type(f"/layers.11/mlp/MatMul{ENTER}")
        assert box("/layers.11/mlp/MatMul", 1, bordered=True)["border"] == LIGHT_BLUE
        assert not browser.errors
        assert {url.partition("#")[0] for url in browser.requests if not url.startswith(("data:", "blob:"))} <= {
            path.as_uri()
        }
