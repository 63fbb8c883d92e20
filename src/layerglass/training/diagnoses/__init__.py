"""Says what is wrong with a run, from its log alone.

benchmarks/diagnoses.py scores these rules, and they were tuned on its kinds of run:
- loss_spike: the loss rises above its level by four times its recent swings, 30% of that level, and 30% of its fall so
  far. A small spike in the first hundred points can hide in the early fall.
- divergence: it ends well above its best, having lost most of its fall, or it grows a hundredfold in its last steps.
- plateau: over 100 steps or more it is flat and within 15% of its start, and the held-out loss does not fall; or it is
  flat since the learning rate ran out in the first half. The noise must be too small to hide a fall of 3%.
- overfitting: the held-out loss ends over 15% above its best, while the training loss falls by 15%.
- vanishing_gradients: a weight's gradient stays below 1e-5 of the largest (1e-8 if the loss falls), or the whole norm
  below 1e-7.
- exploding_gradients: the norm exceeds 10, and 100 times its early values.
- update_ratio_high: a usual step moves half of the weights by over 0.1 of their size. If the loss does not fall, one
  such weight is enough, or one step that moves half by over 1.
- update_ratio_low: the loss does not fall, and no weight ever moves by 1e-5 of its size.
- unchanged_weights: an update is always zero, a histogram never changes, or the optimizer has not stepped for 100
  steps.
- uncleared_gradients: a backward pass adds to a gradient that the optimizer has used. Rank 0 checks the first and last
  parameter of each group after steps 1, 2, 4, 8 and so on.
- dead_activations: 90% of a ReLU's units (99.5% if the loss falls) are dead at the last three measures.
- saturated_activations: 90% of a tanh's or sigmoid's outputs are at its ends. An output layer does not count.
- starved_loader: a step waits for data over half of its time, and over 5 ms.

A rise must exceed the curve's own zigzag, by more when under 80 points are known. A run that is still warming up, or
whose log starts later, is not held against its start.
"""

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
