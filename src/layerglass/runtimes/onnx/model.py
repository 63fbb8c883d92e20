"""An ONNX file as a model: run as written, one node at a time, or as ONNX Runtime runs it for users."""

from __future__ import annotations

import contextlib
import secrets
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from layerglass.base.arrays import Array, numpy_dtype
from layerglass.base.errors import LayerglassError, one_line
from layerglass.base.limits import lack_of_memory
from layerglass.formats.onnx.file import OnnxFile
from layerglass.formats.onnx.reader import read_graph
from layerglass.formats.onnx.schema import DTYPES, pb
from layerglass.runtimes.cut import Cut
from layerglass.runtimes.model import InputSpec, Model
from layerglass.runtimes.onnx.builds import clash
from layerglass.runtimes.onnx.cache_shapes import with_head_size
from layerglass.runtimes.onnx.containers import TensorList, tensors_in
from layerglass.runtimes.onnx.pieces import PIECE, needs_pieces, run_in_pieces
from layerglass.runtimes.onnx.providers import CPU, compute_dtypes, providers_for
from layerglass.runtimes.onnx.sessions import NodeRunner, new_session
from layerglass.runtimes.onnx.tracer import Tracer
from layerglass.runtimes.trace import RealForms, StepError, Trace

if TYPE_CHECKING:
    from layerglass.runtimes.dataflow import Dataflow
    from layerglass.runtimes.decoding import Decoder
    from layerglass.runtimes.low_precision import Recipe
    from layerglass.runtimes.onnx.low_precision import LowPrecisionNodes

Session = Callable[[Mapping[str, Any]], dict[str, Any]]

_LEVELS = ort.GraphOptimizationLevel
_LACKING = ("NOT_IMPLEMENTED", "not a registered", "No Op registered", "opset", "Unsupported model IR")
_KEEPS_INDICES = ("Cast", "Reshape", "Identity", "Unsqueeze", "Squeeze", "Flatten")


