"""The state of the global random generators."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np


def random_state(loader: Any = None) -> dict[str, Any]:
    """With a loader, also that of the generators that it and its sampler have of their own."""
    state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
    if (torch := sys.modules.get("torch")) is not None:
        state["torch"] = torch.get_rng_state()
        for kind, functions in _accelerators(torch).items():
            if functions.is_initialized():
                state[kind] = functions.get_rng_state()
        if torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
    state["loader"] = [generator.get_state() for generator in _generators(loader)]
    return state


def set_random_state(state: dict[str, Any], loader: Any = None) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if "torch" in state:
        torch = sys.modules["torch"]
        torch.set_rng_state(state["torch"])
        for kind, functions in _accelerators(torch).items():
            if kind in state and functions.is_available():
                functions.set_rng_state(state[kind])
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(state["mps"])
    set_loader_state(state, loader)


def set_loader_state(state: dict[str, Any], loader: Any) -> None:
    for generator, saved in zip(_generators(loader), state["loader"], strict=False):
        generator.set_state(saved)


def _accelerators(torch: Any) -> dict[str, Any]:
    """Each is there only in some builds of PyTorch, or once its plug-in has been imported."""
    found = {kind: getattr(torch, kind, None) for kind in ("cuda", "xpu", "npu", "mlu", "musa")}
    return {kind: functions for kind, functions in found.items() if hasattr(functions, "get_rng_state")}


def _generators(loader: Any) -> list[Any]:
    owners = loader, getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    generators = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in generators if hasattr(generator, "get_state")]
