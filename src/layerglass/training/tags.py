"""What a tag means, by the names that trainers and their users give them."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from layerglass.base.arrays import Array

if TYPE_CHECKING:
    from layerglass.training.log import RunLog

Curve = tuple[Array, Array]
"""Steps and values."""

IDLE = "idle_steps"
"""How many steps in a row have passed without one of the optimizer."""

_LOSS = {"loss", "losses", "totalloss", "nll", "损失"}
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
# The losses of adversaries and of reinforcement learning rise in a healthy run, and a loss scale is no loss.
_NO_OBJECTIVE = {"g", "d", "gen", "generator", "disc", "discriminator", "adv", "adversarial", "policy", "actor"}
_NO_OBJECTIVE |= {"critic", "value", "entropy", "kl", "aux", "scale", "scaler", "weight", "hparam", "best", "std"}
_PLAYERS, _REWARDS = {"discriminator", "disc", "policy", "actor", "critic"}, {"reward", "rollout", "episodic"}
_USUAL = {"train", "training", "total", "step", "batch", "auto", "iter"}
_INTERNAL = ("update_ratio/", "logUpdateRatio/", "gradient_norm/", "dead/", "saturated/", "time/", IDLE)
_LAYER_NORMS = re.compile(r"(?:gradient_norm|grad_norm|grad_2\.0_norm|grad_norms|gradient_norms)/(?!total$)(.+)")


def words(tag: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", tag.lower()))


def is_internal(tag: str) -> bool:
    """Whether listeners log the tag for each layer, or to follow the loop. Such a tag is no metric of the run."""
    return tag.startswith(_INTERNAL)


def is_held_out(tag: str) -> bool:
    return bool(words(tag) & _HELD_OUT)


def is_loss(tag: str) -> bool:
    return not is_internal(tag) and bool(words(tag) & _LOSS) and not words(tag) & {"scale", "scaler", "best"}


def training_loss(run: RunLog) -> str | None:
    """Of several, the one with the plainest name, and then the one logged most often."""
    return _plainest(run, [tag for tag in _objectives(run) if not is_held_out(tag)])


def falling_loss(run: RunLog) -> str | None:
    """The training loss, if it ought to fall. Beside a reward or an adversary's loss, even a plain "loss" need not."""
    own = [tag for tag in run.tags() if not is_internal(tag) and not _LAYER_NORMS.fullmatch(tag)]
    of_losses = {word for tag in own if is_loss(tag) for word in words(tag)}
    is_game = of_losses >= {"g", "d"} or of_losses & _PLAYERS or any(words(tag) & _REWARDS for tag in own)
    # Keras and `add_scalars` write the held-out loss under the training loss's tag, in a folder of its own.
    is_evaluation = run.tool == "tensorboard" and run.path.name.lower().rpartition("_")[2] in _HELD_OUT
    return None if is_game or is_evaluation else training_loss(run)


def held_out_loss(run: RunLog) -> str | None:
    return _plainest(run, [tag for tag in _objectives(run) if is_held_out(tag)])


def learning_rate(run: RunLog) -> str | None:
    own = (tag for tag in run.tags() if not is_internal(tag))
    named = [tag for tag in own if words(tag) & {"lr", "learningrate"} or words(tag) >= {"learning", "rate"}]
    return min(named, key=len, default=None)


def total_gradient_norm(run: RunLog) -> str | None:
    named = [tag for tag in run.tags() if is_gradient_norm(tag) and not _LAYER_NORMS.fullmatch(tag)]
    return min(named, key=len, default=None)


def is_gradient_norm(tag: str) -> bool:
    return bool(re.search(r"grad(ient)?s?[^a-z]*(total_|global_)?norm", tag.lower()))


def logged_gradient_norms(run: RunLog) -> dict[str, tuple[str, Curve]]:
    return {match[1]: (tag, run.scalar(tag)) for tag in run.tags() if (match := _LAYER_NORMS.fullmatch(tag))}


def gradient_norms(run: RunLog) -> dict[str, tuple[str, Curve]]:
    """By parameter: the tag and its curve. Without norms, they are estimated from histograms of the gradients."""
    found = logged_gradient_norms(run)
    for tag in [] if found else run.tags("histogram"):
        name, count = re.subn(r"^grad(ient)?s?[/.]|[/._]grad(ient)?s?$", "", tag)
        if count:
            steps = run.steps(tag, "histogram")
            chosen = spread(np.arange(len(steps))).tolist()
            shapes = [run.entry(tag, "histogram", position=at) for at in chosen]
            found[name] = tag, (steps[chosen], np.array([max(-shape.min, shape.max) for shape in shapes]))
    return found


def update_ratios(run: RunLog) -> dict[str, tuple[str, Curve]]:
    found = {}
    for tag in run.tags():
        family, _, name = tag.partition("/")
        if family == "update_ratio":
            found[name] = tag, run.scalar(tag)
        elif family == "logUpdateRatio":
            # SameDiff stores log10 of the ratio: never below -10, and exactly 0 for a parameter that is all zeros.
            steps, logs = run.scalar(tag)
            steps, logs = steps[logs != 0], logs[logs != 0]
            found[name] = tag, (steps, np.where(logs <= -10, 0, 10.0 ** np.minimum(logs, 300)))
    return found


def is_weight(name: str) -> bool:
    """Biases start at zero, which inflates their ratios, and some have no gradient by construction."""
    return not re.search(r"bias|(^|[./_])(b|beta)\d*($|[/:])", name.lower())


def finite(curve: Curve) -> Curve:
    kept = np.isfinite(curve[1])
    return curve if kept.all() else (curve[0][kept], curve[1][kept])


def spread(steps: Array, most: int = 6) -> Array:
    """A few steps from first to last, for what is costly to read."""
    return steps[np.unique(np.linspace(0, len(steps) - 1, most).astype(int))]


def _objectives(run: RunLog) -> list[str]:
    return [tag for tag in run.tags() if is_loss(tag) and not words(tag) & _NO_OBJECTIVE]


def _plainest(run: RunLog, tags: list[str]) -> str | None:
    def rank(tag: str) -> tuple[int, int, int]:
        return len(words(tag) - _LOSS - _USUAL - _HELD_OUT - {"epoch"}), -len(run.steps(tag)), len(tag)

    return min(tags, key=rank, default=None)
