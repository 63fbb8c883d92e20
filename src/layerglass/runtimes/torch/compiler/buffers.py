"""Reads the buffers of Inductor's generated code while it runs. Its kernels stay as they are, and so do its results."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_PLUMBING = ("assert_", "empty_strided", "reinterpret_tensor", "alloc_from_pool", "copy_misaligned", "copy_if_")


class GeneratedCode:
    """The Python file that calls the kernels of one graph."""

    def __init__(self, file: str, wanted: Iterable[str]) -> None:
        self.file = file
        self.kernels: dict[str, str] = {}
        """For each wanted buffer, the kernel that fills it. One that is filled under another name is left out."""
        self._freed: dict[int, list[str]] = {}
        names = set(wanted)
        for function in ast.walk(ast.parse(Path(file).read_bytes())):
            if isinstance(function, ast.FunctionDef) and function.name.startswith(("call", "partition_")):
                self._read(function, names)

    def _read(self, function: ast.FunctionDef, wanted: set[str]) -> None:
        returned_by: dict[str, str] = {}
        simple = (node for node in ast.walk(function) if isinstance(node, ast.Assign | ast.Expr | ast.Delete))
        for statement in sorted(simple, key=lambda node: (node.lineno, node.col_offset)):
            names = [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
            kernel = None
            if isinstance(statement, ast.Delete):
                self._freed.setdefault(statement.lineno, []).extend(names)
            elif isinstance(statement.value, ast.Subscript):  # One of several results.
                kernel, names = returned_by.get(ast.unparse(statement.value.value)), names[:1]
            elif isinstance(statement.value, ast.Call):
                kernel = ast.unparse(statement.value.func).removesuffix(".run").removeprefix("torch.ops.")
                if isinstance(statement, ast.Assign):
                    returned_by[names[0]] = kernel
            if kernel and not kernel.startswith((*_PLUMBING, "self.")):
                self.kernels |= {name: kernel for name in names if name in wanted and name not in self.kernels}

    @contextlib.contextmanager
    def reading(self) -> Iterator[dict[str, torch.Tensor]]:
        """Copies each buffer just before it is freed or reused, when every kernel has written its part."""
        found: dict[str, torch.Tensor] = {}

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            if names := self.kernels if event == "return" else self._freed.get(frame.f_lineno):
                held = frame.f_locals
                for name in names:
                    if name in self.kernels and name not in found and isinstance(held.get(name), torch.Tensor):
                        found[name] = held[name].clone()
            return on_line

        before = sys.gettrace()
        sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename == self.file else None)
        try:
            yield found
        finally:
            sys.settrace(before)
