"""The private parts of PyTorch that layerglass needs. Each is chosen by what this PyTorch has, not by its version."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import json
import sys
import types
from collections.abc import Callable, Iterator
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import nn

from layerglass.base.errors import LayerglassError

OLDEST = "2.1"

if not hasattr(torch, "compiler"):  # It came with the oldest release that has all of the below.
    raise LayerglassError(f"PyTorch {torch.__version__} is too old; layerglass needs {OLDEST} or later")

from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.utils import _python_dispatch, _pytree  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # noqa: E402

# Dispatch

no_dispatch_modes: Callable[[], contextlib.AbstractContextManager[Any]] = _python_dispatch._disable_current_modes
"""No dispatch mode sees the operators, but tensor subclasses still handle them."""
no_dispatch: Callable[[], contextlib.AbstractContextManager[Any]] = torch._C._DisableTorchDispatch
"""Neither modes nor subclasses see the operators."""
no_torch_function: Callable[[], contextlib.AbstractContextManager[Any]] = torch._C.DisableTorchFunction
no_function_override = torch._C._disabled_torch_function_impl
wrapper_of: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
"""Makes a tensor of a subclass that has a shape and no memory."""
HigherOrderOperator = torch._ops.HigherOrderOperator
schema_of: Callable[[Any], Any] = attrgetter("_schema")
is_transformed: Callable[[torch.Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
"""Whether `vmap` or `grad` has wrapped the tensor."""


def _is_fake_mode_on_stack() -> bool:
    return any(type(mode).__name__ == "FakeTensorMode" for mode in _python_dispatch._get_current_dispatch_mode_stack())


is_faking: Callable[[], Any] = getattr(sys.modules.get("torch._guards"), "active_fake_mode", _is_fake_mode_on_stack)
"""Whether operators only work out shapes now."""

tree_flatten: Callable[[Any], tuple[list[Any], Any]] = _pytree.tree_flatten
tree_unflatten: Callable[[list[Any], Any], Any] = _pytree.tree_unflatten

# Memory


class _StorageKeys:
    """Older releases make a new Python object for a storage at every call, so these stand in for it."""

    def __init__(self) -> None:
        self._keys: dict[int, _StorageKey] = {}
        self._sweep_at = 0

    def __call__(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()
        if (key := self._keys.get(storage._cdata)) is None:
            if len(self._keys) >= self._sweep_at:
                self._keys = {address: key for address, key in self._keys.items() if not key.reference.expired()}
                self._sweep_at = 2 * len(self._keys) + 256
            key = self._keys[storage._cdata] = _StorageKey(storage)
        return key


class _StorageKey:
    def __init__(self, storage: Any) -> None:
        self.reference = StorageWeakRef(storage)  # While it lives, no other storage gets this one's address.


def _keeps_storages() -> bool:
    with no_dispatch_modes():
        tensor = torch.empty(0, device="cpu")
    return tensor.untyped_storage() is tensor.untyped_storage()


storage_key: Callable[[torch.Tensor], Any] = methodcaller("untyped_storage") if _keeps_storages() else _StorageKeys()
"""One object for all tensors that share a storage. It dies with the storage, so it suits a `WeakKeyDictionary`."""

# Autograd

next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
current_node: Callable[[], Any] = torch._C._current_autograd_node
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""It grows with each write in place."""


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


