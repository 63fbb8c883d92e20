import json
import os
import re
import socket
import subprocess

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect
from requests_to import Client
from viewed_files import FAULTY, LN, NORM, comparison, stack, write_vis
from viewing import Screen, command

import layerglass
from layerglass.cli import main
from layerglass.viewer import safety
from layerglass.viewer.access import Access
from layerglass.viewer.app import create_app
from layerglass.viewer.standalone import standalone_page
from layerglass.viewer.workspace import Workspace

MARKUP = "</script><img src=x onerror=alert(1)>"


def test_every_route_refuses_a_missing_or_wrong_token(serve, vis):
    client = Client(serve(vis))
    rules = list(create_app(Workspace(), Access("")).url_map.iter_rules())
    assert len(rules) > 15
    routes = [("POST" if "POST" in rule.methods else "GET", rule.rule) for rule in rules]
    for method, path in [*routes, ("GET", "/"), ("GET", "/static/app.js")]:
        for query in ("", "?token=", f"?token={client.token[:-1]}", "?token=%E4%B8%AD"):
            assert client.send(method, path + query).status == 403, path
    assert client.send("GET", f"/static/app.js?token={client.token}").status == 200


def test_another_host_name_is_refused(serve, vis):
    client = Client(serve(vis))
    for host, status in (("example.test", 403), ("127.0.0.1.example.test", 403), ("[", 403), ("localhost", 200)):
        assert client.send("GET", client.target("files/list"), Host=f"{host}:{client.port}").status == status


def test_a_write_from_another_origin_is_refused(serve, vis):
    client = Client(serve(vis))
    body, target = (
        json.dumps({"suspect": NORM, "golden": LN, "children": True}),
        client.target("graphs/match", file=vis.name),
    )
    for headers in (
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
    ):
        assert client.send("POST", target, body, Content_Type="application/json", **headers).status == 403
    assert client.get("graphs/sheet", file=vis.name)["editing"]["unsaved"] == 0
    own = f"http://127.0.0.1:{client.port}"
    assert client.send("POST", target, body, Content_Type="application/json", Origin=own).status == 200


