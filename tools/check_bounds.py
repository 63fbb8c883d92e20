"""Runs the tests with each dependency at the lower bound that pyproject.toml gives it.

    python tools/check_bounds.py FOLDER [PYTEST ARGUMENT]...

FOLDER gets the environment, and can be used again.
"""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import venv
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[1]


def lowest() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = (listed for name, listed in project["optional-dependencies"].items() if name != "dev")
    requirements = itertools.chain(project["dependencies"], *extras)
    return [requirement.replace(">=", "==") for requirement in requirements if ">=" in requirement]


def main(folder: str, *arguments: str) -> int:
    venv.create(folder, with_pip=True)
    programs = Path(folder).absolute() / ("Scripts" if os.name == "nt" else "bin")
    pins = [*lowest(), "setuptools<81"]  # The TensorBoard that goes with this protobuf imports pkg_resources.
    subprocess.run([programs / "pip", "install", "--quiet", "--editable", f"{ROOT}[test]", *pins], check=True)
    return subprocess.run([programs / "python", "-m", "pytest", "-q", *arguments], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
