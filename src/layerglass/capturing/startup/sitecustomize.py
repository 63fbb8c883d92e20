"""Python runs this file as it starts, in every process under `layerglass capture -- COMMAND`.

It may be any Python, so this file uses only the standard library. Nothing is done until PyTorch is imported.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys


class _AfterTorch:
    """An import finder that lets the others find PyTorch, and starts the capture once that has loaded."""

    def __init__(self) -> None:
        self._is_looking = False

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_start(module: object) -> None:
                load(module)  # type: ignore[arg-type]
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _start()

            spec.loader.exec_module = load_and_start  # type: ignore[method-assign]
        return spec


def _start() -> None:
    try:
        from layerglass.capturing.in_job import start

        start()
    except Exception as error:  # The job matters more than its recording.
        print(f"layerglass: {sys.executable} records nothing ({error}); install layerglass there", file=sys.stderr)


def _run_hidden_file() -> None:
    """This file stands before any `sitecustomize` that the user or the system has."""
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_hidden_file()
