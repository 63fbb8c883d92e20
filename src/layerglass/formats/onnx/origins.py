"""Where in the original model an ONNX node came from, as far as its exporter recorded it."""

from __future__ import annotations

import functools
import re

from layerglass.formats.onnx.schema import pb
from layerglass.formats.pytorch.traces import innermost_frame

_FUSION = re.compile(r"/\w+Fusion\w*/?$")  # ONNX Runtime adds this to the name of a node that it fuses.
_QUOTED = re.compile(r"'([^']*)'")


def origin_of(node: pb.NodeProto) -> tuple[tuple[str, ...], str | None]:
    """The node's scope and its line of source code."""
    if node.metadata_props:
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        if scopes := metadata.get("pkg.torch.onnx.name_scopes"):
            # The list runs from the root module to the node itself.
            modules = _QUOTED.findall(scopes)[:-1]
            scope = tuple(modules[-1].split(".")) if modules and modules[-1] else ()
            return scope, innermost_frame(metadata.get("pkg.torch.onnx.stack_trace", ""))
    trace = node.doc_string  # It comes as bytes if it is not UTF-8.
    source = innermost_frame(trace) if trace and isinstance(trace, str) else None
    name = node.name
    return _scope_in_name((_FUSION.sub("", name) if "Fusion" in name else name).rpartition("/")[0]), source


@functools.lru_cache(maxsize=4096)
def _scope_in_name(prefix: str) -> tuple[str, ...]:
    """The older exporter writes "/layer.0/mlp/MatMul", and repeats a Sequential's name: "/net/net.0/Conv"."""
    scope: list[str] = []
    previous = ""
    for group in filter(None, prefix.split("/")):
        scope += (group.removeprefix(f"{previous}.") if previous else group).split(".")
        previous = group
    return tuple(scope)
