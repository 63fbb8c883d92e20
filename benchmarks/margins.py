"""How much room the judge's margins leave: healthy pairs from the zoo, with every margin made smaller.

    python benchmarks/margins.py [WORD]... [--cache FOLDER]

The margins are the factors by which a whole tensor may exceed its simulated rounding. The thresholds for slices follow
from a rate of false alarms instead, and stay as they are.
"""

from __future__ import annotations

import sys
from collections import Counter

import zoo

import layerglass
from layerglass.locating.noise import arithmetic, judge

MARGINS = [(judge, "_FLOAT_MARGIN"), (judge, "_NARROW_MARGIN"), (judge, "_QUANTIZED_MARGIN"), (arithmetic, "_MARGIN")]
SHARES = (0.75, 0.5, 0.35)


def main() -> int:
    options = zoo.start(__doc__)
    defaults = [getattr(module, name) for module, name in MARGINS]
    alarms: Counter[float] = Counter()
    count = 0
    for entry, wanted in zoo.chosen(options.words or ["MiniLM", "resnet"]):
        inputs = entry.inputs(entry.name, 0)
        for precision, golden, suspect, keywords in zoo.pairs(entry, zoo.load(entry), wanted, options.cache):
            count += 1
            for share in reversed(SHARES):
                for (module, name), default in zip(MARGINS, defaults, strict=True):
                    setattr(module, name, default * share)
                if layerglass.diff(golden, suspect, inputs, **keywords).verdict not in ("diverged", "inconclusive"):
                    break  # It passes with wider margins too.
                alarms[share] += 1
                print(f"{entry.name}/{precision} fails at {share:.0%}", file=sys.stderr, flush=True)
    print("| Margins | Healthy pairs that fail |\n|---|---|")
    print(*(f"| {share:.0%} of their size | {alarms[share]} of {count} |" for share in SHARES), sep="\n")
    return int(alarms[SHARES[0]] > 0)


if __name__ == "__main__":
    sys.exit(main())
