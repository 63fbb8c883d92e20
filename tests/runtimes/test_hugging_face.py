"""`hf:` models with their tokenizers and processors, from small ones saved here."""

import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
import zoo
from click.testing import CliRunner
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import layerglass
from layerglass.cli import main

WORDS = ["[PAD]", "[UNK]", "which", "layer", "is", "wrong", "über"]


def report_of(*arguments):
    result = CliRunner().invoke(main, ["diff", *map(str, arguments), "--json"], catch_exceptions=False)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def modules(report):
    return [culprit["module"] for culprit in report["culprits"]]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, initializer_range=0.2, **sizes))
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained(folder)
    return model.eval(), folder


class WithFlatCache(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids, attention_mask, position_ids, cache)
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


CACHE = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]


def export_with_cache(model, path):
    tokens = (torch.ones(2, 3, dtype=torch.long), torch.ones(2, 8, dtype=torch.long), torch.arange(5, 8).repeat(2, 1))
    axes = {"input_ids": {1: "new"}, "position_ids": {1: "new"}, "attention_mask": {1: "all"}}
    torch.onnx.export(
        WithFlatCache(model).eval(),
        (*tokens, *(torch.randn(2, 4, 5, 8) for _ in CACHE)),
        path,
        dynamo=False,
        input_names=["input_ids", "attention_mask", "position_ids", *CACHE],
        output_names=["logits", *(name.replace("past_key_values", "present") for name in CACHE)],
        dynamic_axes=axes | {name: {2: "past"} for name in CACHE},
    )
    return path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(transformers.__version__ < "5", reason="its masks cannot be traced for the export")
def test_a_decoder_against_its_export_with_a_cache(llama, tmp_path):
    model, folder = llama
    texts = ("--text", "which layer is wrong", "--text", "über layer")
    report = report_of(f"hf:{folder}", export_with_cache(model, tmp_path / "good.onnx"), *texts)
    assert (report["verdict"], len(report["outputs"])) == ("match", 5), report
    assert "as an empty cache" in " ".join(report["notes"])

    faulty = zoo.copy.deepcopy(model)
    zoo.change(faulty, "model.layers.1.self_attn.k_proj.weight", torch.t)
    export_with_cache(faulty, tmp_path / "bad.onnx")
    past = {name: zoo.normal(2, 4, 6, 8, seed=seed) for seed, name in enumerate(CACHE)}
    np.savez(tmp_path / "step.npz", input_ids=[[3, 4], [5, 6]], **past)
    assert report_of(f"hf:{folder}", tmp_path / "good.onnx", "--input", tmp_path / "step.npz")["verdict"] == "match"
    report = report_of(f"hf:{folder}", tmp_path / "bad.onnx", "--input", tmp_path / "step.npz")
    assert modules(report) == ["model.model.layers.1.self_attn.k_proj"]


def test_a_cache_object_is_an_input_and_is_not_extended(llama):
    model, _ = llama
    with torch.no_grad():
        model(torch.tensor([[2, 3, 4]]), None, None, cache := transformers.DynamicCache())
    report = layerglass.diff(model, model, {"input_ids": [[5]], "past_key_values": cache}, suspect_dtype="bfloat16")
    assert (report.verdict, len(report.outputs), cache.get_seq_length()) == ("noise", 5, 3)
    assert [report.graph.values[value].shape for value in report.graph.inputs.values()][1:] == [(1, 4, 3, 8)] * 4


def test_seeded_tokens(llama):
    assert report_of(f"hf:{llama[1]}", f"hf:{llama[1]}", "--suspect-dtype", "float16")["verdict"] == "noise"


def with_changed_weight(model, name, folder):
    model.save_pretrained(folder)
    zoo.change(model, f"{name}.weight", torch.t)
    torch.save(model.state_dict(), folder / "changed.pt")
    return f"hf:{folder}", f"hf:{folder}", "--weights", folder / "changed.pt"


def test_an_image(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes))
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    Image.effect_noise((40, 30), 60).save(tmp_path / "grey.png")
    report = report_of(*with_changed_weight(model, "pooler.dense", tmp_path), "--image", tmp_path / "grey.png")
    assert (modules(report), report["notes"]) == (["pooler.dense"], [])


def test_a_sound_at_another_rate(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    stem = {"conv_dim": (16, 16), "conv_kernel": (10, 8), "conv_stride": (5, 4), "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **stem))
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    soundfile.write(tmp_path / "stereo.wav", zoo.normal(4410, 2) / 5, 44100)
    arguments = with_changed_weight(model, "feature_projection.projection", tmp_path)
    report = report_of(*arguments, "--audio", tmp_path / "stereo.wav", "-o", tmp_path / "report.json")
    assert modules(report) == ["feature_projection.projection"]
    graph = layerglass.Report.load(tmp_path / "report.json").graph
    assert graph.values[graph.inputs["input_values"]].shape == (1, 1600)
