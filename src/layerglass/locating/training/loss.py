"""The stage `loss`. It is judged by the gradient that it gives the model's output, whatever code computes it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layerglass.base.arrays import FLOAT32_FLOOR, FLOAT32_OUTPUT, Array, is_float, roundoff, widened
from layerglass.base.distance import norm, sample_positions
from layerglass.base.printing import percent
from layerglass.formats.calls import MODULE, Call, Slot
from layerglass.locating.recorded.measure import JUMP, ErrorMeter, paired, side_by_side, statistics_error
from layerglass.locating.training.findings import fault, figure
from layerglass.locating.training.layouts import PairedBatch
from layerglass.locating.training.parameters import fitted
from layerglass.report.result import Culprit

_MOST_ELEMENTS = 1 << 22
_SURE = 1e-3
"""Where the model is this near to certain, the gradient is mostly rounding."""


@dataclass(slots=True)
class LossResult:
    factor: float | None = None
    """The suspect's gradient over the golden's."""
    spread: float = 0.0
    """How far off the factor may be."""
    error: float = 0.0
    output_error: float | None = None
    fault: Culprit | None = None
    on_own_inputs: bool = False
    """Each loss was recognized on its own model's output, so all this holds even if the outputs differ."""


def judge_loss(batch: PairedBatch) -> LossResult | None:
    """None if no gradient reaches the model."""
    found = _first_gradient(batch)
    if found is None:
        return None
    gradients, outputs, calls = found
    if not all(slot.finite and slot.norm for slot in gradients):
        is_lost = gradients[0].norm and gradients[0].finite and gradients[1].norm == 0
        return LossResult(
            fault=fault("loss", "The loss gives the model's output no gradient.", 1.0) if is_lost else None
        )
    result = LossResult(output_error=ErrorMeter().error(*outputs) if outputs else None)
    precisions = [(call.forward or call).precision for call in calls]
    unit = max(map(roundoff, (*precisions, *(slot.dtype for slot in gradients))))
    tensors = side_by_side(*gradients)
    if tensors is None:
        result.factor = gradients[1].norm / gradients[0].norm  # type: ignore[operator]
        scaled = (getattr(gradients[1], name) / result.factor for name in ("max", "min", "mean", "norm"))
        result.error = statistics_error(gradients[0], Slot("", "float32", gradients[1].shape, *scaled)) or 0.0
    else:
        own, theirs = (widened(tensor).reshape(-1) for tensor in tensors)
        result.factor = math.copysign(gradients[1].norm / gradients[0].norm, float(own @ theirs))  # type: ignore[operator]
        result.error = norm(theirs / np.float32(result.factor) - own) / norm(own)
    result.spread = max(FLOAT32_OUTPUT, 2 * result.error, 2 * unit, 3 * (result.output_error or 0.0))
    logits = side_by_side(*outputs) if outputs and tensors and result.error > FLOAT32_FLOOR / 10 else None
    if logits and tensors and logits[0].shape == tensors[0].shape and _compare_entropies(logits, tensors, unit, result):
        return result
    if result.factor < 0:
        result.fault = fault("loss", "The loss has the opposite sign of the golden's.", 2.0, "loss_factor")
    elif result.error > max(
        FLOAT32_FLOOR, JUMP * max(unit, result.output_error or 0.0) * _amplification(outputs, tensors)
    ):
        text = (
            f"The gradient of the loss differs by {percent(result.error)}, apart from any factor, although the model's "
            "output agrees: the loss function or its targets differ."
        )
        binary = _binary_fault(logits, tensors, unit, result.error) if logits and tensors else None
        result.fault = binary or fault("loss", text, result.error)
    if result.fault:
        result.factor = None
    return result


def _amplification(outputs: tuple[Slot, Slot] | None, tensors: object) -> float:
    """A softmax turns the error of large logits into a far larger one, and statistics understate the former."""
    reach = max(abs(outputs[0].max or 0.0), abs(outputs[0].min or 0.0)) if outputs else 1.0
    return max(1.0, reach / 4) * (1 if tensors else 4)


def _first_gradient(batch: PairedBatch) -> tuple[tuple[Slot, Slot], tuple[Slot, Slot] | None, list[Call]] | None:
    waiting = [call for call in batch.roots[1].children if call.backward][::-1]
    while waiting:
        theirs = waiting.pop()
        own = batch.partners.get(theirs)
        if own and theirs.kind == MODULE and (pairs := paired(own.inputs, theirs.inputs)):
            gradients = min(pairs, key=lambda pair: pair[1].detail.id)  # The first to arrive.
            outputs = paired(own.forward.outputs, theirs.forward.outputs) if own.forward and theirs.forward else []
            output = next((pair for pair in outputs if pair[1].key == gradients[1].key), None)
            return (gradients, output, [own, theirs]) if is_float(gradients[0].dtype) else None
        waiting += theirs.children[::-1]
    return None


