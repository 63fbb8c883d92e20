"""How the figures of the outputs are spread over several inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layerglass.diagnosis.sweep.trials import Trial

_LOWER_IS_WORSE = ("top1", "cosine", "agreement")
_FIGURES = ("kl", *_LOWER_IS_WORSE, "worst_part")


def figures_of(trial: Trial) -> dict[str, float]:
    """Each figure, from the output that has the worst."""
    found = {}
    for name in _FIGURES:
        if values := [value for output in trial.outputs if (value := getattr(output, name)) is not None]:
            found[name] = min(values) if name in _LOWER_IS_WORSE else max(values)
    return found


def severity(trial: Trial) -> tuple[bool, float, float, float]:
    figures = figures_of(trial)
    return trial.shortfall is not None, figures.get("kl", 0.0), -figures.get("cosine", 1.0), trial.error or 0.0


def distribution(trials: Sequence[Trial]) -> dict[str, dict[str, Any]]:
    """For each figure: the best value, the median, the value that nine inputs in ten reach, and the worst."""
    rows = [({"error": trial.error, **figures_of(trial)}, trial.label) for trial in trials if trial.error is not None]
    spread = {}
    for name in ("error", *_FIGURES):
        ranked = sorted(((row[name], label) for row, label in rows if name in row), reverse=name in _LOWER_IS_WORSE)
        if (count := len(ranked)) > 1:
            spread[name] = {
                "inputs": count,
                "best": ranked[0][0],
                "median": ranked[count // 2][0],
                "p90": ranked[count * 9 // 10][0],
                "worst": ranked[-1][0],
                "worst_input": ranked[-1][1],
            }
    return spread
