"""Healthy low-precision copies of pretrained text, vision and speech models: `diff` must blame none of them.

    python benchmarks/zoo.py [WORD]... [--cache FOLDER]

A word picks the pairs whose name holds it. Static quantization is calibrated on other inputs than it is compared on.
The pictures are scikit-learn's two samples, and the sound is synthetic. It needs nncf and the extras dev, litert and
openvino, downloads 4 GB, and keeps some 12 GB of exports in the cache. The exit status is 1 if a pair has a culprit or
is inconclusive.
"""

from __future__ import annotations

import argparse
import logging
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import conversions
import numpy as np
import precisions
import torch
import transformers as hf
from sentences import HELD_OUT, TUNING
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn.utils import parametrize

import layerglass

TEXTS = (
    ("The night train to Vienna leaves from the last platform, unless the fog comes back before ten.", "Thanks a lot!"),
    ("Whisk the eggs, then fold in the flour a little at a time until the batter is smooth again.", "Who is there?"),
    ("Interest rates rose for the third quarter in a row, and house prices in the north began to fall.", "No, never."),
)
_MORE = f"{TUNING}\n{HELD_OUT}".splitlines()
_TURNS = (*TEXTS, *zip(_MORE[::2], _MORE[1::2], strict=True))
Inputs = dict[str, torch.Tensor]


class First(nn.Module):
    """Gives only the first output, as an export for serving does."""

    def __init__(self, model: nn.Module, **settings: Any) -> None:
        super().__init__()
        self.model, self._settings = model, settings
        for part in model.modules():  # ONNX Runtime's quantizer needs weights that are stored, not computed.
            if parametrize.is_parametrized(part):
                parametrize.remove_parametrizations(part, "weight")

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**inputs, **self._settings)[0]


def text(name: str, turn: int) -> Inputs:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(_TURNS[turn], padding="max_length", truncation=True, max_length=20, return_tensors="pt")
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


def translation(name: str, turn: int) -> Inputs:
    inputs = text(name, turn)
    return inputs | {"decoder_input_ids": nn.functional.pad(inputs["input_ids"][:, :7], (1, 0))}


def picture(_: str, turn: int) -> Inputs:
    pixels = load_sample_images().images[turn % 2][100 * (turn // 2) :, 200:][:224, :224]
    return {"pixel_values": (torch.tensor(pixels).permute(2, 0, 1)[None] / 255 - 0.45) / 0.25}


def _sound(turn: int) -> np.ndarray:
    """A second of a gliding tone with overtones, in bursts, over a little noise."""
    seconds = np.arange(16000) / 16000
    phase = 2 * np.pi * (110 + 30 * turn + 40 * seconds) * seconds
    voice = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 20)) * np.sin(9 * seconds + turn) ** 2
    return (0.1 * voice + 0.005 * np.random.default_rng(turn).standard_normal(16000)).astype(np.float32)


def waveform(name: str, turn: int) -> Inputs:
    return dict(hf.AutoFeatureExtractor.from_pretrained(name)(_sound(turn), sampling_rate=16000, return_tensors="pt"))


def transcription(name: str, turn: int) -> Inputs:
    return waveform(name, turn) | {"decoder_input_ids": torch.tensor([[50258, 50259, 50359, 50363, 440 + turn, 286]])}


class Entry(NamedTuple):
    name: str
    kind: Any
    inputs: Callable[[str, int], Inputs]
    left_out: tuple[str, ...] = ()
    """Precisions that would change nothing in it, or in which it really overflows."""
    converted: tuple[str, ...] = ()
    """Its builds for LiteRT and OpenVINO."""

    @property
    def short(self) -> str:
        return self.name.rpartition("/")[2]


