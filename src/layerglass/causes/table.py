"""The hypotheses, in the order in which they are tried. Where two would reproduce a result, the plainer is first."""

from __future__ import annotations

import functools
from importlib import metadata

from layerglass.base.errors import LayerglassError, one_line
from layerglass.causes import (
    activations,
    heads,
    masks,
    norms,
    numbers,
    precision,
    rotary,
    settings,
    weights,
    windows,
    wiring,
)
from layerglass.causes.scene import Hypothesis

ENTRY_POINTS = "layerglass.causes"

WEIGHTS: tuple[Hypothesis, ...] = (
    weights.rearranged,
    weights.rescaled,
    rotary.other_base,
    weights.cut,
    weights.another_weight,
    weights.reordered,
    weights.rounded,
    weights.never_loaded,
)
TABLES: tuple[Hypothesis, ...] = (rotary.other_pairing, rotary.other_complex_rotation)
"""These explain why a stored table of factors differs."""
FUNCTIONS: tuple[Hypothesis, ...] = (
    precision.out_of_range,
    wiring.swapped_inputs,  # One of two swapped inputs, seen alone, can look like a missing activation.
    activations.other_activation,
    rotary.other_pairing,
    rotary.other_complex_rotation,
    norms.other_formula,
)
"""These concern more than one operator, so they are tried on the wide scenes first."""
OPERATORS: tuple[Hypothesis, ...] = (
    precision.saturating_sums,
    precision.narrow_grid,
    settings.training_mode,
    masks.other_mask,
    heads.other_heads,
    windows.other_pooling,
    numbers.other_number,
    wiring.missing_bias,
    windows.other_padding,
    windows.other_resize,
    settings.other_setting,
    numbers.extra_factor,
    activations.extra_activation,
    wiring.missing_step,
    wiring.operand_order,
    wiring.shifted_indices,
    wiring.extra_step,
    wiring.wrong_input,
    precision.hidden_rounding,
)


@functools.cache
def installed() -> tuple[Hypothesis, ...]:
    """Those of other packages."""
    found = []
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            found.append(entry.load())
        except Exception as error:
            raise LayerglassError(
                f"the hypothesis {entry.name} ({entry.value}) does not load: {one_line(error)}; fix or uninstall it"
            ) from error
    return tuple(found)
