"""Finds the fewest of ONNX Runtime's optimizer passes to switch off, for a model that they make wrong.

The passes' names come from the log of the installed runtime. Sets of them are switched off, by halving, until none can
be spared. A set fixes the model if a real session then gives the outputs of the graph as written. Smaller sets are
tried next, and a rule-based transformer is narrowed to its rules. The search also runs if the nodes work one by one,
but an optimized session does not start. Each trial makes a session; a healthy model pays nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from layerglass.base.arrays import FLOAT32_FLOOR
from layerglass.runtimes.onnx import optimizer
from layerglass.runtimes.trace import StepError

if TYPE_CHECKING:
    from layerglass.runtimes.onnx.model import OnnxModel, Session

Fixes = Callable[[Sequence[str]], bool]

_RIGHT_FUSIONS = 1e-4
"""What fusions that are right add up to over a deep float32 model."""
_MOST_SMALLER_SETS = 60
_ALL = "ORT_ENABLE_ALL"


def find_fix(
    session: Callable[[Callable[[], Any]], Session],
    files: Sequence[OnnxModel],
    feeds: Mapping[str, Any],
    error_of: Callable[[Mapping[str, Any]], float],
    rounding: float | None,
) -> dict[str, Any] | None:
    """`session` runs the model that the `files` make up, with the options that it is given."""

    @functools.cache
    def error(passes: frozenset[str] = frozenset(), level: str = _ALL) -> float:
        try:
            return error_of(session(lambda: optimizer.options_without(passes, level))(feeds))
        except StepError:
            return math.inf

    before, unoptimized = error(), error(level=optimizer.LEVELS[-1])
    if not unoptimized < before / 2:
        return None
    if rounding is None:
        allowed = max(FLOAT32_FLOOR, min(_RIGHT_FUSIONS, before / 100))
    else:  # Any change to the graph makes it round differently.
        allowed = min(before / 2, max(1.5 * rounding, min(before, 1.0) / 10))
    allowed = max(allowed, 1.5 * unoptimized)
    level = next(level for level in optimizer.LEVELS if error(level=level) <= allowed)
    each = [optimizer.list_passes(file) for file in files]
    names = list(dict.fromkeys(name for own in each for name in own.names))
    listed = optimizer.Passes(names, {name for own in each for name in own.active})
    passes, smallest = fewest_passes(listed, lambda off: error(frozenset(off)) <= allowed)
    if passes:
        setting = f'options.add_session_config_entry("{optimizer.OPTION}", "{optimizer.SEPARATOR.join(passes)}")'
    else:
        setting = f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}"
    return {
        "runtime": ort.__version__,
        "passes": passes,
        "smallest": smallest,
        "level": level,
        "error_before": before,
        "error_after": error(frozenset(passes)) if passes else error(level=level),
        "code": f"options = onnxruntime.SessionOptions()\n{setting}",
    }


def fewest_passes(passes: optimizer.Passes, fixes: Fixes) -> tuple[list[str], bool]:
    """The passes, or none if no set of them fixes it; and whether every smaller set was ruled out."""
    if not passes.names or fixes([]) or not fixes(passes.names):
        return [], False
    # A late pass is likelier to be the wrong one than an early one, which may only prepare the pattern for it.
    order = sorted(passes.names, key=lambda name: name in passes.active)[::-1]
    found, smallest = _needed([], order, fixes), True
    for count, smaller in enumerate(_smaller_sets(order, passes.active, len(found))):
        if count == _MOST_SMALLER_SETS:
            smallest = False
            break
        if fixes(smaller):
            found = list(smaller)
            break
    found = [name for name in passes.names if name in found]
    others = [name for name in found if not name.endswith(optimizer.RULE_SET)]
    if others != found and fixes([*others, *optimizer.RULES]):
        rules = _needed(others, optimizer.RULES[::-1], fixes)
        return [*rules[::-1], *others], smallest and len(rules) <= len(found) - len(others)
    return found, smallest


def _needed(settled: list[str], candidates: list[str], fixes: Fixes) -> list[str]:
    """The candidates that `settled` needs to be a fix, by halving. None is spare; earlier ones are preferred."""
    if fixes(settled):
        return []
    if len(candidates) == 1:
        return candidates
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    of_second = _needed(settled + first, second, fixes)
    return _needed(settled + of_second, first, fixes) + of_second


def _smaller_sets(order: list[str], active: set[str], size: int) -> Iterator[tuple[str, ...]]:
    """Switching off only passes that did nothing changes nothing. `order` has the active ones first."""
    for smaller in range(1, size):
        yield from itertools.takewhile(lambda names: names[0] in active, itertools.combinations(order, smaller))
