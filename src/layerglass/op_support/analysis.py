"""The result of `analyze`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from layerglass.base.errors import LayerglassError
from layerglass.base.files import write_atomically
from layerglass.graph import Graph
from layerglass.op_support import csv_files
from layerglass.op_support.answers import Answer, Verdict
from layerglass.op_support.cases import Known
from layerglass.op_support.survey import Survey
from layerglass.op_support.target_result import TargetResult
from layerglass.op_support.text import as_text

_VERSION = 1


class Analysis:
    """Prints as the command does."""

    def __init__(self, model: str, survey: Survey, results: list[TargetResult]) -> None:
        self._model, self._survey, self._results = model, survey, results

    @property
    def unsupported(self) -> int:
        """How many operators are known not to run, summed over the targets."""
        return sum(result.facts["counts"]["unsupported"] for result in self._results)

    @functools.cached_property
    def graph(self) -> Graph:
        """The model with overlays: "support:TARGET" for each target, and "support" with the worst of them.

        Each gives "supported", "unknown" or "unsupported" for an operator together with its bodies. Subgraphs and
        functions have the same overlays. "reasons" has the sentences behind them.
        """
        for site in self._survey.sites:
            verdicts = {f"support:{result.name}": result.deep[site] for result in self._results}
            for name, verdict in (verdicts | {"support": min(verdicts.values())}).items():
                site.graph.overlays.setdefault(name, {})[site.index] = verdict.word
            reasons = ((result.name, reason) for result in self._results for reason in result.answers[site].reasons)
            if texts := [f"{target}: {reason.text}" for target, reason in reasons]:
                site.graph.overlays.setdefault("reasons", {})[site.index] = texts
        return self._survey.graph

    def to_dict(self) -> dict[str, Any]:
        """The same as --json."""
        return {
            "version": _VERSION,
            "model": self._model,
            "format": self._survey.graph.format,
            "targets": [copy.deepcopy(result.facts) for result in self._results],
            "operators": [
                {
                    "name": site.node.name,
                    "op": site.node.op,
                    "domain": site.cases[0].domain,
                    "inside": site.place or None,
                    "targets": {result.name: _described(result.answers[site]) for result in self._results},
                }
                for site in self._survey.sites
            ],
        }

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write result.csv, and matrix.csv for several targets. Returns their paths."""
        contents = {"result.csv": csv_files.result_sheet(self._results)}
        if len(self._results) > 1:
            contents["matrix.csv"] = csv_files.matrix_sheet(self._survey.sites, self._results)
        made = _made(Path(folder))
        for name in reversed(contents):  # If anything fails, an earlier result.csv is still there.
            write_atomically(made / name, contents[name])
        return [made / name for name in contents]

    def render(self, path: str | os.PathLike[str]) -> None:
        """Draw the graph coloured by support, as .svg, .png, .pdf or .dot."""
        from layerglass.drawing import render
        from layerglass.op_support.picture import SupportParser

        graph = dataclasses.replace(self._survey.graph, name=self.title)
        # Folding must hide no problem: neither in arithmetic on constants and shapes, nor in a block that looks alike.
        flagged = (s for o in self._results for s, answer in o.answers.items() if answer.verdict != Verdict.SUPPORTED)
        folds = all(Known.AT_RUN_TIME in s.cases[0].known and s.node.op not in ("Shape", "Size") for s in flagged)
        render(graph, path, parser=SupportParser(self._results), fold_constants=folds, fold_repeats=False)

    @property
    def title(self) -> str:
        return f"{Path(self._model).name} on {', '.join(result.name for result in self._results)}"

    def __repr__(self) -> str:
        return as_text(Path(self._model).name or self._model, self._results)


def check_folder(folder: Path) -> None:
    """Refuse a folder that cannot be made or written, without making it."""
    nearest = next((place for place in (folder, *folder.parents) if os.path.exists(place)), folder)  # noqa: PTH110
    if not nearest.is_dir():
        raise LayerglassError(f"{nearest}: a file, not a folder; name the folder for result.csv")
    if not os.access(nearest, os.W_OK):
        raise LayerglassError(f"{nearest}: cannot write there; choose another folder")


def _made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LayerglassError(f"{folder}: cannot make the folder ({error.strerror}); choose another") from error
    return folder


def _described(answer: Answer) -> dict[str, Any]:
    engine = None if answer.engine == "UNKNOWN" else answer.engine
    return {
        "status": answer.verdict.word,
        "evidence": answer.evidence,
        "reasons": [{"status": r.verdict.word, "kind": r.kind, "text": r.text} for r in answer.reasons],
        "op_name": answer.op_name or None,
        "op_type": answer.op_type or None,
        "engine": None if answer.predicted else engine,
        "predicted_engine": engine if answer.predicted else None,
    }
