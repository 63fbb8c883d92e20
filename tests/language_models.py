"""Tiny language models, faults that show only while they decode, and their exports."""

import copy
import warnings

import numpy as np
import onnx
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

PROMPT = {"input_ids": np.array([[5, 9, 33, 7, 60, 42, 11, 21]])}
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "initializer_range": 0.2}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def causal(family="Llama", **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def with_cache_edit(model, edit, layer=1):
    """A copy in which one attention layer calls `edit` on its part of the cache, whenever that holds something."""
    model = copy.deepcopy(model)

    class Edited(type(model.model.layers[layer].self_attn)):
        def forward(self, **options):
            cache = next((x for x in options.values() if isinstance(x, transformers.Cache)), None)
            if cache is not None and cache.get_seq_length(layer):
                edit(cache.layers[layer])
            return super().forward(**options)

    model.model.layers[layer].self_attn.__class__ = Edited
    return model


def forgets_beyond(length):
    def edit(part):
        if part.values.shape[2] > length:
            part.values[:, :, 0] = 0

    return edit


def with_tokenizer(model, folder, template=None):
    """Saved as "hf:" takes it. The token number 7 is the word "w7"."""
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(64)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", chat_template=template)
    tokenizer.save_pretrained(folder)
    return f"hf:{folder}"


def greedy(model, count, prompt=PROMPT):
    """The model's own tokens and their logits, with no cache."""
    ids = torch.tensor(prompt["input_ids"])
    with torch.no_grad():
        for _ in range(count):
            logits = model(ids, use_cache=False).logits
            ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)
    return ids[0, -count:].tolist(), logits[0, -count:]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))

    def entries(self, x):
        return self.key(x)[:, None], self.value(x)[:, None]

    def forward(self, x, keys, values, visible=None):
        return self.out(F.scaled_dot_product_attention(3 * self.query(x)[:, None], keys, values, visible)[:, 0])


class Port(nn.Module):
    """A decoder of one layer, which takes and returns its cache as a pair."""

    def __init__(self, shift=0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(64, 16), nn.Embedding(40, 16)
        self.attention, self.head, self.shift = Attention(), nn.Linear(16, 64), shift
        self.eval()

    def hidden(self, ids, past):
        start = 0 if past is None else past[0].shape[2]
        positions = torch.arange(ids.shape[1]) + start
        x = self.words(ids) + self.places(positions + self.shift if past is not None and self.shift else positions)
        entries = self.attention.entries(x)
        entries = entries if past is None else tuple(torch.cat(pair, 2) for pair in zip(past, entries, strict=True))
        return x + self.attention(x, *entries, positions[:, None] >= torch.arange(entries[0].shape[2])), entries

    def forward(self, input_ids, past_key_values=None):
        x, entries = self.hidden(input_ids, past_key_values)
        return self.head(x), entries


class Slots(Port):
    """The same with a cache of a fixed size, into which each call writes."""

    def step(self, input_ids, positions, keys, values):
        x = self.words(input_ids) + self.places(positions)
        slots = positions.clamp(max=self.shift) if self.shift else positions
        new = self.attention.entries(x)
        keys, values = keys.index_copy(2, slots, new[0]), values.index_copy(2, slots, new[1])
        return self.head(x + self.attention(x, keys, values, positions[:, None] >= torch.arange(24))), keys, values


class Stateful(Slots):
    def __init__(self, shift=0):
        super().__init__(shift)
        self.register_buffer("kept", torch.zeros(2, 1, 1, 24, 16))

    def forward(self, input_ids, start_pos=0):
        logits, *entries = self.step(input_ids, torch.arange(input_ids.shape[1]) + start_pos, *self.kept)
        self.kept.copy_(torch.stack(entries))
        return logits


class Translator(Port):
    def __init__(self):
        super().__init__()
        self.source, self.encoder, self.cross = nn.Embedding(64, 16), nn.Linear(16, 16), Attention()

    def encode(self, input_ids):
        return self.encoder(self.source(input_ids)).tanh()

    def decode(self, ids, past, memory):
        x, entries = self.hidden(ids, past)
        return self.head(x + self.cross(x, *memory)), *entries

    def forward(self, input_ids, decoder_input_ids, past_key_values=None):
        memory = self.cross.entries(self.encode(input_ids))
        logits, *entries = self.decode(decoder_input_ids, past_key_values, memory)
        return logits, entries


class Call(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(model, function, inputs, outputs, path, is_dynamic=True):
    axes = {name: {0: "batch", max(x.ndim - 2, 1): f"length of {name}"} for name, x in inputs.items() if x.ndim > 1}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes if is_dynamic else None}
        torch.onnx.export(Call(model, function).eval(), tuple(inputs.values()), path, dynamo=False, **names)
    return path


def export_with_past(model, path):
    inputs = {"input_ids": torch.ones(1, 2).long(), "past.0.key": torch.ones(1, 1, 3, 16)}
    inputs["past.0.value"] = torch.ones(1, 1, 3, 16)
    return export(
        model, lambda ids, *past: model(ids, past), inputs, ["logits", "present.0.key", "present.0.value"], path
    )


def export_in_parts(model, folder):
    """With the names that Optimum gives to the files, their inputs and their outputs."""
    folder.mkdir()
    ids, encoded = {"input_ids": torch.ones(1, 3).long()}, {"encoder_hidden_states": torch.ones(1, 5, 16)}
    slots = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    outputs = ["logits", *(f"present.{slot}" for slot in slots)]

    def first(tokens, hidden):
        memory = model.cross.entries(hidden)
        return *model.decode(tokens, None, memory), *memory

    def later(tokens, *past):
        return model.decode(tokens, past[:2], past[2:])

    export(model, model.encode, ids, ["last_hidden_state"], folder / "encoder_model.onnx")
    export(model, first, ids | encoded, outputs, folder / "decoder_model.onnx")
    past = {f"past_key_values.{slot}": torch.ones(1, 1, 4, 16) for slot in slots}
    export(model, later, ids | past, outputs[:3], folder / "decoder_with_past_model.onnx")
    return folder


def merge_decoders(folder):
    first, later = (onnx.load(folder / f"decoder_{name}model.onnx") for name in ("", "with_past_"))
    inputs = {x.name: x for model in (first, later) for x in model.graph.input}
    inputs["use_cache_branch"] = onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    outputs = [onnx.helper.make_tensor_value_info(x.name, onnx.TensorProto.FLOAT, None) for x in first.graph.output]
    empty = onnx.numpy_helper.from_array(np.zeros((0, 1, 1, 16), np.float32))
    for output in outputs[3:]:
        later.graph.node.append(onnx.helper.make_node("Constant", [], [output.name], value=empty))
    first_branch, later_branch = (
        onnx.helper.make_graph(model.graph.node, "branch", [], outputs, model.graph.initializer)
        for model in (first, later)
    )
    names = [output.name for output in outputs]
    node = onnx.helper.make_node("If", ["use_cache_branch"], names, then_branch=later_branch, else_branch=first_branch)
    first.graph.CopyFrom(onnx.helper.make_graph([node], "merged", list(inputs.values()), outputs))
    onnx.save(first, folder / "decoder_model_merged.onnx")


def transpose_weight(path, node_name):
    model = onnx.load(path)
    node = next(x for x in model.graph.node if x.op_type == "MatMul" and node_name in x.name)
    weight = next(x for x in model.graph.initializer if x.name == node.input[1])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight).T.copy(), weight.name))
    onnx.save(model, path)
