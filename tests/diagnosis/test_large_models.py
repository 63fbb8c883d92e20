"""A large model's weights stay in their files. Here small models count as large, and must get the same answers."""

import copy
import mmap
import shutil
from collections import namedtuple

import numpy as np
import psutil
import pytest
import torch
import transformers
import zoo
from torch import nn

import layerglass
from layerglass.base.pages import release
from layerglass.runtimes import dataflow, store
from layerglass.runtimes.model import Placement
from layerglass.runtimes.registry import open_model
from layerglass.runtimes.torch import deferred, hub, loading

TOKENS = {"input_ids": torch.arange(24)[None] * 3}


@pytest.fixture
def as_large(monkeypatch):
    for module in (store, dataflow, hub, loading):
        monkeypatch.setattr(module, "LARGE_MODEL", 1000)
    monkeypatch.setattr(deferred, "SMALLEST", 16)
    monkeypatch.setattr(deferred, "_BLOCK", 700)
    monkeypatch.setattr("layerglass.locating.noise.unrounded._HELD", 16)


def make(kind):
    torch.manual_seed(0)
    if kind == "GPT2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=90, n_embd=32, n_layer=2, n_head=2))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=90, **sizes)
    return getattr(transformers, f"{kind}{'ForMaskedLM' if kind == 'Bert' else 'ForCausalLM'}")(config)


def weights_of(model):
    return [weight for weight in model.module.parameters() if weight.ndim > 1]


@pytest.mark.parametrize(("kind", "stored"), [("Llama", "bfloat16"), ("GPT2", "float32"), ("Bert", "float16")])
def test_weights_that_stay_in_their_files_give_the_results_of_a_normal_load(tmp_path, as_large, kind, stored):
    make(kind).to(getattr(torch, stored)).save_pretrained(tmp_path, max_shard_size="30KB")
    name = f"hf:{tmp_path}"
    for dtype in ("float32", "bfloat16"):
        weights = weights_of(open_model(name, Placement(dtype=dtype), "suspect"))
        assert {(type(x), x.source.dtype.name, x.dtype) for x in weights} == {
            (deferred.Deferred, stored, getattr(torch, dtype))
        }
    loaded = type(make(kind)).from_pretrained(tmp_path, dtype=torch.float32)
    report = layerglass.diff(name, loaded, TOKENS)
    assert (report.verdict, report.output_error < 1e-6) == ("match", True)
    assert layerglass.diff(name, name, TOKENS, suspect_dtype="bfloat16").verdict == "noise"


def test_a_fault_in_a_large_model_is_named_and_proven(tmp_path, as_large):
    (model := make("Llama").eval()).save_pretrained(tmp_path)
    zoo.change(model, "model.layers.1.self_attn.o_proj.weight", torch.t)
    report = layerglass.diff(f"hf:{tmp_path}", model, TOKENS, suspect_dtype="bfloat16")
    assert zoo.modules(report) == ["model.layers.1.self_attn.o_proj"]
    assert ("transposed" in report.culprits[0].explanation, report.proof.complete) == (True, True)
    assert layerglass.diff(f"hf:{tmp_path}", f"hf:{tmp_path}", TOKENS, backward=True).verdict == "match"


def test_a_cast_of_a_large_model_borrows_its_weights(as_large):
    model, inputs = zoo.build("vit")
    before = copy.deepcopy(model.state_dict())
    cast = open_model(model, Placement(dtype="bfloat16"), "suspect").module
    pairs = [(x, y) for x, y in zip(model.parameters(), cast.parameters(), strict=True) if x.ndim > 1]
    assert {(y.source.ctypes.data - x.data_ptr(), y.dtype) for x, y in pairs} == {(0, torch.bfloat16)}
    assert layerglass.diff(model, model, inputs, suspect_dtype="bfloat16").verdict == "noise"
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def test_a_model_that_writes_to_its_weights_gets_its_own(as_large):
    class Clipping(nn.Linear):
        def forward(self, input):
            self.weight.data.clamp_(-0.05, 0.05)
            return super().forward(input)

    model = Clipping(64, 64)
    before = model.weight.detach().clone()
    assert layerglass.diff(model, model, torch.randn(4, 64), suspect_dtype="bfloat16").verdict == "noise"
    assert torch.equal(model.weight, before)


@pytest.mark.skipif(not psutil.LINUX, reason="it reads Linux's count of resident pages")
def test_only_the_pages_of_a_read_only_file_are_released(tmp_path):
    def resident():
        return sum(one.rss for one in psutil.Process().memory_maps() if one.path == str(path))

    (path := tmp_path / "weights").write_bytes(bytes([1]) * (4 << 20))
    with path.open("rb") as file:
        shared, private = (mmap.mmap(file.fileno(), 0, access=x) for x in (mmap.ACCESS_READ, mmap.ACCESS_COPY))
    array = np.frombuffer(shared, np.uint8).reshape(1024, -1)
    assert (array.sum(), resident()) == (4 << 20, 4 << 20)
    release(array.T)
    assert (resident(), array.sum()) == (0, 4 << 20)
    (written := np.frombuffer(private, np.uint8))[:] = 2
    release(written)
    assert written.min() == 2


def test_too_little_room_is_refused_before_the_suspect_runs(monkeypatch):
    monkeypatch.setattr(store, "MEMORY_BUDGET", 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100))
    golden, inputs = zoo.build("vit")
    suspect, calls = copy.deepcopy(golden), []
    suspect.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(layerglass.LayerglassError, match=r"MB are free\); set TMPDIR"):
        layerglass.diff(golden, suspect, inputs)
    assert not calls
