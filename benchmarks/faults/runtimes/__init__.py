"""A PyTorch golden against what another runtime really runs. The cases are judged like those in `reported`.

The weights are random, so healthy 4-bit files are some 30% off at the output: `degraded`, with no culprit.
"""

from __future__ import annotations

from collections.abc import Iterator

from faults.reported import trials_in
from faults.runtimes import compiled, generation, on_gguf, on_jax, on_litert, on_mindspore, on_openvino
from faults.trial import Trial


def trials() -> Iterator[Trial]:
    return trials_in(compiled, generation, on_gguf, on_litert, on_openvino, on_jax, on_mindspore)
