import pytest
from verdicts import all_names, assert_named, compared

SCRIPT = "train_with.py"
FRAMEWORKS = ["with=accelerate", "with=lightning", "with=transformers.trainer"]
PORTS = [("", framework) for framework in FRAMEWORKS[:2]]
RUNS = all_names(PORTS, [(one, change) for one in FRAMEWORKS for change in ("ranks=2,pieces=2", "momentum=0.5")])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_ranks_are_no_fault_and_another_momentum_is(runs, framework):
    assert compared(runs, framework, "ranks=2,pieces=2").verdict == "match"
    assert_named(compared(runs, framework, "momentum=0.5"), "optimizer", "momentum", "momentum 0.5")


@pytest.mark.parametrize(("golden", "change"), PORTS)
def test_a_plain_loop_matches_its_port(runs, golden, change):
    assert compared(runs, golden, change).verdict == "match"
