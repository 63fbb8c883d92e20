"""Writes the input that a report is about, in a form that `--input` reads."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.arrays import widened
from layerglass.base.errors import LayerglassError
from layerglass.base.files import write_atomically
from layerglass.diagnosis.sweep.base_input import tensors_of
from layerglass.runtimes.inputs.fitting import given_inputs
from layerglass.runtimes.model import Model


def save_inputs(models: Sequence[Model], inputs: Any, path: Path) -> str:
    """Returns a note for the report. A failure only becomes a note, so that the report is not lost."""
    tensors = tensors_of(given_inputs(models, inputs, []))
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # np.savez takes names as keywords, and so not "file".
        for name, tensor in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, tensor if tensor.dtype.kind in "biufc" else widened(tensor))
    try:
        write_atomically(path, content.getvalue())
    except LayerglassError as error:
        return f"The input was not saved: {error}."
    return f"The input is saved in {path}."
