"""A pytest plug-in with which tools/check_releases.py runs the tests on other releases of PyTorch.

The tests are written for one release. This lends them what older ones lack, and skips a test whose own lines or whose
model need more. An error in a line of layerglass is never excused.
"""

import inspect
import re
import sys
import traceback
from pathlib import Path

import pytest
import torch

import layerglass

_TESTS, _PACKAGE = Path(__file__).parent, Path(layerglass.__file__).parent
_NOT_THERE = re.compile(
    r"module '(torch|transformers)[\w.]*' has no attribute '\w+'|No module named '(?!layerglass)[\w.]+'"
    r"|cannot import name '\w+' from '(torch|transformers)[\w.]*'|module transformers has no attribute \w+"
)
_REFUSED = re.compile("this PyTorch lacks float16|can run code from such a file")
"""What layerglass says of an older release."""
_CANNOT = re.compile(
    r"not implemented for '(Half|BFloat16|Float8\w+)'|and value to have the same dtype|UNPACK_SEQUENCE"
)
"""What older releases say of a test's own model."""
_export = torch.onnx.export


def _set_submodule(model, path, module):
    if not Path(sys._getframe(1).f_code.co_filename).is_relative_to(_TESTS):
        raise AttributeError("this PyTorch has no set_submodule")
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module)


def _old_export(model, args, path, dynamo=False, external_data=None, **options):
    if dynamo:
        pytest.skip("this PyTorch has only the exporter of TorchScript")
    return _export(model, args, str(path) if isinstance(path, Path) else path, **{"opset_version": 17} | options)


def _export_attention(graph, *arguments):
    """PyTorch 2.1 fails on a scale that is given."""
    helper, (*others, scale) = torch.onnx.symbolic_helper, arguments
    if not helper._is_none(scale):  # As a product, it is no constant.
        factors = (graph.op("Constant", value_t=torch.tensor(x)) for x in (helper._parse_arg(scale, "f"), 1.0))
        scale = graph.op("Mul", *factors)
    return torch.onnx.symbolic_opset14.scaled_dot_product_attention(graph, *others, scale)


def pytest_configure():
    if not hasattr(torch.nn.Module, "set_submodule"):
        torch.nn.Module.set_submodule = _set_submodule
    if "external_data" not in inspect.signature(_export).parameters:
        torch.onnx.export = _old_export
    if torch.__version__ < "2.2":
        torch.onnx.register_custom_op_symbolic("aten::scaled_dot_product_attention", _export_attention, 14)


def _excuse(error):
    if found := _REFUSED.search(str(error)):
        return found[0]
    while error.__cause__ is not None:
        error = error.__cause__
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    ours = [file for file in files if file.is_relative_to(_TESTS) or file.is_relative_to(_PACKAGE)]
    if not ours or ours[-1].is_relative_to(_PACKAGE) or isinstance(error, AssertionError):
        return None
    return (found := _NOT_THERE.search(str(error)) or _CANNOT.search(str(error))) and found[0]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo and (excuse := _excuse(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1], f"Skipped: {excuse}")
    return report


SHOWS_INSIDE = hasattr(torch.utils._python_dispatch.TorchDispatchMode, "ignore_compile_internals")
"""Whether `diff` can see into compiled code."""
