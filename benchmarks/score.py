"""Scores `diff` on models with known faults, and on healthy controls.

    python benchmarks/score.py [SET]... [--only WORD]... [-v]

The sets are in faults/. A trial that cannot run is a miss, even for a missing runtime. After a miss it exits with 1.
"""

from __future__ import annotations

import argparse
import dataclasses
import logging
import pkgutil
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

from faults.trial import Outcome, Trial

# JAX and MindSpore start threads that slow what follows them, so the set that uses them comes last.
SETS = {
    "planted": "faults.planted:plain_trials",
    "subtle": "faults.planted:subtle_trials",
    "later": "faults.later:trials",
    "reported": "faults.reported:trials",
    "drift": "faults.drift:trials",
    "runtimes": "faults.runtimes:trials",
}


def run(trial: Trial, verbose: bool) -> Outcome:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome = trial.run(Path(folder))
        except Exception as error:
            said = f"{type(error).__name__}: {error}"[:200]
            outcome = Outcome(said if trial.has_fault else None, said if trial.has_control else None)
        if verbose:
            print(*outcome.reports, outcome.effect() if outcome.effect else "", sep="\n\n")
    wrong = "; ".join(problems(outcome))
    print(f"{'MISS' if wrong else 'ok  '} {trial.name:48} {time.perf_counter() - start:5.1f} s  {wrong}", flush=True)
    if outcome.truth:
        said = dict.fromkeys(culprit.explanation for culprit in outcome.reports[0].culprits if culprit.cause)
        print(f"       true: {outcome.truth}\n       said: {list(said)[:2]}")
    return dataclasses.replace(outcome, reports=[], effect=None)  # These hold the models.


def problems(outcome: Outcome) -> list[str]:
    failed = [f"not counted among {name}" for name, held in outcome.checks if not held]
    return [said for said in (outcome.fault, outcome.control, *failed) if said]


def row(name: str, outcomes: dict[str, Outcome]) -> str:
    faults = [outcome.fault for outcome in outcomes.values() if outcome.fault is not None]
    controls = [outcome.control for outcome in outcomes.values() if outcome.control is not None]
    checks = Counter(check for outcome in outcomes.values() for check in outcome.checks)
    causes = [f"{sum(outcome.states_cause for outcome in outcomes.values())} state one"]
    for kind in dict.fromkeys(kind for kind, _ in checks):
        causes.append(f"{kind}: {checks[kind, True]} of {checks[kind, True] + checks[kind, False]}")
    missed = ", ".join(f"`{trial}`" for trial, outcome in outcomes.items() if problems(outcome)) or "none"
    counts = [f"{wrong.count('')} of {len(wrong)}" for wrong in (faults, controls)]
    return f"| {' | '.join([name, *counts, '; '.join(causes), missed])} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"any of {', '.join(SETS)}; all by default")
    parser.add_argument("--only", action="append", metavar="WORD", help="run the trials whose name holds this word")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the reports")
    options = parser.parse_args()
    if unknown := set(options.sets) - SETS.keys():
        parser.error(f"no set is called {unknown.pop()}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = {}
    for name in options.sets or SETS:
        chosen = (one for one in pkgutil.resolve_name(SETS[name])() if any(w in one.name for w in options.only or [""]))
        if outcomes := {trial.name: run(trial, options.verbose) for trial in chosen}:
            results[name] = outcomes
    if not results:
        parser.error("no trial has such a name")
    print("| Set | Faults located | Healthy pairs left quiet | Causes | Missed |\n|---|---|---|---|---|")
    print(*(row(name, outcomes) for name, outcomes in results.items()), sep="\n")
    return int(any(problems(outcome) for outcomes in results.values() for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
