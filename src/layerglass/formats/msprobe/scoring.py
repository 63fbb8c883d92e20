"""The errors and the precision index of a pair of nodes, as msprobe would have written them into the file."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec import Raw

from layerglass.formats.msprobe.names import number, tensor_in
from layerglass.formats.msprobe.stored import Slots, StoredGraph, StoredNode, slots_of

STATISTICS = ("Max", "Min", "Mean", "Norm")
_THOUSANDTH, _FIVE_THOUSANDTHS = "One Thousandth Err Ratio", "Five Thousandths Err Ratio"
ERROR_FIELDS = {
    *(f"{name}{kind}" for name in STATISTICS for kind in ("AbsErr", "RelativeErr")),
    *(f"{name} diff" for name in ("Max", "Min", "Mean", "L2norm")),
    *("Cosine", "EucDist", _THOUSANDTH, _FIVE_THOUSANDTHS, "Result", "Err_message", "Requires_grad Consistent"),
}
_PASS, _WARNING, _ERROR = 0.0, 0.5, 1.0

Fields = dict[str, Any]
Pairs = list[tuple[Fields, Fields]]


def clear(node: StoredNode) -> None:
    """Take out what an earlier comparison wrote."""
    _store(node, _without_errors(node.input_data), _without_errors(node.output_data), None)


def score(graph: StoredGraph, suspect: StoredNode, golden: StoredNode, folders: Sequence[Path] = ()) -> None:
    """Write the errors into `suspect`. In tensor mode they need `folders`: the suspect's tensors, and the golden's."""
    own = _without_errors(suspect.input_data), _without_errors(suspect.output_data)
    inputs, outputs = (
        list(zip(slots.values(), slots_of(theirs).values(), strict=False))
        for slots, theirs in zip(own, (golden.input_data, golden.output_data), strict=True)
    )
    for fields, other in inputs + outputs:
        if graph.task == "md5" and "md5" in fields and "md5" in other:
            fields["Result"] = "pass" if fields["md5"] == other["md5"] else "Different"
        elif graph.task == "all" and folders:
            fields.update(_of_tensors(fields, other, folders))
        elif graph.task == "summary":
            fields.update(_of_statistics(fields, other))
    _store(suspect, *own, _index(graph, *(([], inputs) if _holds_gradients(own[0]) else (inputs, outputs))))


def own_metric(suspect: StoredNode, golden: StoredNode, statistics: Sequence[str]) -> float | None:
    """The largest relative error among these statistics of the results, up to 1. NaN and Inf count as 1."""
    own, theirs = (slots_of(node.output_data) or slots_of(node.input_data) for node in (suspect, golden))
    if not slots_of(suspect.output_data) and not _holds_gradients(own):
        return None
    return _capped_error(list(zip(own.values(), theirs.values(), strict=False)), statistics)


def _holds_gradients(inputs: Slots) -> bool:
    """msprobe stores a module's gradients as the inputs of a node that has no outputs."""
    return any(".parameters_grad." in name for name in inputs)


def _capped_error(pairs: Pairs, statistics: Sequence[str]) -> float | None:
    error = worst_error(pairs, statistics)
    return None if error is None else 1.0 if _broken(pairs) else min(error, 1.0)


def relative_error(fields: Fields, other: Fields, statistic: str) -> float | None:
    own, theirs = number(fields.get(statistic)), number(other.get(statistic))
    if own is None or theirs is None:
        return None
    if not math.isfinite(own + theirs):
        return 0.0 if str(own) == str(theirs) else math.inf
    return abs(own - theirs) / (abs(theirs) or 1.0)


def worst_error(pairs: Iterable[tuple[Fields, Fields]], statistics: Sequence[str]) -> float | None:
    errors = (relative_error(fields, other, name) for fields, other in pairs for name in statistics)
    return max((error for error in errors if error is not None), default=None)


def _without_errors(text: Raw) -> Slots:
    return {name: {k: v for k, v in slot.items() if k not in ERROR_FIELDS} for name, slot in slots_of(text).items()}


def _store(node: StoredNode, inputs: Slots, outputs: Slots, index: float | None) -> None:
    if inputs:
        node.input_data = Raw(json.dumps(inputs))
    if outputs:
        node.output_data = Raw(json.dumps(outputs))
    node.data = {key: value for key, value in (node.data or {}).items() if key not in ("precision_index", "Result")}
    if index is not None:
        node.data["precision_index"] = index


