"""A run's row in the list, and a cache of rows, so that a later viewer need not read the run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.errors import LayerglassError
from layerglass.base.files import strict, write_atomically
from layerglass.training import cache, tags
from layerglass.training.listing import flat, metric_columns
from layerglass.training.log import RunLog, findings_and_problems, subfolders_of
from layerglass.viewer.dashboard.downsampling import downsample

Row = dict[str, Any]
"""Strict JSON."""

CachedRows = dict[str, tuple[str, list[Row]]]
"""By a run's name: the signature that its files had, and its attempts' rows then."""

_VERSION = 5  # Raise it whenever the same run would get another row.
_SPARK_COLUMNS = 32
_RECORDED = ["model", "parameters", "optimizer", "learning_rate", "batch_size", "scheduler", "loss_function"]
_RECORDED += ["optimizer_settings", "dataset", "seeds"]


def summarize(run: RunLog) -> Row:
    lineage = exact(run.lineage)
    findings, problems = findings_and_problems(run)
    last = {tag: float(run.scalar(tag)[1][-1]) for tag in run.tags() if not tags.is_internal(tag)}
    final = {tag: float(got) for tag, got in flat(lineage.get("metrics", {})).items() if _is_number(got)}
    ranked = [key.partition(".")[2] for key in metric_columns([flat(last, "metric.")])]
    main = tags.training_loss(run) or next(iter(ranked), None)
    config, pipeline = flat(lineage.get("config", {})), lineage.get("pipeline")
    recorded = flat({name: lineage[name] for name in _RECORDED if name in lineage and name not in config})
    git, parent = lineage.get("git"), lineage.get("resumed_from")
    recorded |= {"git.commit": str(git["commit"])[:10]} if isinstance(git, dict) and git.get("commit") else {}
    row = {
        "status": run.status,
        "tool": run.tool,
        "started": min((float(run.times(tag)[0]) for tag in last), default=None),
        "updated": run.updated,
        "step": run.last_step(),
        "config": config,
        "recorded": recorded,
        "metrics": last | final,
        "curves": list(last),
        "spark": None if main is None else _sparkline(run, main),
        "findings": [{"kind": found.kind, "title": found.title, "step": found.step} for found in findings],
        "pipeline": digest(json.dumps(pipeline, sort_keys=True)) if pipeline else None,
        "resumed": parent if isinstance(parent, dict) and isinstance(parent.get("run"), str) else None,
        "problems": problems,
        "subfolders": subfolders_of(run),
    }
    return strict(row)


def unreadable(problem: str) -> Row:
    nothing = dict.fromkeys(("tool", "started", "updated", "step", "spark", "pipeline", "resumed", "parent"))
    empty: Row = {"config": {}, "recorded": {}, "metrics": {}, "curves": [], "findings": [], "subfolders": []}
    return {"key": "", "signature": None, "status": "unknown", **nothing, **empty, "problems": [problem]}


def exact(facts: Any) -> Any:
    """A browser would round a whole number as large as a seed, so it is sent as text."""
    if isinstance(facts, dict):
        return {key: exact(fact) for key, fact in facts.items()}
    if isinstance(facts, list):
        return [exact(fact) for fact in facts]
    return str(facts) if isinstance(facts, int) and abs(facts) > 2**53 else facts


def read_cached_rows(root: str) -> CachedRows:
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        if (path := _cache_for(root)) is not None:
            return {name: (signature, rows) for name, (signature, rows) in json.loads(path.read_bytes()).items()}
    return {}


def write_cached_rows(root: str, rows: CachedRows) -> None:
    with contextlib.suppress(OSError, LayerglassError):
        if (path := _cache_for(root)) is not None:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, json.dumps(rows).encode())


def _cache_for(root: str) -> Path | None:
    folder, name = cache.folder(), digest(f"{version('layerglass')} {root}")
    return None if folder is None else folder / "run-lists" / f"{name}.{_VERSION}.json"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def _is_number(fact: Any) -> bool:
    return (isinstance(fact, int | float) and not isinstance(fact, bool)) or fact in ("nan", "inf", "-inf")


def _sparkline(run: RunLog, tag: str) -> dict[str, Any]:
    """Whole numbers from 0 to 100, and None where the curve is not finite."""
    steps, values = run.scalar(tag)
    if (steps[1:] < steps[:-1]).any() or steps[0] == steps[-1]:  # It has no axis, so the logged order will do.
        steps = np.arange(len(steps))
    kept = downsample(steps.astype(np.float64), values, _SPARK_COLUMNS).kept
    xs, ys = steps[kept].astype(np.float64), values[kept] / 2  # Halved, so that their range cannot overflow.
    finite = ys[np.isfinite(ys)]
    low, span = (finite.min(), np.ptp(finite)) if len(finite) else (0.0, 0.0)
    heights = 100 * ((ys - low) / span) if span else ys - low + 50
    return {
        "tag": tag,
        "xs": np.round(100 * (xs - xs[0]) / (np.ptp(xs) or 1)).astype(int).tolist(),
        "ys": [round(height) if math.isfinite(height) else None for height in heights.tolist()],
    }
