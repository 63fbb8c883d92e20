"""Says how two update rules differ."""

from __future__ import annotations

import math
from typing import Any

from layerglass.locating.training.fitting import Rules
from layerglass.locating.training.rules import Rule, fields_of

_KINDS = {"lr": "learning_rate", "eps": "optimizer_epsilon", "eps_place": "optimizer_epsilon", "beta1": "betas"}
_KINDS |= {"beta2": "betas", "decoupled": "weight_decay", "dampening": "momentum", "nesterov": "momentum"}
_KINDS |= {"keeps_state": "optimizer_state", "steps_ahead": "bias_correction", "lr_in_momentum": "momentum"}
_NUMBERS = {"eps": "eps (epsilon)", "weight_decay": "weight decay", "lr": "learning rate"}
_SWITCHES = {
    "decoupled": (
        "adds the weight decay to the gradient (coupled, as in Adam)",
        "applies the weight decay to the weights (decoupled, as in AdamW)",
    ),
    "eps_place": (
        "adds eps (epsilon) to the corrected root",
        "adds eps (epsilon) before the bias correction",
        "adds eps (epsilon) under the square root",
    ),
    "bias_correction": ("leaves out the bias correction", "applies the bias correction"),
    "nesterov": ("uses plain momentum", "uses Nesterov momentum"),
    "lr_in_momentum": (
        "applies the learning rate after the momentum",
        "keeps the learning rate inside the momentum (as Caffe and Keras do)",
    ),
    "amsgrad": ("does not use AMSGrad", "uses AMSGrad"),
    "centered": ("is not centered", "is centered"),
    "maximize": ("descends the gradient", "climbs the gradient (maximize)"),
    "keeps_state": ("resets its state (momentum) at every step", "keeps its state"),
    "steps_ahead": ("counts from step 1 in the bias correction", "counts one step ahead in the bias correction"),
}


def describe_rules(
    expected: Rules, followed: Rules, declared: Rules, step: int, names: str
) -> tuple[str, str, dict[str, Any]]:
    """The cause's kind, its sentence and its details. `names` is empty if most parameters are affected."""
    own, theirs = expected[step], followed[step]
    scope = f"For {names}, the" if names else "The"
    if own.kind != theirs.kind:
        text = f"{scope} optimizer updates as {theirs.kind} does, where the golden's is {own.kind}."
        return "optimizer_kind", text, {"golden": own.kind, "suspect": theirs.kind}
    changed = [name for name in fields_of(own.kind) if getattr(own, name) != getattr(theirs, name)]
    if not changed:  # A setting of an earlier step shows only now, through the state.
        step = next(other for other in expected if expected[other] != followed[other])
        return describe_rules(expected, followed, declared, step, names)
    if "weight_decay" in changed and not (own.weight_decay and theirs.weight_decay):
        changed = [name for name in changed if name != "decoupled"]
    clauses = [_clause(name, own, theirs) for name in changed]
    text = f"{scope} optimizer {'; it '.join(clauses)}."
    if "lr" in changed:
        text += _schedule(expected, followed)
    if any(getattr(declared[step], name) == getattr(own, name) for name in changed):
        text += " Its settings do not say so, but its updates show it."
    details = {
        role: {name: getattr(rule, name) for name in changed} for role, rule in (("golden", own), ("suspect", theirs))
    }
    return _KINDS.get(changed[0], changed[0]), text, details


def _clause(name: str, own: Rule, theirs: Rule) -> str:
    expected, found = getattr(own, name), getattr(theirs, name)
    if name in _SWITCHES:
        return f"{_SWITCHES[name][found]}, where the golden's {_SWITCHES[name][expected]}"
    word = "alpha" if name == "beta2" and own.kind == "RMSprop" else _NUMBERS.get(name, name)
    return f"updates with {word} {found:.6g}, where the golden's has {expected:.6g}"


def _schedule(expected: Rules, followed: Rules) -> str:
    steps = sorted(expected)
    own, theirs = ([rules[step].lr for step in steps] for rules in (expected, followed))

    def same(first: list[float], second: list[float]) -> bool:
        return len(first) > 1 and all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(first, second, strict=True))

    if len(set(own)) > 1 and same(own[1:], theirs[:-1]):
        return " Its schedule is one step ahead."
    if len(set(own)) > 1 and same(own[:-1], theirs[1:]):
        return " Its schedule is one step behind."
    if max(own) and same([rate * max(theirs) / max(own) for rate in own], theirs):
        return f" It is {max(theirs) / max(own):.4g} times the golden's in every step."
    if len(set(own)) > 1 and len(set(theirs)) == 1:
        return " Its schedule stands still."
    return " Its schedule differs." if len(steps) > 1 else ""
