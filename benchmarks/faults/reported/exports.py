"""Exporters and graph optimizers."""

import torch
import torch.nn.functional as F
from onnx import helper
from torch import nn

import layerglass
from faults.reported.case import Case
from faults.reported.parts import distance, edited, export, first_output, trained_like


def _named(**layers):
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return trained_like(model)


def _only(graph, operator):
    [node] = [node for node in graph.node if node.op_type == operator]
    return node


def _set(node, **attributes):
    kept = [one for one in node.attribute if one.name not in attributes]
    del node.attribute[:]
    node.attribute.extend(kept + [helper.make_attribute(*pair) for pair in attributes.items()])


def average_pool_ceil_divisor(folder):
    """With ceil_mode and counted padding, the exported pool divides its overhanging last window by the whole kernel."""
    golden = _named(
        conv_a=nn.Conv2d(3, 8, 3, padding=1),
        relu=nn.ReLU(),
        pool=nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        conv_b=nn.Conv2d(8, 4, 1),
    )
    inputs = {"input": torch.randn(1, 3, 16, 16)}
    exported = export(golden, inputs, folder / "model.onnx", opset_version=19)
    suspect = edited(
        exported,
        folder / "planted.onnx",
        lambda graph: _set(_only(graph, "AveragePool"), ceil_mode=0, pads=[1, 1, 2, 2]),
    )
    return Case(golden, suspect, exported, inputs, ("pool",), "divisor counts the overhang")


def resize_to_one_pixel(folder):
    """A bilinear resize to 1 x 1 is exported as pytorch_half_pixel, which takes the corner and not the centre."""
    golden = _named(
        conv_a=nn.Conv2d(3, 8, 3, padding=1),
        relu=nn.ReLU(),
        shrink=nn.Upsample((1, 1), mode="bilinear"),
        conv_b=nn.Conv2d(8, 16, 1),
    )
    inputs = {"input": torch.randn(2, 3, 8, 8)}
    exported = export(golden, inputs, folder / "model.onnx")
    suspect, control = (
        edited(
            exported,
            folder / f"{mode}.onnx",
            lambda graph, mode=mode: _set(_only(graph, "Resize"), coordinate_transformation_mode=mode),
        )
        for mode in ("pytorch_half_pixel", "half_pixel")
    )
    return Case(golden, suspect, control, inputs, ("shrink",), "pytorch_half_pixel for half_pixel")


def instance_norm_running_statistics(folder):
    """An InstanceNorm that tracks running statistics is exported as one that uses each input's own."""
    golden = _named(
        conv_a=nn.Conv2d(3, 8, 3),
        norm=nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
        relu=nn.ReLU(),
        conv_b=nn.Conv2d(8, 4, 1),
    )
    inputs = {"input": torch.randn(1, 3, 12, 12)}
    control = export(golden, inputs, folder / "model.onnx", dynamo=False, do_constant_folding=False)

    def plant(graph):
        nodes = list(graph.node)
        inside = [number for number, node in enumerate(nodes) if node.name.startswith("/norm/")]
        ends = [nodes[inside[0] - 1].output[0], "norm.weight", "norm.bias"], nodes[inside[-1]].output
        nodes[inside[0] : inside[-1] + 1] = [
            helper.make_node("InstanceNormalization", *ends, "/norm/InstanceNormalization")
        ]
        del graph.node[:]
        graph.node.extend(nodes)

    return Case(
        golden,
        edited(control, folder / "planted.onnx", plant),
        control,
        inputs,
        ("norm/Instance",),
        "the input's statistics for the running ones",
    )


def traced_scale_factor(folder):
    """A detector's resize factor is worked out in Python, so tracing bakes in the one for the export size."""

    class Fit(nn.Module):
        def __init__(self, baked):
            super().__init__()
            self.baked = baked

        def forward(self, image):
            if self.baked:
                return F.interpolate(
                    image, scale_factor=32 / int(image.shape[2]), mode="bilinear", recompute_scale_factor=True
                )
            return F.interpolate(image, (32, image.shape[3] * 32 // image.shape[2]), mode="bilinear")

    golden = _named(
        fit=Fit(False),
        conv=nn.Conv2d(3, 8, 3),
        relu=nn.ReLU(),
        pool=nn.AdaptiveAvgPool2d(1),
        flat=nn.Flatten(),
        score=nn.Linear(8, 16),
    )
    inputs, other = {"input": torch.randn(1, 3, 16, 16)}, {"input": torch.randn(1, 3, 24, 24)}
    options = {"dynamo": False, "dynamic_axes": {"input": {0: "batch", 2: "height", 3: "width"}}}
    control = export(golden, inputs, folder / "right.onnx", **options)
    golden.fit.baked = True
    suspect = export(golden, inputs, folder / "baked.onnx", **options)
    golden.fit.baked = False
    return Case(
        golden,
        suspect,
        control,
        inputs,
        ("fit",),
        "resize factor baked in at export",
        {"sweep": True},
        effect=lambda model: distance(first_output(golden, other), first_output(model, other)),
    )


def resize_without_antialiasing(folder):
    """A deployed program shrinks its image without antialiasing, and dumps its arrays; training used antialiasing."""

    class Shrink(nn.Module):
        def forward(self, image):
            return F.interpolate(image, (16, 16), mode="bilinear", antialias=True)

    golden = _named(
        shrink=Shrink(), conv=nn.Conv2d(3, 8, 3), relu=nn.ReLU(), flat=nn.Flatten(), score=nn.Linear(8 * 14 * 14, 10)
    )
    image, results = torch.rand(1, 3, 60, 60), {}

    def program(name, antialias):
        with torch.no_grad(), layerglass.capture(None, folder / name) as recording:
            recording.add("input", image.numpy(), "input")
            small = F.interpolate(image, (16, 16), mode="bilinear", antialias=antialias)
            recording.add("resized", small[0].permute(1, 2, 0).numpy())
            recording.add("features", golden[1:3](small).numpy())
            results[str(folder / name)] = golden[1:](small).numpy()
            recording.add("scores", results[str(folder / name)], "output")
        return str(folder / name)

    return Case(
        golden,
        program("deployed", False),
        program("mended", True),
        None,
        ("resized",),
        "resize without antialiasing",
        effect=lambda run: distance(first_output(golden, {"input": image}), results[run]),
    )
