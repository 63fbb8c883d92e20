"""Viewers that save one run's notes keep each other's edits."""

import json
import os
import subprocess
import sys

import pytest
from dashboards import write_run

from layerglass.viewer.dashboard.notes import Conflict, edit_notes, read_notes

EDITOR = """
import sys
from layerglass.viewer.dashboard.notes import Conflict, edit_notes, read_notes
from layerglass.training.storage import locate

run, who = locate(sys.argv[1]), sys.argv[2]
print(flush=True)
sys.stdin.readline()
for at in range(40):
    while True:
        seen = read_notes(run)["note"]
        try:
            edit_notes(run, (seen, f"{seen} {who}{at}"), [f"{who}{at}"], [])
            break
        except Conflict:
            pass
"""


@pytest.mark.parametrize("place", ["beside the logs", "in the user's data"])
def test_processes_that_save_at_once_keep_every_tag_and_every_word(tmp_path, place):
    run = write_run(tmp_path / "a", loss=[1])
    run = run if place == "beside the logs" else next(run.glob("*.arrows"))
    editors = []
    for who in "xy":
        # Two users share the run's folder, and nothing else.
        own = {"LAYERGLASS_DATA": str(tmp_path / who)} if run.is_dir() else {}
        command = [sys.executable, "-c", EDITOR, str(run), who]
        editors.append(subprocess.Popen(command, env=os.environ | own, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    for editor in editors:
        editor.stdout.readline()
    for editor in editors:
        editor.stdin.close()
    for editor in editors:
        with editor:
            assert editor.wait(120) == 0
    notes, expected = read_notes(run), sorted(f"{who}{at}" for who in "xy" for at in range(40))
    assert sorted(notes["tags"]) == sorted(notes["note"].split()) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_a_save_leaves_the_file_open_to_those_who_could_use_it(tmp_path):
    edit_notes(tmp_path, None, ["first"], [])
    (tmp_path / "layerglass-notes.json").chmod(0o664)
    umask = os.umask(0o077)
    try:
        edit_notes(tmp_path, None, ["second"], [])
    finally:
        os.umask(umask)
    assert (tmp_path / "layerglass-notes.json").stat().st_mode & 0o777 == 0o664


def test_a_save_removes_what_a_killed_viewer_left(tmp_path):
    (tmp_path / ".0123456789abcdef.partial").write_text("{")
    edit_notes(tmp_path, None, ["best"], [])
    assert not list(tmp_path.glob(".*.partial"))


def test_a_user_who_cannot_write_the_folder_still_sees_what_its_owner_saves_later(tmp_path, monkeypatch):
    def owner_saves(note, tags):
        (tmp_path / "layerglass-notes.json").write_text(json.dumps({"note": note, "tags": tags}))

    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not bind root.
    owner_saves("old", ["stale", "unwanted"])
    edit_notes(tmp_path, None, ["mine"], ["unwanted"])
    owner_saves("newer", ["unwanted", "fresh"])
    assert read_notes(tmp_path) == {"note": "newer", "tags": ["mine", "fresh"]}
    with pytest.raises(Conflict):
        edit_notes(tmp_path, ("old", "my words"), [], [])
    edit_notes(tmp_path, ("newer", "my words"), [], [])
    assert read_notes(tmp_path)["note"] == "my words"
    owner_saves("newest", [])
    assert read_notes(tmp_path) == {"note": "newest\nmy words", "tags": ["mine"]}
