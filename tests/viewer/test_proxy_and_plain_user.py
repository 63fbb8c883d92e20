"""The viewer behind a proxy, and run by a user who is not root."""

import contextlib
import http.client
import os
import shutil
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from requests_to import Client
from viewed_files import FAULTY, NORM, write_vis
from viewing import Screen, command

NOBODY = 65534
PREFIX = "/team/viewer"


@contextlib.contextmanager
def proxy_to(port):
    """It serves the viewer under a prefix, and passes on the browser's Host. Yields its own port."""

    class Forwarder(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not self.path.startswith(f"{PREFIX}/"):
                return self.send_error(404)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as behind:
                behind.request(self.command, self.path.removeprefix(PREFIX), body, dict(self.headers))
                answer = behind.getresponse()
                self.send_response_only(answer.status)
                for header in answer.getheaders():
                    self.send_header(*header)
                self.end_headers()
                return self.wfile.write(answer.read())

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_behind_a_proxy_the_page_works_under_its_name_and_prefix_and_still_needs_the_token(page, serve, vis):
    def link(port, viewer):
        return f"http://team.localhost:{port}{PREFIX}/?{urlsplit(viewer.url).query}"

    page.expected_errors += ["403", "favicon"]
    with proxy_to(Client(plain := serve(vis)).port) as port:
        assert page.goto(link(port, plain)).status == 403
    with command("view", vis, "--behind-proxy") as process, proxy_to(Client(process).port) as port:
        assert page.goto(link(port, process).partition("?")[0]).status == 403
        screen = Screen(page, link(port, process))
        screen.click(NORM)
        screen.tab("Matches")
        screen.button("Match").click()
        screen.button("Save").click()
        expect(page.locator(".notice")).to_contain_text("Saved 4 changes.")
        page.close()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("setpriv"), reason="it takes util-linux's setpriv")
def test_a_user_who_is_not_root_is_warned_of_files_that_others_own_or_may_write(page, serve):
    is_root = os.getuid() == 0
    # The user may read whatever root can, since Python itself may lie in root's home.
    user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        own, shared = write_vis(folder / "own.vis"), write_vis(folder / "shared.vis")
        shared.chmod(0o666)
        reasons = ["shared.vis can be written by its group or by everyone."]
        if is_root:
            for path in (folder, own, shared):
                os.chown(path, NOBODY, NOBODY)
            write_vis(folder / "theirs.vis").chmod(0o644)
            reasons.append("theirs.vis belongs to another user.")
        with command("view", folder, prefix=user if is_root else ()) as process:
            page.goto(process.url)
            expect(page.locator(".safety-list li")).to_contain_text(reasons)
            page.get_by_role("button", name="Go on without them").click()
            expect(page.get_by_label("File", exact=True).locator("option")).to_have_text(["own.vis"])
            expect(Screen(page).selected()).to_have_text(FAULTY)
            Client(process).get("graphs/sheet", 403, file="shared.vis")
            page.close()
