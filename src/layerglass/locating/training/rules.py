"""The update rules of the common optimizers, to run on samples of a parameter."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layerglass.base.arrays import Array
from layerglass.formats.capture.training import Group

KINDS = ("RAdam", "NAdam", "Adamax", "Adadelta", "Adagrad", "Adam", "RMSprop", "Lion", "SGD")
AFTER_CORRECTION, BEFORE_CORRECTION, UNDER_ROOT = range(3)
_FIRST = ("exp_avg", "momentum_buffer", "acc_delta", "m", "velocity")
_SECOND = ("exp_avg_sq", "square_avg", "sum", "exp_inf", "v")
_THIRD = ("max_exp_avg_sq", "grad_avg")


class Rule(NamedTuple):
    kind: str
    lr: float
    weight_decay: float = 0.0
    decoupled: bool = False
    eps: float = 1e-8
    eps_place: int = AFTER_CORRECTION
    beta1: float = 0.9
    beta2: float = 0.999
    bias_correction: bool = True
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    amsgrad: bool = False
    centered: bool = False
    maximize: bool = False
    keeps_state: bool = True
    steps_ahead: int = 0
    lr_in_momentum: bool = False
    """As in Caffe and Keras. It differs from the usual momentum only while the learning rate changes."""
    momentum_decay: float = 4e-3


_ADAM = ("eps", "beta1", "beta2", "bias_correction", "eps_place", "amsgrad", "steps_ahead")
_FIELDS = {
    "Adam": _ADAM,
    "RAdam": ("eps", "beta1", "beta2"),
    "NAdam": ("eps", "beta1", "beta2", "momentum_decay"),
    "Adamax": ("eps", "beta1", "beta2"),
    "Adadelta": ("eps", "beta2"),
    "Adagrad": ("eps", "eps_place"),
    "RMSprop": ("eps", "beta2", "momentum", "centered", "eps_place", "lr_in_momentum"),
    "Lion": ("beta1", "beta2"),
    "SGD": ("momentum", "dampening", "nesterov", "lr_in_momentum"),
}


def fields_of(kind: str) -> tuple[str, ...]:
    return ("weight_decay", "decoupled", *_FIELDS[kind], "maximize", "keeps_state", "lr")


def named_kind(group: Group) -> str | None:
    """It must begin a word of the class's name: OwnAdam is no NAdam."""
    return next((kind for kind in KINDS if re.search(f"(^|_|(?=[A-Z]))(?i:{kind})", group.optimizer)), None)


def declared_rule(group: Group, kind: str | None = None) -> Rule:
    """What the settings say. It is only where the search starts, since an optimizer may do something else."""
    settings: Mapping[str, Any] = group.settings
    name = group.optimizer.lower()
    kind = kind or named_kind(group) or ("Adam" if "betas" in settings else "SGD")

    def number(default: float, *keys: str) -> float:
        return next(
            (float(settings[key]) for key in keys if isinstance(settings.get(key), float | bool)), float(default)
        )

    betas = settings.get("betas")
    beta1, beta2 = betas[:2] if isinstance(betas, list) and betas[1:] else (0.9, 0.99 if kind == "Lion" else 0.999)
    is_decoupled = "adamw" in name or kind == "Lion"
    return Rule(
        kind,
        number(1e-3, "lr", "learning_rate"),
        number(0, "weight_decay", "wd", "decay"),
        bool(number(is_decoupled, "decoupled_weight_decay", "adam_w_mode", "decoupled")),
        number(1e-8, "eps", "epsilon"),
        beta1=number(beta1, "beta1", "b1"),
        beta2=number(beta2, "beta2", "b2", "alpha", "rho"),
        bias_correction=bool(number(True, "bias_correction", "correct_bias")),
        momentum=number(0, "momentum"),
        dampening=number(0, "dampening"),
        nesterov=bool(number(0, "nesterov")),
        amsgrad=bool(number(0, "amsgrad")),
        centered=bool(number(0, "centered")),
        maximize=bool(number(0, "maximize")),
        momentum_decay=number(4e-3, "momentum_decay"),
    )


@dataclass(slots=True)
class State:
    count: float = 0.0
    first: Any = 0.0
    second: Any = 0.0
    third: Any = 0.0

    @classmethod
    def recorded(cls, tensors: Mapping[str, Array], count: float) -> State:
        """An optimizer of the user's own has its own names, so a tensor that is never negative is taken for squares."""
        left = dict(tensors)
        named = [next((left.pop(key) for key in keys if key in left), None) for keys in (_FIRST, _SECOND, _THIRD)]
        for tensor in left.values():
            slot = (
                0 if tensor.min(initial=0) < 0 or (len(left) > 1 and named[0] is None and named[1] is not None) else 1
            )
            named[slot] = tensor if named[slot] is None else named[slot]
        return cls(count, *(0.0 if tensor is None else tensor for tensor in named))


