"""Every logged point stays visible, and what several starts of a script wrote to one folder stays apart."""

import contextlib
import multiprocessing
import shutil
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layerglass import LayerglassError, Run, read_run, watch
from layerglass.training import (
    CheckpointListener,
    ProfileListener,
    UIListener,
    environment,
    list_checkpoints,
    read_runs,
)


@pytest.fixture(autouse=True)
def no_git(monkeypatch):
    monkeypatch.setattr(environment, "_git", dict)


def write(folder, steps, value=1.0, config=None, tag="loss", rank=None):
    with Run(folder, config, rank=rank) as run:
        for step in steps:
            run.log({tag: value}, step)


def curves(folder, tag="loss"):
    """Of each attempt, oldest first."""
    return [log.scalar(tag)[1].tolist() if tag in log.tags() else [] for log in read_run(folder).attempts()]


def train(folder, steps, value, resume=False, listeners=()):
    model = torch.nn.Linear(1, 1)
    with watch(model, None, folder, [UIListener(), *listeners], config={"value": value}, resume=resume) as training:
        while training.steps < steps:
            model(torch.ones(1))
            training.step(value)


def test_steps_that_repeat_or_go_back_come_back_as_they_were_logged(tmp_path):
    steps = [0, 1, 2, 0, 1, 1, 5, 0]
    with Run(tmp_path) as run:
        for at, step in enumerate(steps):
            run.log({"loss": at, "note": str(at)}, step)
    (log,) = read_runs(tmp_path)
    assert (log.steps("loss").tolist(), log.scalar("loss")[1].tolist(), log.last_step()) == (steps, [*range(8)], 5)
    assert [log.entry("note", "text", position=at) for at in range(8)] == list("01234567")
    assert (log.entry("note", "text", 1), log.entry("note", "text")) == ("5", "7")


def test_another_tags_step_does_not_rewind_the_automatic_one(tmp_path):
    for epochs in (range(2), range(2, 4)):
        with Run(tmp_path) as run:
            for epoch in epochs:
                run.log({"val/loss": 1.0}, epoch)
                for _ in range(10):
                    run.log({"loss": 1.0})
    (log,) = read_runs(tmp_path)
    assert (log.steps("loss").tolist(), log.steps("val/loss").tolist()) == ([*range(1, 41)], [0, 1, 2, 3])


def test_a_rerun_shows_nothing_of_the_run_before_it(tmp_path):
    with Run(tmp_path / "a", {"lr": 0.1, "warmup": 5}) as run:
        run.describe(scheduler="Cosine", metrics={"f1": 0.9})
        run.log_image("picture", np.ones((2, 2)), 0)
        for step in range(9):
            run.log({"loss": 1.0, "val/acc": 0.9, "note": "old"}, step)
    with contextlib.suppress(KeyError), Run(tmp_path / "a", {"lr": 0.5}) as run:
        run.log({"loss": 2.0}, 0)
        raise KeyError("data")
    new, old = read_runs(tmp_path)
    assert (new.name, new.status, new.config, new.lineage["metrics"]) == ("a", "failed", {"lr": 0.5}, {"loss": 2})
    assert (new.tags("text"), new.tags("image"), "scheduler" in new.lineage, new.parent) == ([], [], False, None)
    assert (old.name, old.status, old.config, old.last_step()) == ("a@1", "finished", {"lr": 0.1, "warmup": 5}, 8)
    assert (old.entry("note", "text"), old.tags("image"), "error" in old.lineage) == ("old", ["picture"], False)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"lr": 1}, [[0, 1], [0, 1]]),
        (None, [[0, 1, 2, 3]]),
        ({"split": "test"}, [[0, 1, 2, 3]]),
        ({"lr": 2}, [[0, 1], [0, 1]]),
        ({"lr": 1, "warmup": 5}, [[0, 1], [0, 1]]),
    ],
)
def test_without_steps_a_reopened_run_goes_on_unless_it_gives_its_settings_again(tmp_path, config, expected):
    write(tmp_path, [None] * 2, config={"lr": 1})
    write(tmp_path, [None] * 2, config=config)
    assert [log.steps("loss").tolist() for log in read_runs(tmp_path)] == expected


