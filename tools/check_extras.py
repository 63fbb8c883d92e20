"""Installs the wheel with each extra, in an environment of its own, and uses that extra outside the checkout.

    python tools/check_extras.py [EXTRA]...

It needs the dev extra. Some environments take 3 GB, and each is removed before the next is made.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from check_installs import ROOT, write_models

START = f"""
import numpy as np, onnx, layerglass
first, second = map(onnx.numpy_helper.to_array, onnx.load("golden.onnx").graph.initializer)
x = np.random.default_rng(0).standard_normal((4, 8), np.float32)
def is_diagnosed(golden, suspect="suspect.onnx"):
    assert layerglass.diff(golden, suspect, x).culprits[0].cause.kind == "weight-transposed"
FILES = {str(ROOT / "tests/runtimes/litert_files")!r}
"""
USES = {
    "torch": """
import torch
net = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Tanh(), torch.nn.Linear(8, 8, bias=False))
net[0].weight.data, net[2].weight.data = torch.tensor(first.T), torch.tensor(second.T)
is_diagnosed(net)
""",
    "transformers": """
name = "hf:sentence-transformers/all-MiniLM-L6-v2"
assert layerglass.diff(name, name, texts="Which layer is wrong?", suspect_dtype="bfloat16").verdict == "noise"
""",
    "jax": """
import jax.numpy as jnp
is_diagnosed(lambda x: jnp.tanh(x @ first) @ second)
""",
    "mindspore": """
import mindspore as ms
layers = [ms.nn.Dense(8, 8, ms.Tensor(weight.T.copy()), has_bias=False) for weight in (first, second)]
is_diagnosed("suspect.onnx", ms.nn.SequentialCell(layers[0], ms.nn.Tanh(), layers[1]))
""",
    "litert": """
report = layerglass.diff(FILES + "/cnn.tflite", FILES + "/cnn-float16.tflite")
assert report.verdict == "noise" and report.coverage > 0.9, str(report)
""",
    "openvino": 'is_diagnosed("golden.onnx", "openvino:suspect.onnx")',
    "text": "import tokenizers",
    "lightning": "import layerglass.integrations.lightning",
    "dask": "import distributed",
    "jupyter": "import jupyter_server_proxy, layerglass.viewer.notebooks.jupyter",
    "buckets": "import s3fs",
}
_WITH_TORCH = ("torch", "transformers", "lightning")


def check(wheel: Path, extra: str, folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    python, pinned = folder / "env" / "bin" / "python", ["torch==2.13.0"] * (extra in _WITH_TORCH)
    subprocess.run([python, "-m", "pip", "install", "-qq", "--no-compile", f"{wheel}[{extra}]", *pinned], check=True)
    write_models(folder)
    (folder / "use.py").write_text(START + USES[extra])
    subprocess.run([python, "use.py"], cwd=folder, check=True)


def main(*extras: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "build", "-w", "-o", scratch, ROOT], check=True, capture_output=True)
        for extra in extras or USES:
            with tempfile.TemporaryDirectory() as folder:
                check(next(Path(scratch).glob("*.whl")), extra, Path(folder))
            print(f"works: {extra}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
