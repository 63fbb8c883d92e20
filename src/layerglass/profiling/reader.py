"""A profile, saved or live, as the model's graph with time and memory as overlays."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import duration
from layerglass.graph import Graph
from layerglass.profiling.result import Profile


def read(model: Path | Profile) -> Graph:
    profile = Profile.load(model) if isinstance(model, Path) else model
    if not profile.graph.nodes:
        source = model if isinstance(model, Path) else profile.model
        raise LayerglassError(f"{source}: the profile holds no graph; save it with profile -o, and see its notes")
    facts = {"model": profile.model, "step": f"{duration(profile.seconds)} on {profile.device}"}
    facts |= {f"advice: {advice.kind}": advice.message for advice in profile.advice}
    return dataclasses.replace(profile.graph, metadata=facts, format="")