class _Entropy(NamedTuple):
    """A cross-entropy, as its gradient shows it: weight * (softmax - smoothed target) in each row."""

    labels: Array
    weights: Array
    smoothing: float
    is_sure: Array


def _compare_entropies(
    logits: tuple[Array, Array], gradients: tuple[Array, Array], unit: float, result: LossResult
) -> bool:
    """False unless both losses are cross-entropies."""
    shape = logits[0].shape
    for axis in dict.fromkeys((len(shape) - 1, 1)) if len(shape) > 1 else ():
        if shape[axis] < 2:
            continue
        rows = [np.moveaxis(widened(x), axis, -1).reshape(-1, shape[axis]) for x in (*logits, *gradients)]
        chosen = _rows_to_read(rows[2], rows[3], result.factor or 1.0)
        own, theirs = (_entropy(rows[side][chosen], rows[2 + side][chosen], unit) for side in (0, 1))
        if own and theirs:
            result.on_own_inputs = True
            result.factor, result.fault = _entropy_fault(own, theirs, max(10 * FLOAT32_OUTPUT, 8 * unit), result.error)
            result.spread = max(FLOAT32_OUTPUT, 4 * unit)
            return True
    return False


def _rows_to_read(own: Array, theirs: Array, factor: float) -> Array:
    most = max(64, _MOST_ELEMENTS // own.shape[1])
    if len(own) <= most:
        return np.arange(len(own))
    errors = [norm(second / np.float32(factor) - first) for first, second in zip(own, theirs, strict=True)]
    return np.union1d(sample_positions(len(own), most // 2), np.argsort(errors)[-most // 2 :])


def _entropy(logits: Array, gradient: Array, unit: float) -> _Entropy | None:
    count, rows = logits.shape[1], np.arange(len(logits))
    chances = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)
    gradient = gradient.astype(np.float64)
    is_sure = chances.max(1) > 1 - _SURE
    squares, products, sums = np.square(chances).sum(1), (gradient * chances).sum(1), gradient.sum(1)
    # With smoothing, a label that the model is sure of gets a positive gradient.
    options = []
    for labels in (gradient.argmin(1), chances.argmax(1)):
        own, at = chances[rows, labels], gradient[rows, labels]
        plain, cross, even = squares - 2 * own + 1, own - 1, 1 - 1 / count
        onto_plain, onto_even = products - at, at - sums / count
        determinant = np.maximum(plain * even - cross**2, 1e-300)
        weights = (onto_plain * even - onto_even * cross) / determinant
        smoothed = (onto_even * plain - onto_plain * cross) / determinant
        options.append((labels, weights, smoothed, weights * onto_plain + smoothed * onto_even))
    labels, weights, smoothed, _ = np.where(options[1][3] > options[0][3] * (1 + 1e-9), options[1], options[0])
    labels, is_used = labels.astype(np.int64), gradient.any(1)
    shares = (smoothed / np.where(weights, weights, 1))[is_used]
    smoothing = float(np.median(shares)) if count > 2 and shares.size else 0.0
    if count == 2 or abs(smoothing) < max(10 * FLOAT32_OUTPUT, unit):
        labels, smoothing = gradient.argmin(1), 0.0
    expected = chances - smoothing / count
    expected[rows, labels] -= 1 - smoothing
    weights = (expected * gradient).sum(1) / np.maximum(np.square(expected).sum(1), 1e-300)
    if not norm(gradient - weights[:, None] * expected) <= max(FLOAT32_OUTPUT, JUMP * unit) * norm(gradient):
        return None
    # With two classes, any gradient whose halves cancel fits. Only even weights show that it is a cross-entropy.
    told = weights[is_used & ~is_sure]
    is_uneven = count == 2 and told.size and np.ptp(told) > max(10 * FLOAT32_OUTPUT, 8 * unit) * told.max()
    return None if is_uneven or (told < 0).any() else _Entropy(labels, weights, smoothing, is_sure)


def _entropy_fault(
    own: _Entropy, theirs: _Entropy, allowed: float, error: float
) -> tuple[float | None, Culprit | None]:
    told = ~own.is_sure & ~theirs.is_sure
    both = told & (own.weights != 0) & (theirs.weights != 0)
    ratios = theirs.weights[both] / own.weights[both]
    factor = float(np.median(ratios)) if ratios.size else None
    if wrong := np.count_nonzero(own.labels[both] != theirs.labels[both]):
        text = f"The inputs agree, but the labels differ, at {wrong:,} of {both.sum():,} positions that were read."
        for shift, word in ((1, "earlier"), (-1, "later")):
            if (np.roll(own.labels, shift) == theirs.labels)[both].mean() > 0.6 and 2 * wrong > both.sum():
                text = f"The labels are shifted: each position has the golden's label of one position {word}."
        return None, fault("data", text, error, "labels")
    if abs(own.smoothing - theirs.smoothing) > allowed / 4:
        golden, suspect = (round(side.smoothing, 3) + 0.0 for side in (own, theirs))
        text = f"The loss has label smoothing of {suspect:g}, where the golden's has {golden:g}."
        return factor, fault("loss", text, error, "label_smoothing", golden=golden, suspect=suspect)
    for side, other, words in (
        (theirs, own, "counts {} that the golden's ignores"),
        (own, theirs, "ignores {} that the golden's counts"),
    ):
        if extra := np.count_nonzero(told & (side.weights != 0) & (other.weights == 0)):
            text = f"The loss {words.format(f'{extra:,} positions')}, such as padding. Check its mask and ignore_index."
            return None, fault("loss", text, error, "loss_mask")
    if factor and np.abs(ratios / factor - 1).max() > allowed:
        span = f"from {figure(ratios.min() / factor)} to {figure(ratios.max() / factor)}"
        by_class = all(
            np.ptp(ratios[theirs.labels[both] == label]) <= allowed * factor for label in set(theirs.labels[both])
        )
        reason = (
            "class weights"
            if by_class and len(set(theirs.labels[both])) < both.sum()
            else "a mean of each sample's mean"
        )
        text = f"The loss weighs its positions otherwise than the golden's, by factors {span}, as {reason} would."
        return None, fault("loss", text, error, "loss_weights")
    return factor, None


def _binary_fault(
    logits: tuple[Array, Array], gradients: tuple[Array, Array], unit: float, error: float
) -> Culprit | None:
    """For two binary cross-entropies."""
    own, theirs = (_binary_targets(*side, unit) for side in zip(logits, gradients, strict=True))
    if own is None or theirs is None:
        return None
    if wrong := np.count_nonzero(own[0] != theirs[0]):
        text = f"The inputs agree, but the labels differ, at {wrong:,} of {own[0].size:,} positions that were read."
        return fault("data", text, error, "labels")
    if own[1] == theirs[1]:
        return None
    text = "The loss has other label smoothing: its targets are {:g} and {:g}, and the golden's {:g} and {:g}."
    return fault("loss", text.format(*theirs[1], *own[1]), error, "label_smoothing")


def _binary_targets(logits: Array, gradient: Array, unit: float) -> tuple[Array, tuple[float, float]] | None:
    """Which labels are positive, and the two targets, if the gradient is weight * (sigmoid - target)."""
    if logits.shape != gradient.shape:
        return None
    positions = sample_positions(logits.size, 1 << 16)
    logits, gradient = (widened(x).reshape(-1)[positions].astype(np.float64) for x in (logits, gradient))
    is_positive = gradient < 0
    basis = [1 / (1 + np.exp(-logits)), -1.0 * ~is_positive, -1.0 * is_positive]
    (weight, low, high), left = fitted(gradient, basis)
    if gradient.size < 8 or not weight > 0 or left > max(FLOAT32_OUTPUT, 2 * unit) * norm(gradient):
        return None
    return is_positive, (round(low / weight, 3) + 0.0, round(high / weight, 3) + 0.0)


def uneven_weights(losses: list[LossResult]) -> Culprit | None:
    """The losses of all the micro-batches and ranks of a step should have one factor."""
    known = [loss for loss in losses if loss.factor]
    factors = [loss.factor or 0.0 for loss in known]
    if not known or max(factors) / min(factors) - 1 <= 2 * max(loss.spread for loss in known):
        return None
    middle = math.sqrt(max(factors) * min(factors))
    middle = 1.0 if min(factors) <= 1 <= max(factors) else middle
    text = (
        f"The micro-batches or ranks are weighted unequally: their losses count {figure(min(factors) / middle)} to "
        f"{figure(max(factors) / middle)} times as much as in the golden. A mean of means does that, where they hold "
        "different numbers of tokens or samples; divide each sum by the count of the whole batch."
    )
    return fault("loss", text, max(factors) / middle - 1, "mean_of_means")
