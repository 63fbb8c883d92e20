"""Text, images and sound, turned into inputs by the model's own tokenizer or processor."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layerglass.base.errors import LayerglassError, one_line, require
from layerglass.runtimes.inputs.texts import Text


def encode(
    source: str | None, texts: Sequence[Text], images: Sequence[Path], sounds: Sequence[Path], chat: bool = False
) -> dict[str, Any]:
    """`source` is the hub name or folder of the tokenizer or processor. With `chat`, each text is a user's message."""
    if source is None:
        raise LayerglassError("neither model comes with a tokenizer or processor; name one with --processor")
    source = source.removeprefix("hf:")
    inputs: dict[str, Any] = {}
    if texts:
        plain = [text for text in texts if isinstance(text, str) and not chat]
        inputs.update(_tokens(source, plain) if len(plain) == len(texts) else _chat_tokens(source, texts, chat))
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


def _chat_tokens(source: str, texts: Sequence[Text], chat: bool) -> Any:
    transformers = require("transformers", "transformers", "--chat")
    require("jinja2", "transformers", "--chat")
    with _as_user_error(source, "cannot use its tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not tokenizer.chat_template:
        raise LayerglassError(f"{source}: its tokenizer has no chat template; give plain texts, without --chat")
    rows = []
    for text in texts:
        messages = [{"role": "user", "content": text}] if isinstance(text, str) and chat else text
        with _as_user_error(source, "cannot apply its chat template", "check the messages"):
            if not isinstance(messages, str):  # The template writes the special tokens itself.
                text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            rows.append(tokenizer(text, add_special_tokens=isinstance(messages, str))["input_ids"])
    width, padding = max(map(len, rows)), tokenizer.pad_token_id or 0
    return {
        "input_ids": [row + [padding] * (width - len(row)) for row in rows],
        "attention_mask": [[1] * len(row) + [0] * (width - len(row)) for row in rows],
    }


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