def test_the_content_security_policy_stops_inline_scripts(show, vis, page):
    show(vis)
    page.expected_errors.append("Content Security Policy")
    page.evaluate("document.head.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None


def test_it_listens_on_loopback_alone_and_warns_otherwise(serve, vis, capsys):
    assert serve(vis).url.startswith("http://127.0.0.1:")
    assert "warning" not in capsys.readouterr().err
    with layerglass.view(vis, host="0.0.0.0", browser=False) as viewer:
        assert "other machines can connect" in capsys.readouterr().err
        assert Client(viewer).send("GET", "/").status == 403


def test_no_request_reaches_a_file_that_was_not_given(serve, vis, tmp_path):
    private = stack(tmp_path / "private.onnx")
    (vis.parent / "link.onnx").symlink_to(private)
    (vis.parent / "up").symlink_to(tmp_path)
    client = Client(serve(vis.parent))
    client.post("files/trust", {"trusted": True})
    for name in ("../private.onnx", str(private), "link.onnx", "up/private.onnx", "model.py:build", "hf:gpt2"):
        client.get("graphs/sheet", 403, file=name)
    client.get("files/download", 403, file=vis.name)
    assert client.send("GET", f"/static/../app.py?token={client.token}").status == 404
    assert "no such file" in client.post("graphs/import", {"name": "../x", "content": ""}, 400, file=vis.name)["error"]
    vis.rename(tmp_path / "moved.vis")
    vis.symlink_to(tmp_path / "moved.vis")
    client.get("graphs/sheet", 403, file=vis.name)


def weights_of(client, name, status):
    names = client.get("graphs/sheet", file=name)["trees"][0]["names"]
    return client.get("graphs/look", status, file=name, entry=names.index("/layers.0/mlp/MatMul"), role="weights")


def test_weights_behind_a_link_are_read_only_in_a_hugging_face_cache(serve, tmp_path):
    home = tmp_path / "models--someone--stack"
    snapshot, blobs, elsewhere = home / "snapshots" / "abc", home / "blobs", tmp_path / "elsewhere"
    for folder in (snapshot, blobs, elsewhere):
        folder.mkdir(parents=True)
    stack(blobs / "one", save_as_external_data=True, location="two", format="protobuf")
    for folder in (snapshot, elsewhere):
        (folder / "two").symlink_to(blobs / "two")
    (snapshot / "model.onnx").symlink_to(blobs / "one")
    (elsewhere / "model.onnx").write_bytes((blobs / "one").read_bytes())
    for given in (snapshot, snapshot / "model.onnx"):
        assert weights_of(Client(serve(given)), "model.onnx", 200)["statistics"][0]["elements"] == 1024
    assert "outside" in weights_of(Client(serve(elsewhere)), "model.onnx", 403)["error"]


def test_a_graph_cannot_name_tensors_outside_the_paths_given(serve, tmp_path):
    document = comparison(tensors=tmp_path / "dumps")
    for side in ("NPU", "Bench"):
        document[side]["dump_data_dir"] = str(tmp_path / "dumps" / side / "dump_tensor_data")
    path = write_vis(tmp_path / "graphs" / "compare.vis", document)
    (path.parent / "NPU").symlink_to(tmp_path / "dumps" / "NPU")
    for given, status in (([path.parent], 400), ([path, tmp_path / "dumps"], 200)):
        client = Client(serve(*given))
        client.get("graphs/look", status, file=path.name, entry=2, role="outputs")


def test_an_upload_stays_in_its_own_folder(serve, vis):
    client = Client(serve(vis))
    for name in ("../../out.vis", "model.py:build"):
        assert client.send("POST", client.target("files/upload", batch="b", name=name), b"{}").status == 200
    assert client.send("POST", client.target("files/upload", batch="..", name="x.vis"), b"{}").status == 400
    assert [file["key"] for file in client.get("files/list")["files"]] == [vis.name, "upload:b/out.vis"]


def test_names_and_stacks_stay_text_in_the_page_an_export_and_an_html_file(show, page, tmp_path):
    text = json.dumps(comparison()).replace(FAULTY, MARKUP).replace("x = f(x)", MARKUP)
    path = write_vis(tmp_path / "graphs" / "<b>&.vis", json.loads(text))
    (saved := tmp_path / "saved.html").write_text(standalone_page(path), encoding="utf-8")
    for screen in (lambda: show(path), lambda: Screen(page, saved.as_uri())):
        screen = screen()
        expect(screen.panel.locator(".node-name")).to_have_text(MARKUP)
        expect(screen.panel.locator(".stack").first).to_contain_text(MARKUP)
        expect(page.locator("img")).to_have_count(0)
        with page.expect_download() as svg:
            screen.button("SVG").click()
        assert "&lt;img" in svg.value.path().read_text() and "<img" not in svg.value.path().read_text()


@pytest.mark.parametrize("answer", ["Go on with them", "Go on without them"])
def test_files_that_fail_the_safety_check_are_listed_and_the_user_chooses(page, serve, vis, monkeypatch, answer):
    vis.with_name("alias.vis").symlink_to(vis)
    write_vis(vis.with_name("shared.vis")).chmod(0o666)
    if os.getuid() == 0:  # Owners and modes are not checked for root.
        for path in (vis.parent, *vis.parent.iterdir()):
            os.chown(path, 1234, -1)
        monkeypatch.setattr(os, "geteuid", lambda: 1234)
    viewer = serve(vis.parent)
    Client(viewer).get("graphs/sheet", 403, file="shared.vis")
    page.goto(viewer.url)
    reasons = ["alias.vis is a symbolic link.", "shared.vis can be written by its group or by everyone."]
    expect(page.locator(".safety-list li")).to_contain_text(reasons)
    page.get_by_role("button", name=answer).click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    listed = ["compare.vis"] if "without" in answer else ["alias.vis", "compare.vis", "shared.vis"]
    expect(page.get_by_label("File", exact=True).locator("option")).to_have_text(listed)
    Client(viewer).get("graphs/sheet", 403 if "without" in answer else 200, file="shared.vis")


def test_the_safety_check_covers_owner_size_and_the_folder(vis, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    os.truncate(vis, 15 * 2**30 + 1)
    vis.chmod(0o200)
    vis.parent.chmod(0o777)
    found = {(os.path.basename(problem["path"]), problem["code"]) for problem in safety.problems_of(vis)}  # noqa: PTH119
    vis.unlink()
    assert found == {(vis.name, code) for code in ("large", "unreadable", "owner")} | {
        ("graphs", "owner"),
        ("graphs", "writable"),
    }


def test_bad_arguments_exit_with_one_line(tmp_path, vis):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "no such file": [tmp_path / "gone.onnx"],
            "choose another port": [vis, "--port", taken.getsockname()[1]],
            "give one of them": [vis, "--host", "localhost", "--bind_all"],
        }
        for reason, words in cases.items():
            result = CliRunner().invoke(main, ["view", *map(str, words)])
            assert (result.exit_code, result.stderr.count("\n")) == (2, 1) and reason in result.stderr


def test_one_broken_file_that_is_named_alone_ends_the_command(tmp_path):
    (path := tmp_path / "cut.onnx").write_bytes(stack(tmp_path / "whole.onnx").read_bytes()[:999])
    with command("view", path, "--no-browser", stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 2
        assert re.fullmatch(r"layerglass: .*cut\.onnx: truncated.*\n", process.stderr.read())


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 1000000\r\n\r\n",
        b"Content-Length: 1000000\r\nExpect: 100-continue\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\nf4240\r\n".ljust(65_600, b"x"),
    ],
    ids=["announced", "offered", "chunked"],
)
def test_a_large_body_without_the_token_is_refused_before_it_has_come(serve, vis, rest):
    client = Client(serve(vis))
    with socket.create_connection(("127.0.0.1", client.port), timeout=30) as connection:
        connection.sendall(b"POST /api/files/upload?token=wrong HTTP/1.1\r\nHost: localhost\r\n" + rest)
        assert connection.makefile("rb").readline().split()[1] == b"413"
    assert client.send("POST", client.target("files/upload", batch="b", name="a"), bytes(1_000_000)).status == 200
    by_header = client.send(
        "POST", "/api/files/upload?batch=b&name=b", bytes(1_000_000), X_Layerglass_Token=client.token
    )
    assert by_header.status == 200


def test_a_body_too_large_for_memory_is_refused():
    client = create_app(Workspace(), Access(None)).test_client()
    refusal = client.post("/api/preferences", data=b" " * (65 << 20), headers={"Origin": "http://localhost"})
    assert (refusal.status_code, refusal.json) == (413, {"error": "the request is larger than 64 MiB"})


def test_a_body_that_is_nested_too_deeply_is_refused():
    client = create_app(Workspace(), Access(None)).test_client()
    headers = {"Origin": "http://localhost", "Content-Type": "application/json"}
    refusal = client.post("/api/preferences", data="[" * 50_000, headers=headers)
    assert (refusal.status_code, refusal.json) == (400, {"error": "the request is nested too deeply"})
