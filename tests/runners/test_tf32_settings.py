"""PyTorch has two ways to allow TF32, and reading the old one raises once the new one was used."""

import subprocess
import sys

import pytest

OPERATORS = ("addmm", "convolution", "_cudnn_rnn", "relu")
SETTINGS = {
    "pass": ["convolution", "_cudnn_rnn"],
    "cudnn.allow_tf32 = False; cuda.matmul.allow_tf32 = True": ["addmm"],
    "torch.set_float32_matmul_precision('high')": ["addmm", "convolution", "_cudnn_rnn"],
    "cuda.matmul.fp32_precision = 'tf32'; cudnn.conv.fp32_precision = 'ieee'": ["addmm", "_cudnn_rnn"],
}


@pytest.mark.parametrize(("setting", "expected"), SETTINGS.items())
def test_either_way_of_allowing_tf32_is_seen(setting, expected):
    """Each in a process of its own, because a mix of the two ways cannot be undone."""
    program = f"""
import torch
from torch.backends import cuda, cudnn
from layerglass.runners.torch.precision import allows_tf32
{setting}
print(*filter(allows_tf32, {OPERATORS}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == expected
