"""Runs a model on given inputs and captures it, for `layerglass capture`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from layerglass.base.errors import LayerglassError, described
from layerglass.capturing.session import capture, claim_folder, rank_folder
from layerglass.capturing.traced import write_trace
from layerglass.formats.capture.writer import StepWriter
from layerglass.runtimes.abilities import Hookable, Seedable
from layerglass.runtimes.dataflow import Dataflow
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.model import Model
from layerglass.runtimes.trace import Trace


def capture_run(
    model: Model,
    inputs: Any,
    folder: str | os.PathLike[str],
    level: Any = "op",
    tensors: bool = True,
    backward: bool = False,
    modules: Sequence[str] = (),
    check: Callable[[Model, Mapping[str, Any], Trace], list[str]] = lambda model, feeds, trace: [],
    eager: bool = False,
) -> list[str]:
    """Returns notes. A model that takes no hooks is traced, and `check` may add to its trace and to the notes."""

    @contextlib.contextmanager
    def capturing(thing: Any) -> Iterator[None]:
        with capture(thing, folder, level, tensors, modules=modules, first_step=0, eager=eager) as recording:
            try:
                yield
            except Exception as error:
                recording._abandoned = True  # Half a step would block the next try.
                if isinstance(error, LayerglassError):
                    raise
                raise LayerglassError(
                    f"{model.label}: it does not run on these inputs ({described(error)}); check them"
                ) from error

    (feeds,), notes = fit_inputs([model], inputs)
    if isinstance(model, Hookable):
        model.run_captured(feeds.arguments, backward, capturing)
    elif backward or modules or level != "op":
        raise LayerglassError(f"{model.label}: --backward, --module and --level are for PyTorch models; leave them out")
    else:
        home = rank_folder(folder, 0)
        step = claim_folder(home, {"rank": 0, "level": level, "tensors": tensors}, 0)
        with model.seeded() if isinstance(model, Seedable) else contextlib.nullcontext():
            trace = model.trace(feeds.arguments, keep_all=True)
        notes = notes + check(model, feeds.arguments, trace)
        writer = StepWriter(home, step, tensors)
        write_trace(Dataflow(model, feeds.arguments, True, trace), writer)
        writer.close()
        if writer.failed:
            raise LayerglassError(f"{folder}: the capture is cut off; choose a folder with more room")
    return notes + model.notes
