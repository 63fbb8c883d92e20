"""Low precision, quantization and device kernels."""

import copy

import torch
import transformers
from torch import nn

from faults.reported.case import Case
from faults.reported.parts import (
    Core,
    Decoder,
    Rms,
    distance,
    export,
    first_output,
    gradient_distance,
    hf,
    recast,
    tokens,
    trained_like,
)


def t5_wo_overflow(folder):
    """A T5 trained in bfloat16 has a feed-forward output past 65504, and is run in float16."""
    config = transformers.T5Config(vocab_size=200, d_model=64, d_kv=16, d_ff=128, num_layers=3, num_heads=4)
    golden = trained_like(transformers.T5EncoderModel(config))
    for block in golden.encoder.block:
        block.layer[0].SelfAttention.q.weight.data /= 4
    feed = golden.encoder.block[1].layer[1].DenseReluDense
    feed.wi.weight.data *= 100
    feed.wo.weight.data[5] *= 600

    class Unclamped(nn.Module):
        """The encoder as it was before transformers clamped infinities."""

        def __init__(self):
            super().__init__()
            self.encoder = copy.deepcopy(golden.encoder)

        def forward(self, input_ids):
            x, length = self.encoder.embed_tokens(input_ids), input_ids.shape[1]
            bias = self.encoder.block[0].layer[0].SelfAttention.compute_bias(length, length)
            for block in self.encoder.block:
                x = block.layer[1](block.layer[0](x, position_bias=bias)[0])
            return self.encoder.final_layer_norm(x)

    return Case(
        golden,
        Unclamped().half(),
        Unclamped().bfloat16(),
        tokens(),
        ("block.1.layer.1.DenseReluDense.wo",),
        "wo overflows float16",
    )


def rms_square_overflow(folder):
    """A float16 port squares massive activations without widening them, so the norm silently gives zeros."""
    golden = hf("Llama")
    golden.model.layers[0].mlp.down_proj.weight.data[7] *= 400

    class Narrow(Rms):
        def forward(self, x):
            return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps) * self.gain

    control = Decoder(golden).half()
    return Case(
        golden,
        recast(control, Rms, Narrow),
        control,
        tokens(),
        ("blocks.1.rms_",),
        "square overflows float16",
        also=("rms_z",),
    )


def masked_row_nan(folder):
    """In float16 the lowest number plus a negative score is -inf, so a fully masked, left-padded row gives NaN."""
    golden = hf("Qwen2")
    for layer in golden.model.layers:  # Large biases in one slow channel, which shift every score of a head alike.
        layer.self_attn.q_proj.bias.data[7], layer.self_attn.k_proj.bias.data[7] = 12, -12

    class Added(Core):
        def masked(self, scores, hidden):
            return scores + hidden * torch.tensor(torch.finfo(scores.dtype).min, dtype=scores.dtype)

        def forward(self, q, k, v):
            scores = q @ self.spread(k, 4).mT * self.scale
            hidden = ~(self.visible(q.shape[2], k.shape[2]) & self.real[:, None, None, :])
            return self.masked(scores, hidden).softmax(-1) @ self.spread(v, 4)

    class Filled(Added):
        def masked(self, scores, hidden):
            return scores.masked_fill(hidden, torch.finfo(scores.dtype).min)

    class Padded(Decoder):
        def forward(self, input_ids, attention_mask):
            for block in self.blocks:
                block.attn.core.real = attention_mask.bool()
            return super().forward(input_ids)

    inputs = tokens(12) | {"attention_mask": torch.tensor([[1] * 12, [0] * 4 + [1] * 8])}
    real, port = inputs["attention_mask"].bool().numpy(), Padded(golden).half()
    return Case(
        golden,
        recast(port, Core, Added),
        recast(port, Core, Filled),
        inputs,
        ("blocks.0.attn.core",),
        "mask plus score overflows to -inf in a whole row",
        effect=lambda model: distance(first_output(golden, inputs)[real], first_output(model, inputs)[real]),
    )


