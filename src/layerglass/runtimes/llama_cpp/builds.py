"""Finds the user's build of llama.cpp. That build is what is in question, so layerglass brings none."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path

from layerglass.base.errors import LayerglassError
from layerglass.base.hosting import Host

_PROGRAMS = ("llama-cli", "llama-server", "llama-completion", "llama-quantize")
_LIBRARIES = ("libllama.so", "libllama.so.[0-9]*", "libllama.dylib", "libllama.[0-9]*.dylib", "llama.dll")
# A release, an installation, a source tree, and the places that Linux distributions use.
_FOLDERS = (".", "lib", "lib64", "bin", "build/bin", "../lib", "../lib64", "../lib/*-linux-*", "../lib/*-linux-*/llama")


def find_library(model: Path, named: str | None) -> Path:
    """`named` is the library, a program of the build, or a folder of it. Without that, PATH is searched."""
    if named:
        start = Path(named).expanduser()
        if not start.exists():
            raise LayerglassError(f"{named}: no such file or folder; name the folder of a build of llama.cpp")
        if any(map(start.match, _LIBRARIES)):
            return start.resolve()
    elif program := next(filter(None, map(shutil.which, _PROGRAMS)), None):
        start = Path(program)
    else:
        raise LayerglassError(
            f"{model}: running it needs llama.cpp; put llama-cli on PATH, or name the build's folder as the provider "
            "(--suspect-provider FOLDER)"
        )
    start = start.resolve()
    home = start if start.is_dir() else start.parent
    found = (path for folder in _FOLDERS for name in _LIBRARIES for path in sorted(home.glob(f"{folder}/{name}")))
    if library := next(found, None):
        return library.resolve()
    raise LayerglassError(
        f"{start}: no libllama in or beside it; use a build with shared libraries (cmake -DBUILD_SHARED_LIBS=ON)"
    )


@functools.cache
def host_of(library: Path) -> Host:
    """Two builds cannot share a process. Each is loaded before NumPy, which would bring an older C++ library."""
    return Host("llama.cpp", preload=str(library))
