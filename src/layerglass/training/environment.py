"""Facts about a training process: its code, its command, its rank, and whether it still runs."""

from __future__ import annotations

import contextlib
import os
import platform
import shlex
import subprocess
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from layerglass.training.masking import masked_command

HEARTBEAT = 30.0
"""Seconds between signs of life, for readers on other machines."""

_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK")


def current_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return next((int(os.environ[name]) for name in _RANKS if os.environ.get(name, "").isdecimal()), 0)


def process_facts() -> dict[str, Any]:
    facts = {
        "command": shlex.join(masked_command(sys.orig_argv)),
        "host": platform.node(),
        "packages": _packages(),
        "seeds": _seeds(),
        "git": _git(),
    }
    return {name: fact for name, fact in facts.items() if fact}


def this_process() -> dict[str, Any]:
    return {"machine": _machine(), "pid": os.getpid(), "born": psutil.Process().create_time()}


def is_alive(process: dict[str, Any]) -> bool:
    """On its own machine, the system is asked. From another, it counts as ended after a few missed heartbeats."""
    if process.get("machine") == _machine():
        try:
            found = psutil.Process(process["pid"])
            # The start time tells a reused number apart, but it also moves when the clock is set.
            is_same = abs(found.create_time() - process["born"]) < 2 or _has_heartbeat(process)
            return is_same and found.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except (psutil.Error, KeyError, TypeError, ValueError):
            pass
    return _has_heartbeat(process)


def is_running_here(process: dict[str, Any]) -> bool:
    """From another machine, a job that was killed a moment ago cannot be told from one that still runs."""
    return process.get("status") == "running" and process.get("machine") == _machine() and is_alive(process)


def _has_heartbeat(process: dict[str, Any]) -> bool:
    return bool(time.time() - process.get("time", 0) < 4 * HEARTBEAT)


def _machine() -> str:
    """Containers may share a host name, but each has its own process numbers."""
    try:
        return f"{platform.node()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return platform.node()


def _packages() -> dict[str, str]:
    """Only what is imported: a whole environment takes long to list, and most of it has no bearing on the run."""
    found = {"python": platform.python_version()}
    for name, module in sorted(sys.modules.copy().items()):
        if "." not in name and not name.startswith("_") and name not in sys.stdlib_module_names:
            release = getattr(module, "__dict__", {}).get("__version__")
            if isinstance(release, str):
                found[name] = str(release)
    with contextlib.suppress(PackageNotFoundError):
        found["layerglass"] = version("layerglass")
    return found


def _seeds() -> dict[str, int]:
    seeds = {}
    if "torch" in sys.modules:
        seeds["torch"] = sys.modules["torch"].initial_seed()
    for name in ("PYTHONHASHSEED", "PL_GLOBAL_SEED"):
        if os.environ.get(name, "").isdecimal():
            seeds[name] = int(os.environ[name])
    return seeds


def _git() -> dict[str, Any]:
    script = Path(sys.argv[0]) if sys.argv else Path()
    installed = not script.is_file() or script.resolve().is_relative_to(Path(sys.prefix).resolve())
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        folder = Path() if installed else script.parent
        lines = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    heads = dict(line.decode(errors="replace").split(" ", 2)[1:] for line in lines if line.startswith(b"# "))
    dirty = any(not line.startswith(b"#") for line in lines)
    return {"commit": heads.get("branch.oid"), "branch": heads.get("branch.head"), "dirty": dirty}