_NO_MATMUL = ("ONNX 4-bit", "ONNX 4-bit, int8 inputs")
_OF_TEXT = tuple(name for name in conversions.EVERY if name != "LiteRT int8")  # A mask does not fit in 8 bits.
_OF_PICTURES = tuple(name for name in conversions.EVERY if "weights" not in name)
MODELS = [
    Entry("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel, text, converted=_OF_TEXT),
    Entry("intfloat/e5-small-v2", hf.AutoModel, text),
    Entry("cross-encoder/ms-marco-MiniLM-L6-v2", hf.AutoModelForSequenceClassification, text),
    Entry("distilbert/distilbert-base-uncased-finetuned-sst-2-english", hf.AutoModelForSequenceClassification, text),
    Entry("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, translation, ("ONNX float16",)),
    Entry("distilbert/distilgpt2", hf.AutoModelForCausalLM, text, _NO_MATMUL),
    Entry("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM, text, ("ONNX float16",)),
    Entry("microsoft/resnet-50", hf.AutoModelForImageClassification, picture, _NO_MATMUL, _OF_PICTURES),
    Entry("facebook/dinov2-small", hf.AutoModel, picture),
    Entry("google/vit-base-patch16-224", hf.AutoModelForImageClassification, picture),
    Entry("openai/whisper-tiny", hf.AutoModelForSpeechSeq2Seq, transcription),
    Entry("facebook/wav2vec2-base-960h", hf.AutoModelForCTC, waveform),
]


def load(entry: Entry) -> nn.Module:
    attention = "eager" if "t5" in entry.name else None  # The exporter fails on T5's fused attention.
    model = entry.kind.from_pretrained(entry.name, dtype=torch.float32, attn_implementation=attention)
    return First(model, **({"use_cache": False} if model.can_generate() else {})).eval()


def pairs(entry: Entry, model: nn.Module, wanted: list[str], cache: Path) -> Iterator[tuple[str, Any, Any, Any]]:
    """Each precision, its golden and suspect, and the keywords for `diff`.

    An ONNX suspect is compared with the float file and with the PyTorch model in turns.
    """
    calibration = [{name: x.numpy() for name, x in entry.inputs(entry.name, turn).items()} for turn in (1, 2)]
    for precision in wanted:
        if precision in precisions.IN_PYTORCH:
            yield precision, model, *precisions.IN_PYTORCH[precision](model)
        elif precision in conversions.EVERY:
            # NNCF's ranges from only four sentences really cut the values of a fifth off.
            turns = range(1, len(_TURNS)) if entry.inputs is text and precision == "OpenVINO int8" else (1, 2)
            batches = [entry.inputs(entry.name, turn) for turn in turns]
            yield precision, model, conversions.converted(precision, model, batches, cache / entry.short), {}
        else:
            exported = precisions.export(model, entry.inputs(entry.name, 0), cache / f"{entry.short}.onnx")
            golden = (exported, model)[(MODELS.index(entry) + list(precisions.IN_ONNX).index(precision)) % 2]
            yield precision, golden, precisions.lowered(precision, exported, calibration), {}


def chosen(words: list[str], with_converted: bool = False) -> Iterator[tuple[Entry, list[str]]]:
    for entry in MODELS:
        every = [name for name in precisions.EVERY if name not in entry.left_out]
        every += entry.converted if with_converted else ()
        if wanted := [name for name in every if not words or any(word in f"{entry.short}/{name}" for word in words)]:
            yield entry, wanted


def start(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[1] / "build" / "zoo")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    hf.logging.disable_progress_bar()
    return options


def main() -> int:
    options = start(__doc__)
    verdicts: Counter[str] = Counter()
    missed, models = [], set()
    for entry, wanted in chosen(options.words, with_converted=True):
        short, inputs = entry.short, entry.inputs(entry.name, 0)
        for precision, golden, suspect, keywords in pairs(entry, load(entry), wanted, options.cache):
            before = time.process_time()
            report = layerglass.diff(golden, suspect, inputs, **keywords)
            seconds = time.process_time() - before
            verdicts[report.verdict] += 1
            models.add(short)
            print(
                f"{short}/{precision}: {report.verdict}, {seconds:.1f} s. {report.headline}",
                file=sys.stderr,
                flush=True,
            )
            if report.verdict in ("diverged", "inconclusive"):
                print(report, file=sys.stderr, flush=True)
                missed.append(f"{short}/{precision}")
    counts = ", ".join(
        f"{verdicts[name]} {name}" for name in ("match", "noise", "degraded", "diverged", "inconclusive")
    )
    print(f"{verdicts.total()} pairs of {len(models)} models: {counts}. Missed: {', '.join(missed) or 'none'}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
