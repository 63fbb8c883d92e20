import contextlib
import sys
import time

import pytest
import worker_tasks as tasks

from layerglass.base.processes import ChildError, CrashError, Worker, call_once, last_error_line, run_python


@pytest.fixture
def worker():
    with contextlib.closing(Worker()) as made:
        yield made


def test_what_a_function_prints_does_not_spoil_its_reply(worker):
    assert [worker.call(tasks.echo, value) for value in (b"x" * 10**6, {"a": 1})] == [b"x" * 10**6, {"a": 1}]


@pytest.mark.parametrize(("function", "cause"), [(tasks.crash, "crashed"), (tasks.hang, "did not finish in 2 s")])
def test_a_crash_or_a_hang_costs_one_call(worker, function, cause):
    with pytest.raises(CrashError, match=cause):
        worker.call(function, timeout=2)
    assert worker.call(tasks.echo, 1) == 1


def test_the_callers_own_work_does_not_count_against_the_timeout(worker):
    large = b"x" * 200_000  # The child cannot finish this reply before it is read.
    assert worker.call(tasks.echo, large, timeout=1, meanwhile=lambda: time.sleep(1.5)) == large


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_parser_cannot_take_all_memory():
    with pytest.raises(ChildError, match="ran out of memory"):
        call_once(tasks.allocate_far_more_than, b"small")


def test_nothing_is_imported_from_the_current_folder(worker, tmp_path, monkeypatch):
    (tmp_path / "stray.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    with pytest.raises(ChildError, match="No module named 'stray'"):
        worker.call(tasks.find, "stray")
    assert "No module named 'stray'" in last_error_line(run_python("import stray", folder=str(tmp_path)))
