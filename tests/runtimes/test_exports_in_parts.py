"""ONNX language models that take a cache, and folders that hold a model in several files."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import language_models as lm
import numpy as np
import onnx
import pytest
import torch
from language_models import PROMPT

import layerglass
from layerglass.runtimes import onnx as onnx_runtime
from layerglass.runtimes import torch as pytorch
from layerglass.runtimes.conformance import RuntimeConformance

BOTH = {**PROMPT, "decoder_input_ids": np.array([[0, 4, 6]])}
LATER, MERGED = "decoder_with_past_model.onnx", "decoder_model_merged.onnx"
EXPORTERS = Path(__file__).parents[2] / "build" / "exporters"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return lm.export_in_parts(lm.Translator(), tmp_path_factory.mktemp("exported") / "parts")


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "parts")


def found(report):
    return [(one.module, one.file, one.decoding_step, one.cause and one.cause.kind) for one in report.culprits]


class TestPyTorchDecoder(RuntimeConformance):
    runtime = pytorch.RUNTIME

    def example(self):
        return lm.causal(), PROMPT


class TestOnnxDecoder(RuntimeConformance):
    runtime = onnx_runtime.RUNTIME

    @pytest.fixture(autouse=True)
    def _folder(self, exported):
        self.folder = exported

    def example(self):
        return self.folder, BOTH

    def test_steps_have_names_of_their_own(self):
        """The exporter names the nodes of each file anew."""
        trace = self._flow().trace
        starts = [start for start, _ in trace.files]
        assert [name for _, name in trace.files] == ["encoder_model.onnx", "decoder_model.onnx"]
        assert len({node.name for node in trace.graph.nodes[starts[1] :]}) == len(trace.kinds) - starts[1]


def test_a_healthy_folder_matches_in_full(folder):
    for count in (None, 4):
        report = layerglass.diff(lm.Translator(), folder, BOTH, generate=count)
        assert (report.verdict, report.coverage > 0.95, LATER in str(report.not_compared)) == ("match", True, False)


@pytest.mark.parametrize(
    ("file", "module", "step"),
    [("encoder_model.onnx", "encoder", None), ("decoder_model.onnx", "out", None), (LATER, "out", 1)],
)
def test_a_transposed_weight_is_named_with_its_file(folder, file, module, step):
    lm.transpose_weight(folder / file, f"/{module}/")
    ((place, *rest),) = found(layerglass.diff(lm.Translator(), folder, BOTH))
    assert (place.endswith(module), *rest) == (True, file, step, "weight-transposed")


@pytest.mark.parametrize("keeps_parts", [True, False])
def test_a_merged_decoder_is_compared_in_both_branches(folder, exported, keeps_parts):
    lm.merge_decoders(folder)
    assert layerglass.diff(lm.Translator(), folder, BOTH).verdict == "match"
    lm.transpose_weight(folder / LATER, "/out/")
    lm.merge_decoders(folder)
    shutil.copy(exported / LATER, folder)
    for name in () if keeps_parts else (LATER, "decoder_model.onnx"):
        (folder / name).unlink()
    assert [rest for _, *rest in found(layerglass.diff(lm.Translator(), folder, BOTH))] == [
        [MERGED, 1, "weight-transposed"]
    ]


def test_an_encoder_and_a_decoder_with_no_cache_generate_too(folder):
    (folder / LATER).unlink()
    report = layerglass.diff(lm.Translator(), folder, PROMPT, generate=4)
    assert (report.verdict, report.generation.top1) == ("match", 1)


def test_a_quantized_decoder_is_noise_against_the_folder_that_it_came_from(folder, exported):
    from onnxruntime.quantization import quantize_dynamic

    for name in (LATER, "decoder_model.onnx"):  # The full range really saturates on a processor without VNNI.
        quantize_dynamic(folder / name, folder / name.replace(".", "_quantized."), reduce_range=True)
    assert "which did not run" in str(layerglass.diff(exported, folder, BOTH).notes)
    for name in (LATER, "decoder_model.onnx"):
        (folder / name).unlink()
    assert layerglass.diff(exported, folder, BOTH, generate=4).verdict == "noise"


def test_a_folder_that_is_no_one_model_is_refused(folder):
    (folder / "encoder_model.onnx").rename(folder / "other.onnx")
    with pytest.raises(layerglass.LayerglassError, match=r"add encoder_model\.onnx"):
        layerglass.diff(lm.Translator(), folder, BOTH)
    (folder / "decoder_model.onnx").unlink()
    with pytest.raises(layerglass.LayerglassError, match="which are not one model"):
        layerglass.diff(lm.Translator(), folder, BOTH)
    for config, words in (({"model": {"decoder": {"filename": "../x.onnx"}}}, "not in that folder"), ([], "no conf")):
        (folder / "genai_config.json").write_text(json.dumps(config))
        with pytest.raises(layerglass.LayerglassError, match=words):
            layerglass.diff(lm.Translator(), folder, BOTH)


def test_one_file_with_a_cache_is_decoded(tmp_path):
    healthy = lm.export_with_past(lm.Port(), tmp_path / "model.onnx")
    assert layerglass.diff(lm.Port(), healthy, PROMPT, generate=5).verdict == "match"
    assert layerglass.diff(lm.Port(), tmp_path, PROMPT).verdict == "match"


@pytest.mark.parametrize(("last_slot", "verdict"), [(0, "match"), (10, "diverged")])
def test_a_cache_of_a_fixed_size_is_fed_one_token_at_a_time(tmp_path, last_slot, verdict):
    model, inputs = lm.Slots(last_slot), {"input_ids": torch.ones(1, 1).long(), "cache_position": torch.ones(1).long()}
    inputs |= {name: torch.zeros(1, 1, 24, 16) for name in ("key_cache", "value_cache")}
    path = lm.export(model, model.step, inputs, ["logits", "keys", "values"], tmp_path / "m.onnx", is_dynamic=False)
    report = layerglass.diff(lm.Port(), path, PROMPT, generate=30)
    assert (report.verdict, len(report.generation.tokens)) == (verdict, 17)


def test_an_export_of_a_fixed_length_is_padded(tmp_path):
    model, ids = lm.Port(), {"input_ids": torch.ones(2, 12).long()}
    path = lm.export(model, lambda x: model(x)[0], ids, ["logits"], tmp_path / "m.onnx", is_dynamic=False)
    report = layerglass.diff(model, path, PROMPT, generate=30)
    assert (report.verdict, len(report.generation.tokens), report.generation.top1) == ("match", 5, 1)


def run_exporter(name, code, folder):
    if not (EXPORTERS / name).is_dir():
        pytest.skip(f"{name} is not installed in {EXPORTERS}; make runtimes does that")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(EXPORTERS / name), str(Path(lm.__file__).parent)])}
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.slow
def test_what_optimum_exports(tmp_path):
    code = """
