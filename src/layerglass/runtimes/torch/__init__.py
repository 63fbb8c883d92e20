"""PyTorch modules. This file, `loading` and `hub` import no PyTorch; every other file here does."""

from __future__ import annotations

from typing import Any

from layerglass.formats.builtin import is_instance
from layerglass.runtimes.model import Runtime
from layerglass.runtimes.torch.defaults import DEFAULTS
from layerglass.runtimes.torch.loading import is_hub_name, is_package_name, open_module


def is_module(thing: Any) -> bool:
    return is_instance(thing, "torch.nn", "Module")


RUNTIME = Runtime(
    "PyTorch",
    lambda x: is_module(x) or is_hub_name(x) or is_package_name(x),
    open_module,
    ("device", "dtype", "weights", "compile"),
    takes="An `nn.Module`, compiled or not; `hf:NAME`; `aoti:FILE`",
    extra="torch",
    defaults=DEFAULTS,
)
