"""A toy framework on NumPy, and the runtime that lets `layerglass diff` look inside its models."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layerglass.runtimes import InputSpec, Model, Op, OperatorTable, Runtime, StepError, Trace

# The framework. It knows nothing of layerglass.


def dense(x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return x @ weight.T + bias


def layer_norm(x: np.ndarray, gain: np.ndarray, bias: np.ndarray, eps: float = 1e-5) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + eps) * gain + bias


def gelu(x: np.ndarray) -> np.ndarray:
    return (x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))).astype(x.dtype)


def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


OPERATORS = {function.__name__: function for function in (dense, layer_norm, gelu, relu)}


@dataclass
class Layer:
    op: str
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    def apply(self, x: np.ndarray, *weights: np.ndarray) -> np.ndarray:
        return OPERATORS[self.op](x, *weights, **self.settings)


@dataclass
class Network:
    layers: dict[str, Layer]

    def predict(self, x: np.ndarray) -> np.ndarray:
        for layer in self.layers.values():
            x = layer.apply(x, *layer.weights.values())
        return x


# The runtime.

TABLE = OperatorTable({Op.LINEAR: "dense"})  # The other operators have canonical names already.


def run_again(layer: Layer, inputs: Sequence[Any], exact: bool = False) -> list[np.ndarray]:
    """A step's kernel. `exact` asks for no rounding below float32, and this framework does none."""
    try:
        return [layer.apply(*inputs)]
    except ValueError as error:
        raise StepError(str(error)) from error


class NetworkModel(Model):
    def __init__(self, network: Network) -> None:
        super().__init__("a NumPy network")
        self.network = network

    def input_specs(self) -> list[InputSpec]:
        return [InputSpec("x", "float32")]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return {"y": self.network.predict(feeds["x"])}

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        trace, x = Trace(operators=TABLE), feeds["x"]
        value = trace.add_input("x", x)
        for name, layer in self.network.layers.items():
            weights = [trace.add_weight(f"{name}.{key}", array) for key, array in layer.weights.items()]
            x = layer.apply(x, *layer.weights.values())
            kernel = functools.partial(run_again, layer)
            (value,) = trace.record(name, layer.op, [value, *weights], [x], kernel=kernel, module=name)
        trace.add_output("y", value)
        return trace


RUNTIME = Runtime("NumPy", lambda thing: isinstance(thing, Network), lambda network, placement: NetworkModel(network))