def rotary_under_autocast(folder):
    """Under bfloat16 autocast the product of positions and frequencies is rounded, which merges positions past 256."""
    golden = hf("Llama")
    kind = type(golden.model.rotary_emb)

    class Unguarded(kind):
        def forward(self, x, position_ids):
            angles = position_ids[..., None].float() @ self.inv_freq[None]
            angles = torch.cat([angles, angles], -1)
            return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    class Mixed(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, input_ids):
            with torch.autocast("cpu", torch.bfloat16):
                return self.net(input_ids).logits

    return Case(
        golden,
        Mixed(recast(golden, kind, Unguarded)),
        Mixed(copy.deepcopy(golden)),
        tokens(400, 1),
        ("rotary_emb",),
        "rotary angles computed in bfloat16",
        too_coarse=True,
    )


def detector_concat_int8(folder):
    """Static int8 gives one scale to a detector's joined pixel boxes and confidences, so every confidence becomes 0."""
    import onnx
    from onnxruntime import quantization

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.Conv2d(3, 8, 3, 2, 1), nn.SiLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.SiLU(), nn.Conv2d(16, 8, 1)
            )

        def forward(self, image):
            cells = self.body(image).flatten(2).transpose(1, 2).sigmoid()
            return torch.cat([cells[..., :4] * 640, cells[..., 4:]], -1)

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.batches = iter([{"image": torch.randn(1, 3, 32, 32).numpy()} for _ in range(16)])

        def get_next(self):
            return next(self.batches, None)

    inputs = {"image": torch.randn(1, 3, 32, 32)}
    golden = export(trained_like(Detector()), inputs, folder / "float.onnx", dynamo=False)
    tail = [node.name for node in onnx.load(golden).graph.node if "body" not in node.name]
    suspect, control = str(folder / "int8.onnx"), str(folder / "spared.onnx")
    quantization.quantize_static(golden, suspect, Reader())
    quantization.quantize_static(golden, control, Reader(), nodes_to_exclude=tail)
    return Case(
        golden,
        suspect,
        control,
        inputs,
        ("Concat",),
        "one int8 scale for boxes and confidences",
        too_coarse=True,
        effect=lambda model: distance(first_output(golden, inputs)[..., 4:], first_output(model, inputs)[..., 4:]),
    )


def batch_norm_backward_channels_last(folder):
    """A backend's BatchNorm backward reads a channels-last gradient as if it were contiguous."""
    golden = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3))
    golden = trained_like(golden).train()

    def backend(respects_strides):
        class Kernel(torch.autograd.Function):
            @staticmethod
            def forward(context, x, weight, bias):
                y, mean, inverse = torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
                context.save_for_backward(x, weight, mean, inverse)
                return y

            @staticmethod
            def backward(context, gradient):
                x, weight, mean, inverse = context.saved_tensors
                if not respects_strides:
                    gradient = gradient.permute(0, 2, 3, 1).reshape(gradient.shape)
                return torch.ops.aten.native_batch_norm_backward(
                    gradient, x, weight, None, None, mean, inverse, True, 1e-5, [True] * 3
                )

        class Norm(nn.BatchNorm2d):
            def forward(self, x):
                return Kernel.apply(x, self.weight, self.bias)

        model = nn.Sequential()
        for name, layer in zip(("conv_a", "bn", "relu", "conv_b"), recast(golden, nn.BatchNorm2d, Norm), strict=False):
            model.add_module(name, layer)
        return model.to(memory_format=torch.channels_last)

    inputs = {"input": torch.randn(4, 3, 12, 12)}
    return Case(
        golden,
        backend(False),
        backend(True),
        inputs,
        ("bn",),
        "backward reads the gradient in the wrong layout",
        {"backward": True},
        effect=lambda model: gradient_distance(golden, model, inputs),
    )
