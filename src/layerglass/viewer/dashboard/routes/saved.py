"""Answers from what a run saved on its way: checkpoints and profiles."""

from __future__ import annotations

import flask
from msgspec import Struct

from layerglass.base.errors import LayerglassError
from layerglass.training.storage import Location, locate
from layerglass.viewer.dashboard.drift import compare_checkpoints
from layerglass.viewer.dashboard.routes.asking import asked, is_inside, opened
from layerglass.viewer.replies import current_workspace, reply


class _Pair(Struct):
    first: str
    first_number: int
    second: str
    second_number: int


def answer_checkpoints() -> flask.Response:
    pair = asked(_Pair)
    paths = _checkpoint(pair.first, pair.first_number), _checkpoint(pair.second, pair.second_number)
    return reply(compare_checkpoints(*paths))


def _checkpoint(name: str, number: int) -> Location:
    with opened(name) as run:
        found = [saved["path"] for saved in run.lineage.get("checkpoints", []) if saved.get("number") == number]
    if not found:
        raise LayerglassError(f"{run.name} has no checkpoint {number}; a newer one may have taken its place")
    if not is_inside(found[-1]):
        flask.abort(403, f"{found[-1]}: it lies outside the viewer's folders; name it on the command line too")
    return locate(found[-1])


class _Profiled(Struct):
    run: str
    step: int


def answer_profile() -> flask.Response:
    wanted = asked(_Profiled)
    with opened(wanted.run) as run:
        profile = run.profile(wanted.step)
    if profile is None:
        raise LayerglassError(f"{run.name} has no profile; it may have been deleted")
    key = f"profile:{run.folder_name}:{run.attempt_id}:{wanted.step}:{profile.seconds}"
    source = current_workspace().register(profile.graph, run.folder_name, key) if profile.graph.nodes else None
    return reply({**profile.to_dict(), "source": source})


def answer_trace() -> flask.Response:
    wanted = asked(_Profiled)
    with opened(wanted.run) as run:
        trace = run.profile_trace(wanted.step)
    if trace is None:
        raise LayerglassError(f"{run.name} has no trace of step {wanted.step}; it may have been deleted")
    disposition = f'attachment; filename="trace-step-{wanted.step}.json.gz"'
    return flask.Response(trace, mimetype="application/gzip", headers={"Content-Disposition": disposition})


class _Runs(Struct):
    first: str
    second: str


def answer_profiles() -> flask.Response:
    """The last of each run. Null unless both have one."""
    from layerglass.profiling.comparison import compare_profiles

    pair = asked(_Runs)
    with opened(pair.first) as run:
        first = run.profile()
    with opened(pair.second) as run:
        second = run.profile()
    return reply(None if first is None or second is None else compare_profiles(first, second).to_dict())
