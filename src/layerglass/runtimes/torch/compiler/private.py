"""The private parts of Dynamo and Inductor that layerglass needs. A release that lacks one raises AttributeError."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._dynamo.eval_frame as frames
from torch import fx

from layerglass.runtimes.torch.private import TorchDispatchMode

Backend = Callable[..., Any]


class Buffer(NamedTuple):
    name: str
    """Its variable in the generated code."""
    node: str
    """The graph's node whose result it holds."""


class Generated(NamedTuple):
    """What Inductor made of one graph."""

    module: fx.GraphModule
    file: str
    buffers: list[Buffer]
    written: set[int]
    """The inputs that it writes to."""


class Watcher(NamedTuple):
    wrap_backend: Callable[[Backend], Backend]
    on_pass: Callable[[fx.GraphModule, str | None], None]
    """Called before a pass with no name, and after it with its name."""
    wrap_code: Callable[[Generated, Callable[[list[Any]], Any]], Callable[[list[Any]], Any]]


class PrivateCache:
    """Keeps what we compile apart from the user's code, which falls back to eager after a few recompilations."""

    def __init__(self) -> None:
        regions = getattr(frames, "_next_isolate_recompiles_id", None)
        self._region = None if regions is None else next(regions)
        self._callbacks: dict[int, Any] = {}

    @contextlib.contextmanager
    def compiling(self, watcher: Watcher) -> Iterator[None]:
        """Inside it, each compiled function uses the wrapped form of its own back end."""
        if not hasattr(TorchDispatchMode, "ignore_compile_internals"):
            raise AttributeError("compiled code does not run under a dispatch mode")
        chosen: Any = frames._callback_from_stance

        def callback_for(own: Any) -> Any:
            if not (own := chosen(own)):
                return own
            while hasattr(own, "_torchdynamo_orig_backend"):
                own = own._torchdynamo_orig_backend
            if id(own) not in self._callbacks:
                self._callbacks[id(own)] = frames._create_wrapped_callback(watcher.wrap_backend(own))
            if self._region is not None:  # The caller puts the old region back.
                frames.set_eval_frame_isolate_recompiles_id(self._region)  # type: ignore[attr-defined]
            return self._callbacks[id(own)]

        with mock.patch.object(frames, "_callback_from_stance", callback_for), _watching_inductor(watcher):
            yield

    def close(self) -> None:
        if self._region is None and self._callbacks:
            torch.compiler.reset()


@contextlib.contextmanager
def _watching_inductor(watcher: Watcher) -> Iterator[None]:
    import torch._functorch.config
    from torch._inductor import compile_fx, config, graph, utils
    from torch.fx.passes.graph_transform_observer import GraphTransformObserver as Observer

    compile_graph, lower = compile_fx._compile_fx_inner, graph.GraphLowering.run_node
    enter, leave = Observer.__enter__, Observer.__exit__
    lowered: list[tuple[Any, fx.Node, Any]] = []

    def compiled(module: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        watcher.on_pass(module, None)
        first = len(lowered)
        # A cached graph runs no pass. A CUDA graph launches the same kernels, but runs no Python between them.
        with config.patch(fx_graph_cache=False, fx_graph_remote_cache=False):
            settings["cudagraphs"] = utils.BoxedBool(False)
            code: Any = compile_graph(module, inputs, **settings)
        watcher.on_pass(module, None)
        own = [(lowering, node, result) for lowering, node, result in lowered[first:] if lowering.module is module]
        del lowered[first:]
        if own and getattr(code, "current_callable", None):
            buffers = [buffer for entry in own if (buffer := _buffer_of(*entry))]
            generated = Generated(module, own[0][0].cache_path, buffers, set(code.mutated_input_idxs))
            code.current_callable = watcher.wrap_code(generated, code.current_callable)
        return code

    def run_node(lowering: Any, node: fx.Node) -> Any:
        lowered.append((lowering, node, result := lower(lowering, node)))
        return result

    def before_pass(observer: Any) -> Any:
        watcher.on_pass(observer.gm, None)
        return enter(observer)

    def after_pass(observer: Any, *error: Any) -> Any:
        watcher.on_pass(observer.gm, observer.passname)
        return leave(observer, *error)

    with (
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        mock.patch.object(compile_fx, "_compile_fx_inner", compiled),
        mock.patch.object(graph.GraphLowering, "run_node", run_node),
        mock.patch.multiple(Observer, __enter__=before_pass, __exit__=after_pass),
    ):
        yield


def _buffer_of(lowering: Any, node: fx.Node, result: Any) -> Buffer | None:
    """None for a result that is a view, is never stored, or is written to later."""
    from torch._inductor import ir

    if node.op != "call_function" or not isinstance(result, ir.TensorBox) or type(result.data) is not ir.StorageBox:
        return None
    stored = result.data.data
    if not isinstance(stored, ir.Buffer) or stored.name is None or stored.name in lowering.mutated_buffers:
        return None
    writers = (user for user in node.users if getattr(getattr(user.target, "_schema", None), "is_mutable", False))
    return None if any(user.args[:1] == (node,) for user in writers) else Buffer(stored.name, node.name)


def only_lowers(node: fx.Node) -> bool:
    """Some passes put in a function that makes Inductor's own loops, and takes no tensors."""
    return hasattr(node.target, "_inductor_lowering_function")


def module_id(node: fx.Node) -> int | None:
    """The `id` of the innermost module that was running when Dynamo met the node, or its forward twin."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    key = next(reversed(stack), "").partition("@")[0]
    return int(key) if key.isdigit() else None


def load_package(file: str) -> tuple[Any, Any]:
    """An AOTInductor package as a function, and the layout of its arguments. This runs the package's native code."""
    from torch._inductor import aoti_load_package
    from torch.utils._pytree import treespec_loads

    function = aoti_load_package(file)
    return function, treespec_loads(function.loader.get_call_spec()[0])
