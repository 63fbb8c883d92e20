import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from layerglass import LayerglassError, read_run, watch
from layerglass.training import CheckpointListener, UIListener, list_checkpoints


def train(folder, until, resume=True, rate=1.0, savers=None, **keeping):
    """Each step adds `rate` to the weight, which so tells its branch. Returns the step and weight at the start."""
    weights = {"w": np.zeros(64)}
    savers = [CheckpointListener(every_steps=10, **keeping)] if savers is None else savers
    with watch(weights, None, folder, [UIListener(), *savers], resume=resume) as training:
        start = training.steps, weights["w"][0]
        while training.steps < until:
            weights["w"] = weights["w"] + rate
            training.step(1 / (training.steps + 1))
    return start


def saved(folder):
    return [(each.step, each.state()["model"]["w"][0]) for each in list_checkpoints(folder)]


def numbers_by_attempt(folder):
    return [[each["number"] for each in log.lineage["checkpoints"]] for log in read_run(folder).attempts()]


def without_branches(folder):
    """As checkpoints were stored before they had checksums and a record of their branches."""
    (folder / "checkpoints" / "branches.json").unlink(missing_ok=True)
    for each in list_checkpoints(folder):
        with safetensors.safe_open(each.path, "numpy") as file:
            header = {name: text for name, text in file.metadata().items() if not name.startswith("checksum")}
        safetensors.numpy.save_file(safetensors.numpy.load_file(each.path), each.path, header)


def cut(path):
    os.truncate(path, path.stat().st_size - 8)


def change_a_weight(path):
    content = path.read_bytes()
    weights = safetensors.numpy.load(content)["model.w"].tobytes()
    path.write_bytes(content.replace(weights, weights[:-1] + b"\x01"))


def change_the_step(path):
    path.write_bytes(path.read_bytes().replace(b'\\"step\\": ', b'\\"step\\":9'))


DAMAGES = [cut, change_a_weight, change_the_step, lambda path: path.write_bytes(b"")]
STORES = [lambda folder: None, without_branches]


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(("until", "start"), [(20, (50, 50)), (25, (20, 20)), (35, (30, 40))])
def test_resume_follows_the_branch_that_was_trained_last(tmp_path, until, start, store):
    train(tmp_path / "run", 50)
    train(tmp_path / "run", until, list_checkpoints(tmp_path / "run")[1], rate=2)
    store(tmp_path / "run")
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert train(tmp_path / "other", 0, moved) == train(moved, 60) == start
    assert read_run(moved).steps("loss").tolist() == list(range(1, 61))
    assert train(moved, 60) == (60, start[1] + 60 - start[0])


@pytest.mark.parametrize("store", STORES)
def test_a_rerun_that_saved_nothing_starts_again_and_deletes_nothing(tmp_path, caplog, store):
    train(tmp_path, 30)
    train(tmp_path, 5, resume=False, savers=[])
    store(tmp_path)
    assert train(tmp_path, 20, rate=2, keep_last=1, delete_existing=True) == (0, 0)
    assert "saved no checkpoint" in caplog.text
    assert saved(tmp_path) == [(10, 10), (20, 20), (30, 30), (20, 40)]


@pytest.mark.parametrize("store", STORES)
def test_a_rerun_is_an_attempt_with_checkpoints_of_its_own_and_deletes_none(tmp_path, store):
    train(tmp_path / "run", 30, resume=False)
    store(tmp_path / "run")
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert train(moved, 20, resume=False, rate=2, keep_last=1) == (0, 0)
    assert saved(moved) == [(10, 10), (20, 20), (30, 30), (20, 40)]
    assert numbers_by_attempt(moved) == [[1, 2, 3], [5]]
    assert train(moved, 20) == (20, 40)


def test_a_folder_of_checkpoints_serves_reruns_but_not_a_second_run(tmp_path):
    def start(name):
        return train(tmp_path / name, 10, resume=False, savers=[CheckpointListener(tmp_path / "saved", every_steps=10)])

    assert start("a") == start("a") == (0, 0)
    with pytest.raises(LayerglassError, match="checkpoints of another run"):
        start("b")
    assert (len(saved(tmp_path / "saved")), (tmp_path / "b").exists()) == (2, False)


