"""SmoothQuant multiplies a layer's input by one factor for each channel, and divides its weight by the same.

Both then differ from the golden's, and neither is a fault of its own.
"""

from __future__ import annotations

from layerglass.graph import ABSENT
from layerglass.graph.operators import Op
from layerglass.runtimes.dataflow import Dataflow


def smoothing_before(flow: Dataflow, value: int) -> int | None:
    """The step that scales the channels, if the value is only its result, quantized."""
    is_quantized = False
    while (step := flow.producer[value]) != ABSENT and flow.reads[step] and not flow.works[step]:
        is_quantized |= flow.canonical[step] is Op.QUANTIZE
        value = flow.reads[step][0]
    if step == ABSENT or not is_quantized or flow.canonical[step] is not Op.MUL:
        return None
    return step if any(not flow.signal[read] and flow.sizes[read] > 1 for read in flow.reads[step]) else None
