"""ONNX Runtime's execution providers: which to use, and what each does with its default options."""

from __future__ import annotations

import onnxruntime as ort

from layerglass.base.errors import LayerglassError
from layerglass.runtimes.onnx.builds import clash
from layerglass.runtimes.trace import Kind, Trace

CPU, CUDA, TENSORRT, CANN = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt", "CANN"))
_TF32_OPS = ("MatMul", "Gemm", "Conv", "Attention", "Einsum", "LSTM", "GRU", "RNN")


def providers_for(provider: str | None) -> list[str]:
    """`provider` may be short and in any case: "cuda" for CUDAExecutionProvider."""
    if provider is None:
        return [CPU]
    available = ort.get_available_providers()
    for name in available:
        if provider.lower() in (name.lower(), name.removesuffix("ExecutionProvider").lower()):
            # What TensorRT cannot compile stays on the GPU, as it does for those who deploy it.
            fallbacks = [CUDA, CPU] if name == TENSORRT and CUDA in available else [CPU]
            return list(dict.fromkeys([name, *fallbacks]))
    remedy = clash() or f"choose from {', '.join(available)}, or install its build"
    raise LayerglassError(f"this ONNX Runtime has no provider {provider!r}; {remedy}")


def check_started(session: ort.InferenceSession, provider: str) -> None:
    """ONNX Runtime goes on with the next provider if one does not start."""
    if provider not in session.get_providers():
        raise not_started(provider)


def not_started(provider: str) -> LayerglassError:
    return LayerglassError(f"{provider} did not start; {clash() or 'check its drivers and libraries'}")


def needs_shapes(provider: str) -> bool:
    """One that compiles its nodes refuses an input without a shape, or leaves that node to the CPU."""
    return provider not in (CPU, CUDA)


def compute_dtypes(trace: Trace, provider: str) -> dict[int, str]:
    """The steps that compute in less than the float32 that their tensors show."""
    steps, values = enumerate(trace.graph.nodes), trace.graph.values
    if provider in (CUDA, TENSORRT):
        return {step: "tfloat32" for step, node in steps if any(op in node.op for op in _TF32_OPS)}
    if provider == CANN:  # Its precision mode is `force_fp16`, which holds for steps that only move values too.
        return {
            step: "float16"
            for step, node in steps
            if trace.kinds[step] is not Kind.SHAPE
            and any(value >= 0 and values[value].dtype == "float32" for value in (*node.inputs, *node.outputs))
        }
    return {}
