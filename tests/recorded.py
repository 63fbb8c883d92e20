"""Small recorded runs: captures, and the same runs in the files that msprobe writes."""

import json
import zlib
from collections import Counter

import torch
import zoo
from torch import nn

import layerglass
from layerglass.formats.recordings import open_recording
from layerglass.runtimes.inputs.nesting import leaves


def loss_of(result):
    first = next(leaves("", result))[1].float()
    return (first * torch.linspace(-1, 2, first.numel()).view(first.shape)).sum()


def captured(model, inputs, folder, level="op", tensors=False, autocast=False, **options):
    with layerglass.capture(model, folder, level, tensors, **options):
        with torch.autocast("cpu", enabled=autocast):
            result = model(**inputs)
        loss_of(result).backward()
    return folder


def tree_of(folder, step=0, rank=0):
    return open_recording(folder).parts[step, rank]().suspect


def ported():
    """A golden, its inputs, and a port with one fault, two renames and one harmless module more."""
    golden, inputs = zoo.build("vit")
    port, _ = zoo.build("vit")
    port.blocks[1].attention.scale = 1.0
    for parent, old, new in ((port, "head", "classifier"), (port.blocks[0], "norm2", "ln2")):
        parent.add_module(new, parent._modules.pop(old))
        object.__setattr__(parent, old, parent._modules[new])
    port.blocks[0].mlp.insert(0, nn.Hardtanh(-100, 100))
    return golden, inputs, port


def dumped(model, inputs, folder, mode="statistics"):
    """A module-level dump, with the names and fields that msprobe gives them."""
    tree = tree_of(captured(model, inputs, folder.with_suffix(".capture"), "module", tensors=True))
    home = folder / "step0" / "rank"
    (home / "dump_tensor_data").mkdir(parents=True)
    data, parents, counts = {}, {}, Counter()

    def fields(name, slot):
        entry = {"type": "torch.Tensor", "dtype": f"torch.{slot.dtype}", "shape": slot.shape}
        entry.update(Max=slot.max, Min=slot.min, Mean=slot.mean, Norm=slot.norm)
        if mode == "md5":
            entry["md5"] = f"{zlib.crc32(slot.load().tobytes()):08x}"
        if mode == "tensor":
            entry["data_name"] = f"{name}.{slot.key}.pt"
            torch.save(torch.from_numpy(slot.load()), home / "dump_tensor_data" / entry["data_name"])
        return entry

    def add(call, parent):
        stem = f"Module.{call.module}.{call.op}.{'backward' if call.backward else 'forward'}"
        name = f"{stem}.{counts[stem]}" if call.module else None
        counts[stem] += 1
        for child in (child for child in call.children if child.kind == "module"):
            add(child, name)
        if name:
            parents[name] = parent
            data[name] = {
                "input" if call.backward else "input_args": [fields(f"{name}.input", slot) for slot in call.inputs],
                "output": [fields(f"{name}.output", slot) for slot in call.outputs],
                "parameters": {slot.key: fields(f"{name}.parameters", slot) for slot in call.parameters},
            }

    for call in tree.root.children:
        add(call, None)
    frames = ["File /home/someone/model.py, line 7, in forward, \n x = self.layer(x)"]
    dump = {"task": mode, "level": "L0", "dump_data_dir": "/on/another/machine", "data": data}
    for name, content in (("dump", dump), ("construct", parents), ("stack", {"0": [list(data), frames]})):
        (home / f"{name}.json").write_text(json.dumps(content))
    return folder
