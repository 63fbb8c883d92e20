import csv
import io
import json

import pandas
import pytest
from click.testing import CliRunner

from layerglass import Run
from layerglass.cli import main


def runs(*arguments):
    return CliRunner().invoke(main, ["runs", *map(str, arguments)])


@pytest.fixture
def sweep(tmp_path):
    for name, rate, losses in (("a", 0.1, [3, 2, 1]), ("b", 0.01, [3, 2, 1.5]), ("deep/c", 1.0, [3, 4, float("nan")])):
        with Run(tmp_path / name, {"lr": rate, "same": 1, "model": {"note": "=1+1\x1b[2J"}}) as run:
            for step, loss in enumerate(losses):
                run.log({"loss": loss}, step)
    return tmp_path


def test_the_table_shows_what_differs_and_what_is_wrong(sweep):
    output = runs(sweep).stdout
    assert output.splitlines()[0].split() == ["Run", "Status", "Step", "lr", "loss", "Findings"]
    assert "deep/c: NaN or Inf at step 2" in output
    alone = runs(sweep / "a").stdout
    assert ("config.model.note" in alone, "\x1b" in alone) == (True, False)


def test_json(sweep):
    entry = json.loads(runs(sweep, "--json").stdout, parse_constant=pytest.fail)[2]
    assert (entry["name"], entry["status"], entry["config"]["lr"]) == ("deep/c", "finished", 1)
    assert entry["scalars"] == {"loss": {"count": 3, "last": "nan", "min": 3, "max": 4}}


@pytest.mark.parametrize(
    ("options", "names"),
    [
        (["--where", "lr<1", "--sort", "lr"], ["b", "a"]),
        (["--sort", "-loss"], ["b", "a", "deep/c"]),
        (["--where", "findings=nonfinite"], ["deep/c"]),
        (["--where", "name != deep/*", "--where", "lr=1e-2"], ["b"]),
        (["--where", "status=failed"], []),
    ],
)
def test_filtering_and_sorting(sweep, options, names):
    assert [entry["name"] for entry in json.loads(runs(sweep, "--json", *options).stdout)] == names


def test_exports(sweep):
    rows = list(csv.DictReader(io.StringIO(runs(sweep, "--csv", "--points", sweep / "all.parquet").stdout)))
    assert [(row["config.lr"], row["metric.loss"]) for row in rows] == [("0.1", "1.0"), ("0.01", "1.5"), ("1.0", "nan")]
    assert rows[0]["config.model.note"].startswith("'=")
    assert pandas.read_parquet(sweep / "all.parquet").query("run == 'b'").value.tolist() == [3, 2, 1.5]


def test_two_runs_are_compared(sweep):
    found = json.loads(runs(sweep / "a", sweep / "b", "--json").stdout)
    assert (found["parts_at"], found["lineage"]) == (2, {"config.lr": [0.1, 0.01], "metrics.loss": [1, 1.5]})
    assert "split at step 2" in runs(sweep / "a", sweep / "b").stdout
    assert "agree at every shared step" in runs(sweep / "deep/c", sweep / "deep/c").stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing"], "No such file"),
        (["empty"], "no training log"),
        (["empty/notes.txt"], "no training log"),
        (["junk"], "no whole record"),
        (["a", "deep"], "such as deep/c"),
        ([".", "--where", "lr"], "no condition"),
        ([".", "--where", "lr<low"], "not a number"),
        ([".", "--sort", "los"], "did you mean loss"),
    ],
)
def test_bad_input_is_one_line(sweep, monkeypatch, arguments, words):
    monkeypatch.chdir(sweep)
    for path in (sweep / "empty/notes.txt", sweep / "junk/events.out.tfevents.1.host"):
        path.parent.mkdir()
        path.write_text("hello\n" * 1000)
    result = runs(*arguments)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert words in result.stderr


def test_the_table_folds_earlier_attempts_and_says_so(sweep):
    with Run(sweep / "deep/c", {"lr": 0.5}) as run:
        run.log({"loss": 2.5}, 2)
    folded, whole = runs(sweep).stdout, runs(sweep, "--attempts").stdout
    assert ("+1 earlier" in folded, "--attempts" in folded, "c@1" in folded) == (True, True, False)
    assert ("2 of 2, from deep/c@1 at step 2" in whole, "deep/c@1: NaN or Inf" in whole) == (True, True)
    assert "deep/c@1" in runs(sweep, "--where", "findings=nonfinite").stdout
    assert [entry["name"] for entry in json.loads(runs(sweep, "--json").stdout)] == ["a", "b", "deep/c", "deep/c@1"]
    assert "split at step 2" in runs(sweep / "deep/c@1", sweep / "deep/c").stdout
    runs(sweep, "--points", sweep / "points.csv")
    assert len(pandas.read_csv(sweep / "points.csv").query("run == 'deep/c@1'")) == 3


def test_curves_whose_steps_repeat_are_compared_point_by_point(tmp_path):
    for name, last in (("a", 1.0), ("b", 2.0)):
        with Run(tmp_path / name) as run:
            for step, loss in ((0, 5.0), (1, 4.0), (0, 3.0), (1, last)):
                run.log({"loss": loss}, step)
    curve = json.loads(runs(tmp_path / "a", tmp_path / "b", "--json").stdout)["curves"]["loss"]
    assert curve == {"shared_steps": 4, "parts_at": 1, "values": [1, 2], "apart_at": 1}
