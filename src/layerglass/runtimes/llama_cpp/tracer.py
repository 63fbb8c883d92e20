"""Turns the graphs that llama.cpp ran into one trace."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from layerglass.base.arrays import Array, dtype_name
from layerglass.base.hosting import Hosted
from layerglass.formats.gguf.file import GgufFile, StoredTensor
from layerglass.graph import ABSENT, Node, Value
from layerglass.graph.operators import Op
from layerglass.runtimes.llama_cpp import moves
from layerglass.runtimes.llama_cpp.cache import Cache
from layerglass.runtimes.llama_cpp.frames import Frame
from layerglass.runtimes.llama_cpp.kernels import PRODUCTS, NodeKernel, Source, reordered
from layerglass.runtimes.llama_cpp.operators import OPERATORS, settings_of
from layerglass.runtimes.llama_cpp.records import OUTPUT, VIEWS, WRITES, Axes, Memory, Record, Watched
from layerglass.runtimes.llama_cpp.rounding import declare_rounding
from layerglass.runtimes.trace import Kernel, Kind, StepError, Trace

_COMPUTED = 16
"""Newer builds put nodes into a graph that they do not run. The others have this flag."""
_MASK_AT = {"SOFT_MAX": 1, "FLASH_ATTN_EXT": 3}
_LAYER = re.compile(r"(?:-|_l)(\d+)(?: |$)")
_COPIED = re.compile(r"[^#]+#(.*)#\d+")


@dataclass(slots=True)
class _Held:
    """One of ggml's tensors in the trace."""

    frame: Frame
    value: int = ABSENT
    table: Array | None = None
    """A mask, positions or the like. It gets a value when a step first reads it."""
    stored: StoredTensor | None = None