def _of_statistics(fields: Fields, other: Fields) -> Fields:
    absolute, relative = {}, {}
    for name in STATISTICS:
        if (error := relative_error(fields, other, name)) is not None:
            apart = abs((number(fields[name]) or 0.0) - (number(other[name]) or 0.0))
            absolute[f"{name}AbsErr"] = apart if math.isfinite(apart) else "N/A"
            relative[f"{name}RelativeErr"] = f"{100 * error:.4f}%" if math.isfinite(error) else "N/A"
    return {**absolute, **relative}


def _of_tensors(fields: Fields, other: Fields, folders: Sequence[Path]) -> Fields:
    import numpy as np

    from layerglass.base.arrays import widened

    loaders = [tensor_in(folder, slot.get("data_name")) for folder, slot in zip(folders, (fields, other), strict=True)]
    first, second = (load() if load else None for load in loaders)
    if first is None or second is None or first.shape != second.shape or not first.size:
        return {}
    own, theirs = (widened(tensor).astype(np.float64).reshape(-1) for tensor in (first, second))
    with np.errstate(all="ignore"):
        apart = np.where(own == theirs, 0.0, np.abs(own - theirs))  # Equal infinities, as in a mask, agree.
        relative = apart / np.maximum(np.abs(theirs), np.finfo(np.float32).eps)
        figures = {
            "Cosine": own @ theirs / (np.linalg.norm(own) * np.linalg.norm(theirs)) if apart.any() else 1.0,
            "EucDist": np.linalg.norm(apart),
            "MaxAbsErr": apart.max(),
            "MaxRelativeErr": relative.max(),
            _THOUSANDTH: np.mean(relative < 1e-3),
            _FIVE_THOUSANDTHS: np.mean(relative < 5e-3),
        }
    return {name: f"{figure:.7g}" for name, figure in figures.items()}


def _index(graph: StoredGraph, inputs: Pairs, outputs: Pairs) -> float | None:
    """None where nothing could be compared, which must not look like a pass."""
    if graph.task == "md5":
        results = [fields["Result"] == "pass" for fields, _ in inputs + outputs if "Result" in fields]
        return float(all(results) != graph.graded) if results else None
    if graph.task == "all":
        return _tensor_index(inputs, outputs, graph.graded)
    error = _capped_error(outputs, STATISTICS) if graph.task == "summary" else None
    if error is None or not graph.graded:
        return error
    before, after = (worst_error(pairs, ["Norm"]) or 0.0 for pairs in (inputs, outputs))
    if _mismatched(inputs + outputs) or (before < 0.1 and after > 0.5):
        return _ERROR
    return _WARNING if after > (10 * before or 0.1) else _PASS


def _tensor_index(inputs: Pairs, outputs: Pairs, graded: bool) -> float | None:
    def lowest(pairs: Pairs, name: str) -> float:
        return min((float(fields[name]) for fields, _ in pairs if name in fields), default=1.0)

    if graded and _mismatched(inputs + outputs):
        return _ERROR
    if not any(_THOUSANDTH in fields for fields, _ in outputs):
        return _ERROR if _broken(outputs) else None
    before, after = lowest(inputs, _THOUSANDTH), lowest(outputs, _THOUSANDTH)
    if not graded:
        return 1.0 if _broken(outputs) else 0.0 if _broken(inputs) else max(before - after, 0.0)
    if before > 0.9 and after < 0.1:
        return _ERROR
    cosine = lowest(inputs, "Cosine")
    return _WARNING if cosine > 0.9 and cosine - lowest(outputs, "Cosine") > 0.1 else _PASS


def _is_broken(fields: Fields) -> bool:
    return not all(math.isfinite(number(fields.get(name)) or 0.0) for name in ("Max", "Min"))


def _broken(pairs: Pairs) -> bool:
    return any(_is_broken(fields) for fields, _ in pairs)


def _mismatched(pairs: Pairs) -> bool:
    return any(
        (_is_broken(fields) and not _is_broken(other))
        or any(fields.get(name) != other.get(name) for name in ("dtype", "shape", "requires_grad", "value"))
        for fields, other in pairs
    )
