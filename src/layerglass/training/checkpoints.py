"""Checkpoint files: one safetensors file each, whose header says all that a listing needs.

The metadata of `checkpoint-<number>.safetensors` has `format`, `version`, `facts` and `state`.
- `facts` is JSON: `number`, `step`, `epoch`, `time`, `metrics`, `run` and `ranks`. The files with the other ranks'
  random state start with `ranks`, or else with "checkpoint-step-<step>", and end in ".rank<N>.safetensors".
- `state` is a JSON tree of scalars, and of lists that start with a kind: dict, counter, list, tuple, set, float, bytes,
  or torch, numpy and number with a tensor's name, dtype and shape. At its top are `model`, `optimizer`, `random`,
  `data` (the place in the epoch) and the other names that `watch` was given.
- `checksums` maps each tensor's name to the CRC-32 of its bytes. `checksum` covers `facts`, `state` and `checksums`. A
  file without them is read unchecked, so a cut is noticed but a changed weight is not.

The model's tensors are named "model." and then as in its state dict. Tied ones are stored once. A process holds
`.saving.lock` while it trains, and branches.py describes `branches.json`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.numpy

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.buckets.path import BucketPath
from layerglass.base.errors import LayerglassError, one_line, refuse_newer
from layerglass.base.files import strict, to_json
from layerglass.training.packing import array_readers, pack, unpack
from layerglass.training.state import restore
from layerglass.training.storage import MALFORMED, Location, Named, locate, on_disk, one_listing, parallel_map

CHECKPOINTS = "checkpoints"
"""The usual folder for them, inside the run's."""

_FORMAT, _VERSION = "layerglass-checkpoint", 1
_Place = TypeVar("_Place", Path, Location)
_LARGEST_HEADER = 100_000_000  # The limit that safetensors sets.
_NAME = re.compile(r"checkpoint-([0-9]+)\.safetensors")
_LOCK = ".saving.lock"
_CHECKED = ("facts", "state", "checksums")
_DAMAGED = (safetensors.SafetensorError, OSError, *MALFORMED)


class _NewerError(LayerglassError):
    """A checkpoint from a newer release. Unlike another tool's file, it must not be skipped."""


class _ForeignError(LayerglassError):
    """A sound file that something else has saved."""


class DamagedError(LayerglassError):
    """`problem` is the message without its advice, for a warning."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; use another one")
        self.problem = problem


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
    _ranks: str = dataclasses.field(default="", repr=False)
    """How the names of the other ranks' files begin."""
    _has_checksums: bool = dataclasses.field(default=True, repr=False)

    def state(self) -> dict[str, Any]:
        """All that was saved, by name: "model", "optimizer", "scheduler", "scaler", "random" and so on."""
        return read_state(self.path)

    def load(self, model: Any, **others: Any) -> None:
        """Load the weights, and the state of what else is given, as in `load(model, optimizer=optimizer)`."""
        restore({"model": model, **others}, self.state(), self.path)

    def to_dict(self) -> dict[str, Any]:
        facts = {name: fact for name, fact in vars(self).items() if not name.startswith("_")}
        return strict({**facts, "path": str(self.path)})


def list_checkpoints(folder: Named) -> list[Checkpoint]:
    """Those of every branch in a folder of checkpoints or a run's folder, oldest first. Other files are passed over."""
    with one_listing(folder):
        return checkpoints_in(locate(folder))


def checkpoints_in(folder: Location, refusing_newer: bool = True) -> list[Checkpoint]:
    found = [
        saved for place in (folder, folder / CHECKPOINTS) for saved in files_by_number(place, refusing_newer).values()
    ]
    return sorted((saved for saved in found if isinstance(saved, Checkpoint)), key=lambda saved: saved.number)


def files_by_number(folder: Location, refusing_newer: bool = True) -> dict[int, Checkpoint | DamagedError]:
    """By the number in each file's name, oldest first. Only the headers are read."""

    def opened(path: Location) -> Checkpoint | DamagedError | None:
        try:
            return open_checkpoint(path)
        except DamagedError as error:
            return error
        except _NewerError:
            if refusing_newer:  # Or a resumed run would go on from an older one.
                raise
            return None
        except _ForeignError:
            return None

    names = ((_NAME.fullmatch(path.name), path) for path in folder.glob("checkpoint-*.safetensors"))
    paths = dict(sorted(((int(name[1]), path) for name, path in names if name), key=lambda pair: pair[0]))
    found = zip(paths, parallel_map(folder, opened, paths.values()), strict=True)
    return {
        number: dataclasses.replace(saved, number=number) if isinstance(saved, Checkpoint) else saved
        for number, saved in found
        if saved is not None
    }


def file_name(number: int) -> str:
    return f"checkpoint-{number:06d}.safetensors"


def rank_file(folder: _Place, stem: str, rank: int) -> _Place:
    """Where a rank other than 0 keeps what is its own: its random state."""
    return folder / f"{stem}.rank{rank}.safetensors"


