"""The text of a reproducer's script."""

from __future__ import annotations

import textwrap

from layerglass.base.layouts import SAME_ORDER, Layout
from layerglass.runtimes.trace import Grid

_SCRIPT = '''"""Runs one part of a model on its real inputs, and fails while the result is wrong.

    python check.py           {suspect}
    python check.py golden    {golden}, which passes
"""

import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
FAULT = (
{fault}
)
TOLERANCE = {tolerance:.3g}  # Relative L2 error.


{functions}

def error_of(side):
    expected = np.load(HERE / "expected.npy")
    if side == "golden":
        result = run_golden(){golden_steps}
    else:
        result = run_suspect(){suspect_steps}
    result = result.reshape(expected.shape).astype(expected.dtype)
    compared = np.isfinite(expected) | (result != expected){masks}
    return np.linalg.norm(result[compared] - expected[compared]) / (np.linalg.norm(expected[compared]) or 1)


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["suspect"], ["golden"]):
        sys.exit(__doc__)
    error = error_of(sys.argv[-1])
    if not error <= TOLERANCE:
        sys.exit(f"FAIL: the error is {{error:.3g}}, above {{TOLERANCE:.3g}}. {{FAULT}}")
    print(f"OK: the error is {{error:.3g}}.")
'''
_MASKS = "\n    compared &= ~((expected < -9000) & (result < -9000))  # Masked on both sides."


def script(
    fault: str,
    functions: list[str],
    tolerance: float,
    layout: Layout,
    grids: tuple[Grid | None, Grid | None],
    masked: bool,
    optimizer: bool,
) -> str:
    """`grids` are the golden's and the suspect's. Text from the model goes in only as a string literal."""
    steps = [_dequantizing(side, grid) for side, grid in zip(("golden", "suspect"), grids, strict=True)]
    if layout is not SAME_ORDER:
        steps[1] += (
            f"\n        result = result.reshape({layout.shape}).transpose({layout.axes})  # The golden's layout."
        )
    return _SCRIPT.format(
        suspect="with ONNX Runtime's optimizations" if optimizer else "the suspect's steps",
        golden="without them" if optimizer else "the golden's steps",
        fault="\n".join(f"    {line!a}" for line in textwrap.wrap(fault, 100, drop_whitespace=False)),
        tolerance=tolerance,
        functions="\n\n".join(functions),
        golden_steps=steps[0],
        suspect_steps=steps[1],
        masks=_MASKS if masked else "",
    )


def _dequantizing(side: str, grid: Grid | None) -> str:
    if grid is None:
        return ""
    return (
        f'\n        grid = np.load(HERE / "{side}_grid.npz")'
        '\n        result = (result - grid["zero_point"]) * grid["scale"]'
    )
