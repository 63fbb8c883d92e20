"""Low-precision runs as they reach a capture: hooked, from an ONNX file, or as arrays added by hand."""

import copy

import numpy as np
import torch
from torch import nn

import layerglass
from layerglass.runtimes.inputs.nesting import leaves


def cast(inputs, dtype):
    return torch.utils._pytree.tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)


def lowered(model, inputs, precision):
    model = copy.deepcopy(model)
    if precision == "int8":
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8), inputs
    dtype = getattr(torch, precision)
    return model.to(dtype), cast(inputs, dtype)


def hooked(model, inputs, folder, level):
    with layerglass.capture(model, folder, level), torch.no_grad():
        model(**inputs)
    return folder


def widened(tensor):
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def by_hand(model, inputs, folder, **declared):
    """Dumps each innermost layer's result as float32, as another runtime would."""

    def dump(name):
        return lambda module, args, result: recording.add(name, widened(next(leaves("", result))[1]), **declared)

    def is_innermost(module):
        return all("Packed" in type(child).__name__ for child in module.children())

    layers = [(name, module) for name, module in model.named_modules() if is_innermost(module)]
    handles = [module.register_forward_hook(dump(name)) for name, module in layers]
    with layerglass.capture(None, folder) as recording, torch.no_grad():
        for name, value in inputs.items():
            for key, tensor in leaves(name, value):
                recording.add(key, widened(tensor), "input")
        recording.add("result", widened(next(leaves("", model(**inputs)))[1]), "output", **declared)
    for handle in handles:
        handle.remove()
    return folder


def on_grid(x, bits=8):
    """The levels, the scale and the zero point of a tensor, for unsigned integers."""
    low, high = min(float(x.min()), 0), max(float(x.max()), 0)
    scale = np.float32((high - low) / (2**bits - 1))
    zero_point = round(-low / scale)
    return np.clip(np.rint(np.asarray(x) / scale) + zero_point, 0, 2**bits - 1).astype(np.uint8), scale, zero_point


def spoiled(model, path, change):
    """`change` alters a copy of the module's result in place."""

    def hook(module, args, result):
        change(result := result.clone())
        return result

    model.get_submodule(path).register_forward_hook(hook)
    return model