def directions(
    rules: Sequence[Rule], weights: Sequence[Array], gradients: Sequence[Array], start: State
) -> Iterator[Array]:
    """The updates of consecutive steps, each for a learning rate of 1."""
    state = State(start.count, start.first, start.second, start.third)
    for rule, weight, gradient in zip(rules, weights, gradients, strict=True):
        state = state if rule.keeps_state else State()
        state.count += 1
        gradient = -gradient if rule.maximize else gradient
        if rule.decoupled:
            yield -_direction(rule, gradient, state) - rule.weight_decay * weight
        else:
            yield -_direction(rule, gradient + rule.weight_decay * weight, state)


def _direction(rule: Rule, gradient: Array, state: State) -> Array:
    rate = rule.lr if rule.lr_in_momentum and rule.lr else 1.0
    if rule.kind == "SGD":
        if not rule.momentum:
            return gradient
        share = 1.0 if isinstance(state.first, float) else 1 - rule.dampening
        state.first = rule.momentum * state.first + share * rate * gradient
        return gradient + rule.momentum * state.first / rate if rule.nesterov else state.first / rate
    if rule.kind == "Lion":
        direction = np.sign(_mixed(state.first, gradient, rule.beta1))
        state.first = _mixed(state.first, gradient, rule.beta2)
        return direction
    if rule.kind == "Adagrad":
        state.second = state.second + gradient**2
        return gradient / _root(state.second, rule)
    if rule.kind == "Adamax":
        state.first = _mixed(state.first, gradient, rule.beta1)
        state.second = np.maximum(rule.beta2 * state.second, np.abs(gradient) + rule.eps)
        return state.first / state.second / _correction(rule.beta1, state.count)
    state.second = _mixed(state.second, gradient**2, rule.beta2)
    if rule.kind == "Adadelta":
        direction = np.sqrt((state.first + rule.eps) / (state.second + rule.eps)) * gradient
        state.first = _mixed(state.first, direction**2, rule.beta2)
        return direction
    if rule.kind == "RMSprop":
        state.third = _mixed(state.third, gradient, rule.beta2)
        direction = gradient / _root(state.second - rule.centered * state.third**2, rule)
        state.first = rule.momentum * state.first + rate * direction
        return state.first / rate
    return _adam(rule, gradient, state)


def _adam(rule: Rule, gradient: Array, state: State) -> Array:
    count = state.count + rule.steps_ahead
    state.first = _mixed(state.first, gradient, rule.beta1)
    first, second = (_correction(beta, count) if rule.bias_correction else 1.0 for beta in (rule.beta1, rule.beta2))
    if rule.kind == "NAdam":
        # Their product has vanished long before the limit.
        steps = np.append(np.arange(1, min(count, 1000)), (count, count + 1))
        shares = rule.beta1 * (1 - 0.5 * 0.96 ** (steps * rule.momentum_decay))
        now, later = (1 - shares[-2]) / (1 - shares[:-1].prod()), shares[-1] / (1 - shares.prod())
        return (now * gradient + later * state.first) / _root(state.second / second, rule)
    if rule.kind == "RAdam":
        longest = 2 / _correction(rule.beta2, 1) - 1
        length = longest - 2 * count * (1 - second) / second
        if length <= 5:
            return state.first / first
        rectifier = math.sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
        return state.first / first * rectifier * math.sqrt(second) / _root(state.second, rule)
    squares = state.third = np.maximum(state.third, state.second) if rule.amsgrad else state.second
    if rule.eps_place == BEFORE_CORRECTION:
        return state.first / first * math.sqrt(second) / _root(squares, rule)
    return state.first / first / _root(squares / second, rule)


def _mixed(old: Any, new: Array, beta: float) -> Array:
    return beta * old + (1 - beta) * new


def _correction(beta: float, count: float) -> float:
    return max(1 - min(abs(beta), 1.0) ** max(count, 0), 1e-30)


def _root(squares: Array, rule: Rule) -> Array:
    root = np.sqrt(squares + rule.eps) if rule.eps_place == UNDER_ROOT else np.sqrt(squares) + rule.eps
    return np.maximum(root, 1e-300)
