"""Names the rule behind a rotary embedding's frequencies: its base, and any scaling for long contexts."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.base.printing import number

_LLAMA_3_LOW, _LLAMA_3_HIGH = 1, 4


class Schedule(NamedTuple):
    base: float
    scaling: str | None
    factor: float
    """What the slowest frequency is divided by."""

    @property
    def scaling_text(self) -> str:
        return f"{self.scaling} by a factor of {number(self.factor)}" if self.scaling else "no scaling"


def schedule_of(frequencies: Array, magnitude: float | None, close: float) -> Schedule | None:
    """`frequencies` go from the fastest to the slowest. `magnitude` is the size of the tables' entries, if known."""
    count = len(frequencies)
    if count < 3 or not (frequencies > 0).all() or not (np.diff(frequencies) < 0).all():
        return None
    powers = np.arange(count) / count
    base = _roundest(float(frequencies[0] / frequencies[-1]) ** (1 / powers[-1]), close)
    shares = frequencies * base**powers
    if np.ptp(shares) <= 2 * close * shares[0]:
        factor = _roundest(1 / float(shares.mean()), close)
        return Schedule(base, None if factor == 1 else "linear scaling", factor)
    if abs(frequencies[0] - 1) > close:
        return None
    # The fast frequencies are left alone, so they give the base.
    bases = frequencies[1:] ** (-1 / powers[1:])
    last = int(np.argmin(np.append(np.abs(np.log(bases / bases[0])) * powers[1:] <= 2 * close, False)))
    base = _roundest(float(bases[last - 1]), close / powers[last])
    shares = frequencies * base**powers
    factor = _roundest(1 / float(shares[-1]), 2 * close)
    if factor <= 1 or (np.diff(shares) > 2 * close).any():
        return None
    return Schedule(base, _ramp(shares, base**-powers, factor, magnitude, close), factor)


def _ramp(shares: Array, plain: Array, factor: float, magnitude: float | None, close: float) -> str:
    """Both rules divide the slow frequencies by the factor. They differ in those between the fast and the slow."""
    kept = (shares - 1 / factor) / (1 - 1 / factor)
    between = np.flatnonzero((kept > 4 * close) & (kept < 1 - 4 * close))
    if magnitude is not None and math.isclose(magnitude, 0.1 * math.log(factor) + 1, rel_tol=close):
        return "YaRN scaling"
    if len(between):
        # Llama 3 goes by how often a pair turns within the original context, which is a round number of positions.
        contexts = (kept[between] * (_LLAMA_3_HIGH - _LLAMA_3_LOW) + _LLAMA_3_LOW) * 2 * math.pi / plain[between]
        context = contexts.mean() if len(between) > 1 else 2.0 ** round(math.log2(contexts[0]))
        if np.allclose(contexts, context, rtol=5 * close):
            return "Llama 3 scaling"
    if len(between) > 2 and np.ptp(np.diff(kept[between])) <= 4 * close:
        return "YaRN scaling"
    return "scaling of the slow frequencies"


def difference(own: Schedule | None, theirs: Schedule | None) -> tuple[str, str, dict[str, Any]] | None:
    """A cause's kind, the words that follow "has", and its details."""
    if own is None or theirs is None or own == theirs:
        return None
    if own[1:] == theirs[1:]:
        text = f"the base {number(theirs.base)} where the golden's is {number(own.base)}"
        return "rotary-base", text, {"golden": own.base, "suspect": theirs.base}
    ours, other = (
        one.scaling_text + f" and the base {number(one.base)}" * (own.base != theirs.base) for one in (own, theirs)
    )
    return (
        "rotary-scaling",
        f"{other} where the golden has {ours}",
        {"golden": own._asdict(), "suspect": theirs._asdict()},
    )


def _roundest(value: float, close: float) -> float:
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 7))
    return next((x for x in rounded if math.isclose(x, value, rel_tol=close)), value)
