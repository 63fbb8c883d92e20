"""The script of the child process that calls ONNX's C++ library and ONNX Runtime.

Either can crash on a malformed model. Loading the C++ library alone also saves `import onnx`, which takes longer than
the rest of an analysis. Requests and replies are plain values, and only the standard library is imported up front.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import marshal
import os
import sys
from typing import Any

_FATAL_ONLY = 4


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


def providers() -> tuple[str, list[str]]:
    import onnxruntime

    return onnxruntime.__version__, onnxruntime.get_available_providers()


def session(model: bytes | str, provider: str, optimize: bool) -> list[tuple[str, str]] | None:
    """Each node's name and the provider that took it; None if the provider does not start."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    made = ort.InferenceSession(model, options, [provider], enable_fallback=0)
    if provider not in made.get_providers():
        return None
    pieces = made.get_provider_graph_assignment_info() if hasattr(made, "get_provider_graph_assignment_info") else []
    return [(node.name, piece.ep_name) for piece in pieces for node in piece.get_nodes()]


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the libraries print must not get among the replies.
    tasks = (infer, newest_opsets, schema, check_node, convert, inline, expand, providers, session)
    by_name: dict[str, Any] = {task.__name__: task for task in tasks}
    while size := int.from_bytes(sys.stdin.buffer.read(8)):
        name, arguments = marshal.loads(sys.stdin.buffer.read(size))
        try:
            reply = marshal.dumps((True, by_name[name](*arguments)))
        except Exception as error:
            reply = marshal.dumps((False, str(error) or type(error).__name__))
        replies.write(len(reply).to_bytes(8) + reply)
        replies.flush()


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    _serve()