@pytest.mark.parametrize(
    ("ending", "again", "expected"),
    [
        ("pass", [], [[0], [0]]),
        ("raise KeyboardInterrupt", [], [[0], [0]]),
        ("pass", ["--resume"], [[0, 1]]),
        ("run.close(SystemExit(143))", [], [[0, 1]]),
        ("run.flush(); os.kill(os.getpid(), 9)", [], [[0, 1]]),
    ],
)
def test_without_steps_the_same_command_starts_again_unless_it_was_preempted(tmp_path, ending, again, expected):
    code = f"import os, sys, layerglass; run = layerglass.Run(sys.argv[1]); run.log({{'loss': 1.0}}); {ending}"
    for options in ([], again):
        subprocess.run([sys.executable, "-c", code, tmp_path, *options], check=False, capture_output=True)
    assert [log.steps("loss").tolist() for log in read_runs(tmp_path)] == expected


def test_without_steps_an_evaluation_with_the_same_settings_adds_to_the_run(tmp_path):
    write(tmp_path, [None] * 2, config={"lr": 1})
    write(tmp_path, [None], config={"lr": 1}, tag="test/acc")
    assert [log.tags() for log in read_runs(tmp_path)] == [["loss", "test/acc"]]


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [(KeyboardInterrupt(), "killed", "KeyboardInterrupt"), (OSError("disk\nfull"), "failed", "OSError: disk full")],
)
def test_the_error_that_ended_a_run_is_recorded_in_its_own_words(tmp_path, error, status, text):
    Run(tmp_path).close(error)
    assert (read_run(tmp_path).status, read_run(tmp_path).lineage["error"]) == (status, text)


def test_an_attempt_that_has_freed_its_memory_reads_the_same(tmp_path):
    write(tmp_path, range(3), 1)
    write(tmp_path, range(2, 4), 2)
    log = read_run(tmp_path)
    joined = weakref.ref(log.scalar("loss")[1].base)
    assert joined() is not None
    log.free_memory()
    assert (joined(), log.scalar("loss")[1].tolist()) == (None, [1, 1, 2, 2])


def test_a_resume_that_abandons_nothing_is_no_attempt_and_keeps_the_settings_that_it_changed(tmp_path):
    write(tmp_path, range(3), 1, {"lr": 1})
    write(tmp_path, range(3, 5), 2, {"lr": 2})
    (log,) = read_runs(tmp_path)
    assert (curves(tmp_path), log.restarts, log.config) == ([[1, 1, 1, 2, 2]], [3], {"lr": 2})
    assert log.lineage["earlier_config"] == {"before step 3": {"lr": 1}}


