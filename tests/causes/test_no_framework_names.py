"""Locating and causes speak of canonical operators only, so a new runtime needs no edit there."""

import ast
import re
from pathlib import Path

import onnx.defs
import pytest
import torch
from onnxruntime.capi import _pybind_state as onnxruntime

import layerglass
from layerglass.runtimes import Op

SOURCE = Path(layerglass.__file__).parent
FRAMEWORKS = re.compile(r"(?<![a-z])aten(?![a-z])|onnx|torch", re.IGNORECASE)
ONNX = {schema.name for schema in (*onnx.defs.get_all_schemas(), *onnxruntime.get_all_operator_schema())}
ATEN = {name.split("::")[1].split(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten")}
# The field's own words for layers, functions and optimizers, which reports use whatever the framework.
COMMON = {"Attention", "Dropout", "Sigmoid", "Softplus", "Softsign", "Tanh", "Mish", "Adam", "Adagrad"}
OPERATORS = (ONNX | ATEN) - COMMON - set(Op)
# Most short names are English words too, such as "mean" and "Shape". These are not.
UNMISTAKABLE = {name for name in OPERATORS if re.search(r"[a-z][A-Z]|[a-z]_[a-z]|^_|mm$", name)} | {"Gemm"}


def framework_names(code):
    found = [f"{line}: {text.strip()}" for line, text in enumerate(code.splitlines(), 1) if FRAMEWORKS.search(text)]
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            words = set(re.findall(r"\w+", node.value)) & UNMISTAKABLE | ({node.value} & ONNX & OPERATORS)
            found += [f"{node.lineno}: {word}" for word in words]
        elif isinstance(node, ast.Compare | ast.Call) and reads_a_spelling(node):
            found.append(f"{node.lineno}: {ast.unparse(node)}")
    return found


def reads_a_spelling(node):
    """It compares a step's `op` with fixed text, or searches it."""
    if isinstance(node, ast.Call):
        searches = getattr(node.func, "attr", "") in ("search", "match", "fullmatch", "startswith", "endswith")
        return searches and bool(re.search(r"\.op\b", ast.unparse(node)))
    sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
    fixed = any(re.fullmatch(r"[({\[]?'.*|_?[A-Z_]+", side) for side in sides)
    return fixed and any(re.search(r"\.op(\.lower\(\)|\))?$", side) for side in sides)


@pytest.mark.parametrize("package", ["locating", "causes"])
def test_it_holds_no_frameworks_names(package):
    files = sorted((SOURCE / package).rglob("*.py"))
    found = [
        f"{file.relative_to(SOURCE)}:{name}" for file in files for name in framework_names(file.read_text("utf-8"))
    ]
    assert files and not found, "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        'domain == "aten"',
        "is_onnx = True",
        '"""As PyTorch does."""',
        'text = f"MatMulInteger saturates at {x}."',
        'MOVES = ("Cast", "Concat")',
        'BIASES = {"addmm": 0}',
        'name = "view_as_complex"',
        'step.op == "cat"',
        "step.op.lower() in _JOINS",
        "_SWAP.fullmatch(steps[0].op)",
    ],
)
def test_the_check_finds(code):
    assert framework_names(code)


def test_the_check_allows_plain_words_and_canonical_operators():
    assert not framework_names('if a.op == b.op and a.canonical is Op.ADD: concatenate("the mean of a layer_norm")')
