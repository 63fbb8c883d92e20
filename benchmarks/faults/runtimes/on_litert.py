"""LiteRT files of mobile.py, made with litert-torch 0.10 and ai-edge-quantizer."""

from pathlib import Path

from faults.reported.case import Case
from faults.runtimes.builds import effect, run_litert
from faults.runtimes.mobile import mobile


def _case(mistake, form, where, truth):
    golden, inputs = mobile()
    suspect, control = (
        str(Path(__file__).with_name("tflite") / f"{name}{form}.tflite") for name in (mistake, "healthy")
    )
    return Case(golden, suspect, control, inputs, where, truth, effect=effect(golden, inputs, run_litert))


def litert_padding(folder):
    """In float32 and channels last, one strided convolution pads on one side."""
    return _case("padding", "", ("blocks.1.depthwise",), "padding only after")


def litert_dynamic_corners(folder):
    """With int8 weights, a bilinear resize aligns its corners."""
    return _case("corners", "_dynamic", ("grow",), "align_corners")


def litert_static_activation(folder):
    """In int8 throughout, one activation is another, and is fused into the convolution before it."""
    return _case("activation", "_static", ("blocks.2.act", "blocks.2.depthwise"), "ReLU6 for Hardswish")
