"""Measures the error between two recorded tensors, from their values, checksums or statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence

from layerglass.base.arrays import FLOAT32_FLOOR, FLOAT32_ROUNDOFF, Array, roundoff
from layerglass.base.distance import MASKED_BELOW, relative_error
from layerglass.base.layouts import SAME_ORDER
from layerglass.formats.calls import Slot

JUMP = 12.0
"""How much one call may amplify an error."""
_ROUNDINGS = 6


class ErrorMeter:
    """Measures pairs of tensors, and counts how often it used values, checksums and statistics."""

    def __init__(self, resolution: float = 0.0) -> None:
        self.by_tensor = self.by_checksum = self.by_statistics = self.missing_files = 0
        self.exact = False
        """The latest measurement is the true error, not a lower bound."""
        self.shared_overflows = False
        """The golden has NaN or Inf too."""
        self._resolution = resolution
        self._known: dict[tuple[int, int], float] = {}

    def error(self, golden: Slot, suspect: Slot) -> float | None:
        """Relative to the golden's size. Infinite for an unshared NaN or Inf; None if nothing can be said."""
        if golden.max is not None and not golden.max < math.inf:
            self.shared_overflows = True
        if golden.load and suspect.load and (error := self._of_tensors(golden, suspect)) is not None:
            self.by_tensor += 1
            self.exact = True
            return error
        self.exact = False
        if golden.checksum and suspect.checksum and golden.dtype == suspect.dtype:
            self.by_checksum += 1
            if golden.checksum == suspect.checksum:
                self.exact = True
                return 0.0
            error = statistics_error(golden, suspect, self._resolution)
            # The bits differ, so the error is not nothing. Without statistics it may be of any size.
            return 1.0 if error is None else max(error, FLOAT32_ROUNDOFF)
        self.by_statistics += 1
        return statistics_error(golden, suspect, self._resolution)

    def _of_tensors(self, golden: Slot, suspect: Slot) -> float | None:
        key = (golden.value, suspect.value)
        if key in self._known:
            return self._known[key]
        if (tensors := side_by_side(golden, suspect)) is None:
            self.missing_files += 1
            return None
        error = relative_error(*tensors)
        if golden.value is not None and suspect.value is not None:
            self._known[golden.value, suspect.value] = error
        return error


class OverflowMeter(ErrorMeter):
    """With no golden, the only error that shows is a NaN or an Inf."""

    def error(self, golden: Slot, suspect: Slot) -> float | None:
        return None if suspect.max is None else math.inf if suspect.broken else 0.0


def side_by_side(golden: Slot, suspect: Slot) -> tuple[Array, Array] | None:
    """Both tensors in the golden's layout. None if one was not recorded, or its file is gone."""
    own, theirs = (slot.load() if slot.load else None for slot in (golden, suspect))
    if own is None or theirs is None or own.size != theirs.size:
        return None
    layout = SAME_ORDER
    if own.shape != theirs.shape and own.size:
        from layerglass.base.layouts import likely_layouts

        layout = likely_layouts(own, theirs)[0][1]
    return own, layout.arrange(theirs, own.shape)


def statistics_error(golden: Slot, suspect: Slot, resolution: float = 0.0) -> float | None:
    """About a lower bound of the error. Each statistic is set against the tensor's size, not its own: a mean near
    zero would make rounding look like an error of 100%."""
    high, low, other_high, other_low = golden.max, golden.min, suspect.max, suspect.min
    if high is None or low is None or other_high is None or other_low is None:
        return None if golden.size else 0.0
    if not high < math.inf:
        return 0.0 if suspect.broken else None
    if not other_high < math.inf:
        return math.inf
    if low < MASKED_BELOW and other_low < MASKED_BELOW and (low < -8 * abs(high) or high < -1e30):
        # A mask swamps every statistic but the maximum.
        apart = abs(other_high - high) - resolution if high > MASKED_BELOW else 0.0
        return apart / max(abs(high), 1.0) if apart > 0 else 0.0
    if other_low == -math.inf:
        return math.inf
    reach = high if high > -low else -low
    apart = max(abs(other_high - high), abs(other_low - low)) - resolution
    error = (apart / reach if 0 < reach < math.inf else 1.0) if apart > 0 else 0.0
    norm, other_norm = golden.norm, suspect.norm
    if norm and other_norm is not None and norm + other_norm < math.inf:  # A norm can overflow where no value does.
        apart = abs(other_norm - norm) - resolution
        if golden.mean != suspect.mean and golden.mean is not None and suspect.mean is not None:
            shift = (abs(suspect.mean - golden.mean) - resolution) * math.sqrt(golden.size)
            apart = shift if apart < shift < math.inf else apart
        if apart > error * norm:
            return apart / norm
    return error


def paired(golden: Sequence[Slot], suspect: Sequence[Slot]) -> list[tuple[Slot, Slot]]:
    """By name if the names allow it, else in order. Tensors of different sizes are no pair."""
    if len(golden) == 1 == len(suspect) and golden[0].shape == suspect[0].shape:
        return [(golden[0], suspect[0])]
    named = {slot.key: slot for slot in golden}
    if len(named) == len(golden) and all(slot.key in named for slot in suspect):
        pairs = [(named[slot.key], slot) for slot in suspect]
        return [(own, theirs) for own, theirs in pairs if own.shape == theirs.shape or own.size == theirs.size]
    left, pairs = list(golden), []
    for slot in suspect:
        fitting = [own for own in left if own.size == slot.size and ("float" in own.dtype) == ("float" in slot.dtype)]
        if len(golden) != len(suspect):  # Then the order tells little.
            fitting.sort(key=lambda own: statistics_error(own, slot) or 0.0)
        if fitting:
            left.remove(fitting[0])
            pairs.append((fitting[0], slot))
    return pairs


def floor_of(golden: Slot, suspect: Slot) -> float:
    """The error that rounding alone can give. Statistics are float32 sums, whose own error grows as √size."""
    narrow = max(rounding_to(golden.dtype), rounding_to(suspect.dtype))
    return max(narrow, FLOAT32_FLOOR + FLOAT32_ROUNDOFF * math.sqrt(golden.size) / 2)


def rounding_to(dtype: str) -> float:
    return _ROUNDINGS * roundoff(dtype)


def typical(slot: Slot) -> float:
    """The root mean square; 0 if it is unknown or made meaningless by a mask."""
    if not slot.norm or not slot.norm < math.inf or "float" not in slot.dtype or (slot.min or 0) < MASKED_BELOW:
        return 0.0
    return slot.norm / math.sqrt(slot.size or 1)
