"""A folder with small stand-ins for the files that the manual's commands name."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
import zoo
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import layerglass
from layerglass.training import ProfileListener, UIListener

MODEL = """import torch
from torch import nn

def build():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).eval(), {"input": torch.randn(8, 16)}

def float32():
    return build()[0]

def float16():
    return build()[0].half()
"""


def language_model(folder):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False)).eval()
    model.save_pretrained(folder / "hub")
    words = Tokenizer(models.WordLevel({"[UNK]": 0, "Hello": 1, "there": 2}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    settings = {"pad_token": "[UNK]", "chat_template": "{{ messages[0].content }} there"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **settings).save_pretrained(folder / "hub")
    logits = zoo.Apply(lambda ids: model(ids).logits)
    logits.model = model
    axes = {"input_ids": {1: "length"}}
    torch.onnx.export(
        logits.eval(),
        (torch.ones(1, 3).long(),),
        folder / "gpt2.onnx",
        input_names=["input_ids"],
        dynamic_shapes=list(axes.values()),
        verbose=False,
    )
    (folder / "t5-onnx").mkdir()
    onnx.save(onnx.load(folder / "gpt2.onnx"), folder / "t5-onnx" / "model.onnx")
    (folder / "prompts.txt").write_text("Hello\nHello there\n")


def gguf_file(folder, name):
    """With no rotary base. Without a name, a tiny Llama becomes hf:hub. Gives the folder of llama.cpp's programs."""
    from runtimes.gguf_models import BUILDS, NEWEST, files, model

    if not BUILDS:
        pytest.skip("llama.cpp is not installed")
    if name:
        golden = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    else:
        (golden := model()).save_pretrained(folder / "hub")
    whole = files.convert(golden, folder / "model-F16.gguf", metadata={"rope.freq_base": None})
    files.quantize(whole, folder / "model-Q4_K_M.gguf", "Q4_K_M")
    return Path(NEWEST, "bin") if Path(NEWEST, "bin").is_dir() else Path(NEWEST)


def onnx_files(folder, model, inputs):
    path = folder / "model.onnx"
    torch.onnx.export(model, (inputs["input"],), path, input_names=["input"], dynamo=False)
    quantize_dynamic(path, folder / "model_int8.onnx", weight_type=QuantType.QUInt8)
    broken = onnx.load(path)
    weight = broken.graph.initializer[0]
    weight.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(weight), weight.name))
    onnx.save(broken, folder / "broken.onnx")
    shutil.copy(path, folder / "golden.onnx")
    shutil.copy(folder / "broken.onnx", folder / "suspect.onnx")
    for seed, name in enumerate(("batch", "a", "b", "c")):
        np.savez(folder / f"{name}.npz", input=zoo.normal(8, 16, seed=seed))
    report = layerglass.diff(path, folder / "broken.onnx")
    (folder / "graphs").mkdir()
    for name in ("report.json", "graphs/compare.vis"):
        report.save(folder / name)


def recordings_and_runs(folder, model, inputs):
    for name in ("bench", "debug", "gpu", "npu"):
        with layerglass.capture(model, folder / "dumps" / name, first_step=4000):
            model(**inputs)
    for name in ("sweep/a", "runs/sweep/a", "runs/before", "runs/after"):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        listeners = [UIListener(), ProfileListener(after=1, steps=2)]
        with layerglass.watch(model, optimizer, folder / name, listeners) as training:
            for _ in range(5):
                (loss := model(**inputs).square().mean()).backward()
                optimizer.step()
                training.step(loss)
    layerglass.profile(model, inputs, steps=2).save(folder / "before.json")
    (kept := folder / "runs/first/nonfinite/step-812").mkdir(parents=True)
    save_file(inputs, kept / "batch.safetensors")


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "model.py").write_text(MODEL)
    shutil.copytree(Path(__file__).parents[2] / "examples", folder / "examples")
    torch.manual_seed(0)
    model, inputs = runpy.run_path(str(folder / "model.py"))["build"]()
    language_model(folder)
    onnx_files(folder, model, inputs)
    recordings_and_runs(folder, model, inputs)
    return folder
