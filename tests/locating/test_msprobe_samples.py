"""Real output of three msprobe versions, with the faults that truth.json lists."""

import json
import os
from pathlib import Path

import pytest

import layerglass

SAMPLES = Path(os.environ.get("LAYERGLASS_SHARED", Path(__file__).parents[3] / "shared")) / "samples" / "msprobe"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs other projects' files in ../shared")


def each(pattern):
    paths = sorted(SAMPLES.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=[path.name for path in paths])


@pytest.fixture(scope="module")
def truth():
    return json.loads((SAMPLES / "truth.json").read_text())


def overflow(truth, name, has_operators):
    if not has_operators:
        return truth["overflow"]["module"]
    # This version records no tensors of Tensor.half. The product before it is the nearest operator.
    return "Tensor.__mul__.2.forward" if name.startswith("26.") else truth["overflow"]["first_non_finite"]


def check(report, truth, name, has_operators, overflows_at):
    expected = [(truth["precision_fault"]["first_bad_api" if has_operators else "first_bad_module"], 0, 0)]
    expected += [(overflow(truth, name, has_operators), *overflows_at)] if overflows_at else []
    assert [(culprit.node, culprit.step, culprit.rank) for culprit in report.culprits] == expected
    assert report.recorded["renamed"] == truth["renamed"]
    assert "Module.embed_clip.Hardtanh.forward.0" in report.recorded["unmatched"]["suspect"]
    assert report.recorded["unmatched"]["golden"] == []


@each("dumps/*")
def test_a_pair_of_dumps_gives_the_planted_faults_and_no_other(path, truth):
    ranks = len(list(path.glob("debug/step1/*")))
    report = layerglass.diff(path / "bench", path / "debug", jobs=1)
    check(report, truth, path.name, path.name.endswith("mix"), (1, ranks - 1) if ranks else None)


@each("dumps/*")
def test_a_dump_matches_itself(path):
    assert [layerglass.diff(side, side, jobs=1).verdict for side in sorted(path.iterdir())] == ["match", "match"]


@each("graphs/*_[cm][oa][mn]*")
def test_a_two_sided_graph_gives_the_planted_faults_and_no_other(path, truth):
    has_operators = not path.name.endswith(("microsteps", "tensor", "ranks_steps"))
    overflows_at = {"steps": (1, 1), "overflow": (0, 0)}.get(path.name.rpartition("_")[2])
    check(layerglass.diff(path, jobs=1), truth, path.name, has_operators, overflows_at)


@each("graphs/*_single_*")
def test_a_graph_of_one_side_gives_the_overflow(path, truth):
    (culprit,) = layerglass.diff(path, jobs=1).culprits
    assert culprit.node in (truth["overflow"]["first_non_finite"], truth["overflow"]["module"])


def test_a_nan_that_arrives_by_a_collective_is_traced_to_its_rank():
    dumps = SAMPLES / "dumps" / "8.3.3_ranks_mix"
    report = layerglass.diff(dumps / "bench", dumps / "debug", step=1, rank=0)
    (route,) = report.recorded["overflow_routes"]
    assert route["through"] == "Distributed.all_reduce.0.forward"
    assert route["origin"] == {"step": 1, "rank": 1, "node": "Tensor.half.0.forward"}


@each("public/*.vis")
def test_the_viewers_own_files_open(path, cli):
    assert layerglass.open_graph(path).nodes
    assert cli("summary", path).exit_code == cli("render", path).exit_code == 0
    assert json.loads(cli("diff", path, "--json").stdout)["headline"]
