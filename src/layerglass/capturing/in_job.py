"""The side of `layerglass capture -- COMMAND` that runs inside the job's own processes."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.base.warn_once import Warner
from layerglass.capturing.command import VARIABLE, Order
from layerglass.capturing.session import claim_folder, own_rank, rank_folder
from layerglass.formats.capture.writer import StepWriter


def start() -> None:
    """Call it once PyTorch is imported."""
    if VARIABLE in os.environ:
        from layerglass.runtimes.torch.capture.no_dropout import switch_off_dropout
        from layerglass.runtimes.torch.capture.script import ScriptRecorder

        order = Order.from_text(os.environ[VARIABLE])
        if order.no_dropout:
            switch_off_dropout()
        ScriptRecorder(_Job(order)).install()


class _Job:
    def __init__(self, order: Order) -> None:
        self.steps = range(order.start, order.start + order.steps)
        self.operators, self.modules, self.stops = order.level == "op", order.modules, not order.keep_going
        self._order, self._warner = order, Warner()
        self._folder: Path | None = None
        self._latest: StepWriter | None = None
        self._noted: set[str] = set()

    def writer(self, step: int) -> StepWriter | None:
        if "trouble" in self._noted or (self._latest and self._latest.failed):
            self.note("trouble")
            return None
        if self._folder is None:  # Only now does the process know its rank.
            folder = rank_folder(self._order.folder, rank := own_rank())
            try:
                claim_folder(folder, {"rank": rank, "level": self._order.level, "tensors": self._order.tensors}, step)
            except LayerglassError as error:
                self._warner.warn("folder", f"process {os.getpid()} is not recorded: {error}")
                self.note("trouble")
                return None
            self._folder = folder
        self._latest = StepWriter(self._folder, step, self._order.tensors, lambda text: self._warner.warn(text, text))
        return self._latest

    def is_stopped(self) -> bool:
        return Path(self._order.notes, "stopped").exists()

    def note(self, event: str) -> None:
        if event not in self._noted:
            self._noted.add(event)
            with contextlib.suppress(OSError):
                Path(self._order.notes, event).touch()
