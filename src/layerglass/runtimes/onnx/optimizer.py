"""The passes of the installed ONNX Runtime's optimizer: their names, and how to switch them off."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

import onnxruntime as ort

from layerglass.base.processes import run_python
from layerglass.formats.onnx.schema import pb
from layerglass.runtimes.onnx.pieces import needs_pieces

if TYPE_CHECKING:
    from layerglass.runtimes.onnx.model import OnnxModel

OPTION = "optimization.disable_specified_optimizers"
SEPARATOR = ";"  # A list with commas is taken for one unknown name, and ignored.
LEVELS = ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL")

RULE_SET = "_RuleBasedTransformer"
_RULES = """EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion GemmTransposeFusion NotWhereFusion
ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion LabelEncoderFusion
ClipQuantRewrite ReluQuantRewrite"""
RULES = _RULES.split()
"""The log names only the sets that these run in. One is reported only if switching it off has the effect."""

_APPLIED = re.compile(r"GraphTransformer (\S+) modified: ([01])")
# The log goes straight to the process's standard error, which a library must not take from its host.
_LOGGING_CHILD = """
import json, sys, onnxruntime as ort
empty, path, providers = json.load(sys.stdin)
for model in filter(None, (bytes.fromhex(empty), path)):
    options = ort.SessionOptions()
    options.log_severity_level = 0
    ort.InferenceSession(model, options, providers, enable_fallback=0)
"""


class Passes(NamedTuple):
    names: list[str]
    """In the order in which they first run."""
    active: set[str]
    """Those that change this model, or all if that is not known."""


def list_passes(model: OnnxModel) -> Passes:
    """A model of one node goes first, since the log of the real one ends early if a pass fails on it."""
    path = None if needs_pieces(model.graph) else str(model.path)
    child = run_python(_LOGGING_CHILD, json.dumps([_one_node().hex(), path, model.providers]).encode())
    log = (child.stdout + child.stderr).replace(b"\0", b"")  # Windows logs UTF-16.
    applied = _APPLIED.findall(log.decode(errors="replace"))
    names = list(dict.fromkeys(name for name, _ in applied))
    known = path is not None and child.returncode == 0
    return Passes(names, {name for name, modified in applied if modified == "1" or not known})


def options_without(passes: Collection[str] = (), level: str = "ORT_ENABLE_ALL") -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    if passes:
        options.add_session_config_entry(OPTION, SEPARATOR.join(passes))
    return options


def _one_node() -> bytes:
    model = pb.ModelProto(ir_version=8, opset_import=[pb.OperatorSetIdProto(version=17)])
    model.graph.node.add(op_type="Relu", input=["x"], output=["y"])
    model.graph.input.add(name="x").type.tensor_type.elem_type = pb.TensorProto.FLOAT
    model.graph.output.add(name="y")
    return model.SerializeToString()
