"""A package that AOTInductor built. It holds native code and no graph, so the whole model is one step."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from layerglass.base.arrays import Array, numpy_dtype, roundoff
from layerglass.base.errors import LayerglassError, described, one_line
from layerglass.formats.pytorch.tensors import copied_array, to_tensor
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.torch.compiler.private import load_package
from layerglass.runtimes.torch.modules import named_tensors
from layerglass.runtimes.torch.private import tree_flatten, tree_unflatten
from layerglass.runtimes.trace import StepError, Trace

_INPUT_DTYPE = re.compile(r"_expected_dtype = aoti_torch_dtype_(\w+)\(\)")
_DTYPE = re.compile(r"torch_dtype_(b?float16)\b")


class PackageModel(Model):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        # Without this check the code trusts its inputs, and reads past the end of a smaller one.
        os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
        try:
            with zipfile.ZipFile(path) as archive:
                wrapper = next(name for name in archive.namelist() if name.endswith("wrapper.cpp"))
                source = archive.read(wrapper).decode()
            self._call, self._layout = load_package(str(path))
        except OSError as error:
            raise LayerglassError(f"{path}: {error.strerror}; check the path") from error
        except (zipfile.BadZipFile, StopIteration) as error:
            raise LayerglassError(f"{path}: it is not a package of AOTInductor; name one that is") from error
        except Exception as error:  # The loader may raise anything.
            raise LayerglassError(f"{path}: cannot load it ({one_line(error)}); build it again here") from error
        self._device = self._call.get_metadata().get("AOTI_DEVICE_KEY", "cpu")
        self._dtypes = _INPUT_DTYPE.findall(source)
        self._narrowest = max(_DTYPE.findall(source), key=roundoff, default=None)
        _, keywords = tree_unflatten(list(range(self._layout.num_leaves)), self._layout)
        named = {leaves[0]: name for name, held in keywords.items() if len(leaves := tree_flatten(held)[0]) == 1}
        self._names = [named.get(index, str(index)) for index in range(self._layout.num_leaves)]
        if len(self._dtypes) != len(self._names):
            raise LayerglassError(f"{path}: not all of its inputs are tensors; export it with tensors alone")
        self.notes.append(
            "A package of AOTInductor shows only its outputs. To find the layer, check the model that it was built "
            "from with --suspect-compile, which generates the same kernels."
        )

    def input_specs(self) -> list[InputSpec]:
        return [InputSpec(name, dtype) for name, dtype in zip(self._names, self._dtypes, strict=True)]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        given = [feeds[name].astype(numpy_dtype(dtype)) for name, dtype in zip(self._names, self._dtypes, strict=True)]
        args, kwargs = tree_unflatten([to_tensor(x).to(self._device).contiguous() for x in given], self._layout)
        try:
            with torch.no_grad():
                return {name: copied_array(x) for name, x in named_tensors(self._call(*args, **kwargs)).items()}
        except RuntimeError as error:
            raise StepError(described(error)) from error

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        try:
            outputs = self.run(feeds)
        except StepError as error:
            raise LayerglassError(
                f"{self.label}: it does not run on these inputs ({error}); give shapes that it was exported for"
            ) from error
        trace = Trace()
        inputs = [trace.add_input(name, feeds[name]) for name in self._names]
        made = trace.record("compiled code", "all steps together", inputs, list(outputs.values()))
        trace.graph.outputs = dict(zip(outputs, made, strict=True))
        if self._narrowest:
            trace.compute_dtypes[0] = self._narrowest
        return trace
