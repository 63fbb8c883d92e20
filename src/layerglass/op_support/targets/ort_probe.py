"""Asks the installed ONNX Runtime what it runs. These functions run in a `Worker`, since a model can crash it."""

from __future__ import annotations

_FATAL_ONLY = 4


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
