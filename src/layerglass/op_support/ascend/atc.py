"""Runs the compiler `atc`, and reads what it says."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from layerglass.base.errors import LayerglassError, one_line

FRAMEWORKS = {"caffe": 0, "tensorflow": 3, "onnx": 5}

_SUCCESS = "ATC run success"
_ENGINES = (("aicore", "AICORE"), ("aicpu", "AICPU"), ("dvpp", "DVPP"), ("cpu", "HOST_CPU"))
_CODE = re.compile(r"^\s*(E[A-Z0-9]\d{4}:.*)", re.MULTILINE)
# Only an error's first line has its code, so the messages are known by their words.
_COMPLAINTS = {
    r"No parser is registered for Op \[(?P<name>.*), optype \[(?P<type>.*?)\]\]": "atc has no parser for it",
    r"No ONNX parser is registered for optype \[(?P<type>.*?)\]": "atc has no parser for it",
    r"IR for Op \[(?P<name>.*), optype \[(?P<type>.*?)\]\], is not registered": "atc has no IR for it",
    r"Optype \[(?P<type>.*?)\] of Ops kernel \[.*?\] is unsupported": "atc has no kernel for it in this form",
    r"No supported Ops kernel and engine are found for \[(?P<name>.*)\], optype \[(?P<type>.*?)\]": (
        "atc finds no kernel and engine for it"
    ),
}


class Complaint(NamedTuple):
    name: str | None
    """None if atc names only the type."""
    type: str
    text: str

    @property
    def is_general(self) -> bool:
        """A missing parser condemns a whole type, whichever node atc happens to name."""
        return "parser" in self.text


class Converted(NamedTuple):
    name: str
    type: str
    engine: str


@dataclass
class Compilation:
    succeeded: bool = False
    trouble: str = ""
    """What went wrong, in a few words."""
    complaints: list[Complaint] = field(default_factory=list)
    converted: dict[str, Converted] = field(default_factory=dict)
    """By the name of the node in the source model."""


def compile_model(atc: str, settings: dict[str, Any], timeout: float) -> Compilation:
    """`settings` are atc's options, by name. One that is None is left out."""
    # atc leaves caches and reports in its working folder.
    with tempfile.TemporaryDirectory(prefix="layerglass-atc-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        given = settings | {"output": folder / "model"}
        options = [f"--{option}={value}" for option, value in given.items() if value is not None]
        output, trouble = _run([atc, *options], folder, timeout)
        if trouble:
            return Compilation(False, trouble, complaints_in(output))
        listing = folder / "model.om.json"
        _, trouble = _run([atc, "--mode=1", f"--om={folder / 'model.om'}", f"--json={listing}"], folder, timeout)
        try:
            return Compilation(True, converted=read_listing(listing))
        except LayerglassError as error:
            return Compilation(True, trouble or str(error))


def read_listing(path: Path) -> dict[str, Converted]:
    try:
        return _converted(json.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LayerglassError(f"wrote no readable listing ({one_line(error)})") from error


def _run(command: list[str], folder: Path, timeout: float) -> tuple[str, str]:
    """The output, and the trouble if there was any. A file, unlike a pipe, cannot be held open against us."""
    with tempfile.TemporaryFile(dir=folder) as log:
        try:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, start_new_session=True
            )
        except OSError as error:
            return "", f"did not start ({error.strerror})"
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _stop(child)
        log.seek(0)
        output = log.read().decode(errors="replace")
    if status is None:
        return output, f"was stopped after {timeout:g} s (raise --atc-timeout to wait longer)"
    if status == 0 and _SUCCESS in output:
        return output, ""
    if coded := _CODE.search(output):
        return output, f"failed with {one_line(coded[1])}"
    last = one_line(output.strip().rpartition("\n")[2] or "no output")
    return output, f"crashed with signal {-status} ({last})" if status < 0 else f"failed with status {status} ({last})"


def _stop(child: subprocess.Popen[bytes]) -> None:
    """atc is a script that starts a compiler, which starts workers."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(child.pid, signal.SIGKILL)
        child.kill()
    child.wait()


def complaints_in(output: str) -> list[Complaint]:
    found = []
    for pattern, text in _COMPLAINTS.items():
        coded = re.search(rf"(E[A-Z0-9]\d{{4}}):.*?{pattern}", output)
        for match in re.finditer(pattern, output):
            found.append(
                Complaint(match.groupdict().get("name"), match["type"], text + (f" ({coded[1]})." if coded else "."))
            )
    return list(dict.fromkeys(found))


def _converted(listing: Any) -> dict[str, Converted]:
    """An operator that keeps a node's name is that node. Otherwise the last one made from the node stands for it."""
    by_name, by_origin = {}, {}
    for operator in (operator for graph in listing["graph"] for operator in graph.get("op", ())):
        attributes = {entry["key"]: entry.get("value") or {} for entry in operator.get("attr", ())}
        library = attributes.get("_ge_attr_op_kernel_lib_name", {}).get("s", "").lower()
        engine = next((engine for word, engine in _ENGINES if word in library), "UNKNOWN")
        converted = by_name[operator["name"]] = Converted(str(operator["name"]), str(operator["type"]), engine)
        for origin in attributes.get("_datadump_original_op_names", {}).get("list", {}).get("s", ()):
            # The casts and layout changes around an operator inherit its origin, but are not what it became.
            if origin not in by_origin or converted.type not in ("TransData", "Cast", "Const"):
                by_origin[origin] = converted
    return by_origin | by_name