class Tracer:
    def __init__(self, file: GgufFile, computer: Hosted) -> None:
        self.trace = Trace(operators=OPERATORS)
        self.trace.graph.name = file.paths[0].name
        self._file, self._computer = file, computer
        self._cache = Cache()
        self._weights: dict[str, int] = {}
        self._makers: dict[int, int] = {}

    def add_call(self, watched: Watched, tokens: Array, input_name: str, output_name: str) -> None:
        """Raises StepError for a graph that cannot be followed."""
        self._records = {record.address: record for record in watched.records}
        self._contents = watched.contents
        self._held: dict[int, _Held] = {}
        self._by_name: dict[str, int] = {}
        self._masks: dict[tuple[int, Axes], _Held] = {}
        self._names: Counter[str] = Counter()
        self._scope: tuple[str, ...] = ()
        self._tokens: int | None = self.trace.add_input(input_name, tokens)
        nodes = [record for record in watched.records if record.operator and 0 not in record.operand.shape]
        flagged = [record for record in nodes if record.operator and record.operator.flags & _COMPUTED]
        for record in flagged or nodes:
            self._add(record)
            self._by_name[record.name] = record.address
        if OUTPUT not in self._by_name:
            raise StepError("its graph has no logits")
        last = self._source(self._by_name[OUTPUT])
        batched = last.frame._replace(least_rank=3)
        kernel = moves.Move(last.frame, batched, moves.reshaping(batched))
        value = self._step("logits", "RESHAPE", [last.value], batched, Kind.MOVE, kernel)
        self.trace.store.put(value, self.trace.store.get(last.value).reshape(batched.shape))
        self.trace.add_output(output_name, value)

    def _add(self, record: Record) -> None:
        assert record.operator
        name = record.operator.name
        if record.memory is Memory.CACHE and name in VIEWS:
            return  # It is followed when a step reads it.
        if record.memory is Memory.CACHE and name in WRITES:
            self._write(record)
        elif name in VIEWS or name in moves.COPIES:
            self._move(record)
        else:
            self._compute(record)

    def _source(self, address: int) -> _Held:
        if address not in self._held:
            self._held[address] = self._found(self._records[address])
        return self._held[address]

    def _found(self, record: Record) -> _Held:
        """A tensor that no step of the trace has made yet."""
        copied = _COPIED.fullmatch(record.name)  # The scheduler copies tensors between devices.
        name = copied[1] if copied else record.name
        if record.memory is Memory.CACHE:
            return self._read(record)
        if copied and name in self._by_name:
            original = self._source(self._by_name[name])
            if original.frame.operand == record.operand:
                return original
        if stored := self._file.tensors.get(name):
            return self._weight(record, stored)
        if record.operator or record.address not in self._contents:
            raise StepError(f"its tensor {record.name} is neither in the file nor computed")
        frame = Frame.whole(record.operand, 1)
        return _Held(frame, table=frame.read(self._contents[record.address]))

    def _weight(self, record: Record, stored: StoredTensor) -> _Held:
        if stored.name not in self._weights:
            array = stored.array()
            value = Value(stored.name, dtype_name(array.dtype), array.shape, True, stored.array)
            self._weights[stored.name] = self.trace.graph.add_value(value)
        return _Held(Frame.whole(record.operand, len(stored.shape)), self._weights[stored.name], stored=stored)

    def _value(self, held: _Held, name: str) -> int:
        """llama.cpp fills its tables in before the graph runs. A step stands for that, since they are no weights."""
        if held.value == ABSENT:
            assert held.table is not None
            held.value = self._step(name, "INPUT", [], held.frame, Kind.SHAPE, moves.Table(held.table))
            self.trace.store.put(held.value, held.table)
        return held.value

    def _move(self, record: Record) -> None:
        assert record.operator
        name, parent = record.operator.name, self._records[record.sources[0]]
        # A view's strides count from the memory under it, not from the view that it was taken of.
        while name == "VIEW" and not Frame.whole(parent.operand).is_contiguous and parent.sources:
            parent = self._records[parent.sources[0]]
        source, frame = self._source(parent.address), Frame.whole(record.operand)
        if name in ("PERMUTE", "TRANSPOSE"):
            axes = moves.axes_of(record.operator)
            frame, arrange = frame._replace(used=tuple(source.frame.used[x] for x in axes)), moves.transposing(axes)
        elif name == "VIEW":
            arrange = moves.viewing(frame, record.offset - parent.offset)
        else:
            frame = frame._replace(used=_same_part(source.frame, record))
            arrange = moves.reshaping(frame)
        kernel = moves.Move(source.frame, frame, arrange)
        real = frame.read(self._contents[record.address]) if record.address in self._contents else None
        if source.table is not None:
            self._held[record.address] = _Held(frame, table=kernel([source.table])[0] if real is None else real)
            return
        canonical = Op.CAST if frame.dtype != source.frame.dtype else None
        value = self._step(record.name, name, [source.value], frame, Kind.MOVE, kernel, canonical)
        self._held[record.address] = _Held(frame, value)
        self._check(value, real)

    def _write(self, record: Record) -> None:
        assert record.operator
        source = self._source(record.sources[0])
        rows = self._source(record.sources[1]) if record.operator.name == "SET_ROWS" else None
        frame = source.frame._replace(operand=source.frame.operand._replace(code=record.operand.code))
        if not frame.type.dtype or (rows and rows.table is None):
            raise StepError(f"its cache {record.name} is quantized, or is written at computed places")
        kernel, read = moves.Move(source.frame, frame, moves.reshaping(frame)), self._value(source, record.name)
        value = self._step(record.name, record.operator.name, [read], frame, Kind.MOVE, kernel, Op.CAST)
        self._cache.write(record, value, rows.frame.corner(rows.table) if rows else None)

    def _read(self, record: Record) -> _Held:
        gather, written = self._cache.read(record), self._cache.written(record)
        frame = gather.frame if gather else Frame.whole(record.operand)
        real = frame.read(self._contents[record.address])
        if not written:  # A recurrent model starts from an empty state.
            return _Held(frame, table=real)
        value = self._step(self._records[record.root].name, "VIEW", written, frame, Kind.MOVE, gather, Op.CONCAT)
        self._check(value, real)
        return _Held(frame, value)

    def _check(self, value: int, real: Array | None) -> None:
        """If the build moved other values than NumPy does, the real ones count, and the step cannot run again."""
        trace = self.trace
        if real is not None:
            made = self._made(len(trace.kernels) - 1) if trace.kernels[-1] else real
            if made is not None and made.tobytes() != real.tobytes() and not np.array_equal(made, real, True):
                trace.kernels[-1] = None
            trace.store.put(value, real)

    def _made(self, step: int) -> Array | None:
        """What a move gives, if the results before it were kept."""
        trace, inputs = self.trace, []
        for value in trace.graph.nodes[step].inputs:
            if value in trace.store or (load := trace.graph.values[value].load):
                inputs.append(trace.store.get(value) if value in trace.store else load())  # type: ignore[misc]
            elif trace.kinds[maker := self._makers[value]] is Kind.MOVE and (made := self._made(maker)) is not None:
                inputs.append(made)
            else:
                return None
        return trace.kernels[step](inputs)[0]  # type: ignore[misc]

    def _compute(self, record: Record) -> None:
        assert record.operator
        name, trace = record.operator.name, self.trace
        sources = [self._source(address) if address else None for address in record.sources]
        can_rerun = name != "SET_ROWS"  # Most of its result is what the memory held before.
        if name == "GET_ROWS":
            self._find_tokens(sources)
        if name in _MASK_AT and len(sources) > _MASK_AT[name]:
            can_rerun = self._trim_mask(record, sources)
        frames = [source.frame for source in sources if source]
        frame = Frame(record.operand, _part_of_result(record, frames))
        kernel = NodeKernel(
            self._computer, record.operator, tuple(Source(x.frame, x.stored) if x else None for x in sources), frame
        )
        reads = [
            self._value(source, self._records[address].name) if source else ABSENT
            for source, address in zip(sources, record.sources, strict=True)
        ]
        weight = next((source.stored for source in sources if source and source.stored), None)
        kind = Kind.MOVE if name in ("GET_ROWS", "CONCAT", "REPEAT") else Kind.ARITHMETIC
        canonical = Op.LINEAR if name == "MUL_MAT" and weight else None
        value = self._step(
            record.name, name, reordered(name, reads), frame, kind, kernel if can_rerun else None, canonical
        )
        node = trace.graph.nodes[-1]
        node.attributes = settings_of(record.operator)
        if weight and name != "ROPE":
            self._name_module(node, weight)
        self._held[record.address] = _Held(frame, value)
        if record.address in self._contents:
            trace.store.put(value, frame.read(self._contents[record.address]))
        declare_rounding(trace, len(trace.kernels) - 1, kernel)

    def _find_tokens(self, sources: list[_Held | None]) -> None:
        """They are the first indices into a weight."""
        table, indices = sources[:2]
        if self._tokens is None or not (table and table.stored and indices) or indices.table is None:
            return
        if np.array_equal(indices.table, self.trace.store.get(self._tokens)[0]):
            indices.value, self._tokens = self._tokens, None

    def _trim_mask(self, record: Record, sources: list[_Held | None]) -> bool:
        """Cuts the mask down to the tokens and the cells in use. False if it shows an empty cell."""
        assert record.operator
        at = _MASK_AT[record.operator.name]
        first, second, mask = sources[0], sources[1], sources[at]
        if not first or not second or not mask or mask.table is None:
            return True
        used = (*mask.frame.used[:2], first.frame.used[2], first.frame.used[3] if at == 1 else second.frame.used[2])
        whole = mask.frame.corner(mask.table)
        if (key := (id(mask), used)) not in self._masks:
            frame = Frame(mask.frame.operand, used, -np.inf)
            self._masks[key] = _Held(frame, table=frame.shown(whole))
        sources[at] = self._masks[key]
        return bool(np.isneginf(whole[:, :, : used[2], used[3] :]).all())

    def _name_module(self, node: Node, weight: StoredTensor) -> None:
        """A weight's name is the module of its step, and of the norm whose gain it is."""
        node.scope = tuple(weight.name.split(".")[:-1])
        self._scope = node.scope[:2] if node.scope[:1] == ("blk",) else ()
        maker = self._makers.get(node.inputs[0])
        if node.op == "MUL" and maker is not None and self.trace.graph.nodes[maker].op.endswith("NORM"):
            self.trace.graph.nodes[maker].scope = node.scope

    def _step(
        self,
        label: str,
        op: str,
        reads: list[int],
        frame: Frame,
        kind: Kind,
        kernel: Kernel | None,
        canonical: Op | None = None,
    ) -> int:
        """llama.cpp gives one name to several tensors, so a step's name has its operator, and perhaps a number."""
        if layer := _LAYER.search(label):
            self._scope = ("blk", layer[1])
        name = f"{label.partition(' (')[0] or 'node'}/{op}"
        self._names[name] += 1
        name += f"#{self._names[name]}" * (self._names[name] > 1)
        value = self.trace.graph.add_value(Value(name, dtype_name(frame.dtype), frame.shape))
        node = Node(name, op, tuple(reads), (value,), self._scope)
        self._makers[value] = self.trace.add_step(node, kind, kernel, canonical)
        return value


def _same_part(source: Frame, record: Record) -> Axes:
    return source.used if source.operand.shape == record.operand.shape else record.operand.shape


def _part_of_result(record: Record, sources: list[Frame]) -> Axes:
    """The corner that does not come from the cache's empty cells."""
    assert record.operator
    if record.operator.name == PRODUCTS[0]:
        return (*sources[1].used[:3], sources[0].used[2])
    return _same_part(sources[0], record) if sources else record.operand.shape
