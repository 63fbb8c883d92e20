"""An analysis for the terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from layerglass.base.printing import first_few, printable, table
from layerglass.op_support.answers import Verdict
from layerglass.op_support.target_result import TargetResult

_WIDTH = 118
_MOST_GROUPS = {"problems": 20, "caveats": 6}
_MOST_OPS = 8
_CELLS = {Verdict.SUPPORTED: "yes", Verdict.UNSUPPORTED: "NO", Verdict.UNKNOWN: "unknown"}


def as_text(title: str, results: Sequence[TargetResult]) -> str:
    blocks = ["\n".join(_target(title, result.facts)) for result in results]
    if len(results) > 1:
        blocks.append(_matrix(results))
    return "\n\n".join(blocks)


def _target(title: str, facts: Mapping[str, Any]) -> Iterator[str]:
    counts = facts["counts"]
    tally = ", ".join(f"{count:,} {word}" for word, count in counts.items())
    yield printable(f"{title} on {facts['name']}: {tally}")
    yield _entry("Evidence", _sentence("; then ".join(facts["evidence"])))
    for note in facts["notes"]:
        yield _entry("Note", note)
    optimistic, pessimistic = facts["pieces"]["if_unknown_runs"], facts["pieces"]["if_unknown_fails"]
    split = _pieces(optimistic) + (
        f" if the unknown operators run; {_pieces(pessimistic)} if they do not" * (pessimistic != optimistic)
    )
    yield _entry("Pieces", f"{split}.")
    for key, most in _MOST_GROUPS.items():
        for group in facts[key][:most]:
            yield ""
            yield _entry(group["status"].capitalize() if key == "problems" else "Caveat", " ".join(group["reasons"]))
            more = ", ..." * (group["count"] > len(group["examples"]))
            yield _entry("", f"{_ops(group['ops'])}: {', '.join(group['examples'])}{more}")
        if len(facts[key]) > most:
            yield ""
            yield _entry("", f"... and {len(facts[key]) - most:,} more kinds of {key}, which --json lists.")
    for remedy in facts["remedies"]:
        yield ""
        yield _entry("Remedy", remedy["advice"])
        left = f"Problems remain in {_listed(remedy['leaves'])}" if remedy["leaves"] else "No problem remains"
        yield _entry("", f"Fixes {_ops(remedy['cures'])}. {left}. Checked on {remedy['checked']}.")


def _matrix(results: Sequence[TargetResult]) -> str:
    """A row for each operator type. A cell gives the worst verdict, and to how many it applies if not to all."""
    totals = Counter(site.node.op for site in results[0].answers)
    rows = [["Operator", "Count"], *([op, f"{count:,}"] for op, count in totals.most_common())]
    for result in results:
        verdicts = {answer: answer.verdict for answer in set(result.answers.values())}
        tally = Counter((site.node.op, verdicts[answer]) for site, answer in result.answers.items())
        rows[0].append(result.name)
        for row, (op, total) in zip(rows[1:], totals.most_common(), strict=True):
            worst = next(verdict for verdict in Verdict if tally[op, verdict])
            row.append(_CELLS[worst] + f" ({tally[op, worst]:,})" * (tally[op, worst] < total))
    return table(rows, numbers=[1])


def _pieces(pieces: Mapping[str, int]) -> str:
    return f"{pieces['device']:,} on the target and {pieces['cpu']:,} off it"


def _ops(counts: Mapping[str, int]) -> str:
    return _listed([f"{count:,} {op}" for op, count in counts.items()])


def _listed(items: Sequence[str]) -> str:
    return first_few(items, _MOST_OPS, "more types")


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def _entry(label: str, text: str) -> str:
    first = f"  {label:<13}"
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )
