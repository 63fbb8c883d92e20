"""ONNX's C++ shape inference and text parser, each run in a process of its own.

Both can crash on a malformed model, which must not take the caller along. The child also loads nothing but the
C++ library, which takes a tenth of the time of `import onnx`. This file is the child's script too, so it imports
only the standard library.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable

_ROOM, _ROOM_PER_BYTE = 2 * 2**30, 200


class NativeError(Exception):
    pass


def infer_shapes(model: bytes, propagate_data: bool, meanwhile: Callable[[], object] = lambda: None) -> bytes:
    """`meanwhile` is called while the child works."""
    return _in_child("propagate" if propagate_data else "infer", model, meanwhile)


def parse_model(text: str) -> bytes:
    return _in_child("parse", text.encode(), lambda: None)


def _in_child(task: str, request: bytes, meanwhile: Callable[[], object]) -> bytes:
    import contextlib
    import subprocess

    package = importlib.util.find_spec("onnx")
    assert package is not None and package.submodule_search_locations
    command = [sys.executable, "-I", "-S", __file__, task, *package.submodule_search_locations]
    patience = 20 + len(request) / 1e6
    try:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise NativeError(f"Python did not start: {error.strerror}") from error
    with child:
        try:
            pipe, child.stdin = child.stdin, None
            assert pipe is not None
            with contextlib.suppress(OSError), pipe:  # If the child has ended, its status says so.
                pipe.write(request)
            meanwhile()
            answer, complaint = child.communicate(timeout=patience)
        except subprocess.TimeoutExpired as error:
            raise NativeError(f"the onnx library did not finish in {patience:.0f} s") from error
        finally:
            child.kill()
    if child.returncode:
        raise NativeError(complaint.decode(errors="replace") or "the onnx library crashed on it")
    return answer


def _cap_memory(most: int) -> None:
    """A small model can make inference ask for more than the machine has. Only Linux enforces such a cap."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (most if soft == resource.RLIM_INFINITY else min(most, soft), hard))


def _serve(task: str, *folders: str) -> None:
    request = sys.stdin.buffer.read()  # First, since the parent waits until it is taken.
    spec = importlib.machinery.PathFinder.find_spec("onnx_cpp2py_export", list(folders))
    assert spec is not None and spec.loader is not None
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    _cap_memory(_ROOM + _ROOM_PER_BYTE * len(request))
    if task != "parse":
        check_types, strict, propagate_data = False, False, task == "propagate"
        answer = library.shape_inference.infer_shapes(request, check_types, strict, propagate_data)
    else:
        parsed, complaint, answer = library.parser.parse_model(request.decode())
        if not parsed:
            raise NativeError(complaint.decode(errors="replace"))
    sys.stdout.buffer.write(answer)


if __name__ == "__main__":
    try:
        _serve(*sys.argv[1:])
    except Exception as error:
        sys.exit("it ran out of memory" if isinstance(error, MemoryError) else str(error))
