"""Models in ONNX's text syntax, and the results of analysing them."""

import csv
import json
import os
from pathlib import Path

import onnx.parser
import pytest

SAMPLES = Path(os.environ.get("LAYERGLASS_SHARED", Path(__file__).parents[3] / "shared")) / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs other projects' files in ../shared")


def model(text, opset=17, domains=""):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]> main {text}')


def single(op, dtype="float", opset=17, result=None):
    return model(f"({dtype}[2,4] x) => ({result or dtype}[?,?] y) {{ [node] y = {op} }}", opset)


class Run:
    def __init__(self, result, folder):
        self.status, self.stdout, self.stderr, self.folder = result.exit_code, result.stdout, result.stderr, folder
        self.text = " ".join(self.stdout.split())

    def sheet(self, name="result.csv"):
        with (self.folder / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def column(self, name):
        assert self.status != 2, self.stderr
        return [row[name] for row in self.sheet()]

    @property
    def verdicts(self):
        return self.column("is_supported")

    def row(self, name):
        [found] = [row for row in self.sheet() if row["ori_op_name"] == name]
        return found

    @property
    def facts(self):
        return json.loads(self.stdout)["targets"][0]

    @property
    def error(self):
        assert (self.status, self.stdout) == (2, "")
        [line] = self.stderr.splitlines()
        return line
