"""Sound and broken builds of pretrained models, against the default limits on the outputs.

    python benchmarks/fitness.py [WORD]...

A word picks the models whose name holds it. Each build runs once, and no step is compared. The exit status is 1 if
a sound build fails or a broken one passes. Builds that are neither are listed to show where the limits fall.
"""

from __future__ import annotations

import argparse
import copy
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import precisions
import torch
import transformers as hf
import zoo
from sklearn.datasets import load_sample_images
from torch import nn

from layerglass.locating.fitness import assess_tensors
from layerglass.locating.limits import Limits

Inputs = dict[str, torch.Tensor]
_WEIGHTED = (nn.Linear, nn.Conv2d, hf.pytorch_utils.Conv1D)
_FIGURES = {"error": "{:.1%}", "kl": "{:.2g}", "top1": "{:.0%}", "cosine": "{:.4f}", "worst_part": "{:.1%}"}


def rounded(model: nn.Module, bits: int) -> nn.Module:
    """Its layers' weights are rounded, with one scale for each output channel. A tied embedding stays as it is."""
    model, top = copy.deepcopy(model), 2 ** (bits - 1) - 1
    for layer in (layer for layer in model.modules() if isinstance(layer, _WEIGHTED)):
        weight = layer.weight.detach()
        axes = 0 if isinstance(layer, hf.pytorch_utils.Conv1D) else tuple(range(1, weight.ndim))
        scale = weight.abs().amax(axes, keepdim=True).clamp(min=1e-12) / top
        layer.weight = nn.Parameter((weight / scale).round() * scale)
    return model


BUILDS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "bfloat16": lambda model: copy.deepcopy(model).bfloat16(),
    "float16": lambda model: copy.deepcopy(model).half(),
    "int8 weights": lambda model: rounded(model, 8),
    "int8 dynamic": precisions.dynamic,
    "4-bit groups": precisions.packed,
    "3-bit weights": lambda model: rounded(model, 3),
}
SOUND = ("bfloat16", "float16", "int8 weights")


def story(name: str) -> Inputs:
    return dict(hf.AutoTokenizer.from_pretrained(name)(" ".join(pair[0] for pair in zoo.TEXTS), return_tensors="pt"))


def sentences(name: str) -> Inputs:
    texts = [text for pair in zoo.TEXTS for text in pair]
    return dict(hf.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))


def pictures(_: str) -> Inputs:
    crops = [image[100:324, left : left + 224] for image in load_sample_images().images for left in (50, 250)]
    return {"pixel_values": (torch.stack(list(map(torch.tensor, crops))).permute(0, 3, 1, 2) / 255 - 0.45) / 0.25}


def pooled(output: Any, inputs: Inputs) -> Inputs:
    tokens, mask = output.last_hidden_state.float(), inputs["attention_mask"][..., None]
    return {"last_hidden_state": tokens * mask, "embedding": (tokens * mask).sum(1) / mask.sum(1)}


def patches(output: Any, _: Inputs) -> Inputs:
    """The map has a name and a shape that tell nothing, so it is judged as outputs of an unknown kind are."""
    return {"pooler_output": output.pooler_output, "map": output.last_hidden_state[:, 1:].mT.unflatten(2, (16, 16))}


def named(*names: str) -> Callable[[Any, Inputs], Inputs]:
    return lambda output, _: {name: output[name] for name in names}


class Entry(NamedTuple):
    name: str
    kind: Any
    inputs: Callable[[str], Inputs]
    outputs: Callable[[Any, Inputs], Inputs] = named("logits")
    broken: tuple[str, ...] = ("3-bit weights",)


_FRAGILE = ("int8 dynamic", "3-bit weights")
MODELS = [
    Entry("distilbert/distilgpt2", hf.AutoModelForCausalLM, story, broken=_FRAGILE),
    Entry("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM, story, broken=_FRAGILE),
    Entry("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel, sentences, pooled),
    Entry("intfloat/e5-small-v2", hf.AutoModel, sentences, pooled),
    Entry("microsoft/resnet-50", hf.AutoModelForImageClassification, pictures),
    Entry("cross-encoder/ms-marco-MiniLM-L6-v2", hf.AutoModelForSequenceClassification, sentences, broken=()),
    Entry("facebook/dinov2-small", hf.AutoModel, pictures, patches),
]


@torch.no_grad()
def outputs_of(model: nn.Module, entry: Entry, inputs: Inputs) -> dict[str, Any]:
    cast = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    return {name: x.float().numpy() for name, x in entry.outputs(model(**cast), inputs).items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    words = parser.parse_args().words
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    hf.logging.disable_progress_bar()
    print(f"| Model | Build | Is | Output | {' | '.join(_FIGURES)} | Fit |\n{'|---' * (len(_FIGURES) + 5)}|")
    mistakes = 0
    for entry in (entry for entry in MODELS if not words or any(word in entry.name for word in words)):
        model, inputs = entry.kind.from_pretrained(entry.name, dtype=torch.float32).eval(), entry.inputs(entry.name)
        golden = outputs_of(model, entry, inputs)
        for build, make in BUILDS.items():
            fitness = assess_tensors(golden, outputs_of(make(model), entry, inputs), Limits())
            truth = "sound" if build in SOUND else "broken" if build in entry.broken else ""
            mistakes += truth == ("sound" if fitness.shortfall else "broken")
            for output in fitness.outputs:
                figures = ("" if (x := getattr(output, k)) is None else form.format(x) for k, form in _FIGURES.items())
                cells = entry.name.rpartition("/")[2], build, truth, output.golden, *figures, output.shortfall or "yes"
                print(f"| {' | '.join(cells)} |", flush=True)
    return int(mistakes > 0)


if __name__ == "__main__":
    sys.exit(main())
