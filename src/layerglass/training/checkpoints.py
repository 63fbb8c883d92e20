"""Checkpoint files: one safetensors file each, whose header says all that a listing needs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.numpy

from layerglass.arrays import Array, numpy_dtype
from layerglass.buckets.path import BucketPath
from layerglass.buckets.service import BucketError
from layerglass.errors import LayerglassError, one_line, refuse_newer
from layerglass.files import strict, to_json
from layerglass.training.holders import restore
from layerglass.training.packing import array_readers, pack, unpack
from layerglass.training.storage import Location, Named, locate, on_disk, one_listing, side_by_side

CHECKPOINTS = "checkpoints"
"""The usual folder for them, inside the run's."""

_FORMAT, _VERSION = "layerglass-checkpoint", 1
_Place = TypeVar("_Place", Path, Location)
_LARGEST_HEADER = 100_000_000  # The limit that safetensors sets.
_NAME = re.compile(r"checkpoint-\d+\.safetensors")
_DAMAGED = (
    safetensors.SafetensorError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RecursionError,
    OverflowError,
)


class _NewerError(LayerglassError):
    """Unlike a file that is not ours, such a one must not be passed over."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Location
    number: int
    """From 1 up, in the order of saving."""
    step: int
    epoch: int
    """How many steps and epochs were complete."""
    time: float
    metrics: dict[str, float]
    """The loss, and whatever was logged at that step."""
    run: str
    """The folder of the run that saved it."""

    def state(self) -> dict[str, Any]:
        """All that was saved, by name: "model", "optimizer", "scheduler", "scaler", "random" and so on."""
        return read_state(self.path)

    def load(self, model: Any, **others: Any) -> None:
        """Load the weights, and the state of what else is given, as in `load(model, optimizer=optimizer)`."""
        restore({"model": model, **others}, self.state(), self.path)

    def to_dict(self) -> dict[str, Any]:
        return strict({**vars(self), "path": str(self.path)})


def list_checkpoints(folder: Named) -> list[Checkpoint]:
    """Those in a folder of checkpoints or in a run's folder, oldest first. Files that are not ours are passed over."""
    with one_listing(folder):
        return checkpoints_in(locate(folder))


def checkpoints_in(folder: Location, refusing_newer: bool = True) -> list[Checkpoint]:
    def opened(path: Location) -> Checkpoint | None:
        try:
            return open_checkpoint(path)
        except BucketError:
            raise
        except _NewerError:
            if refusing_newer:  # Or a resumed run would start over, and void its curves.
                raise
            return None
        except LayerglassError:
            return None

    paths = [path for place in (folder, folder / CHECKPOINTS) for path in place.glob("checkpoint-*.safetensors")]
    found = side_by_side(folder, opened, (path for path in paths if _NAME.fullmatch(path.name)))
    return sorted(filter(None, found), key=lambda checkpoint: checkpoint.number)


def rank_file(folder: _Place, step: int, rank: int) -> _Place:
    """Where a rank other than 0 keeps what is its own: its random state."""
    return folder / f"checkpoint-step-{step}.rank{rank}.safetensors"


def open_checkpoint(path: Location) -> Checkpoint:
    try:
        if isinstance(path, BucketPath):
            facts = _fetched_facts(path, path.stat())
        else:
            with safetensors.safe_open(path, "numpy") as file:
                facts = json.loads(_header(file, path)["facts"])
        metrics = {tag: float(value) for tag, value in facts["metrics"].items()}
        number, step, epoch = (int(facts[name]) for name in ("number", "step", "epoch"))
        return Checkpoint(path, number, step, epoch, float(facts["time"]), metrics, str(facts["run"]))
    except (OSError, *_DAMAGED) as error:
        raise _unreadable(path, error) from error


@functools.lru_cache(maxsize=2**14)
def _fetched_facts(path: BucketPath, version: object) -> dict[str, Any]:
    """Only the header is fetched, and only once."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LARGEST_HEADER:
            raise ValueError("its header is too large")
        return json.loads(_checked(json.loads(file.read(length)).get("__metadata__"), path)["facts"])


def read_state(path: Location) -> dict[str, Any]:
    numpy_dtype("bfloat16")  # Makes the dtype known to NumPy.
    try:
        with on_disk(path) as local, safetensors.safe_open(local, "numpy") as file:
            return dict(unpack(json.loads(_header(file, path)["state"]), file.get_tensor))
    except (OSError, *_DAMAGED) as error:
        raise _unreadable(path, error) from error


@contextlib.contextmanager
def stored_weights(path: Location) -> Iterator[dict[str, Callable[[], Array]]]:
    """A reader for each of the model's tensors, by name. No framework is imported."""
    numpy_dtype("bfloat16")
    try:
        with on_disk(path) as local, safetensors.safe_open(local, "numpy") as file:
            state = dict(json.loads(_header(file, path)["state"])[1])
            yield dict(array_readers(state.get("model"), file.get_tensor))
    except (OSError, *_DAMAGED) as error:
        raise _unreadable(path, error) from error


def write_state(path: Path, state: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """The file gets its name only once it is on the disk, so not even a power cut leaves half of one."""
    tree, arrays = pack(state)
    header = {"format": _FORMAT, "version": str(_VERSION), "facts": to_json(dict(facts)), "state": json.dumps(tree)}
    # safetensors writes through a private temporary file of its own. In this folder, one that a kill leaves is found.
    workshop = path.with_name(f".{path.name}.partial")
    workshop.mkdir(parents=True, exist_ok=True)
    partial = workshop / "state"
    try:
        partial.touch()
        mode = partial.stat().st_mode  # As the umask has it.
        safetensors.numpy.save_file(arrays, partial, header)
        with contextlib.suppress(OSError):  # Some mounts have no modes.
            partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


def remove_partial(folder: Path) -> None:
    """What a process left that was killed while it saved."""
    for workshop in folder.glob(".checkpoint-*.partial"):
        shutil.rmtree(workshop, ignore_errors=True)


def _header(file: Any, path: Location) -> dict[str, str]:
    return _checked(file.metadata(), path)


def _checked(header: dict[str, str] | None, path: Location) -> dict[str, str]:
    if not header or header.get("format") != _FORMAT:
        raise LayerglassError(f"{path}: not a checkpoint that layerglass saved; check the path")
    try:
        refuse_newer(f"{path}: the checkpoint", int(header["version"]), _VERSION)
    except LayerglassError as error:
        raise _NewerError(error) from None
    return header


def _unreadable(path: Location, error: BaseException) -> LayerglassError:
    return LayerglassError(f"{path}: missing, damaged or not a checkpoint ({one_line(error, 120)}); use another one")