class OnnxModel(Model):
    optimizer = "ONNX Runtime"
    operator_domain = "onnx"

    def __init__(self, path: Path, provider: str | None = None) -> None:
        super().__init__(str(path))
        self._has_run = False
        self._session: Session | None = None
        self.path = path
        self._provider = provider
        self.providers = providers_for(provider)
        if builds := clash():
            self.notes.append(f"The packages {builds}")
        self.file = file = OnnxFile(path)
        if file.proto.functions:
            _inline_functions(file)
        self.graph = read_graph(file)
        self._declared = {described.name: described.type for described in file.proto.graph.input}
        self._runner = NodeRunner(file, self.providers)
        # Hugging Face repositories keep their exports one folder below the tokenizer.
        homes = (path.absolute().parent, path.absolute().parent.parent)
        markers = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json")
        self.folder = next((str(home) for home in homes if any((home / name).exists() for name in markers)), None)

    def input_specs(self) -> list[InputSpec]:
        graph = self.graph
        origin = {value: value for value in graph.inputs.values()}
        limits: dict[int, int] = {}
        for node in graph.nodes:
            if node.op in _KEEPS_INDICES and node.inputs[0] in origin:
                origin[node.outputs[0]] = origin[node.inputs[0]]
            elif node.op == "Gather" and node.inputs[1] in origin:
                shape, index = graph.values[node.inputs[0]].shape, origin[node.inputs[1]]
                if shape and isinstance(rows := shape[0], int):
                    limits[index] = min(rows, limits.get(index, rows))
        specs = []
        for name, index in graph.inputs.items():
            value, required = graph.values[index], not self._declared[name].HasField("optional_type")
            if _held(self._declared[name]).HasField("tensor_type"):
                dtype = value.dtype if required else DTYPES.get(_held(self._declared[name]).tensor_type.elem_type)
                specs.append(
                    InputSpec(name, dtype, with_head_size(graph, index), required=required, limit=limits.get(index))
                )
            else:
                specs.append(InputSpec(name, required=required))
        return specs

    def _typed(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """With each sequence in its declared dtype."""
        typed = dict(feeds)
        for name, thing in feeds.items():
            if name in self._declared and (declared := _held(self._declared[name])).HasField("sequence_type"):
                if not isinstance(thing, list | tuple) or not all(isinstance(part, np.ndarray) for part in thing):
                    raise LayerglassError(f"{self.label}: its input {name!r} is a sequence; give a list of tensors")
                code = declared.sequence_type.elem_type.tensor_type.elem_type
                typed[name] = TensorList(part.astype(numpy_dtype(DTYPES[code])) for part in thing)
                typed[name].dtype_code = code
        return typed

    def trace(self, feeds: Mapping[str, Any], keep_all: bool) -> Trace:
        return self.trace_with(feeds, keep_all, {})

    def trace_with(self, feeds: Mapping[str, Any], keep_all: bool, replaced: Mapping[int, Array]) -> Trace:
        try:
            trace = Tracer(self._runner, keep_all, replaced).run(self.graph, self._typed(feeds))
        except StepError as error:
            lacking = any(sign in str(error) for sign in _LACKING)
            remedy = "use an opset and operators that this ONNX Runtime has" if lacking else "check the inputs"
            raise LayerglassError(f"{self.label}: ONNX Runtime cannot run it {error}; {remedy}") from error
        trace.compute_dtypes = compute_dtypes(trace, self.providers[0])
        return trace

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        """ONNX Runtime cannot tell its seed, so it gets a fresh one afterwards."""
        ort.set_seed(0)
        try:
            yield
        finally:
            ort.set_seed(secrets.randbits(31))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs of an ordinary session. Raises StepError if there can be none."""
        note = f"The optimizer was tried on pieces of {PIECE:,} nodes, so not on fusions across them."
        if needs_pieces(self.graph) and note not in self.notes:
            self.notes.append(note)
        session = self._session or self.session()
        # A session holds a copy of the weights, so it is kept only for those who run the model again and again.
        self._session, self._has_run = session if self._has_run else None, True
        return session(feeds)

    def find_fix(
        self, feeds: Mapping[str, Any], error_of: Callable[[Mapping[str, Any]], float], rounding: float | None
    ) -> dict[str, Any] | None:
        from layerglass.runtimes.onnx.passes import find_fix

        return find_fix(self.session, [self], feeds, error_of, rounding)

    def decoder(self) -> Decoder | None:
        if len(self.graph.inputs) < 2:
            return None
        from layerglass.runtimes.onnx.decoder import decoder_of

        return decoder_of(self, {"decoder": self})

    def low_precision(self, flow: Dataflow) -> LowPrecisionNodes:
        from layerglass.runtimes.onnx.low_precision import LowPrecisionNodes

        return LowPrecisionNodes(flow)

    def recipe(self, parts: LowPrecisionNodes, golden: Model) -> Recipe | None:
        from layerglass.runtimes.onnx.recipes import read_recipe

        is_known = isinstance(golden, OnnxModel) and all(node.op != "MatMulBnb4" for node in self.graph.nodes)
        return read_recipe(parts, golden, self.providers[0]) if is_known else None  # type: ignore[arg-type]

    def real_forms(self, flow: Dataflow) -> RealForms:
        from layerglass.runtimes.onnx.real_forms import real_forms

        return real_forms(flow, self._runner)

    def write_reproducer(self, cut: Cut, folder: Path, name: str, side: str, optimized: bool) -> str:
        from layerglass.runtimes.onnx.reproducer import write

        return write(cut, self._runner, folder, name, side, optimized)

    def session(self, options: Callable[[], ort.SessionOptions] = ort.SessionOptions) -> Session:
        """The whole model, ready to run many times. Making it and running it raise StepError."""
        with _as_step_error():
            whole = None if needs_pieces(self.graph) else new_session(str(self.path), options(), self.providers)

        def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
            names, feeds = list(self.graph.outputs), self._typed(feeds)
            with _as_step_error():
                if whole is None:
                    results = run_in_pieces(self.file, self.graph, feeds, self.providers, options)
                else:
                    results = dict(zip(names, whole.run(names, feeds), strict=True))
            return {key: x for name, result in results.items() for key, x in tensors_in(name, result).items()}

        return run

    def optimized_forms(self) -> Generator[OnnxModel, None, None]:
        """The graph after ONNX Runtime's fusions, then after its changes of layout too."""
        try:
            for level in (_LEVELS.ORT_ENABLE_EXTENDED, _LEVELS.ORT_ENABLE_ALL):
                yield from self._optimized(level, self.providers)
        except StepError as error:
            if "compiled nodes" not in str(error):
                raise
            note = f"{self.providers[0]} compiles the graph and cannot save it, so its own fusions were not checked."
            self.notes += [note] * (note not in self.notes)
            # The basic passes are the same for all providers, and run before any of them takes its nodes.
            yield from self._optimized(_LEVELS.ORT_ENABLE_BASIC, [CPU])

    def _optimized(self, level: Any, providers: list[str]) -> Iterator[OnnxModel]:
        with tempfile.TemporaryDirectory(prefix="layerglass-", ignore_cleanup_errors=True) as folder:
            options = ort.SessionOptions()
            options.graph_optimization_level = level
            options.optimized_model_filepath = str(saved := Path(folder, "optimized.onnx"))
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            options.add_session_config_entry("session.disable_prepacking", "1")
            with _as_step_error():
                new_session(str(self.path), options, providers)
                optimized = OnnxModel(saved, self._provider)
            optimized.label = f"{self.label}, optimized"
            yield optimized


def _held(declared: pb.TypeProto) -> pb.TypeProto:
    return declared.optional_type.elem_type if declared.HasField("optional_type") else declared


@contextlib.contextmanager
def _as_step_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        if cause := lack_of_memory(error):  # That says nothing about the model or the optimizer.
            raise MemoryError(cause) from error
        raise StepError(one_line(error)) from error


def _inline_functions(file: OnnxFile) -> None:
    from onnx import inliner

    from layerglass.formats.onnx.model import check_functions

    check_functions(file)
    try:
        file.proto = inliner.inline_local_functions(file.proto)
    except Exception as error:
        raise LayerglassError(f"{file.path}: its functions are invalid ({one_line(error)}); export it again") from error
