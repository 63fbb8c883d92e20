"""Runs the tests that use PyTorch on its oldest supported release, on one in between, and on the newest.

    python tools/check_releases.py FOLDER [--release VERSION]... [PYTEST ARGUMENT]...

FOLDER gets an environment for each release, and can be used again. The older releases are conda-forge's builds for the
CPU, on Python 3.10, and need `micromamba`. The newest comes from pip, with the Python that runs this script.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEWEST = "2.14.1"
RELEASES = {
    "2.1.0": ["numpy<2", "transformers==4.51.3", "lightning<2.5", "accelerate<1.11", "peft<0.16"],
    "2.6.0": ["transformers<5", "lightning", "accelerate", "peft"],
    NEWEST: ["lightning", "accelerate", "peft", "bitsandbytes", "torchao", "onnxscript"],
}
"""Each with the releases of other libraries that run on it."""
FOR_TESTS = ["hatchling", "hypothesis", "playwright", "pytest", "pytest-timeout", "scikit-learn", "tensorboard"]
AREAS = ["capturing", "causes", "diagnosis", "locating", "profiling", "runtimes", "training"]


def installed(release: str, folder: Path) -> Path:
    """The folder of the environment's programs."""
    programs = folder / "bin"
    if release == NEWEST:
        venv.create(folder, with_pip=True)
    elif not programs.exists():
        if not shutil.which("micromamba"):
            sys.exit(f"PyTorch {release} is installed with micromamba, which is not on the PATH")
        wanted = ["python=3.10", "pip", f"pytorch={release}=cpu_generic*", *filter(_is_numpy, RELEASES[release])]
        subprocess.run(["micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", *wanted], check=True)
    packages = [f"{ROOT}[transformers]", f"torch=={release}.*", *RELEASES[release], *FOR_TESTS]
    no_page = os.environ | {"HATCH_BUILD_NO_HOOKS": "true"}  # These tests open no page.
    install = [programs / "python", "-m", "pip", "install", "--quiet", "--no-compile", "--editable"]
    subprocess.run([*install, *packages], env=no_page, check=True)
    return programs


def _is_numpy(requirement: str) -> bool:
    return requirement.startswith("numpy")


def passes(programs: Path, arguments: list[str]) -> bool:
    names_tests = any((ROOT / word.partition("::")[0]).is_relative_to(ROOT / "tests") for word in arguments)
    tests = [] if names_tests else [f"tests/{area}" for area in AREAS]
    command = [programs / "python", "-m", "pytest", "-q", "-p", "older_releases", *tests, *arguments]
    environment = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", action="append", choices=RELEASES)
    given, arguments = parser.parse_known_args()
    results = {
        release: passes(installed(release, given.folder.absolute() / release), arguments)
        for release in given.release or RELEASES
    }
    for release, passed in results.items():
        print(f"PyTorch {release}: {'passed' if passed else 'FAILED'}")
    return int(not all(results.values()))


if __name__ == "__main__":
    sys.exit(main())
