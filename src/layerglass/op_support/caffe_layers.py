"""What Caffe itself demands of its common layers, as its headers and layer set-up declare it."""

from __future__ import annotations

from layerglass.op_support.answers import Reason, unsupported
from layerglass.op_support.cases import Case

_MANY = 1 << 30
_ONE_TO_ONE = (
    "AbsVal ArgMax BNLL BatchNorm Dropout ELU Exp Flatten InnerProduct LRN Log MVN PReLU Power ReLU Reduction "
    "Reshape SPP Sigmoid Softmax TanH Threshold Tile"
)
# The least and most bottoms, then the least and most tops.
_BLOBS = dict.fromkeys(_ONE_TO_ONE.split(), (1, 1, 1, 1)) | {
    "Bias": (1, 2, 1, 1),
    "Concat": (1, _MANY, 1, 1),
    "Convolution": (1, _MANY, 1, _MANY),
    "Crop": (2, 2, 1, 1),
    "Deconvolution": (1, _MANY, 1, _MANY),
    "Eltwise": (2, _MANY, 1, 1),
    "Pooling": (1, 1, 1, 2),
    "Scale": (1, 2, 1, 1),
    "Slice": (1, 1, 1, _MANY),
    "Split": (1, 1, 1, _MANY),
}
_KERNEL = ("kernel_size", "kernel_h")
_NEEDED = {
    "Convolution": (("num_output",), _KERNEL),
    "Deconvolution": (("num_output",), _KERNEL),
    "InnerProduct": (("num_output",),),
    "Pooling": ((*_KERNEL, "global_pooling"),),
}


def faults(case: Case, phased: bool) -> list[Reason]:
    """In a `phased` net a layer reads each bottom once for each phase, so too many prove nothing."""
    found = [
        unsupported("schema", f"{case.op} needs {' or '.join(names)}.")
        for names in _NEEDED.get(case.op, ())
        if not any(name in case.node.attributes for name in names)
    ]
    if case.op in _BLOBS:
        least_in, most_in, least_out, most_out = _BLOBS[case.op]
        bottoms, tops = sum(bool(value and not value.constant) for value in case.inputs), len(case.outputs)
        if bottoms < least_in or (bottoms > most_in and not phased):
            found.append(unsupported("schema", f"{case.op} cannot have {bottoms} as its number of bottoms."))
        if not least_out <= tops <= most_out:
            found.append(unsupported("schema", f"{case.op} cannot have {tops} as its number of tops."))
    return found
