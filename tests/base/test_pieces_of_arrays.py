"""Whether an array is several others side by side, or their sum."""

import numpy as np
import pytest

from layerglass.base.layouts import layouts, likely_layouts
from layerglass.base.pieces import Joining, Way, best_joining, find_slice, slices_of

WHOLE = np.random.default_rng(0).standard_normal((7, 12)).astype(np.float32)
PADDED = np.pad(WHOLE, [(0, 2), (0, 0)])
GATE, UP = np.split(WHOLE, 2, 1)


@pytest.mark.parametrize(
    ("pieces", "joining"),
    [
        (np.array_split(WHOLE, 3), Joining(Way.SLICES, 0)),
        ([WHOLE, WHOLE[:0]], Joining(Way.SLICES, 0)),
        (np.split(WHOLE, 4, 1), Joining(Way.SLICES, 1)),
        (np.split(PADDED, 3), Joining(Way.SLICES, 0)),
        (np.split(np.pad(WHOLE.ravel(), (0, 1)), 5), Joining(Way.SLICES)),
        ([np.hstack([GATE[:, at : at + 3], UP[:, at : at + 3]]) for at in (0, 3)], Joining(Way.SLICES, 1, 2)),
    ],
)
def test_slices_are_found_and_can_be_cut_again(pieces, joining):
    assert best_joining(WHOLE, pieces) == (joining, 0)
    cut = slices_of(WHOLE, joining, [piece.shape for piece in pieces])
    assert all(np.array_equal(one, other) for one, other in zip(cut, pieces, strict=True))


@pytest.mark.parametrize(
    ("pieces", "way"),
    [([WHOLE, WHOLE], Way.COPIES), ([WHOLE - 1, WHOLE * 0 + 1], Way.SUM), ([WHOLE - 1, WHOLE + 1], Way.MEAN)],
)
def test_pieces_of_the_whole_shape_are_copies_or_terms(pieces, way):
    found = best_joining(WHOLE, pieces)
    assert found.joining.way is way
    assert found.error < 1e-6


def test_swapped_slices_and_a_wrong_copy_have_a_large_error():
    assert best_joining(WHOLE, np.split(WHOLE, 2, 1)[::-1]).error > 0.5
    assert best_joining(WHOLE, [WHOLE, 1.1 * WHOLE]).error > 0.04
    assert best_joining(WHOLE, [WHOLE[:2], WHOLE[:2]]) is None


def test_a_slice_is_placed_by_a_sample():
    assert find_slice(WHOLE, 2 * WHOLE[:, 4:8]) == (1, 4, pytest.approx(1))
    assert find_slice(WHOLE, WHOLE[:3, :4]) is None


@pytest.mark.parametrize("turned", [False, True])
def test_rows_that_are_reordered_within_heads_are_found_only_on_request(turned):
    weight = np.random.default_rng(0).standard_normal((48, 20)).astype(np.float32)
    stored = weight.reshape(3, 2, 8, 20).swapaxes(1, 2).reshape(48, 20)
    stored = np.ascontiguousarray(stored.T) if turned else stored
    for own, theirs in ((weight, stored), (stored, weight)):
        layout = likely_layouts(own, theirs, heads=True)[0][1]
        assert np.array_equal(layout.arrange(theirs, own.shape), own)
        assert np.array_equal(layout.restore(own, theirs.shape), theirs)
    assert not any(layout.within_heads for layout in layouts(weight.shape, stored.shape).options)
