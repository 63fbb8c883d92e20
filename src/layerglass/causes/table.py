"""The hypotheses, in the order in which they are tried. Where two would reproduce a result, the plainer is first."""

from __future__ import annotations

import functools
from importlib import metadata

from layerglass.base.errors import LayerglassError, one_line
from layerglass.causes import (
    activations,
    frequencies,
    fused,
    heads,
    integer_sums,
    masks,
    norms,
    numbers,
    positions,
    precision,
    rotary,
    routers,
    settings,
    soft_cap,
    weights,
    windows,
    wiring,
)
from layerglass.causes.scene import Hypothesis

ENTRY_POINTS = "layerglass.causes"

WEIGHTS: tuple[Hypothesis, ...] = (
    weights.rearranged,
    frequencies.stored_frequencies,
    weights.rescaled,
    rotary.other_base,
    weights.cut,
    weights.another_weight,
    weights.reordered,
    weights.rounded,
    weights.never_loaded,
)
TABLES: tuple[Hypothesis, ...] = (rotary.other_pairing, rotary.other_complex_rotation, frequencies.other_frequencies)
"""These explain why a stored table of factors differs."""
FUNCTIONS: tuple[Hypothesis, ...] = (
    masks.empty_rows,
    precision.out_of_range,
    positions.other_positions,
    fused.other_packing,
    wiring.swapped_inputs,  # One of two swapped inputs, seen alone, can look like a missing activation.
    soft_cap.other_cap,
    activations.other_activation,
    routers.other_expert_weights,
    rotary.other_pairing,
    rotary.other_complex_rotation,
    frequencies.other_frequencies,
    norms.other_formula,
)
"""These concern more than one operator, so they are tried on the wide scenes first."""
INTEGER_SUMS: tuple[Hypothesis, ...] = (integer_sums.saturating_sums, integer_sums.saturating_signed_weights)
OPERATORS: tuple[Hypothesis, ...] = (
    *INTEGER_SUMS,
    integer_sums.saturating_kernel,
    precision.overflowing_bias,
    precision.narrow_grid,
    settings.other_statistics,
    settings.training_mode,
    masks.other_mask,
    heads.other_heads,
    windows.other_pooling,
    windows.other_divisor,
    numbers.other_number,
    wiring.missing_bias,
    windows.other_padding,
    windows.other_resize,
    windows.other_size,
    settings.other_setting,
    settings.fixing_setting,
    activations.sigmoid_for_softmax,
    numbers.extra_factor,
    activations.extra_activation,
    wiring.missing_step,
    wiring.operand_order,
    wiring.shifted_indices,
    wiring.other_layout,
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