def test_a_second_process_cannot_save_into_a_folder_until_the_first_has_ended(tmp_path):
    code = (
        "import sys, layerglass; from layerglass.training import CheckpointListener as C;"
        "t = layerglass.watch({}, None, sys.argv[1], [C(every_steps=1)]); t.step(1.0); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        for resume in (False, True):
            with pytest.raises(LayerglassError, match="another process saves there"):
                train(tmp_path, 10, resume)
        assert (read_run(tmp_path).attempt_count, read_run(tmp_path).status) == (1, "running")
        job.kill()
    assert train(tmp_path, 10, resume=False) == (0, 0)


def test_a_run_that_logs_no_points_is_continued_and_rolled_back_like_any_other(tmp_path):
    def run_until(step, resume):
        with watch({}, None, tmp_path, [CheckpointListener(every_steps=10)], resume=resume) as training:
            while training.steps < step:
                training.step()

    run_until(20, True)
    run_until(30, True)
    assert (numbers_by_attempt(tmp_path), read_run(tmp_path).restarts) == ([[1, 2, 3]], [21])
    run_until(20, list_checkpoints(tmp_path)[0])
    log = read_run(tmp_path)
    assert (numbers_by_attempt(tmp_path), log.parent.attempt, log.branched_at) == ([[1, 2, 3], [1, 4]], 1, 11)


def test_retention_leaves_an_abandoned_branch_alone_and_it_can_be_taken_up_again(tmp_path):
    train(tmp_path, 40)
    first = list_checkpoints(tmp_path)
    saver = CheckpointListener(every_steps=10, keep_last=1, keep_best=1, metric="loss", mode="max")
    train(tmp_path, 50, first[1], rate=2, savers=[saver])
    assert saved(tmp_path) == [(10, 10), (30, 30), (40, 40), (50, 80)]
    train(tmp_path, 45, first[3])
    assert (saver.last().step, saver.load("last", {}).step) == (40, 40)
    assert train(tmp_path, 50, keep_last=1) == (40, 40)
    assert saved(tmp_path) == [(50, 80), (50, 50)]


@pytest.mark.parametrize("store", STORES)
def test_a_run_that_came_from_another_goes_back_to_it_until_it_has_saved(tmp_path, store):
    train(tmp_path / "base", 20)
    train(tmp_path / "tuned", 25, tmp_path / "base")
    store(tmp_path / "tuned")
    assert train(tmp_path / "tuned", 25) == (20, 20)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(LayerglassError, match=r"checkpoint-000002\.safetensors: missing"):
        train(tmp_path / "tuned", 25)


def test_a_rerun_without_the_listener_is_known_in_a_folder_of_ones_own_too(tmp_path):
    def savers():
        return [CheckpointListener(tmp_path / "elsewhere", every_steps=10)]

    train(tmp_path / "run", 30, savers=savers())
    assert train(tmp_path / "run", 30, savers=[]) == (30, 30)
    train(tmp_path / "run", 5, resume=False, savers=[])
    assert train(tmp_path / "run", 0, savers=savers()) == (0, 0)


def test_two_folders_of_checkpoints_are_rolled_back_together(tmp_path):
    def savers():
        return [CheckpointListener(every_steps=10), CheckpointListener(tmp_path / "rare", every_steps=15)]

    train(tmp_path / "run", 45, savers=savers())
    train(tmp_path / "run", 22, second := list_checkpoints(tmp_path / "run")[1], savers=savers())
    assert train(tmp_path / "run", 0, savers=savers()) == (20, 20)
    cut(second.path)
    assert train(tmp_path / "run", 0, savers=savers()) == (15, 15)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_an_earlier_one_of_its_branch(tmp_path, caplog, damage):
    train(tmp_path, 40)
    train(tmp_path, 30, list_checkpoints(tmp_path)[1], rate=2)
    damage(path := list_checkpoints(tmp_path)[-1].path)
    before = path.read_bytes()
    assert train(tmp_path, 30, rate=3) == (20, 20)
    assert path.name in caplog.text
    assert "checkpoint-000002.safetensors of step 20 is used instead" in caplog.text
    assert (train(tmp_path, 30), path.read_bytes()) == ((30, 50), before)


@pytest.mark.parametrize("damage", DAMAGES)
def test_with_no_sound_checkpoint_resume_refuses_and_writes_nothing(tmp_path, damage):
    train(tmp_path, 30, keep_last=1)
    damage(path := list_checkpoints(tmp_path)[-1].path)
    files = sorted(tmp_path.rglob("*"))
    for resume in (True, tmp_path, path):
        with pytest.raises(LayerglassError, match=path.name):
            train(tmp_path, 40, resume)
    assert sorted(tmp_path.rglob("*")) == files
    path.rename(tmp_path / "damaged")
    assert train(tmp_path, 5) == (0, 0)


def test_a_run_whose_checkpoints_were_all_deleted_starts_again(tmp_path):
    train(tmp_path, 20), train(tmp_path, 30)
    shutil.rmtree(tmp_path / "checkpoints")
    assert (train(tmp_path, 10), train(tmp_path, 10)) == ((0, 0), (10, 10))


def test_a_damaged_record_of_the_branches_is_refused(tmp_path):
    train(tmp_path, 30)
    train(tmp_path, 15, list_checkpoints(tmp_path)[0])
    cut(tmp_path / "checkpoints" / "branches.json")
    with pytest.raises(LayerglassError, match=r"branches\.json"):
        train(tmp_path, 30)


def test_each_branch_keeps_its_own_random_state_for_another_rank(tmp_path, monkeypatch):
    def opened(rank, resume):
        monkeypatch.setenv("RANK", str(rank))
        return watch({}, None, tmp_path, [CheckpointListener(every_steps=1)], resume=resume)

    def both(resume, seed):
        with opened(0, resume) as first, opened(1, resume) as second:
            np.random.seed(seed)
            for _ in range(2):
                first.step(1.0), second.step(1.0)

    both(False, 1)
    both(list_checkpoints(tmp_path)[0], 2)
    with opened(1, list_checkpoints(tmp_path)[1]):
        assert np.random.rand() == np.random.RandomState(1).rand()
    cut(next(tmp_path.glob("checkpoints/checkpoint-step-3-*")))
    with opened(0, True) as training:
        assert training.steps == 2
