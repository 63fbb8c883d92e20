"""Fuzzes the parsers with atheris: python fuzz/run.py [TARGET ...] [--seconds 40]

A finding is an exception other than LayerglassError, 5 s of CPU time, or 400 MB more memory than before. The smallest
input for each is kept in build/fuzz/TARGET/findings/, and --replay runs those again.

It needs Linux and the `fuzz` extra. Mutations keep JSON and protobuf well formed, with right checksums, so inputs get
as far as the summary, the picture or the diagnosis. The targets that post to the viewer's app count a status of 500 as
a finding. ONNX's C++ library and ONNX Runtime are not fuzzed.
"""

from __future__ import annotations

import argparse
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from random import Random
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests" / folder) for folder in ("", "formats", "training")]
os.environ["LAYERGLASS_CACHE"] = ""

_SECONDS, _KILOBYTES, _ADDRESS_SPACE = 5, 400_000, 8 * 2**30
_LONGEST_INPUT = 120_000


class Hang(BaseException):
    pass


def _interrupt(*_: object) -> None:
    raise Hang


def attempt(target: Any, data: bytes, folder: Path, seconds: int = _SECONDS) -> tuple[str, str] | None:
    """The name and the traceback of the finding, if there is one."""
    from layerglass import LayerglassError

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        path = target.write(data, folder)
    except Exception:  # The mutation broke the harness's own description of the files.
        return None
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        target.use(path)
    except LayerglassError:
        pass
    except (Exception, Hang) as error:
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "layerglass/" in frame.filename]
        place = f"{Path(ours[-1].filename).stem}.{ours[-1].name.strip('<>')}" if ours else "harness"
        lines = [f"  {frame.filename.rpartition('layerglass/')[2]}:{frame.lineno}: {frame.line}" for frame in ours[-3:]]
        return f"{type(error).__name__}-{place}", "\n".join([*lines, f"  {error!a:.160}"])
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return ("memory", f"  it took {grown // 1000} MB") if grown > _KILOBYTES else None


def fuzz(name: str, home: Path, scratch: Path, seconds: int) -> None:
    import atheris

    with atheris.instrument_imports(include=["layerglass"], enable_loader_override=False):
        from targets import TARGETS

        target = TARGETS[name]

        def one_input(data: bytes) -> None:
            if finding := attempt(target, data, scratch):
                kept = home / "findings" / finding[0]
                if not kept.exists() or len(data) < kept.stat().st_size:
                    kept.write_bytes(data)

        def mutated(data: bytes, most: int, seed: int) -> bytes:
            def scramble(part: bytes) -> bytes:
                return atheris.Mutate(part, len(part) + 32)

            return target.mutate(data, Random(seed), scramble)[:most]

        # Imports and instruments with no clock, since an import that was cut short would fail every later input.
        for seed in (home / "corpus").glob("seed*"):
            attempt(target, seed.read_bytes(), scratch, seconds=0)
        options = f"-max_total_time={seconds} -max_len={_LONGEST_INPUT} -timeout=40 -rss_limit_mb=0 -len_control=0"
        arguments = [sys.argv[0], str(home / "corpus"), f"-artifact_prefix={home}/findings/", *options.split()]
        atheris.Setup(arguments, one_input, custom_mutator=mutated)
        atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*")
    parser.add_argument("--seconds", type=int, default=40)
    parser.add_argument("--replay", action="store_true")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE, _ADDRESS_SPACE))
    if given.child:
        tempfile.tempdir = str(given.child)  # The fuzzer exits without cleaning up.
        fuzz(given.targets[0], ROOT / "build/fuzz" / given.targets[0], given.child / "input", given.seconds)
    from targets import TARGETS

    found = 0
    for name in given.targets or TARGETS:
        home = ROOT / "build/fuzz" / name
        for folder in ("corpus", "findings"):
            (home / folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            if not given.replay:
                for number, seed in enumerate(TARGETS[name].seeds(Path(scratch))):
                    (home / "corpus" / f"seed{number}").write_bytes(seed)
                command = [sys.executable, __file__, name, "--child", scratch, "--seconds", str(given.seconds)]
                log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stderr
                done = [line for line in log.splitlines() if "DONE" in line]
                print(f"{name}: {done[-1] if done else log[-1500:]}", flush=True)
                found += not done
            for kept in sorted((home / "findings").iterdir()):
                if kept.name.startswith(("crash-", "timeout-")):  # It would end this process too.
                    print(f"{kept}: the fuzzer itself was stopped by it")
                elif finding := attempt(TARGETS[name], kept.read_bytes(), Path(scratch) / "input"):
                    print(f"{kept.relative_to(ROOT)}\n{finding[1]}", flush=True)
                else:
                    kept.unlink()
                found += kept.exists()
    return int(found > 0)


if __name__ == "__main__":
    sys.exit(main())
