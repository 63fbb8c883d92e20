"""Models as libraries leave them: quantized, offloaded, wrapped, or with kernels that the dispatcher does not see."""

import copy
import ctypes

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import layerglass

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
LAYER = "3"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """bitsandbytes would look for a kernel on the Hugging Face Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def torchao(config):
    def setup(model):
        from torchao import quantization

        quantization.quantize_(model, getattr(quantization, config)())
        return model

    return setup


def bitsandbytes(kind, **settings):
    def setup(model):
        import bitsandbytes

        for at in (0, 3, 6):
            layer = getattr(bitsandbytes.nn, kind)(64, 64, **settings)
            layer.weight.data, layer.bias.data = model[at].weight.data, model[at].bias.data
            model[at] = layer.to("cpu").eval()
        return model

    return setup


def offloaded(model):
    import accelerate

    return accelerate.cpu_offload(model, execution_device="cpu")


SETUPS = {
    "torchao weights": torchao("Int8WeightOnlyConfig"),
    "torchao activations": torchao("Int8DynamicActivationInt8WeightConfig"),
    "nf4": bitsandbytes("Linear4bit", quant_type="nf4"),
    "fp4": bitsandbytes("Linear4bit", quant_type="fp4", compress_statistics=False),
    "LLM.int8": bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "offloaded": offloaded,
}


@pytest.mark.parametrize("name", SETUPS)
def test_a_healthy_model_is_cleared_and_comes_back_whole(name):
    golden, inputs = zoo.build("mlp")
    suspect, untouched = (SETUPS[name](copy.deepcopy(golden)) for _ in range(2))
    report = layerglass.diff(golden, suspect, inputs)
    assert report.verdict in (["match"] if name == "offloaded" else ["noise", "degraded"]), str(report)
    with torch.no_grad():
        assert torch.equal(suspect(**inputs), untouched(**inputs))


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize("part", ["weight", "bias"])
def test_a_wrong_parameter_is_found(name, part):
    golden, inputs = zoo.build("mlp")
    suspect = copy.deepcopy(golden)
    zoo.change(suspect, f"{LAYER}.{part}", lambda tensor: tensor * 1.1)
    assert zoo.modules(layerglass.diff(golden, SETUPS[name](suspect), inputs)) == [LAYER]


def test_a_peft_wrapper_takes_the_inputs_of_its_model():
    import peft

    golden, inputs = zoo.build("vit")
    settings = peft.LoraConfig(r=4, target_modules=["query"], init_lora_weights=False)
    adapted = peft.get_peft_model(golden, settings).eval()
    merged = copy.deepcopy(adapted).merge_and_unload()
    assert layerglass.diff(adapted, merged, inputs).verdict == "match"
    assert zoo.modules(layerglass.diff(adapted, zoo.build("vit")[0], inputs))[0].startswith("blocks.0.attention")


class ByPointer(nn.Module):
    """Writes its result as a Triton kernel does, and may go on with ordinary operators."""

    def __init__(self, factor, then):
        super().__init__()
        self.factor, self.then = factor, then

    def forward(self, x):
        x, y, dtype = x.contiguous(), torch.empty_like(x), str(x.dtype).removeprefix("torch.")
        given, made = (np.frombuffer((ctypes.c_char * t.nbytes).from_address(t.data_ptr()), dtype) for t in (x, y))
        made[:] = np.tanh(given) * self.factor
        return self.then(y)


@pytest.mark.parametrize("then", [lambda y: y, lambda y: y.flatten().view(y.shape) * 2])
@pytest.mark.parametrize("plain_golden", [False, True])
def test_a_kernel_that_writes_through_a_pointer_is_one_step(then, plain_golden):
    golden, inputs = zoo.build("mlp")
    suspect = copy.deepcopy(golden)
    golden[2] = zoo.Apply(lambda x: then(x.tanh())) if plain_golden else ByPointer(1, then)
    suspect[2] = ByPointer(1, then)
    assert layerglass.diff(golden, suspect, inputs).verdict == "match"
    suspect[2].factor = 1.01
    assert zoo.modules(layerglass.diff(golden, suspect, inputs)) == ["2"]


def test_fresh_memory_that_an_operator_fills_keeps_its_steps():
    model = zoo.Apply(lambda x: torch.cat([x, x.sin()], out=torch.empty(8, 4)).cos())
    report = layerglass.diff(zoo.Apply(lambda x: torch.cat([x, x.tanh()]).cos()), model, (torch.randn(4, 4),))
    assert zoo.nodes(report) == ["sin"]


def flex(x, slope):
    from torch.nn.attention.flex_attention import flex_attention

    heads = x.view(1, 2, 6, 64)
    return flex_attention(heads, heads, heads, lambda score, _, __, row, column: score - slope * (row - column)).view(
        x.shape
    )


def branch(x, slope):
    return torch.cond(x.abs().sum() > 0, lambda x: (x * slope).sin(), torch.cos, (x,))


@pytest.mark.parametrize("function", [flex, branch])
def test_a_higher_order_operator_is_one_step(function, tmp_path):
    golden, inputs = zoo.build("mlp")
    suspect = copy.deepcopy(golden)
    golden[2], suspect[2] = (zoo.Apply(lambda x, slope=slope: function(x, slope)) for slope in (0.5, 0.6))
    assert layerglass.diff(golden, golden, inputs).verdict == "match"
    assert zoo.modules(layerglass.diff(golden, suspect, inputs)) == ["2"]
    with torch.no_grad():
        with layerglass.capture(suspect, tmp_path / "capture"):
            captured = suspect(**inputs)
        assert torch.equal(captured, suspect(**inputs))
    assert zoo.modules(layerglass.diff(golden, tmp_path / "capture")) == ["2"]


@pytest.mark.parametrize("kind", ["pointer", "branch"])
@pytest.mark.parametrize("both", [False, True])
def test_a_step_that_cannot_be_opened_may_round(kind, both):
    def build(factor):
        model, inputs = zoo.build("mlp")
        model[2] = ByPointer(factor, lambda y: y) if kind == "pointer" else zoo.Apply(lambda x: branch(x, factor))
        return model, inputs

    golden, inputs = build(1)
    golden = golden.half() if both else golden
    assert layerglass.diff(golden, build(1)[0].half(), inputs).verdict in ("match", "noise")
    assert zoo.modules(layerglass.diff(golden, build(1.02)[0].half(), inputs)) == ["2"]


def test_observers_can_still_resize_their_buffers(tmp_path):
    def prepared():
        model, inputs = zoo.build("mlp")
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
        return torch.ao.quantization.prepare_qat(model.train()), inputs

    (plain, inputs), (captured, _), (compared, _) = prepared(), prepared(), prepared()
    with layerglass.capture(captured, tmp_path / "capture"):
        captured(**inputs).square().sum().backward()
    assert layerglass.diff(prepared()[0], compared, inputs).verdict == "match"
    for model in (plain, compared):
        model(**inputs).square().sum().backward()
    assert torch.equal(plain[0].weight.grad, captured[0].weight.grad)
    assert torch.equal(plain[0].weight.grad, compared[0].weight.grad)
