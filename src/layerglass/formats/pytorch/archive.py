"""A `.pt2` file. Only its JSON is read: `torch.export.load` would unpickle other parts of it."""

from __future__ import annotations

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from layerglass.base.errors import one_line
from layerglass.base.limits import LARGEST_UNPACKED, check_size
from layerglass.formats.contents import damaged
from layerglass.formats.pytorch.program import read_program
from layerglass.graph import Graph

_EXPECTED = "an exported PyTorch program"
_PROGRAM = re.compile(r"(.*/)?models/[^/]+\.json|serialized_exported_program\.json")


def read_archive(path: Path) -> Graph:
    try:
        with zipfile.ZipFile(path) as archive:
            program = _member(archive, _PROGRAM)
            weights = _member(archive, re.compile(r".*/weights/[^/]+_weights_config\.json")) or {"config": {}}
        if program is None:
            raise damaged(path, _EXPECTED, "it holds no graph")
        storage = {name: repr((entry["path_name"], entry["tensor_meta"])) for name, entry in weights["config"].items()}
        graph = read_program(program["graph_module"], storage)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise damaged(path, _EXPECTED, error) from error
    except (LookupError, TypeError, AttributeError) as error:
        raise damaged(path, _EXPECTED, f"its graph does not follow the schema: {one_line(error)}") from error
    if "torch_version" in program:
        graph.metadata["producer"] = f"PyTorch {program['torch_version']}"
    return graph


def _member(archive: zipfile.ZipFile, name: re.Pattern[str]) -> Any:
    for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
        if name.fullmatch(entry.filename):
            check_size(f"{archive.filename}, {entry.filename}", entry.file_size, LARGEST_UNPACKED)
            return json.loads(archive.read(entry))
    return None
