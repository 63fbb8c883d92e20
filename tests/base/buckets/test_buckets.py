import json
import subprocess
import sys
import time
import traceback

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from s3_server import KEY, SECRET
from torch.utils.tensorboard import SummaryWriter

import layerglass
from layerglass import LayerglassError
from layerglass.base.buckets.service import BucketError, Service
from layerglass.cli import main
from layerglass.training import CheckpointListener, UIListener, environment, list_checkpoints, read_runs
from layerglass.training.storage import locate

pytestmark = pytest.mark.slow


def runs(*words):
    return CliRunner().invoke(main, ["runs", *map(str, words)], catch_exceptions=False)


def train(folder, steps, resume=False):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 300), torch.nn.ReLU(), torch.nn.Linear(300, 300))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    listeners = [UIListener(), CheckpointListener(every_steps=2)]
    with layerglass.watch(model, optimizer, folder, listeners, config={"lr": 0.1}, resume=resume) as training:
        while training.steps < steps:
            optimizer.zero_grad()
            (loss := model(torch.randn(8, 4)).square().mean()).backward()
            optimizer.step()
            training.step(loss)
    return model


def log_noise(run, steps):
    for step, value in zip(steps, np.random.default_rng(steps[0]).random(len(steps)).tolist(), strict=True):
        run.log({"loss": value}, step)
    run.flush()


@pytest.mark.parametrize("scheme", ["s3", "obs", "S3"])
def test_a_bucket_lists_as_the_same_folder_on_a_disk_does(server, tmp_path, scheme):
    train(tmp_path / "ours/lr=0.1 é+%20#", 4)
    with SummaryWriter(tmp_path / "theirs") as writer:
        writer.add_scalar("loss", 1.5, 3)
        writer.add_hparams({"depth": 2}, {"accuracy": 0.5})
    url = server.upload(tmp_path, scheme).replace("s3", scheme, 1)
    server.files.call_s3("put_object", Bucket="runs", Key=f"{scheme}/marked/", Body=b"")
    remote, local = (json.loads(runs(folder, "--json").stdout) for folder in (f"{url}/", tmp_path))
    for entry in remote + local:
        del entry["updated"]
        for checkpoint in entry["lineage"].get("checkpoints", ()):
            checkpoint["path"] = checkpoint["path"].partition("/ours/")[2]
    assert remote == local
    assert [entry["name"] for entry in remote] == ["ours/lr=0.1 é+%20#", "theirs"]
    assert "agree at every shared step" in runs(f"{url}/theirs", tmp_path / "theirs").stdout


def test_entries_and_single_files_are_read_by_range(server, tmp_path, fetched):
    with layerglass.Run(tmp_path) as run:
        run.log_tensor("noise", noise := np.random.default_rng(0).random(10_000), 0)
        log_noise(run, range(100_000))
    url = server.upload(tmp_path, "entries")
    (file,) = tmp_path.iterdir()
    server.files.pipe(f"runs/entries/{file.name}.old", b"sorts next")
    log = layerglass.read_run(f"{url}/{file.name}")
    fetched.clear()
    np.testing.assert_array_equal(log.entry("noise", "tensor"), noise)
    assert sum(fetched) < file.stat().st_size / 3


def test_only_what_is_new_is_fetched(server, tmp_path, fetched):
    with layerglass.Run(tmp_path) as run:
        log_noise(run, range(100_000))
        log = layerglass.read_run(url := server.upload(tmp_path, "growing"))
        assert sum(fetched) == next(tmp_path.iterdir()).stat().st_size > 500_000
        fetched.clear()
        assert (log.refresh(), log.status, fetched) == (False, "running", [])
        log_noise(run, range(100_000, 100_010))
    server.upload(tmp_path, "growing")
    assert (log.refresh(), log.status, log.last_step()) == (True, "finished", 100_009)
    assert sum(fetched) < 8_000
    fetched.clear()
    assert len(layerglass.read_run(url).scalar("loss")[0]) == 100_010  # As another process would, from the cache.
    assert sum(fetched) < 8_000


