"""One thing that is wrong with a run."""

from __future__ import annotations

import dataclasses
from typing import Any

# Each kind's title, and what to try.
KINDS = {
    "nonfinite": (
        "NaN or Inf",
        "Guard the operator that makes it (an epsilon, a clamp, float32), check the batch, or lower the learning rate.",
    ),
    "loss_spike": ("Loss spike", "Look at that step's batch, clip the gradients, or lower the learning rate."),
    "divergence": ("Divergence", "Resume from before that step with a lower learning rate, a warm-up or clipping."),
    "plateau": ("Plateau", "Check the learning rate and its schedule, and that the labels belong to the inputs."),
    "overfitting": ("Overfitting", "Stop at that step, or add data, augmentation, dropout or weight decay."),
    "vanishing_gradients": (
        "Vanishing gradients",
        "Add normalization or residual connections, use ReLU-like activations, or change the initialization.",
    ),
    "exploding_gradients": (
        "Exploding gradients",
        "Clip the gradients, lower the learning rate, or add normalization.",
    ),
    "update_ratio_high": ("Updates too large", "Lower the learning rate. A ratio near 1e-3 is usual."),
    "update_ratio_low": ("Updates too small", "Raise the learning rate. A ratio near 1e-3 is usual."),
    "unchanged_weights": (
        "Weights never change",
        "Check that the optimizer steps and has them, that no detach() cuts them off, and that their dtype holds the "
        "update.",
    ),
    "uncleared_gradients": (
        "Gradients are not cleared",
        "Call zero_grad() on each optimizer after each of its steps, before the next backward().",
    ),
    "dead_activations": ("Dead activations", "Lower the learning rate, check the biases, or use a leaky ReLU or GELU."),
    "saturated_activations": ("Saturated activations", "Normalize that layer's inputs, or start with smaller weights."),
    "starved_loader": (
        "Starved data loader",
        "Raise num_workers, keep the workers alive between epochs, or preprocess the data once.",
    ),
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run."""

    kind: str
    step: int
    evidence: str
    tag: str | None = None
    """The series that shows it."""
    layer: str | None = None
    """A module's or a parameter's name."""
    operator: str | None = None
    batch: str | None = None
    """The file that holds the batch at fault."""

    @property
    def title(self) -> str:
        return KINDS[self.kind][0]

    @property
    def advice(self) -> str:
        return KINDS[self.kind][1]

    def to_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "title": self.title, "advice": self.advice}

    def __str__(self) -> str:
        lines = [f"{self.title} at step {self.step}" + f" in {self.layer}" * bool(self.layer), self.evidence]
        lines += [f"The batch is in {self.batch}"] * bool(self.batch) + [f"Try: {self.advice}"]
        return "\n  ".join(lines)