import torch, transformers
from optimum.exporters.onnx import onnx_export_from_model
torch.manual_seed(0)
sizes = dict(vocab_size=64, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=4, decoder_start_token_id=0)
model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
model.save_pretrained("t5")
onnx_export_from_model(model, "onnx", task="text2text-generation-with-past", do_validation=False)
"""
    run_exporter("optimum", code, tmp_path)
    golden, folder = f"hf:{tmp_path / 't5'}", tmp_path / "onnx"
    report = layerglass.diff(golden, folder, PROMPT, generate=4)
    assert (report.verdict, f"{MERGED} is a second build" in report.notes[-1]) == ("match", True)
    lm.transpose_weight(folder / LATER, "block.1/layer.0/SelfAttention/o")
    module = "decoder.block.1.layer.0.SelfAttention.o"
    assert found(layerglass.diff(golden, folder, PROMPT)) == [(module, LATER, 1, "weight-transposed")]


@pytest.mark.slow
def test_what_genai_builds(tmp_path):
    golden = lm.with_tokenizer(lm.causal(hidden_size=96, head_dim=16, num_attention_heads=6), tmp_path / "llama")
    code = """
import runpy, sys, importlib.util
home = importlib.util.find_spec("onnxruntime_genai").submodule_search_locations[0] + "/models"
sys.path.insert(0, home)
for kind in ("fp32", "int4"):
    sys.argv = ["builder", "-i", "llama", "-o", kind, "-p", kind, "-e", "cpu", "-c", "cache"]
    runpy.run_path(home + "/builder.py", run_name="__main__")
"""
    run_exporter("genai", code, tmp_path)
    assert layerglass.diff(golden, tmp_path / "fp32", PROMPT).verdict == "match"
    assert layerglass.diff(golden, tmp_path / "int4", texts="w5 w9", generate=4).verdict in ("noise", "degraded")
    model = onnx.load(tmp_path / "fp32" / "model.onnx")
    node = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"][1]
    next(setting for setting in node.attribute if setting.name == "local_window_size").i = 10
    onnx.save(model, tmp_path / "fp32" / "model.onnx")
    report = layerglass.diff(golden, tmp_path / "fp32", PROMPT)
    assert [(culprit.node, culprit.decoding_step) for culprit in report.culprits] == [(node.name, 3)]
