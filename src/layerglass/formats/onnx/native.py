"""Calls into ONNX's C++ library. They run in a `Worker`, since a malformed model can crash the library.

The worker loads nothing but this file and the C++ library, which takes a tenth of the time of `import onnx`.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util

TYPE_CHECKING = False  # Importing `typing` would slow the worker's start.
if TYPE_CHECKING:
    from typing import Any


@functools.cache
def _onnx() -> Any:
    package = importlib.util.find_spec("onnx")
    spec = package and importlib.machinery.PathFinder.find_spec(
        "onnx_cpp2py_export", package.submodule_search_locations
    )
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
    return library


def infer(model: bytes, propagate_data: bool) -> bytes:
    check_types, strict = False, False
    return _onnx().shape_inference.infer_shapes(model, check_types, strict, propagate_data)


def parse(text: str) -> bytes:
    parsed, complaint, model = _onnx().parser.parse_model(text)
    if not parsed:
        raise ValueError(complaint.decode(errors="replace"))
    return model


def newest_opsets() -> dict[str, int]:
    return {domain: newest for domain, (_, newest) in _onnx().defs.schema_version_map().items()}


def schema(domain: str, op: str, opset: int) -> tuple[Any, ...] | None:
    defs = _onnx().defs
    if not defs.has_schema(op, opset, domain):
        return None
    found = defs.get_schema(op, opset, domain)
    allowed = {rule.type_param_str: list(rule.allowed_type_strs) for rule in found.type_constraints}

    def described(port: Any) -> tuple[Any, ...]:
        types = allowed.get(port.type_str, [port.type_str])  # `port.types` raises in onnx 1.20.
        return port.name, port.type_str, types, port.option.name, port.is_homogeneous

    inputs, outputs = (list(map(described, side)) for side in (found.inputs, found.outputs))
    expands = found.has_function or found.has_context_dependent_function
    return found.since_version, found.deprecated, expands, inputs, outputs


def check_node(node: bytes, opsets: dict[str, int], ir_version: int) -> None:
    checker = _onnx().checker
    context = checker.CheckerContext()
    context.ir_version, context.opset_imports = ir_version, opsets
    checker.check_node(node, context, checker.LexicalScopeContext())


def convert(model: bytes, opset: int) -> bytes:
    return _onnx().version_converter.convert_version(model, opset)


def inline(model: bytes) -> bytes:
    convert_versions = True
    return _onnx().inliner.inline_local_functions(model, convert_versions)


def expand(model: bytes, operators: list[tuple[str, str]]) -> bytes:
    exclude = False
    return _onnx().inliner.inline_selected_functions2(model, operators, exclude)