def open_checkpoint(path: Location) -> Checkpoint:
    try:
        if isinstance(path, BucketPath):
            header = _fetched_header(path, path.stat())
        else:
            with safetensors.safe_open(path, "numpy") as file:
                header = _checked(file.metadata(), path)
        facts = json.loads(header["facts"])
        metrics = {tag: float(value) for tag, value in facts["metrics"].items()}
        number, step, epoch = (int(facts[name]) for name in ("number", "step", "epoch"))
        time, run, ranks = float(facts["time"]), str(facts["run"]), str(facts.get("ranks", f"checkpoint-step-{step}"))
        return Checkpoint(path, number, step, epoch, time, metrics, run, ranks, "checksums" in header)
    except _DAMAGED as error:
        raise _unreadable(path, error) from error


@functools.lru_cache(maxsize=2**14)
def _fetched_header(path: BucketPath, version: object) -> dict[str, str]:
    """Only the header is fetched, and only once."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _LARGEST_HEADER:
            raise ValueError("its header is too large")
        header = _checked(json.loads(file.read(length)).get("__metadata__"), path)
    return dict.fromkeys(header, "") | {"facts": header["facts"]}  # The rest is large, and is not needed.


def read_state(path: Location) -> dict[str, Any]:
    with _opened(path) as (tree, read):
        return dict(unpack(tree, read))


@contextlib.contextmanager
def stored_weights(path: Location) -> Iterator[dict[str, Callable[[], Array]]]:
    """A reader for each of the model's tensors, by name. No framework is imported."""
    with _opened(path) as (tree, read):
        yield dict(array_readers(dict(tree[1]).get("model"), read))


def write_state(path: Path, state: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """The file gets its name only once it is on the disk, so not even a power cut leaves half of one."""
    tree, arrays = pack(state)
    header = {"format": _FORMAT, "version": str(_VERSION), "facts": to_json(dict(facts)), "state": json.dumps(tree)}
    header["checksums"] = json.dumps({name: _tensor_checksum(array) for name, array in arrays.items()})
    header["checksum"] = _header_checksum(header)
    # safetensors writes through a private temporary file of its own. In this folder, one that a kill leaves is found.
    scratch = path.with_name(f".{path.name}.partial")
    scratch.mkdir(parents=True, exist_ok=True)
    partial = scratch / "state"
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
        shutil.rmtree(scratch, ignore_errors=True)


def claim_folder(folder: Path, until: contextlib.ExitStack) -> None:
    """Refuses if another process saves there, since the two would mix their branches and take each other's numbers.

    A POSIX lock ends with its process. A lock of `filelock` would live on in a loader's forked workers.
    """
    if sys.platform != "win32":
        import fcntl

        try:
            folder.mkdir(parents=True, exist_ok=True)
            fcntl.lockf(until.enter_context((folder / _LOCK).open("ab")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            until.callback((folder / _LOCK).unlink, missing_ok=True)
        except BlockingIOError:
            raise LayerglassError(f"{folder}: another process saves there; stop it, or use another folder") from None
        except OSError:  # The mount has no locks, or the first save will report it.
            pass


def remove_partial(folder: Path) -> None:
    """Removes the partial files of a process that was killed while it saved."""
    for scratch in folder.glob(".checkpoint-*.partial"):
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def _opened(path: Location) -> Iterator[tuple[Any, Callable[[str], Array]]]:
    """The packed state, and a function that reads one of its tensors and checks it."""

    def read(name: str) -> Array:
        array: Array = file.get_tensor(name)
        if checksums is not None and checksums[name] != _tensor_checksum(array):
            raise ValueError(f"{name} has changed since it was saved")
        return array

    numpy_dtype("bfloat16")  # Makes the dtype known to NumPy.
    try:
        with on_disk(path) as local, safetensors.safe_open(local, "numpy") as file:
            header = _checked(file.metadata(), path)
            checksums = json.loads(header.get("checksums", "null"))
            yield json.loads(header["state"]), read
    except _DAMAGED as error:
        raise _unreadable(path, error) from error


def _tensor_checksum(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view("uint8").data)


def _header_checksum(header: Mapping[str, str]) -> str:
    return str(zlib.crc32("".join(header[name] for name in _CHECKED).encode()))


def _checked(header: dict[str, str] | None, path: Location) -> dict[str, str]:
    if not header or (header.get("format") != _FORMAT and not header.keys() >= {"facts", "state"}):
        raise _ForeignError(f"{path}: not a checkpoint that layerglass saved; check the path")
    try:
        refuse_newer(f"{path}: the checkpoint", int(header["version"]), _VERSION)
    except LayerglassError as error:
        raise _NewerError(error) from None
    if header.keys() & {"checksum", "checksums"} and header["checksum"] != _header_checksum(header):
        raise ValueError("its header has changed since it was saved")
    return header


def _unreadable(path: Location, error: BaseException) -> DamagedError:
    return DamagedError(f"{path}: missing, damaged or not a checkpoint ({one_line(error, 120)})")
