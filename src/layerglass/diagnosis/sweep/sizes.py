"""Which sizes of a dimension to try, and in what order."""

from __future__ import annotations

from collections.abc import Callable

from layerglass.diagnosis.sweep.dimensions import BATCH, CACHE_LENGTH, Dimension
from layerglass.diagnosis.sweep.trials import Trial, TrialStatus

LONGEST = 8193
MOST_ACTIVATIONS = (1 << 31, 1 << 27)
"""Elements in a whole run and in one tensor. Sizes stop growing before they would pass either."""
_LARGEST_BATCH = 17
_MOST_REFUSALS = 3


def try_sizes(dimension: Dimension, given: Trial, attempt: Callable[[int], Trial]) -> bool:
    """Try smaller sizes, then larger ones until one is wrong. False if the cost ended it. `attempt` remembers."""
    tried = {dimension.size: given} | {size: attempt(size) for size in _nearby_sizes(dimension)}
    affordable, refusals = True, 0
    for size in _larger_sizes(dimension):
        if (
            any(trial.is_wrong for known, trial in tried.items() if known > dimension.size)
            or refusals == _MOST_REFUSALS
        ):
            break
        if not (affordable := _is_affordable(size, tried)):
            break
        tried[size] = attempt(size)
        refusals = 0 if tried[size].error is not None else refusals + 1
    if not dimension.is_spatial:
        _find_limit(tried, attempt)
    _find_first_wrong_size(dimension, tried, attempt)
    return affordable or refusals > 0


def _nearby_sizes(dimension: Dimension) -> list[int]:
    size = dimension.size
    if dimension.is_spatial:  # Many models take only multiples of a patch or a stride.
        sizes = [size // 4, size // 2, size - 32, size - 1, size + 1, size + 16, size + 32]
        sizes = [other for other in sizes if other <= 2 * size]
    else:
        sizes = [1, 2, 3, size // 2, size - 1, size + 1]
    least = 0 if dimension.name == CACHE_LENGTH else 1
    return sorted({other for other in (least, *sizes) if other >= least} - {size, *([1] * dimension.is_spatial)})


def _larger_sizes(dimension: Dimension) -> list[int]:
    """Tables, windows and blocks mostly end at a power of two, so one more is the size to try."""
    size = dimension.size
    if dimension.is_spatial:
        return [2 * size, 2 * size + 1, 4 * size]
    most = _LARGEST_BATCH if dimension.name == BATCH else max(LONGEST, 4 * size)
    sizes = {2 * size, *(2**power + 1 for power in range(2, most.bit_length()))}
    return sorted(other for other in sizes if size + 1 < other <= most)


def _is_affordable(size: int, tried: dict[int, Trial]) -> bool:
    """Whatever grew between the two largest sizes is taken to grow with the square, as attention does."""
    ran = sorted(known for known, trial in tried.items() if trial.error is not None)
    last = ran[-1] if ran else size
    for part, most in enumerate(MOST_ACTIVATIONS):
        now = tried[last].activations[part] if ran else 0
        before, earlier = (ran[-2], tried[ran[-2]].activations[part]) if ran[1:] else (0, 0)
        if now + (now - earlier) * (size**2 - last**2) / max(last**2 - before**2, 1) > most:
            return False
    return True


def _find_limit(tried: dict[int, Trial], attempt: Callable[[int], Trial]) -> None:
    """The longest input that both take is a likely one to fail, as when a table is one row short."""
    ran = [size for size, trial in tried.items() if trial.error is not None]
    refused = [
        size for size, trial in tried.items() if trial.status is TrialStatus.REFUSED and size > max(ran, default=0)
    ]
    if len(ran) < 2 or not refused or any(trial.is_wrong for trial in tried.values()):
        return
    low, high = max(ran), min(refused)
    size = high - 1
    while low < size:
        tried[size] = attempt(size)
        low, high = (size, high) if tried[size].golden_ran else (low, size)
        size = (low + high) // 2


def _find_first_wrong_size(dimension: Dimension, tried: dict[int, Trial], attempt: Callable[[int], Trial]) -> None:
    high = min((size for size, trial in tried.items() if trial.is_wrong), default=0)
    low = max(
        (size for size, trial in tried.items() if size < high and trial.status is TrialStatus.AGREES), default=high
    )
    while high - low > 1:
        size = (low + high) // 2
        tried[size] = attempt(size)
        low, high = (low, size) if tried[size].is_wrong else (size, high)
