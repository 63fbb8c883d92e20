"""What each kind of device has of its own: a queue of kernels, a random generator and a state of autocast."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def synchronize(device: torch.device) -> None:
    if device.type == "mps":  # It has one device, and its functions take none.
        torch.mps.synchronize()
    elif device.type != "cpu" and hasattr(functions := _functions(device.type), "synchronize"):
        functions.synchronize(device)


def random_state(device: torch.device) -> torch.Tensor:
    """That of the generator which the device's operators draw from."""
    if not _has_generator(device):
        return torch.get_rng_state()
    with _made_current(device) as functions:
        return functions.get_rng_state()


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if not _has_generator(device):
        return torch.set_rng_state(state)
    with _made_current(device) as functions:
        return functions.set_rng_state(state)


@contextlib.contextmanager
def seeded(devices: Iterable[torch.device], seed: int) -> Iterator[None]:
    """Seeds the generators of the CPU and of these devices, and then puts them back as they were."""
    devices = list(filter(_has_generator, devices))
    with contextlib.ExitStack() as stack:
        for device in (torch.device("cpu"), *devices):
            stack.callback(set_random_state, device, random_state(device))
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed every device.
        for device in devices:
            with _made_current(device) as functions:
                functions.manual_seed(seed)
        yield


def free_memory(device: torch.device) -> float:
    """In bytes, or infinity if the device does not tell."""
    ask = getattr(_functions(device.type), "mem_get_info", None)
    return ask(device)[0] if ask else float("inf")


def autocast_dtype(kind: str) -> torch.dtype | None:
    """None unless autocast is on for this kind of device."""
    if hasattr(torch.amp, "is_autocast_available"):
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if is_on else None
    if kind == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    if kind == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    functions = _functions(kind)
    is_on = hasattr(functions, "is_autocast_enabled") and functions.is_autocast_enabled()
    return functions.get_autocast_dtype() if is_on else None


def _has_generator(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(_functions(device.type), "get_rng_state")


@contextlib.contextmanager
def _made_current(device: torch.device) -> Iterator[Any]:
    functions = _functions(device.type)
    with functions.device(device) if hasattr(functions, "device") else contextlib.nullcontext():
        yield functions


def _functions(kind: str) -> Any:
    """`torch.cuda`, `torch.npu` or the like, if there is one.

    Only a device's type tells its kind: torch_npu's `transfer_to_npu` makes `is_cuda` true on an NPU.
    """
    return getattr(torch, kind, None)
