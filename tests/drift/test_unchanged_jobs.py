"""A capture never changes or stops the job."""

import pytest

SCRIPT = "train.py"
JOBS = [
    "dropout=0.2,checkpoint,clip=0.1,scaler=1024,op",
    "ranks=2,layout=fsdp",
    "ranks=2,layout=fsdp,op",
    "fake-quantized",
    "fake-quantized,op",
    "compile,op",
    "compile=in-place",
    "compile=function",
    "disk=100000",
]
RUNS = [f"{job},{way}" for job in JOBS for way in ("unrecorded", "keep-going")] + ["start=1,steps=2"]


def printed(runs, name, *starts):
    return [line for line in (runs / f"{name}.0.log").read_text().splitlines() if line.startswith(starts)]


@pytest.mark.parametrize("job", JOBS)
def test_the_losses_stay_bit_for_bit_and_compiled_code_stays_compiled(runs, job):
    expected = printed(runs, f"{job},unrecorded", "step", "runs compiled")
    assert len(expected) == (12 if "compile" in job else 6)
    assert printed(runs, f"{job},keep-going", "step", "runs compiled") == expected
    updates = list((runs / f"{job},keep-going").glob("rank0/step*.training.*"))
    assert len(updates) == (0 if "disk" in job else 4)


@pytest.mark.parametrize(
    ("job", "words"),
    [("disk=100000", "the capture ends here"), ("compile,op", "--eager"), ("compile=function", "--eager")],
)
def test_what_is_not_recorded_is_said(runs, job, words):
    assert words in (runs / f"{job},keep-going.0.log").read_text()


def test_the_job_stops_once_it_has_logged_the_last_step(runs):
    assert [line.split()[1] for line in printed(runs, "start=1,steps=2", "step")] == ["0", "1", "2"]
    assert sorted(file.name for file in (runs / "start=1,steps=2").glob("rank0/*.jsonl")) == [
        "step1.jsonl",
        "step2.jsonl",
    ]
