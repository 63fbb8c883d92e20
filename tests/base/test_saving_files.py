"""Saves take turns, and clear up after writers that were killed."""

import fcntl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerglass.base.errors import LayerglassError
from layerglass.base.files import LOCK_NAME, locked, write_atomically

COUNTING = """
import sys
from pathlib import Path
from layerglass.base.files import locked, write_atomically
path = Path(sys.argv[1])
for _ in range(100):
    with locked(path):
        write_atomically(path, b"%d" % (int(path.read_bytes()) + 1))
"""
KILLED = """
import os, sys
from pathlib import Path
from layerglass.base.files import write_atomically
Path.replace = lambda *_: os._exit(9)
write_atomically(Path(sys.argv[1]), b"new")
"""


def test_processes_and_threads_with_other_homes_lose_no_update(tmp_path):
    (path := tmp_path / "count").write_text("0")
    command = [sys.executable, "-c", COUNTING, str(path)]
    others = [subprocess.Popen(command, env={"HOME": str(tmp_path / name)}) for name in "ab"]

    def count(_):
        with locked(path):
            write_atomically(path, b"%d" % (int(path.read_bytes()) + 1))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, range(100)))
    assert [other.wait(60) for other in others] == [0, 0]
    assert path.read_text() == "300"
    assert (tmp_path / LOCK_NAME).stat().st_mode & 0o666 == 0o666


def test_a_lock_that_is_never_released_refuses_the_save(tmp_path):
    with locked(tmp_path / "a"), pytest.raises(LayerglassError, match="still saving"), locked(tmp_path / "a", 0.1):
        pass


def test_a_link_in_place_of_the_lock_is_not_followed(tmp_path):
    (victim := tmp_path / "victim").write_text("kept")
    (tmp_path / LOCK_NAME).symlink_to(victim)
    with pytest.raises(LayerglassError, match="cannot lock"), locked(tmp_path / "a", 0.1):
        pass
    assert victim.read_text() == "kept"


def test_the_next_save_removes_what_a_killed_writer_left_and_nothing_else(tmp_path):
    (tmp_path / "download.partial").write_text("the user's")
    with (tmp_path / f".{'0' * 16}.partial").open("wb") as live:
        fcntl.flock(live, fcntl.LOCK_EX)
        subprocess.run([sys.executable, "-c", KILLED, str(tmp_path / "a")], check=False)
        assert len(list(tmp_path.glob("*.partial"))) == 3
        write_atomically(tmp_path / "b", b"")
    assert {file.name for file in tmp_path.iterdir()} == {"b", "download.partial", f".{'0' * 16}.partial"}


def test_saves_into_one_folder_at_the_same_time_all_succeed(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: write_atomically(tmp_path / str(at), b"%d" % at), range(400)))
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {str(at): str(at) for at in range(400)}
