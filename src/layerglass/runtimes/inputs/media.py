"""Text, images and sound, turned into inputs by the model's own tokenizer or processor."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.errors import LayerglassError, one_line, require


def encode(source: str | None, texts: Sequence[str], images: Sequence[Path], sounds: Sequence[Path]) -> dict[str, Any]:
    """`source` is the hub name or folder of the tokenizer or processor."""
    if source is None:
        raise LayerglassError("neither model comes with a tokenizer or processor; name one with --processor")
    source = source.removeprefix("hf:")
    inputs: dict[str, Any] = {}
    if texts:
        inputs.update(_tokens(source, texts))
    if images:
        inputs.update(_pixels(source, images))
    if sounds:
        features = _features(source, sounds)
        if texts:  # Beside sound, text is what the decoder has said so far.
            inputs = {"decoder_input_ids": inputs["input_ids"]}
        inputs.update(features)
    return {name: np.asarray(tensor) for name, tensor in inputs.items()}


def _tokens(source: str, texts: Sequence[str]) -> Any:
    file = Path(source, "tokenizer.json")
    if file.exists() and importlib.util.find_spec("transformers") is None:
        tokenizers = require("tokenizers", "text", "--text")
        with _as_user_error(source, "cannot use its tokenizer"):
            plain = tokenizers.Tokenizer.from_file(str(file))
            plain.enable_padding(**{**(plain.padding or {}), "length": None})
            rows = plain.encode_batch(list(texts))
        return {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
    transformers = require("transformers", "transformers", "--text")
    with _as_user_error(source, "cannot use its tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        tokens = tokenizer(list(texts), padding=True, truncation=True, return_tensors="np")
    if not tokens["input_ids"].size:
        raise LayerglassError("--text gives no token; write some text")
    return tokens


def _pixels(source: str, paths: Sequence[Path]) -> Any:
    transformers = require("transformers", "transformers", "--image")
    pillow = require("PIL.Image", "transformers", "--image")
    pictures = []
    for path in paths:
        with _as_user_error(path, "cannot read the image", "check the file"), pillow.open(path) as picture:
            pictures.append(transformers.image_utils.load_image(picture))
    with _as_user_error(source, "cannot use its image processor"):
        return transformers.AutoProcessor.from_pretrained(source, trust_remote_code=False)(
            images=pictures, return_tensors="pt"
        )


def _features(source: str, paths: Sequence[Path]) -> Any:
    transformers = require("transformers", "transformers", "--audio")
    soundfile, soxr = (require(module, "transformers", "--audio") for module in ("soundfile", "soxr"))
    with _as_user_error(source, "cannot use its feature extractor"):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(source, trust_remote_code=False)
    waves = []
    for path in paths:
        with _as_user_error(path, "cannot read the sound", "check the file"):
            wave, rate = soundfile.read(path, dtype="float32", always_2d=True)
        waves.append(soxr.resample(wave.mean(axis=1), rate, extractor.sampling_rate))
    # Whisper's extractor pads to its one fixed length unless told to pad to the longest.
    padding = {} if hasattr(extractor, "n_samples") else {"padding": True}
    with _as_user_error(source, "cannot use its feature extractor"):
        return extractor(waves, sampling_rate=extractor.sampling_rate, return_tensors="np", **padding)


@contextlib.contextmanager
def _as_user_error(subject: object, failure: str, remedy: str = "name another with --processor") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise LayerglassError(f"{subject}: {failure} ({one_line(error, 140)}); {remedy}") from error