@contextlib.contextmanager
def following_functions(
    mode: TorchDispatchMode, forward: Callable[..., Any], backward: Callable[..., Any], saved: Callable[[Any], None]
) -> Iterator[None]:
    """While `mode` is on, each pass of a `torch.autograd.Function` goes through a callback, which must make the call.

    They are `forward(call, function, args, kwargs)` and `backward(call, function, context, gradients)`. `saved` gets
    the tensors that a pass saves or reads back.
    """
    base, node = torch.autograd.function._SingleLevelFunction, torch.autograd.function.BackwardCFunction
    apply, run_node, save, unpack = (
        inspect.getattr_static(*where)
        for where in ((base, "apply"), (node, "apply"), (node, "save_for_backward"), (node, "saved_tensors"))
    )

    def is_on() -> bool:
        return any(each is mode for each in _python_dispatch._get_current_dispatch_mode_stack())

    def applied(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(apply.__get__(None, function), *args, **kwargs)
        return forward(call, function, args, kwargs) if is_on() else call()

    def node_run(context: Any, *gradients: Any) -> Any:
        call = functools.partial(run_node, context, *gradients)
        return backward(call, context._forward_cls, context, gradients) if is_on() else call()

    def told(tensors: Any) -> Any:
        if is_on():
            saved(tensors)
        return tensors

    with contextlib.ExitStack() as stack:
        for owner, name, replacement in (
            (base, "apply", classmethod(applied)),
            (node, "apply", node_run),
            (node, "save_for_backward", lambda context, *tensors: save(context, *told(tensors))),
            (node, "saved_tensors", property(lambda context: told(unpack.__get__(context)))),
        ):
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, replacement)
        yield


# Modules. The public ways take far longer, and these are read at every call.

own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
Convolution = nn.modules.conv._ConvNd
global_pre_hooks: dict[int, Any] = nn.modules.module._global_forward_pre_hooks


def keywords_of_call(caller: Any) -> dict[str, Any]:
    """A global hook is not given a call's keywords, but the frame that called the hook has them."""
    return caller.f_locals.get("kwargs") or {}


# Training


def optimizer_depth() -> int:
    """How many optimizers' steps are running, one inside the other."""
    frame: Any = sys._getframe(1)
    depth, file = 0, torch.optim.Optimizer.profile_hook_step.__code__.co_filename
    while frame is not None:
        depth += frame.f_code.co_filename == file and frame.f_code.co_name == "wrapper"
        frame = frame.f_back
    return depth