def test_a_live_run_whose_copy_is_old_is_not_called_killed(server, tmp_path, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(environment, "_machine", lambda: "a node of the cluster")
        run = layerglass.Run(tmp_path)
    with run:
        log_noise(run, range(5))
        log = layerglass.read_run(server.upload(tmp_path, "stale"))
        assert log.status == "running"
        with monkeypatch.context() as later:
            later.setattr(time, "time", lambda now=time.time(): now + 600)  # noqa: B008
            assert log.status == "unknown"
    server.upload(tmp_path, "stale")
    assert (log.refresh(), log.status) == (True, "finished")


def test_an_earlier_attempt_in_a_bucket_is_opened_by_its_name(server, tmp_path):
    for rate in (1, 2):
        with layerglass.Run(tmp_path, {"lr": rate}) as run:
            log_noise(run, range(5))
    url = server.upload(tmp_path, "twice")
    assert [layerglass.read_run(name).config for name in (url, f"{url}@1")] == [{"lr": 2}, {"lr": 1}]


def test_more_runs_than_a_listing_holds_are_all_found(server, tmp_path, fetched):
    with layerglass.Run(tmp_path) as run:
        run.log({"loss": 1.0})
    (file,) = tmp_path.iterdir()
    server.files.pipe({f"runs/many/run{number}/{file.name}": file.read_bytes() for number in range(1_100)})
    found = read_runs("s3://runs/many")
    assert [run.name for run in found] == [f"run{number}" for number in range(1_100)]
    assert {run.last_step() for run in found} == {0}
    assert len(fetched) == 1_100
    assert len(read_runs("s3://runs/many/run1")) == 1


def test_a_server_that_gives_no_continuation_token_is_listed_to_the_end(server, monkeypatch):
    server.files.pipe({f"runs/paged/{number}": b"x" for number in range(5)})
    service = Service("s3", "runs")
    call = service._filesystem.call_s3

    def as_obs(method, **asked):
        return call(method, **asked | {"MaxKeys": 2}) | {"NextContinuationToken": None}

    monkeypatch.setattr(service._filesystem, "call_s3", as_obs)
    assert list(service.objects("paged/")) == [f"paged/{number}" for number in range(5)]


def test_checkpoints_are_listed_by_their_headers_and_resumed_from(server, tmp_path, fetched):
    train(tmp_path / "first", 4)
    url = server.upload(tmp_path / "first", "saved")
    assert [checkpoint.step for checkpoint in list_checkpoints(url)] == [2, 4]
    assert sum(fetched) < 50_000 < list_checkpoints(tmp_path / "first")[0].path.stat().st_size / 10
    resumed, straight = train(tmp_path / "second", 6, resume=url), train(tmp_path / "straight", 6)
    assert all(map(torch.equal, resumed.parameters(), straight.parameters()))
    assert layerglass.read_run(tmp_path / "second").lineage["resumed_from"]["checkpoint"].startswith(url)


def test_a_run_is_followed_across_a_restart_of_the_server(server, tmp_path):
    with layerglass.Run(tmp_path) as run:
        log_noise(run, range(10))
        log = layerglass.read_run(server.upload(tmp_path, "restart"))
        server.stop()
        try:
            with pytest.raises(LayerglassError, match=r"s3://runs: 127\.0\.0\.1:\d+ does not answer"):
                log.refresh()
            assert log.to_dict()["scalars"]["loss"]["count"] == 10
        finally:
            server.start()
        log_noise(run, range(10, 20))
    server.upload(tmp_path, "restart")
    assert log.refresh()
    np.testing.assert_array_equal(log.scalar("loss"), layerglass.read_run(tmp_path).scalar("loss"))


def test_an_outage_between_two_files_loses_nothing(server, tmp_path, monkeypatch):
    with layerglass.Run(tmp_path, rank=0) as first, layerglass.Run(tmp_path, rank=1) as second:
        for run in (first, second):
            log_noise(run, range(5))
        log = layerglass.read_run(server.upload(tmp_path, "halfway"))
        assert log.last_step(0) == 4
        for run in (first, second):
            log_noise(run, range(5, 10))
    server.upload(tmp_path, "halfway")
    read = Service.read

    def failing(service, key, *span):
        if "rank1" in key:
            raise BucketError("out")
        return read(service, key, *span)

    with monkeypatch.context() as patch, pytest.raises(BucketError):
        patch.setattr(Service, "read", failing)
        log.refresh()
    assert log.last_step(1) == 4
    assert log.refresh()
    assert (log.last_step(0), log.last_step(1), log.problems) == (9, 9, [])


@pytest.mark.parametrize(
    ("url", "settings", "cause"),
    [
        ("s3://runs", {"AWS_SECRET_ACCESS_KEY": "hush-hush"}, "refuses the secret key; check AWS_ACCESS_KEY_ID"),
        ("s3://runs", {"AWS_ACCESS_KEY_ID": "hush-hush"}, "does not know the access key"),
        ("s3://runs", {"AWS_ACCESS_KEY_ID": "hush-hush\r"}, "AWS_ACCESS_KEY_ID holds a line end"),
        ("s3://runs", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no whole credentials"),
        ("s3://runs", {"AWS_PROFILE": "absent"}, "profile is missing"),
        ("obs://runs", {"OBS_ACCESS_KEY_ID": KEY, "OBS_SECRET_ACCESS_KEY": "hush-hush"}, "check OBS_ACCESS_KEY_ID"),
        ("s3://absent/sweep", {}, "has no such bucket"),
        ("s3://runs/absent", {}, "s3://runs/absent: No object lies there"),
        ("s3://me:hush-hush@runs/a", {}, "s3://BUCKET/FOLDER"),
        ("s3://me:hush/hush@runs/a", {}, "s3://BUCKET/FOLDER"),
        ("s3://runs/a?X-Amz-Signature=hush", {}, "takes no query"),
        ("s3://", {}, "s3://BUCKET/FOLDER"),
        ("gs://me:hush@runs", {}, "gs:// cannot be read"),
    ],
)
def test_a_mistake_gets_one_clear_line_with_no_secret(server, monkeypatch, url, settings, cause):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    result = runs(url)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr
    with pytest.raises(LayerglassError) as raised:
        layerglass.read_run(url)
    told = result.stderr + "".join(traceback.format_exception(raised.value))
    assert not any(secret in told for secret in ("hush", KEY, SECRET))


def test_the_viewer_refuses_a_path_with_a_key_before_it_starts(server):
    with pytest.raises(LayerglassError, match="s3://BUCKET/FOLDER"):
        layerglass.view("s3://me:hush@runs/a", browser=False)


def test_the_endpoint_may_be_given_as_tensorflow_takes_it(server, monkeypatch):
    monkeypatch.setattr(Service, "objects", lambda *_: pytest.fail("nothing is to be asked"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with pytest.raises(LayerglassError, match="set OBS_ENDPOINT"):
        locate("obs://runs")
    monkeypatch.setenv("S3_ENDPOINT", server.endpoint.replace("http://", "me:hush@"))
    with pytest.raises(LayerglassError, match="with no key in it"):
        locate("s3://runs")
    monkeypatch.setenv("S3_ENDPOINT", server.endpoint.removeprefix("http://"))
    monkeypatch.setenv("S3_USE_HTTPS", "0")
    assert locate("s3://runs").bucket.service._filesystem.endpoint_url == server.endpoint


def test_obs_is_addressed_by_the_buckets_own_host_name(server, monkeypatch):
    """Signing a link shows where a request would go, and sends nothing."""
    monkeypatch.setenv("OBS_ENDPOINT", "obs.cn-north-4.example.invalid")
    link = locate("obs://runs").bucket.service._filesystem.url("runs/a")
    assert link.startswith("https://runs.obs.cn-north-4.example.invalid/a?")


def test_without_the_extra_the_message_names_it(server):
    code = "import sys; sys.modules['s3fs'] = None; from layerglass.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "runs", "s3://runs"], capture_output=True, text=True)
    assert (done.returncode, "layerglass[buckets]" in done.stderr) == (2, True)
