"""Nothing that is typed into a run's note or tags is lost."""

import json

from dashboards import visit, write_run
from playwright.sync_api import expect


def note(window):
    return window.get_by_label("Note", exact=True)


def saved(run):
    return json.loads((run / "layerglass-notes.json").read_text())


def test_two_windows_keep_their_drafts_for_different_runs(page, new_page, serve, tmp_path):
    for name in "ab":
        write_run(tmp_path / name, loss=[1])
    viewer, windows = serve(tmp_path), {"a": page, "b": new_page()}
    for name, window in windows.items():
        visit(window, viewer, f"run={name}")
    for name, window in windows.items():
        note(window).fill(f"about {name}")
    windows["b"].get_by_role("button", name="Discard").click()
    note(windows["b"]).fill("about b")
    for name, window in windows.items():
        window.reload()
        expect(note(window)).to_have_value(f"about {name}")


def test_two_windows_on_one_run_write_one_draft(page, new_page, serve, tmp_path):
    viewer, other = serve(write_run(tmp_path / "a", loss=[1])), new_page()
    for window in (page, other):
        visit(window, viewer, "run=a")
    note(page).fill("first")
    expect(note(other)).to_have_value("first")
    note(other).press("End")
    note(other).press_sequentially(", second")
    expect(note(page)).to_have_value("first, second")
    other.close()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("button", name="Save")).to_have_count(0)
    assert saved(tmp_path / "a")["note"] == "first, second"


def test_a_note_that_someone_else_saved_is_kept_beside_the_draft(page, new_page, serve, tmp_path):
    run, other = write_run(tmp_path / "a", loss=[1]), new_page()
    for window, text in ((page, "first"), (other, "second")):
        visit(window, serve(run), "run=a")  # Each port has a storage of its own.
        note(window).fill(text)
    page.get_by_role("button", name="Save").click()
    other.get_by_role("button", name="Keep both").click()
    expect(note(other)).to_have_value("first\nsecond")
    other.reload()
    other.get_by_role("button", name="Save").click()
    expect(note(page)).to_have_value("first\nsecond")
    assert saved(run)["note"] == "first\nsecond"


def test_a_tag_that_is_typed_while_the_last_is_being_saved_stays(page, serve, tmp_path):
    visit(page, serve(write_run(tmp_path / "a", loss=[1])), "run=a")
    held, field = [], page.locator("input[name=tag]")
    page.route("**/api/runs/notes*", lambda route: held.append(route))
    field.fill("best")
    with page.expect_request("**/api/runs/notes*"):
        field.press("Enter")
    field.press_sequentially("old")
    held[0].continue_()
    expect(field).to_have_value("old")
    assert saved(tmp_path / "a")["tags"] == ["best"]
