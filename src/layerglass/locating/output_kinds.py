"""Tells what an output holds, since that decides how it is measured."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layerglass.base.arrays import Array, widened
from layerglass.base.backports import StrEnum
from layerglass.base.distance import sample_positions
from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import CONVERSIONS, Dataflow
from layerglass.runtimes.trace import GRADIENT


class OutputKind(StrEnum):
    LOGITS = "logits"
    PROBABILITIES = "probabilities"
    EMBEDDINGS = "embeddings"
    IDS = "ids"
    CACHE = "cache"
    GRADIENT = "gradient"
    OTHER = "other"


CHOICES = (OutputKind.LOGITS, OutputKind.PROBABILITIES)

_CACHE = re.compile(r"cache|key_?value|(^|[\W_])(past|presents?|kv|mems)($|[\W_\d])")
_LOGITS = re.compile(r"logit|log_?prob|prediction_scores")
_EMBEDDINGS = re.compile(r"embed|hidden|pool(er|ed)|feature|encoding|latent")
_IDS = re.compile(r"(^|[\W_])ids?$|token|label|class|ind(ex|ices)|argmax|sequences")
_OTHER = re.compile(r"box|attentions|attn|loss|mask|depth|image|audio|wave|sample|mel|point|coord|value|forecast")
_HEAD = re.compile(r"lm_?head|classif|causallm|maskedlm|ctc|unembed|vocab")
_NORMS = (Op.LAYER_NORM, Op.RMS_NORM)
_WIDEST_LOGITS = 15.0
"""The standard deviation of a position's logits is a few nats. Values that spread this much are a regression's."""
_SUM_TOLERANCE = 0.02
"""Probabilities in bfloat16 sum to 1 within this."""
_NARROWEST_EMBEDDING = 8


@dataclass(frozen=True, slots=True)
class Origin:
    """The step that made an output, apart from those that only move it, convert it, or add a bias."""

    canonical: Op = Op.OTHER
    names: str = ""
    """Those of its module and of the model."""
    is_head: bool = False
    """It multiplies by weights, and gives another width than the model's input has."""
    scores: Callable[[], Array] | None = None
    """For an output of integers: the real numbers that the step read."""


@dataclass(frozen=True, slots=True)
class Meaning:
    kind: OutputKind
    axis: int = -1
    """That of the classes or the features."""
    is_guess: bool = False
    """Nothing names it, so it may be a regression."""


def origin_of(flow: Dataflow, output: str) -> Origin:
    value = last = flow.trace.graph.outputs[output]
    while (step := flow.producer[value]) != ABSENT:
        op, reads = flow.canonical[step], [read for read in flow.reads[step] if flow.signal[read]]
        names = f"{'.'.join(flow.steps[step].scope)} {flow.model.label}"
        if not flow.real[last] and reads and flow.real[reads[0]] and op not in CONVERSIONS:
            return Origin(op, names, scores=functools.partial(flow.tensor, reads[0]))
        rescales = op in (Op.ADD, Op.MUL, Op.DIV) or op in CONVERSIONS
        if len(reads) != 1 or (flow.works[step] and not rescales):
            widths = {flow.shapes[given][-1:] for given in flow.trace.graph.inputs.values() if flow.real[given]}
            is_dense = flow.is_layer(step) and op not in (Op.CONV, Op.CONV_TRANSPOSE, Op.ATTENTION, Op.RECURRENT)
            return Origin(op, names, is_dense and flow.shapes[last][-1:] not in widths)
        value = reads[0]
    return Origin()


def meaning_of(names: tuple[str, str], golden: Array, origin: Origin) -> Meaning:
    """`names` are the golden's and the suspect's for the output. An export often drops or adds a name."""
    name = " ".join(names).lower()
    if names[0].startswith(GRADIENT):
        return Meaning(OutputKind.GRADIENT)
    if _CACHE.search(name):
        return Meaning(OutputKind.CACHE)
    if golden.dtype.kind in "biu":
        return Meaning(OutputKind.IDS if holds_ids(golden) or _IDS.search(name) else OutputKind.OTHER)
    wide = [axis for axis in range(min(1, golden.ndim - 1), golden.ndim) if golden.ndim and golden.shape[axis] > 1]
    if not wide or not golden.size or golden.dtype.kind == "c":
        return Meaning(OutputKind.OTHER)
    # A picture's classes or features come before its height and width.
    axis = 1 if golden.ndim > 3 and not origin.is_head else golden.ndim - 1
    if axis in wide and _LOGITS.search(name):
        return Meaning(OutputKind.LOGITS, axis)
    if axis in wide and _EMBEDDINGS.search(name):
        return Meaning(OutputKind.EMBEDDINGS, axis)
    if _OTHER.search(name):
        return Meaning(OutputKind.OTHER)
    for along in dict.fromkeys((wide[-1], wide[0])):
        if kind := _by_values(_sample(golden, along)):
            return Meaning(kind, along)
    if golden.ndim > 3 or axis not in wide:
        return Meaning(OutputKind.OTHER)
    if origin.canonical in _NORMS and golden.shape[-1] >= _NARROWEST_EMBEDDING:
        return Meaning(OutputKind.EMBEDDINGS, axis)
    if origin.is_head and _sample(golden, axis).std(1).mean() < _WIDEST_LOGITS:
        return Meaning(OutputKind.LOGITS, axis, is_guess=not _HEAD.search(origin.names.lower()))
    return Meaning(OutputKind.OTHER)


def holds_ids(tensor: Array) -> bool:
    """Integers of up to 16 bits are pixels, sound or quantized values, whose sizes mean something."""
    return tensor.dtype.kind == "b" or (tensor.dtype.kind in "iu" and tensor.dtype.itemsize > 2)


def _sample(tensor: Array, axis: int) -> Array:
    """A few rows, each of which runs along `axis`."""
    moved = np.moveaxis(tensor, axis, -1)[None]
    count = tensor.size // tensor.shape[axis]
    return widened(moved[np.unravel_index(sample_positions(count), moved.shape[:-1])])


def _by_values(values: Array) -> OutputKind | None:
    def all_one(sums: Array) -> bool:
        return bool((np.abs(sums - 1) < _SUM_TOLERANCE).all())

    if values.min() >= 0 and all_one(values.sum(1)):
        return OutputKind.PROBABILITIES
    if values.max() <= 0 and all_one(np.exp(values).sum(1)):
        return OutputKind.LOGITS
    if values.shape[1] >= _NARROWEST_EMBEDDING and all_one(np.square(values).sum(1)):
        return OutputKind.EMBEDDINGS
    return None