def test_a_job_that_is_preempted_twenty_times_is_one_curve(tmp_path):
    for launch in range(21):
        with Run(tmp_path, {"lr": 1, "job": launch}) as run:
            run.log({"parameters": 7, "arguments": "--lr 1"}, 0)
            for step in range(10 * launch, 10 * launch + 13):
                run.log({"loss": launch}, step)
                if step % 2:
                    run.log({"val/loss": launch}, step // 2)
                    run.log({"by_tokens": launch}, 4096 * step)
    log = read_run(tmp_path)
    assert (log.steps("loss").tolist(), log.restarts) == ([*range(213)], [*range(10, 201, 10)])
    assert log.scalar("loss")[1].tolist() == [min(step // 10, 20) for step in range(213)]
    assert log.steps("val/loss").tolist() == [*range(106)]
    assert log.steps("by_tokens").tolist() == [4096 * step for step in range(1, 213, 2)]
    assert (log.attempt, log.parent.attempt, log.branched_at, len(log.steps("parameters"))) == (21, 20, 200, 1)


def test_tags_on_other_counters_do_not_hide_where_a_resume_starts(tmp_path):
    for steps in (range(10), range(8, 12)):
        with Run(tmp_path) as run:
            for step in steps:
                run.log({"batch_loss": 1.0}, step % 4)
                run.log({"by_tokens": 1.0}, 1000 * step)
                run.log({"reward": 1.0}, step)
    log = read_run(tmp_path)
    assert (log.branched_at, log.steps("reward").tolist()) == (8, [*range(12)])


def test_a_job_that_is_killed_again_before_its_first_step_still_shows_its_curve(tmp_path):
    code = "import os, sys, layerglass; run = layerglass.Run(sys.argv[1]); {}; run.flush(); os.kill(os.getpid(), 9)"
    for work in ("run.log({'loss': 1.0}, 0)", "pass"):
        subprocess.run([sys.executable, "-c", code.format(work), tmp_path], check=False)
    assert (curves(tmp_path), read_run(tmp_path).status) == ([[1]], "killed")


def test_a_resume_goes_on_from_the_long_run_past_a_crash_and_a_short_trial(tmp_path):
    write(tmp_path, range(20), 1)
    first = read_run(tmp_path).attempt_id
    Run(tmp_path).close(KeyError("typo"))
    assert [(log.status, log.tags()) for log in read_runs(tmp_path)] == [("failed", []), ("finished", ["loss"])]
    write(tmp_path, range(2), 2)
    write(tmp_path, range(20, 22), 3)
    assert (curves(tmp_path), read_run(tmp_path).attempt_id) == ([[], [2, 2], [1] * 20 + [3, 3]], first)


@pytest.mark.parametrize("steps", [range(3), [None] * 3])
def test_a_second_live_writer_is_an_attempt_of_its_own(tmp_path, steps):
    with Run(tmp_path) as first:
        for step in steps:
            first.log({"loss": 1}, step)
        first.flush()
        write(tmp_path, steps, 2)
        first.log({"loss": 1})
        assert [log.status for log in read_run(tmp_path).attempts()] == ["running", "finished"]
    assert curves(tmp_path) == [[1] * 4, [2] * 3]


@pytest.mark.parametrize(("tag", "step"), [("test/acc", 0), ("test/acc", 5), ("val/loss", 9)])
def test_an_evaluation_after_training_adds_to_the_run(tmp_path, tag, step):
    with contextlib.suppress(MemoryError), Run(tmp_path) as run:
        for at in range(10):
            run.log({"loss": 1.0, "val/loss": 1.0}, at)
        raise MemoryError
    write(tmp_path, [step], 5, tag=tag)
    (log,) = read_runs(tmp_path)
    assert (len(log.steps("loss")), log.entry(tag, "scalar"), log.status) == (10, 5, "failed")


def test_a_restart_leaves_its_abandoned_steps_and_their_nan_to_an_earlier_attempt(tmp_path):
    with Run(tmp_path, {"lr": 1}) as run:
        for value in (3, 2, np.nan):
            run.log({"loss": value})
        run.restart(2)
        run.describe(config={"lr": 0.1})
        run.log({"loss": 1})
        run.restart(3)
        run.log({"loss": 0.5})
    new, old = read_runs(tmp_path)
    assert (new.scalar("loss")[1].tolist(), new.config, new.findings()) == ([3, 2, 1, 0.5], {"lr": 0.1}, [])
    assert (old.config, [found.kind for found in old.findings()]) == ({"lr": 1}, ["nonfinite"])


def test_ranks_stay_with_their_own_launch_when_their_number_changes(tmp_path):
    for value, ranks in ((1, [0]), (2, [2, 1, 0]), (3, [0, 1])):
        runs = [Run(tmp_path, rank=rank) for rank in ranks]
        for run in runs:
            run.log({"loss": value}, 0)
        for run in runs:
            run.close()
    found = [[log.entry("loss", "scalar", rank=rank) for rank in log.ranks] for log in read_run(tmp_path).attempts()]
    assert found == [[1], [2, 2, 2], [3, 3]]


def test_a_forked_worker_logs_to_its_parents_attempt(tmp_path):
    for value in (1, 2):
        with Run(tmp_path) as run:
            run.log({"loss": value}, 0)
            worker = multiprocessing.get_context("fork").Process(target=run.log, args=({"worker": value}, 0))
            worker.start()
            worker.join()
    assert curves(tmp_path, "worker") == [[1], [2]]


def test_a_resume_branches_from_the_attempt_that_saved_its_checkpoint(tmp_path):
    train(tmp_path, 6, 1, listeners=[CheckpointListener(every_steps=2)])
    second, fourth, _ = list_checkpoints(tmp_path)
    train(tmp_path, 8, 2, second, [CheckpointListener(every_steps=4)])
    train(tmp_path, 5, 3, fourth, [CheckpointListener(every_steps=5)])
    assert curves(tmp_path) == [[1] * 6, [1] * 2 + [2] * 6, [1] * 4 + [3]]
    saved = [[found["number"] for found in log.lineage["checkpoints"]] for log in read_run(tmp_path).attempts()]
    assert saved == [[1, 2, 3], [1, 4, 5], [1, 2, 6]]


def test_a_checkpoint_from_another_folder_inherits_no_curve(tmp_path):
    train(tmp_path / "here", 6, 1)
    train(tmp_path / "there", 2, 2, listeners=[CheckpointListener(every_steps=2)])
    train(tmp_path / "here", 3, 3, tmp_path / "there")
    assert curves(tmp_path / "here") == [[1] * 6, [3]]


def test_each_attempt_keeps_its_own_profile(tmp_path):
    listeners = [ProfileListener(after=1, steps=1) for _ in range(2)]
    for listener in listeners:
        train(tmp_path / "run", 3, 1, listeners=[listener])
    train(tmp_path / "run", 3, 1)
    *profiled, last = read_run(shutil.copytree(tmp_path / "run", tmp_path / "copy")).attempts()
    assert [log.profile().seconds for log in profiled] == [listener.profile.seconds for listener in listeners]
    assert (last.profile(), last.profile_steps()) == (None, [])


def test_an_open_log_follows_the_latest_and_an_attempt_stays_itself(tmp_path):
    write(tmp_path / "a", range(2), 1)
    log = read_run(tmp_path / "a")
    (first,) = log.attempts()
    before = first.attempt_id, first.signature
    write(tmp_path / "a", range(2), 2)
    assert (log.refresh(), log.refresh()) == (True, False)
    assert [(each.name, each.entry("loss", "scalar")) for each in (first, log)] == [("a@1", 1), ("a", 2)]
    assert (first.attempt_id, first.signature) == before
    assert read_run(tmp_path / "a@1").attempt_id == read_run(tmp_path / "a", attempt=1).attempt_id == before[0]
    with pytest.raises(LayerglassError, match="no attempt 3; give a number from 1 to 2"):
        read_run(tmp_path / "a@3")


ACTIONS = st.tuples(st.sampled_from(["loss", "loss", "loss", "val", "restart", "open", "close"]), st.integers(0, 6))


@settings(max_examples=60, deadline=None)
@given(st.lists(ACTIONS, max_size=25))
def test_whatever_writers_do_no_point_is_lost_and_a_refresh_agrees_with_a_fresh_read(tmp_path_factory, actions):
    def shown(log):
        attempts = log.attempts()
        return [(each.status, {tag: each.scalar(tag)[1].tolist() for tag in each.tags()}) for each in attempts]

    folder = tmp_path_factory.mktemp("run")
    runs, logged = [Run(folder)], set()
    followed = read_run(folder)
    for at, (action, step) in enumerate(actions):
        if action == "open" or not runs:
            runs.append(Run(folder, rank=int(step == 6)))
        run = runs[at % len(runs)]
        if action == "restart":
            run.restart(step)
        elif action == "close":
            runs.remove(run)
            run.close()
        elif action != "open":
            run.log({action: at}, None if step == 6 else step)
            logged.add(at)
        run.flush()
        followed.refresh()
        shown(followed)
    for run in runs:
        run.close()
    followed.refresh()
    assert shown(followed) == shown(read_run(folder))
    assert {value for log in followed.attempts() for value in log.to_arrow()["value"].to_pylist()} == logged


def test_a_restart_follows_its_own_start_when_the_clock_goes_back(tmp_path, monkeypatch):
    ahead = time.time_ns() + 10**12
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: ahead)
        run = Run(tmp_path)
        run.log({"loss": 1}, 0)
        run.flush()
    with run:
        run.log({"loss": 2}, 1)
        run.restart(1)
        run.log({"loss": 3}, 1)
    assert curves(tmp_path) == [[1, 2], [1, 3]]
