"""Routes about the files that a run saved: checkpoints and profiles."""

from __future__ import annotations

from typing import Any

import flask

from layerglass.base.errors import LayerglassError
from layerglass.training.storage import Location, locate
from layerglass.viewer.dashboard.checkpoint_diff import compare_checkpoints
from layerglass.viewer.dashboard.routes.context import is_inside, opened
from layerglass.viewer.replies import current_workspace


def answer_checkpoints(first: str, first_number: int, second: str, second_number: int) -> list[dict[str, Any]]:
    return compare_checkpoints(_checkpoint(first, first_number), _checkpoint(second, second_number))


def _checkpoint(run: str, number: int) -> Location:
    with opened(run) as log:
        found = [saved["path"] for saved in log.lineage.get("checkpoints", []) if saved.get("number") == number]
    if not found:
        raise LayerglassError(f"{log.name} has no checkpoint {number}; a newer one may have taken its place")
    if not is_inside(found[-1]):
        flask.abort(403, f"{found[-1]}: it lies outside the viewer's folders; name it on the command line too")
    return locate(found[-1])


def answer_profile(run: str, step: int) -> dict[str, Any]:
    with opened(run) as log:
        profile = log.profile(step)
    if profile is None:
        raise LayerglassError(f"{log.name} has no profile; it may have been deleted")
    key = f"profile:{log.folder_name}:{log.attempt_id}:{step}:{profile.seconds}"
    source = current_workspace().register(profile.graph, log.folder_name, key) if profile.graph.nodes else None
    return {**profile.to_dict(), "source": source}


def answer_trace(run: str, step: int) -> flask.Response:
    with opened(run) as log:
        trace = log.profile_trace(step)
    if trace is None:
        raise LayerglassError(f"{log.name} has no trace of step {step}; it may have been deleted")
    disposition = f'attachment; filename="trace-step-{step}.json.gz"'
    return flask.Response(trace, mimetype="application/gzip", headers={"Content-Disposition": disposition})


def answer_profiles(first: str, second: str) -> dict[str, Any] | None:
    """Compares the last profile of each run. Null unless both have one."""
    from layerglass.profiling.comparison import compare_profiles

    with opened(first) as log:
        before = log.profile()
    with opened(second) as log:
        after = log.profile()
    return None if before is None or after is None else compare_profiles(before, after).to_dict()
