"""Small models of several architectures, and the forms in which they reach `diff`."""

import copy
import functools
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import torch
import torch.nn.functional as F
from onnx import numpy_helper, parser
from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Attention(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.scale = (width // heads) ** -0.5
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def project(self, x):
        return self.query(x), self.key(x), self.value(x)

    def forward(self, x, past=None, mask=None):
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1).transpose(1, 2) for part in self.project(x))
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        attended = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale)
        return self.out(attended.transpose(1, 2).reshape(x.shape)), (k, v)


class Block(nn.Module):
    def __init__(self, width, mlp=None):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width)
        self.mlp = mlp or nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x, past=None, mask=None):
        attended, present = self.attention(self.norm1(x), past, mask)
        x = x + attended
        return x + self.mlp(self.norm2(x)), present


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 4, 4)
        self.positions = nn.Parameter(torch.randn(1, 16, 32))
        self.blocks = nn.ModuleList(Block(32) for _ in range(3))
        self.head = nn.Linear(32, 10)

    def forward(self, image):
        x = self.patches(image).flatten(2).transpose(1, 2) + self.positions
        for block in self.blocks:
            x, _ = block(x)
        return self.head(x.mean(1))


class CachedDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 32)
        self.blocks = nn.ModuleList(Block(32) for _ in range(2))
        self.head = nn.Linear(32, 60, bias=False)

    def forward(self, tokens, past):
        x, presents = self.embed(tokens), []
        for block, earlier in zip(self.blocks, past, strict=True):
            x, present = block(x, earlier)
            presents.append(present)
        return {"logits": self.head(x), "present": presents}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 32)
        self.blocks = nn.ModuleList(Block(32) for _ in range(2))

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids)
        for block in self.blocks:
            x, _ = block(x, mask=attention_mask[:, None, None].bool())
        return x


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 16)
        self.lstm = nn.LSTM(16, 24, 2, batch_first=True, bidirectional=True)
        self.mix = nn.Linear(48, 48)
        self.squash = nn.Tanh()
        self.head = nn.Linear(48, 9)

    def forward(self, tokens):
        return self.head(self.squash(self.mix(self.lstm(self.embed(tokens))[0])))


class Experts(nn.Module):
    """Each expert sees only its own tokens, so the routing decides the shapes."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(4)
        )

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, chosen = self.router(tokens).softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == index)
            mixed = mixed.index_put((rows,), mixed[rows] + expert(tokens[rows]) * shares[rows, ranks, None])
        return mixed.reshape(x.shape)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 32)
        self.blocks = nn.ModuleList(Block(32, Experts(32)) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x, _ = block(x)
        return x


def convolutions():
    def stage(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())

    pooled = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))
    return nn.Sequential(stage(3, 8), nn.AvgPool2d(3, 2, 1), stage(8, 16), stage(16, 16), *pooled)


def perceptron():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())))


def _cache():
    return [(torch.randn(2, 4, 5, 8), torch.randn(2, 4, 5, 8)) for _ in range(2)]


def _padded():
    return {"input_ids": torch.randint(60, (2, 10)), "attention_mask": torch.tensor([[1] * 10, [1] * 6 + [0] * 4])}


_MODELS = {
    "vit": (VisionTransformer, lambda: {"image": torch.randn(2, 3, 16, 16)}),
    "decoder": (CachedDecoder, lambda: {"tokens": torch.randint(60, (2, 3)), "past": _cache()}),
    "encoder": (Encoder, _padded),
    "lstm": (Tagger, lambda: {"tokens": torch.randint(40, (3, 11))}),
    "moe": (Mixture, lambda: {"x": torch.randn(2, 40, 8)}),
    "cnn": (convolutions, lambda: {"input": torch.randn(2, 3, 16, 16)}),
    "mlp": (perceptron, lambda: {"input": torch.randn(12, 64)}),
}
NAMES = list(_MODELS)


@functools.cache
def _built(name, seed):
    torch.manual_seed(seed)
    make, inputs = _MODELS[name]
    model = make().eval()
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():  # Gains of one and biases of zero would hide faults.
            tensor += 0.3 * torch.rand_like(tensor) if "var" in key else 0.1 * torch.randn_like(tensor)
    return model, inputs()


def build(name, seed=0):
    return copy.deepcopy(_built(name, seed))


def change(model, parameter, function):
    tensor = model.get_parameter(parameter)
    tensor.data = function(tensor.data).contiguous()


def export(model, inputs, path, dynamo=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, tuple(inputs.values()), path, dynamo=dynamo, verbose=False, external_data=False)
    return path


def optimized(path, target):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    ort.InferenceSession(path, options)
    return target


def anonymous(path, target):
    """Save the model with numbers for names, and return each new node name's old one."""
    model = onnx.load(path)
    graph = model.graph
    del graph.value_info[:]
    numbers, old = {"": ""}, {}

    def numbered(name):
        return numbers.setdefault(name, f"t{len(numbers)}")

    for described in (*graph.initializer, *graph.input, *graph.output):
        described.name = numbered(described.name)
    for node in reversed(graph.node):
        old[f"n{len(old)}"], node.name = node.name, f"n{len(old)}"
        node.input[:], node.output[:] = map(numbered, list(node.input)), map(numbered, list(node.output))
        del node.metadata_props[:]
    onnx.save(model, target)
    return old


def write_onnx(path, text, opset=17, **weights):
    """A model from ONNX's text form. Nodes are named after their first output."""
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "com.microsoft" : 1, "own" : 1]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    graphs = [model.graph, *model.functions]
    while graphs:
        for node in graphs.pop().node:
            node.name = node.output[0]
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    onnx.save(model, path)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def modules(report):
    assert report.verdict == "diverged", str(report)
    return [culprit.module for culprit in report.culprits]


def nodes(report):
    assert report.verdict == "diverged", str(report)
    return [culprit.node for culprit in report.culprits]
