"""The smallest fault that `diff` locates in each precision, in one linear layer of MiniLM.

    python benchmarks/sensitivity.py [--cache FOLDER]

The suspects are the zoo's healthy copies, so the fault is planted in the golden. Sizes go in steps of about 3. A size
counts if the layer is the only culprit, and the search takes every larger size to count too.
"""

from __future__ import annotations

import bisect
import copy
import sys
from collections.abc import Callable

import precisions
import torch
import zoo
from torch import nn

import layerglass

LAYER = "encoder.layer.3.intermediate.dense"
SIZES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)


def weight(layer: nn.Linear, size: float) -> None:
    layer.weight.data *= 1 + size


def token(layer: nn.Linear, size: float) -> None:
    factors = torch.ones(2, 20, 1)
    factors[0, 9] += size
    layer.register_forward_hook(lambda _, __, result: result * factors)


def bias(layer: nn.Linear, size: float) -> None:
    layer.bias.data[700] += size * 2  # The layer's results have a typical size of 2.


FAULTS: dict[str, Callable[[nn.Linear, float], None]] = {
    "A factor on the weights": weight,
    "A factor on one token": token,
    "An offset in one channel": bias,
}


def main() -> int:
    cache = zoo.start(__doc__).cache
    entry = zoo.MODELS[0]
    model, inputs = zoo.load(entry), entry.inputs(entry.name, 0)
    print(f"| Precision | {' | '.join(FAULTS)} |\n|---|---|---|---|")
    float32 = ("float32", model, model, {})
    for precision, _, suspect, options in (float32, *zoo.pairs(entry, model, list(precisions.EVERY), cache)):

        def is_found(plant: Callable[[nn.Linear, float], None], size: float) -> bool:
            golden = copy.deepcopy(model)
            plant(golden.model.get_submodule(LAYER), size)
            culprits = layerglass.diff(golden, suspect, inputs, **options).culprits  # noqa: B023
            return [(one.golden_module or "").endswith(LAYER) for one in culprits] == [True]

        places = [bisect.bisect_left(SIZES, True, key=lambda size: is_found(plant, size)) for plant in FAULTS.values()]
        cells = [f"{100 * SIZES[at]:g}%" if at < len(SIZES) else "not found" for at in places]
        print(f"| {precision} | {' | '.join(cells)} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
