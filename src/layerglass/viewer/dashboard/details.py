"""What a run's own page needs at first: its findings, what it logged, and what it did not."""

from __future__ import annotations

from typing import Any

from layerglass.training import tags
from layerglass.training.log import RunLog, findings_and_problems
from layerglass.viewer.dashboard import layers
from layerglass.viewer.dashboard.axes import counts_epochs
from layerglass.viewer.dashboard.summaries import exact

_FAMILIES = {"time": "timing", "losses": "loss_parts", "learning_rate": "learning_rate"}


def describe(run: RunLog) -> dict[str, Any]:
    lineage = exact(run.lineage)
    findings, problems = findings_and_problems(run)
    measured = {measure: layers.layer_tags(run, measure) for measure in layers.MEASURES}
    logged = {kind: run.tags(kind) for kind in ("histogram", "image", "text", "tensor")}
    checkpoints, pipeline = lineage.pop("checkpoints", []), lineage.pop("pipeline", [])
    known = {
        "loss": tags.training_loss(run),
        "held_out": tags.held_out_loss(run),
        "learning_rate": tags.learning_rate(run),
        "gradient_norm": measured["gradient_norm"] or tags.total_gradient_norm(run),
        "update_ratio": measured["update_ratio"],
        "data_wait": "time/data_wait" in run.tags(),
        "config": lineage.get("config"),
    }
    return {
        "findings": [finding.to_dict() for finding in findings],
        "problems": problems,
        "lineage": lineage,
        "pipeline": pipeline,
        "checkpoints": checkpoints,
        "plots": _plots(run, measured),
        "loss": tags.falling_loss(run),
        "logged": logged,
        "measures": [measure for measure, found in measured.items() if found],
        "profiles": run.profile_steps(),
        "has_graph": bool(run.ranks_of("", "graph")),
        "missing": [name for name, found in known.items() if not found],
    }


def _plots(run: RunLog, measured: dict[str, layers.Measured]) -> list[dict[str, Any]]:
    """Each scalar is on one chart. The losses share one, and so does each measure of the layers."""
    plots: dict[str, dict[str, Any]] = {}
    placed = set()

    def place(tag: str | None, section: str, family: str | None = None, label: str | None = None) -> None:
        if tag is not None and tag not in placed:
            placed.add(tag)
            key = f"family {family}" if family else f"tag {tag}"
            plot = plots.setdefault(key, {"key": key, "section": section, "family": family, "lines": []})
            ranks = run.ranks_of(tag)
            plot["lines"] += [
                {"tag": tag, "label": label or tag, "rank": rank if len(ranks) > 1 else None} for rank in ranks
            ]

    place(tags.training_loss(run), "training", "loss")
    place(tags.held_out_loss(run), "training", "loss")
    place(tags.learning_rate(run), "optimizer", "learning_rate")
    place(tags.total_gradient_norm(run), "optimizer")
    for measure, found in measured.items():
        for name, (tag, _) in found.items():
            is_logarithm = tag.startswith("logUpdateRatio/")
            place(tag, "optimizer", "log_update_ratio" if is_logarithm else measure, name)
    for tag in sorted(run.tags(), key=lambda tag: not tags.is_loss(tag)):
        family = _FAMILIES.get(tag.partition("/")[0])
        is_aside = tags.is_internal(tag) or counts_epochs(tag)
        place(tag, "optimizer" if family == "learning_rate" else "other" if is_aside else "training", family)
    return list(plots.values())
