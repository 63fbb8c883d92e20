"""ONNX Runtime's builds, such as onnxruntime-gpu. They share one folder, so each overwrites the files of the other."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

from layerglass.base.errors import LayerglassError, one_line

_PLAIN = "onnxruntime"


def require_runtime() -> None:
    """To uninstall one of two builds takes away the files of both."""
    try:
        importlib.import_module(_PLAIN).InferenceSession  # noqa: B018
    except (ImportError, AttributeError) as error:
        remedy = clash() or f"run: {_repair(_installed())}"
        if "import numpy failed" in str(error):  # As with onnxruntime-cann 1.24.
            remedy = 'it was built for NumPy 1, so run: pip install "numpy<2"'
        raise LayerglassError(f"ONNX Runtime does not load ({one_line(error, 120)}); {remedy}") from error


def clash() -> str | None:
    """If several builds are installed: which, and the command that leaves only the one for a device."""
    if len(builds := _installed()) < 2:
        return None
    return f"{' and '.join(builds)} are installed over each other; to keep one, run: {_repair(builds)}"


def _repair(builds: dict[str, str]) -> str:
    kept = max(builds, key=lambda name: name != _PLAIN, default=None)
    install = f"pip install --force-reinstall --no-deps {f'{kept}=={builds[kept]}' if kept else _PLAIN}"
    others = [name for name in builds if name != kept]
    return f"pip uninstall -y {' '.join(others)} && {install}" if others else install


@functools.cache
def _installed() -> dict[str, str]:
    """Each build's version. Packages such as onnxruntime-genai have a folder of their own, and do not count."""
    spec = importlib.util.find_spec(_PLAIN)
    homes = [Path(spec.origin).parents[1]] if spec and spec.origin else map(Path, sys.path)
    found = (importlib.metadata.Distribution.at(path) for home in homes for path in home.glob(f"{_PLAIN}*.dist-info"))
    builds = (one for one in found if f"\n{_PLAIN}/__init__.py," in f"\n{one.read_text('RECORD')}")
    return dict(sorted((one.metadata["Name"].replace("_", "-"), one.version) for one in builds))
