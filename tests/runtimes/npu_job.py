"""A stand-in for torch_npu with `transfer_to_npu`. It changes PyTorch for good, so it has a process of its own."""

import contextlib
import enum
import sys
import types

import torch
from torch import nn

import layerglass
from layerglass.training.randomness import random_state, set_random_state

npu, generators, current = types.ModuleType("npu"), [torch.Generator(), torch.Generator()], [0]


@contextlib.contextmanager
def on_device(device):
    current.append(device.index)
    yield
    current.pop()


npu.device = on_device
npu.is_available = npu.is_initialized = lambda: True
npu.get_rng_state = lambda: generators[current[-1]].get_state()
npu.set_rng_state = lambda state: generators[current[-1]].set_state(state)
npu.manual_seed = lambda seed: generators[current[-1]].manual_seed(seed)
torch.utils.rename_privateuse1_backend("npu")
torch.npu = npu


class OnNpu(nn.Parameter):
    device, is_cuda = torch.device("npu:1"), True


class Dropout(nn.Module):
    """Draws from the generator of the second NPU."""

    def forward(self, x):
        return x * (torch.rand(x.shape, generator=generators[1]) > 0.5)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Dropout(), nn.Linear(8, 8))
    model[1].marker = OnNpu(torch.zeros(1))
    return model


def generator():
    before = [each.get_state() for each in generators]
    report = layerglass.diff(network(), network(), (torch.randn(4, 8),))
    assert (report.verdict, report.notes) == ("match", []), str(report)
    assert all(torch.equal(each.get_state(), state) for each, state in zip(generators, before, strict=True))


def checkpoint():
    state = random_state()
    drawn = torch.rand(4, generator=generators[0])
    set_random_state(state)
    assert torch.equal(torch.rand(4, generator=generators[0]), drawn)


def profiler():
    theirs, kinds = enum.Enum("ProfilerActivity", "CPU NPU"), torch.profiler.ProfilerActivity
    kinds.CPU, kinds.CUDA = theirs.CPU, theirs.NPU
    torch.profiler.profile = lambda activities=None, profile_memory=False: sys.exit("its trace has another form")
    profile = layerglass.profile(nn.Sequential(nn.Linear(8, 8), nn.GELU()), (torch.randn(4, 8),), steps=2)
    assert "gelu" in str(profile).lower()
    assert (kinds.CPU, kinds.CUDA) == (theirs.CPU, theirs.NPU)


for check in (generator, checkpoint, profiler):
    check()
    print(check.__name__)
