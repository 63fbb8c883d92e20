"""Lets ranks agree before each collective, so that none enters one that the others will never join.

They meet in the job's key-value store. A wait there can end without harm, and one in a process group cannot.
"""

from __future__ import annotations

import time
from datetime import timedelta

import torch.distributed as dist

from layerglass.base.errors import LayerglassError
from layerglass.base.printing import first_few
from layerglass.runtimes.torch.private import default_store

Ranks = tuple[int, ...]

PATIENCE = timedelta(minutes=10)
"""As long as PyTorch waits for NCCL. A rank may be busy with its golden for minutes."""
_LEFT = "left"
_MET, _ABANDONED = b"met", b"abandoned"


class Meetings:
    """Those of one comparison."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._open: set[Ranks] = set()
        self._failure: str | None = None

    def expect(self, ranks: Ranks) -> None:
        """These ranks will meet, and so must learn if this one leaves before that."""
        if ranks[1:]:
            self._open.add(ranks)

    def meet(self, ranks: Ranks, purpose: str) -> None:
        """Returns once all have come for this same purpose. Else it raises on every rank that came."""
        if not ranks[1:]:
            return
        if self._failure:
            raise LayerglassError(self._failure)
        self._open.add(ranks)
        if reason := self._disagreement(ranks, purpose):
            self._open.remove(ranks)
            self._failure = f"{self._label}: {reason}; call diff on every rank, with the same models and options"
            raise LayerglassError(self._failure)

    def leave(self) -> None:
        for ranks in sorted(self._open):
            _arrive(ranks, _LEFT)
        self._open.clear()

    def _disagreement(self, ranks: Ranks, purpose: str) -> str | None:
        store, prefix = default_store(), _arrive(ranks, purpose)
        keys = {rank: f"{prefix}/{rank}" for rank in ranks}
        deadline, pause = time.monotonic() + PATIENCE.total_seconds(), 1e-4
        while not (is_complete := store.check(list(keys.values()))) and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, 0.05))
        # The first to decide decides for all, or one might go on just as another gives up.
        if store.compare_set(prefix, b"", _MET if is_complete else _ABANDONED) == _ABANDONED:
            absent = [str(rank) for rank, key in keys.items() if not store.check([key])]
            waited = f"rank {first_few(absent, 3)} did not come within {PATIENCE.total_seconds():g} seconds"
            return waited if absent else "a rank gave up waiting"
        for rank, key in keys.items():
            if (other := store.get(key).decode()) == _LEFT:
                return f"rank {rank} has stopped comparing, perhaps with an error of its own"
            if other != purpose:
                return f"rank {rank} is at {other}, where this rank is at {purpose}"
        return None


def _arrive(ranks: Ranks, purpose: str) -> str:
    """Signs in at these ranks' next meeting that nobody has given up on, and returns its key."""
    store, name = default_store(), f"layerglass/{'-'.join(map(str, ranks))}"
    counter = f"{name}/count/{dist.get_rank()}"
    while True:
        prefix = f"{name}/{store.add(counter, 1)}"
        if not (store.check([prefix]) and store.get(prefix) == _ABANDONED):
            store.set(f"{prefix}/{dist.get_rank()}", purpose)
            return prefix