def offset_of_shard(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor begins in the whole."""
    utilities = importlib.import_module(".".join(type(tensor).__module__.split(".")[:3]) + "._utils")
    _, offset = utilities.compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(offset)


# Ranks

OperatorOverload = torch._ops.OpOverload


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def group_in(arguments: dict[str, Any]) -> Any:
    """The process group among a collective's arguments, by name. None if there is none."""
    if "process_group" in arguments:
        return torch.distributed.ProcessGroup.unbox(arguments["process_group"])
    group = arguments.get("group_name")
    groups: Any = torch.distributed.distributed_c10d
    return groups._resolve_process_group(group) if isinstance(group, str) else group


def reduction_of(argument: Any) -> str:
    """As in "sum" and "max"."""
    if isinstance(argument, str):
        return argument.lower()
    return torch.distributed.ReduceOp.RedOpType(argument.op()).name.lower()


def finish_collective(result: Any) -> Any:
    """Waits for what a collective operator has returned: a handle, or tensors that are still being written."""
    parts = result if isinstance(result, list | tuple) else [result]
    if handles := [part for part in parts if isinstance(part, torch.ScriptObject)]:
        if (work := torch.distributed.Work.unbox(handles[0])) is not None:
            work.wait()
    else:
        for tensor in (part for part in parts if isinstance(part, torch.Tensor)):
            torch.ops._c10d_functional.wait_tensor(tensor)
    return result


@contextlib.contextmanager
def fsdp_at_rest(modules: list[Any]) -> Iterator[None]:
    """Inside it, FSDP2 frees no weight and reduces no gradient. A run that fails halfway leaves no mark on it."""
    states = [module._get_fsdp_state() for module in modules]
    groups = {
        id(group): group
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        if group is not None and "reshard" not in vars(group)
    }.values()
    with contextlib.ExitStack() as stack:
        for owner in (*states, *groups):
            stack.callback(setattr, owner, "_training_state", owner._training_state)
        for state in states:
            stack.callback(lambda state=state: setattr(state._state_ctx, "iter_forward_root", None))  # type: ignore[misc]
        for group in groups:
            for name in ("reshard", "post_backward"):
                setattr(group, name, lambda *_: None)
                stack.callback(delattr, group, name)
        yield


# The profiler

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
open_range: Callable[[str], Any] = torch._C._autograd._record_function_with_args_enter
close_range: Callable[[Any], None] = torch._C._autograd._record_function_with_args_exit


def trace_without_kineto(profiler: Any) -> bytes:
    """The Chrome trace that Kineto would write. Builds without it export one with no memory and no sequence numbers."""
    kinds, spans = torch._C._profiler._EventType, []
    waiting = list(profiler.profiler.kineto_results.experimental_event_tree())[::-1]
    first = min((event.start_time_ns for event in waiting), default=0)
    while waiting:
        event = waiting.pop()
        waiting += event.children[::-1]
        own, start = event.extra_fields, (event.start_time_ns - first) / 1e3
        span = {"name": event.name, "pid": 0, "tid": event.start_tid, "ts": start}
        if event.tag == kinds.Allocation:
            change = {"Bytes": own.alloc_size, "Device Type": int(own.device.type != "cpu")}
            spans.append(span | {"name": "[memory]", "ph": "i", "args": change})
        elif event.tag == kinds.TorchOp:
            kind = "user_annotation" if own.scope == torch._C._profiler.RecordScope.USER_SCOPE else "cpu_op"
            number = {"Sequence number": own.sequence_number} if own.sequence_number >= 0 else {}
            spans.append(span | {"ph": "X", "cat": kind, "dur": event.duration_time_ns / 1e3, "args": number})
    return json.dumps({"traceEvents": spans}).encode()


# The compiler

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_compiling", torch._utils.is_compiling)


COMPILED_CALL = "_compiled_call_impl"
"""Where `module.compile()` puts the compiled function."""


def has_compiler() -> bool:
    return "torch._dynamo" in sys.modules


def wrapped_by_compiler(module: nn.Module) -> nn.Module | None:
    """For the result of `torch.compile(module)`, that module."""
    return own_modules(module).get("_orig_mod") if "dynamo_ctx" in vars(module) else None


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing the compiler, which takes a second."""
    disable = torch._disable_dynamo  # type: ignore[attr-defined]
    disabled = disable(lambda *args, **kwargs: function(*args, **kwargs))  # It takes no method.
    return lambda *args, **kwargs: (disabled if has_compiler() else function)(*args, **kwargs)


def force_eager() -> contextlib.AbstractContextManager[Any]:
    """Inside it, compiled code runs eagerly and nothing is compiled."""
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else _without_frame_hook()


@contextlib.contextmanager
def _without_frame_hook() -> Iterator[None]:
    """A compiled function begins by giving Python a hook for its frames. With none, no cached code runs either."""
    names = vars(sys.modules["torch._dynamo.eval_frame"])
    name = "_maybe_set_eval_frame" if "_maybe_set_eval_frame" in names else "set_eval_frame"
    set_hook = names[name]
    names[name] = lambda _: set_hook(None)
    try:
        yield
    finally:
        names[name] = set_hook


_with_hooks: Any = torch.optim.Optimizer.profile_hook_step
_HOOK_CALLER = _with_hooks(len).__code__


def _calls_hooks(step: Any) -> bool:
    while step is not None and getattr(step, "__code__", None) is not _HOOK_CALLER:
        step = getattr(step, "__wrapped__", None)
    return step is not None


def restore_step_hooks(optimizer: Any) -> None:
    """The compiler of PyTorch 2.1 unwraps the `step` of every built-in optimizer, which then calls no hook."""
    own, step = type(optimizer).step, optimizer.step
    if getattr(own, "hooked", False) and not _calls_hooks(own) and not _calls_hooks(step):
        # On the instance, since a scheduler may have put its own wrapper there.
        method = _with_hooks(functools.wraps(step)(lambda _, *args, **kwargs: step(*args, **kwargs)))
        optimizer.step = types.MethodType(method, optimizer)


def serialized(program: Any) -> Any:
    """The JSON that `torch.export.save` writes for a program's graph."""
    from torch._export.serde import serialize

    serializer = serialize.GraphModuleSerializer(program.graph_signature, module_call_graph=[])
    stored = serialize._dataclass_to_dict(serializer.serialize(program.graph_module))
    return json.loads(json.dumps(stored, cls=serialize.EnumEncoder))
