"""Says what is wrong with a run, from its log alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from layerglass.training.diagnoses import health, layers, losses
from layerglass.training.diagnoses.finding import Finding

if TYPE_CHECKING:
    from layerglass.training.log import RunLog


def diagnose(run: RunLog) -> list[Finding]:
    # At one step, what the layers show is the cause of what the loss does, and comes first.
    with np.errstate(all="ignore"):  # A diverging run's numbers overflow.
        found = [finding for family in (health, layers, losses) for finding in family.diagnose(run)]
    return sorted(found, key=lambda finding: finding.step)
