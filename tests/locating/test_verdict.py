import math

import pytest

from layerglass.locating.verdict import PASSING, Facts, decide

REASONS_TO_PASS = [
    {},
    {"has_ignored_faults": True},
    {"has_tolerance": True},
    {"low_precisions": ["bfloat16"]},
    {"near_tie_flipped": True},
    {"only_compiled_differs": True},
]


@pytest.mark.parametrize("reason", REASONS_TO_PASS)
def test_nothing_outweighs_a_fault_or_a_doubt(reason):
    assert decide(Facts(error=1e-3, **reason))[0] in PASSING
    assert decide(Facts(error=1e-3, doubt="Unknown.", **reason)) == ("inconclusive", "Unknown.")
    assert decide(Facts(error=1e-3, doubt="Unknown.", faults=2, **reason)) == ("diverged", "2 faults.")


@pytest.mark.parametrize(
    ("error", "others", "verdict"),
    [
        (1e-5, {}, "match"),
        (0.1, {}, "inconclusive"),
        (0.1, {"near_tie_flipped": True}, "noise"),
        (0.5, {"low_precisions": ["int8"]}, "noise"),
        (0.5, {"low_precisions": ["int8"], "most_rounding": 0.25}, "inconclusive"),
        (math.inf, {"has_tolerance": True}, "inconclusive"),
        (math.nan, {"low_precisions": ["float16"]}, "inconclusive"),
    ],
)
def test_an_error_passes_only_if_rounding_explains_it(error, others, verdict):
    assert decide(Facts(error=error, **others))[0] == verdict
