"""Tensor subclasses: torchao's schemes, and those that users write."""

import copy

import pytest
import torch
import zoo
from torch import nn

import layerglass

pytestmark = pytest.mark.filterwarnings("ignore")


class Int8(torch.Tensor):
    """It has no memory of its own, and works below autograd, as the tensors of optimum-quanto do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, levels, scales):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=scales.dtype)
        wrapper.levels, wrapper.scales = levels, scales
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].levels, args[0].scales)
        return function(*(x.levels.float() * x.scales if isinstance(x, cls) else x for x in args), **(kwargs or {}))


class Contagious(torch.Tensor):
    """Whatever is computed from one is one too, so the model's outputs are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*(x.inner if isinstance(x, cls) else x for x in args), **(kwargs or {}))
        return tuple(map(cls, result)) if isinstance(result, tuple) else cls(result)


class Tagged(torch.Tensor):
    """It has memory of its own, and handles its operators itself."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            result = function(*args, **(kwargs or {}))
        return torch.Tensor._make_subclass(cls, result) if type(result) is torch.Tensor else result


def int8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    return Int8((weight / scales).round().to(torch.int8), scales)


def nf4(weight):
    from torchao.quantization import to_nf4

    return to_nf4(weight, 64, 16)


def nvfp4(weight):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    return NVFP4Tensor.to_nvfp4(weight)


def weights_as(convert):
    def setup(model):
        for layer in (layer for layer in model if isinstance(layer, nn.Linear)):
            layer.weight = nn.Parameter(convert(layer.weight.data), requires_grad=False)

    return setup


def torchao(config):
    def setup(model):
        from torchao import quantization

        quantization.quantize_(model, config(quantization))

    return setup


def packed_int4(_):
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    return PrototypeInt4WeightOnlyConfig(group_size=32)


def float8_training(model):
    from torchao import float8

    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))


class Float8Product(nn.Module):
    """What torchao's float8 activations come down to on a GPU."""

    def __init__(self, layer):
        super().__init__()
        scales = layer.weight.data.abs().amax(1, keepdim=True) / 448
        self.register_buffer("weight", (layer.weight.data / scales).to(torch.float8_e4m3fn))
        self.register_buffer("scales", scales.T.contiguous())
        self.bias = layer.bias

    def forward(self, x):
        scales = x.abs().amax(1, keepdim=True) / 448
        levels = (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        return torch._scaled_mm(levels, self.weight.T, scales, self.scales, self.bias, out_dtype=torch.float32)


def float8_products(model):
    pytest.importorskip("torch", "2.8", "older releases multiply float8 only on a GPU")
    for at in (0, 3, 6):
        model[at] = Float8Product(model[at])


def bitsandbytes_nf4(model):
    import bitsandbytes

    for at in (0, 3, 6):
        layer = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4")
        layer.weight.data, layer.bias.data = model[at].weight.data, model[at].bias.data
        model[at] = layer.to("cpu").train()


SETUPS = {
    "own int8": weights_as(int8),
    "contagious": weights_as(Contagious),
    "tagged": weights_as(lambda weight: torch.Tensor._make_subclass(Tagged, weight)),
    "nf4": weights_as(nf4),
    "nvfp4": weights_as(nvfp4),
    "packed int4": torchao(packed_int4),
    "int4": torchao(lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "int4, int8 activations": torchao(lambda ao: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))),
    "float8 weights": torchao(lambda ao: ao.Float8WeightOnlyConfig()),
    "float8 products": float8_products,
    "float8 training": float8_training,
}
CLEARED = ("noise", "degraded")


def pair(setup, wrong=None):
    golden, inputs = zoo.build("mlp")
    suspect = copy.deepcopy(golden)
    if wrong:
        zoo.change(suspect, wrong, lambda tensor: tensor * 1.2)
    setup(suspect)
    return golden, suspect, {"input": inputs["input"].flatten(0, -2)}


@pytest.mark.parametrize("name", SETUPS)
def test_a_healthy_model_is_cleared_and_a_wrong_parameter_is_found(name):
    report = layerglass.diff(*pair(SETUPS[name]))
    assert report.verdict in (["match"] if name in ("contagious", "tagged") else CLEARED), str(report)
    for wrong in ("3.weight", "3.bias"):
        assert zoo.modules(layerglass.diff(*pair(SETUPS[name], wrong))) == ["3"]


@pytest.mark.parametrize("setup", [SETUPS["own int8"], SETUPS["nf4"], bitsandbytes_nf4, float8_training])
def test_gradients_pass_through_quantized_layers(setup, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    report = layerglass.diff(*pair(setup), backward=True)
    assert report.verdict in CLEARED, str(report)
    golden, suspect, inputs = pair(setup)
    suspect[2].register_forward_hook(lambda _, __, result: result * 2 - result.detach())
    assert zoo.modules(layerglass.diff(golden, suspect, inputs, backward=True)) == ["2"]


@pytest.mark.parametrize("name", ["nf4", "int4"])
def test_a_capture_of_a_healthy_model_blames_no_layer(name, tmp_path):
    golden, suspect, inputs = pair(SETUPS[name])
    for model, folder in ((golden, "golden"), (suspect, "suspect")):
        with torch.no_grad(), layerglass.capture(model, tmp_path / folder, "op", tensors=True):
            model(**inputs)
    assert layerglass.diff(golden, tmp_path / "suspect").verdict in CLEARED
    assert layerglass.diff(tmp_path / "golden", tmp_path / "suspect").verdict in (*CLEARED, "inconclusive")


def test_a_jagged_tensor_is_followed():
    def jagged(model):
        return nn.Sequential(zoo.Apply(lambda x: nested(x, torch.tensor([0, 5, len(x)]))), model)

    nested = torch.nested.nested_tensor_from_jagged
    golden, suspect, inputs = pair(lambda _: None, "3.weight")
    assert zoo.modules(layerglass.diff(jagged(golden), jagged(suspect), inputs)) == ["1.3"]
