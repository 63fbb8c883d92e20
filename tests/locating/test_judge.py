"""The judge's parts on plain arrays. Honest rounding passes in every format, and a change of a stated size does not."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from layerglass.base.arrays import roundoff
from layerglass.locating.noise.residual import FALSE_ALARMS, excess, threshold
from layerglass.locating.noise.weights import Fit, Stored, is_rounding, restore

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None, phases=[Phase.generate])
seeds = st.integers(0, 2**32 - 1)
FLOATS = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
shapes = st.sampled_from([(8, 64), (2, 19, 128), (1, 4, 12, 12), (1, 16, 9, 7), (300, 3), (1, 500)])
formats = st.sampled_from([*FLOATS, "int8"])


def activations(seed, shape, heavy=False):
    chance = np.random.default_rng(seed)
    tensor = chance.standard_normal(shape) + chance.uniform(-1, 1)
    if heavy:  # Channels of very different sizes, as in a language model.
        tensor *= np.exp(chance.standard_normal(shape[-1]))
    return tensor.astype(np.float32)


def judged(golden, changed, form, seed):
    """Really rounds `changed`, and gives the judge two simulations of that rounding."""
    chance = np.random.default_rng(seed + 1)
    if form in FLOATS:
        unit, found = roundoff(form), changed.astype(FLOATS[form]).astype(np.float32)
        spread = 0.75 * unit * np.abs(golden)
    else:
        unit, step = 1e-6, np.abs(golden).max() / 127
        found, spread = np.rint(changed / step) * step, step / 2
    simulated = [golden + chance.uniform(-1, 1, golden.shape) * spread for _ in range(2)]
    return excess(golden, found.astype(np.float32), simulated, unit)


def test_the_threshold_keeps_the_stated_rate_over_any_number_of_tests():
    from statistics import NormalDist

    for tests in (1, 1000, 10**6):
        assert 2 * tests * NormalDist().cdf(-threshold(tests)) == pytest.approx(FALSE_ALARMS, rel=0.01)


@seeded
@given(seeds, shapes, formats, st.booleans())
def test_honest_rounding_of_a_result_passes(seed, shape, form, heavy):
    golden = activations(seed, shape, heavy)
    assert judged(golden, golden, form, seed).ratio <= 1


SMALLEST = {"float16": 0.004, "bfloat16": 0.03, "int8": 0.12}
"""The change to one slice that is always found, however many slices there are."""


@seeded
@given(seeds, formats, st.sampled_from(["token", "channel", "head", "offset"]))
def test_a_change_to_one_slice_is_found(seed, form, part):
    golden = activations(seed, (2, 200, 128))
    changed, at = golden.copy(), seed % 128
    if part == "offset":
        changed[..., at] += SMALLEST[form]
    else:
        head = slice(at // 16 * 16, at // 16 * 16 + 16)
        changed[{"token": (1, at), "channel": (..., at), "head": (..., head)}[part]] *= 1 + SMALLEST[form]
    assert judged(golden, changed, form, seed).ratio > 1


@seeded
@given(seeds, formats)
def test_a_slope_of_a_few_roundoffs_is_found(seed, form):
    golden = activations(seed, (64, 256))
    factor = {"float16": 1.0015, "bfloat16": 1.01, "int8": 1.005}[form]
    assert judged(golden, golden * factor, form, seed).ratio > 1


def test_a_wrong_border_is_found_and_placed():
    golden = activations(0, (1, 16, 56, 56))
    changed = golden.copy()
    changed[:, :, -1] *= 0.95
    found = judged(golden, changed, "bfloat16", 0)
    assert found.ratio > 1
    assert "index 55 of axis 2" in found.text


def test_masked_positions_do_not_hide_a_fault():
    golden = activations(0, (4, 32, 32))
    golden[:, :, 20:] = -np.inf
    changed = golden.copy()
    changed[2, 5] *= 1.1
    with np.errstate(all="ignore"):
        assert judged(golden, golden, "bfloat16", 0).ratio <= 1 < judged(golden, changed, "bfloat16", 0).ratio


def quantized(weight, bits, group, symmetric, *, rounding=np.rint, zero_error=0, scale_error=1.0):
    groups = weight.reshape(-1, group or weight.size)
    high = np.abs(groups).max(1, keepdims=True) if symmetric else groups.max(1, keepdims=True)
    low = -high if symmetric else groups.min(1, keepdims=True)
    top = 2**bits - 1 - symmetric
    scale = ((high - low) / top).astype(np.float16).astype(np.float32)
    zero = np.rint(-low / scale)
    levels = (rounding(groups / scale) + zero).clip(0, top)
    scale = scale * scale_error
    arrays = (levels - zero - zero_error) * scale, np.broadcast_to(scale, groups.shape), (levels == 0) | (levels == top)
    return Stored(*(array.reshape(weight.shape) for array in arrays))


def weights(seed):
    return (0.05 * np.random.default_rng(seed).standard_t(8, (96, 128))).astype(np.float32)


grids = st.tuples(st.sampled_from([3, 4, 8]), st.sampled_from([32, 128]), st.booleans())


@seeded
@given(seeds, grids | st.just((8, 0, True)))
def test_honest_rounding_of_a_weight_passes(seed, grid):
    golden = weights(seed)
    stored = quantized(golden, *grid)
    if not is_rounding(stored, golden):
        found = restore(stored, golden)
        assert found.fit is Fit.ROUNDED
        assert np.array_equal(found.tensor, golden)


@seeded
@given(seeds, grids.filter(lambda grid: grid[0] > 3), st.sampled_from([0.95, 1.05, 2.0]))
def test_a_factor_on_a_weight_stays_in_when_the_rounding_is_taken_out(seed, grid, factor):
    golden = weights(seed)
    stored = quantized(golden * np.float32(factor), *grid)
    assert not is_rounding(stored, golden)
    kept = restore(stored, golden).tensor
    assert (kept * golden).sum() / np.square(golden).sum() == pytest.approx(factor, rel=abs(factor - 1) / 2)


@seeded
@given(seeds, grids, st.sampled_from([{"zero_error": 1}, {"zero_error": -1}, {"rounding": np.floor}]))
def test_a_wrong_zero_point_or_a_cut_fraction_is_damage(seed, grid, mistake):
    golden = weights(seed)
    stored = quantized(golden, *grid, **mistake)
    assert not is_rounding(stored, golden)
    assert restore(stored, golden).damage.kind == "weight-offset"


@seeded
@given(seeds, st.sampled_from([4, 8]))
def test_one_wrong_scale_among_hundreds_is_damage(seed, bits):
    golden = weights(seed)
    errors = np.ones((golden.size // 32, 1), np.float32)
    errors[seed % len(errors)] = 2
    stored = quantized(golden, bits, 32, False, scale_error=errors)
    assert not is_rounding(stored, golden)
    assert restore(stored, golden).fit is Fit.DAMAGED


@seeded
@given(seeds)
def test_a_folded_norm_is_measured_within_its_stated_error(seed):
    """Some channels are so small that a shared scale rounds them to zeros."""
    golden = weights(seed)
    factors = np.exp(2 * np.random.default_rng(seed).standard_normal((96, 1))).astype(np.float32)
    found = restore(quantized(golden * factors, 8, 0, True), golden)
    fitted = (found.tensor * golden).sum(1, keepdims=True) / np.square(golden).sum(1, keepdims=True)
    assert found.fit is Fit.ROUNDED
    assert (np.abs(fitted - factors) <= 6 * found.factor_error * np.abs(fitted)).all()


@seeded
@given(seeds, st.sampled_from([4, 8]))
def test_two_swapped_rows_are_damage_and_leave_nothing_uncertain(seed, bits):
    golden = np.concatenate([weights(seed), weights(seed + 1)])
    swapped = golden.copy()
    swapped[[3, 4]] = golden[[4, 3]]
    found = restore(quantized(swapped, bits, 32, False), golden)
    assert (found.fit, found.factor_error) == (Fit.DAMAGED, None)
    assert np.array_equal(found.tensor[5:], golden[5:])


@pytest.mark.parametrize(("factor", "passes"), [(1.0, True), (1.004, False)])
def test_levels_that_were_chosen_before_their_scale_was_rounded_are_a_rounding(factor, passes):
    golden = np.random.default_rng(0).uniform(0, 1, (512, 384)).astype(np.float32)
    scale = golden.max(1, keepdims=True) / 255
    levels, stored_scale = np.rint(golden / scale), scale.astype(np.float16).astype(np.float32) * factor
    assert is_rounding(Stored(levels * stored_scale, stored_scale, levels == 255), golden) == passes
