"""Advice on what to try, for each part that takes a large share of a step."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from layerglass.profiling.measured import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, PYTHON, Cost, Place
from layerglass.profiling.result import Advice, Profile

_MUCH, _MOST = 0.3, 0.7
_ONE_LAYER = 0.4
_FEWEST_LAYERS = 4
_USUAL_BACKWARD = 2  # Times the forward pass.

_PHASES = {
    DATA: "Waiting for data takes {share} of a step. Give the loader more workers (num_workers, persistent_workers), "
    "or do its slow transforms once, ahead of training.",
    OPTIMIZER: "The optimizer takes {share} of a step. Try fused=True, or a larger batch for each of its steps.",
}
# The operators' names are matched in lower case and without underscores.
_FAMILIES = (
    (
        "communication",
        r".*(c10d|nccl|gloo|allreduce|allgather|reducescatter).*",
        _MUCH,
        "Talking to other ranks takes {share} ({names}). Profile the other ranks, since this one may be waiting for "
        "them, and accumulate gradients under no_sync().",
    ),
    (
        "quantization",
        r"(dynamic)?(de)?quantize(linear|pertensor|perchannel)?|fakequantize.*",
        0.2,
        "Quantizing and dequantizing take {share} ({names}). Quantize statically, and the operators between two "
        "quantized ones too, so that tensors stay integers.",
    ),
    (
        "copies",
        r"copy|clone|contiguous|to|typeas|cat|stack|reshape|repeat|pad|transpose|cast|concat|reorder.*|memcpy.*",
        _MUCH,
        "Copying and converting tensors takes {share} ({names}). Keep to one dtype, layout and device.",
    ),
    (
        "arithmetic",
        r"linear|(add|b|badd)?b?mm|.*(matmul|gemm).*|(fused|qlinear|mkldnn)?conv(\dd|olution|integer|transpose.*)?",
        _MOST,
        "Matrix products and convolutions take {share} ({names}), so the time goes into the model's real work. What "
        "cuts it is a smaller model or input, or a lower precision (check that with layerglass diff).",
    ),
)


def advise(profile: Profile, costs: Mapping[Place, Cost], plain_seconds: float | None) -> list[Advice]:
    """The largest share comes first. `plain_seconds` are those of a step without the profiler."""
    if profile.seconds <= 0:
        return []
    # The profiler does its own work between the operators, and the model must not be blamed for that.
    overhead = 0.0 if plain_seconds is None else max(1 - plain_seconds / profile.seconds, 0.0)
    found = [*_of_phases(profile, overhead), *_of_layers(profile, costs, overhead), *_of_operators(profile)]
    return [advice for _, advice in sorted(found, key=lambda entry: -entry[0])]


def _of_phases(profile: Profile, overhead: float) -> Iterator[tuple[float, Advice]]:
    shares = {phase: seconds / profile.seconds for phase, seconds in profile.phases.items()}
    for phase, message in _PHASES.items():
        if (share := shares.get(phase, 0)) >= _MUCH:
            yield share, Advice(phase, message.format(share=f"{share:.0%}"))
    if (share := shares.get(OTHER, 0)) - overhead >= _MUCH * (1 - overhead):
        if profile.device != "cpu" and profile.framework == "pytorch":
            message = (
                f"The device is idle for {share:.0%} of a step, waiting for Python. Try a larger batch or "
                "torch.compile, and keep .item() and .cpu() out of the loop."
            )
            yield share, Advice("idle", message)
        elif BACKWARD in shares:
            message = f"{share:.0%} of a step goes into the loop's own code, such as logging, metrics or loading data."
            yield share, Advice(OTHER, f"{message} The trace shows when.")
        elif profile.framework == "onnx":
            yield share, Advice(OTHER, f"{share:.0%} of a run passes between operators. Try a larger batch.")
    if (share := shares.get(BACKWARD, 0)) >= 0.5 and share > 2 * _USUAL_BACKWARD * shares.get(FORWARD, 1):
        slowest = max(profile.operators, key=lambda row: row.backward_seconds)
        message = (
            f"The backward pass takes {share / shares[FORWARD]:.1f} times as long as the forward pass, where about "
            f"{_USUAL_BACKWARD} is usual. The largest part, {slowest.backward_seconds / profile.phases[BACKWARD]:.0%}, "
            f"is that of {slowest.operator}."
        )
        yield share, Advice(BACKWARD, message)


def _of_layers(profile: Profile, costs: Mapping[Place, Cost], overhead: float) -> Iterator[tuple[float, Advice]]:
    slowest = max(profile.modules, key=lambda row: row.self_seconds)
    share = slowest.self_seconds / profile.seconds
    python = sum(row.seconds for row in profile.operators if row.operator == PYTHON) / profile.seconds
    if share >= _ONE_LAYER and len(profile.modules) > _FEWEST_LAYERS:
        inside = Counter[str]()
        for place, cost in costs.items():
            inside[place.operator] += cost.seconds * (place.module == slowest.module)  # type: ignore[assignment]
        operator = inside.most_common(1)[0][0]
        named = f"{slowest.module} ({slowest.type})".removesuffix(" ()") if slowest.module else "The model's own code"
        if operator == PYTHON:
            python -= inside[PYTHON] / profile.seconds
            what = "outside any operator. Look there for Python loops, NumPy calls or waiting."
        else:
            what = f"in {operator}. That is the one place worth making smaller or faster."
        yield share, Advice("layer", f"{named} alone takes {share:.0%} of a step, most of all {what}")
    if python - overhead >= _ONE_LAYER * (1 - overhead):
        message = (
            f"{python:.0%} of a step passes in Python between operators, the profiler's own work included. They are "
            "too small to fill the machine: try a larger batch or torch.compile."
        )
        yield python, Advice("python", message)


def _of_operators(profile: Profile) -> Iterator[tuple[float, Advice]]:
    for kind, pattern, least, message in _FAMILIES:
        rows = [row for row in profile.operators if re.fullmatch(pattern, row.operator.lower().replace("_", ""))]
        if (share := sum(row.seconds for row in rows) / profile.seconds) >= least:
            names = ", ".join(row.operator for row in rows[:3])
            yield share * (kind != "arithmetic"), Advice(kind, message.format(share=f"{share:.0%}", names=names))
