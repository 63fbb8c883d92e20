"""Faults that show only while a language model decodes with its cache. One pass over the prompt is right."""

import torch
from torch import nn
from transformers import DynamicCache

from faults.reported.case import Case
from faults.reported.parts import distance, hf, tokens
from faults.runtimes.decoding import GENERATE, cache_among, decoded, decoding_case


def decoding_position_off_by_one(folder):
    """Each decoding step counts its position one too far."""

    def mistake(model):
        class Ahead(type(model.model.rotary_emb)):
            def forward(self, x, position_ids):
                return super().forward(x, position_ids + 1 if x.shape[1] == 1 else position_ids)

        model.model.rotary_emb.__class__ = Ahead

    return decoding_case(hf("Llama"), mistake, ("rotary_emb",), "positions 1 too large while decoding")


def decoding_cache_loses_its_first_entry(folder):
    """In bfloat16, one layer's cache forgets its oldest value once it holds more than twelve."""

    def mistake(model):
        class Forgetful(type(model.model.layers[1].self_attn)):
            def forward(self, **options):
                if (cache := cache_among(options)) is not None and cache.get_seq_length(1) > 12:
                    cache.layers[1].values[:, :, 0] = 0
                return super().forward(**options)

        model.model.layers[1].self_attn.__class__ = Forgetful

    return decoding_case(
        hf("Qwen2"), mistake, ("layers.1.self_attn",), "the first cached value is lost", torch.bfloat16
    )


def decoding_export_restarts_positions(folder):
    """An ONNX decoder with cache inputs counts positions from 0 in every call."""
    golden = hf("Llama")
    past = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]

    class Exported(nn.Module):
        def __init__(self, counts_past):
            super().__init__()
            self.net, self.counts_past = golden, counts_past

        def forward(self, input_ids, attention_mask, k0, v0, k1, v1):
            cache = DynamicCache()
            cache.update(k0, v0, 0)
            cache.update(k1, v1, 1)
            positions = torch.arange(input_ids.shape[1])[None] + (k0.shape[2] if self.counts_past else 0)
            logits = self.net(
                input_ids, attention_mask=attention_mask, position_ids=positions, past_key_values=cache
            ).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def export(counts_past):
        any_size, path = torch.export.Dim.DYNAMIC, str(folder / f"{counts_past}.onnx")
        example = (
            tokens(3)["input_ids"],
            torch.ones(2, 8, dtype=torch.long),
            *(torch.randn(2, 2, 5, 16) for _ in past),
        )
        torch.onnx.export(
            Exported(counts_past).eval(),
            example,
            path,
            input_names=["input_ids", "attention_mask", *past],
            verbose=False,
            output_names=["logits", *(name.replace("past_key_values", "present") for name in past)],
            dynamic_shapes=({0: any_size, 1: any_size},) * 2 + ({0: any_size, 2: any_size},) * 4,
        )
        return path

    def effect(path):
        import onnxruntime

        ids, session = tokens(9, 1)["input_ids"].numpy(), onnxruntime.InferenceSession(path)
        cache = [torch.zeros(1, 2, 0, 16).numpy() for _ in past]
        for piece, seen in ((ids[:, :8], ids[:, :8]), (ids[:, 8:], ids)):
            logits, *cache = session.run(
                None, {"input_ids": piece, "attention_mask": seen * 0 + 1, **dict(zip(past, cache, strict=False))}
            )
        return distance(decoded(golden, torch.tensor(ids))[-1], logits[0, -1])

    return Case(
        golden,
        export(False),
        export(True),
        tokens(8, 1),
        ("rotary_emb", "arange", "Range"),
        "positions restart at 0",
        GENERATE,
        effect=effect,
    )
