"""GGUF files are read with no llama.cpp."""

import contextlib
import json
import struct

import gguf
import numpy as np
import pytest

import layerglass

WEIGHT = np.random.default_rng(0).standard_normal((4, 64)).astype(np.float32)
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name("模型\x1b[31m")
    writer.add_rope_freq_base(1e5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_token_list([f"word{number}" for number in range(600)])
    writer.add_token_scores([0.5] * 600)
    for layer in (10, 2):
        writer.add_tensor(f"blk.{layer}.ffn_up.weight", gguf.quantize(WEIGHT, Q8_0), raw_dtype=Q8_0)
    writer.add_tensor("output_norm.weight", WEIGHT[0].astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "m.gguf")


def test_its_tensors_have_their_types_and_their_numbers(path):
    graph = layerglass.open_graph(path.rename(path.with_name("sha256-0123")))
    weights = [value for value in graph.values if value.constant]
    assert [(value.name, value.dtype, value.shape) for value in weights] == [
        ("blk.2.ffn_up.weight", "Q8_0", (4, 64)),
        ("blk.10.ffn_up.weight", "Q8_0", (4, 64)),
        ("output_norm.weight", "float16", (64,)),
    ]
    np.testing.assert_allclose(weights[0].load(), WEIGHT, atol=0.02)
    np.testing.assert_array_equal(weights[2].load(), WEIGHT[0].astype(np.float16))


def test_the_summary_has_the_metadata_and_counts_the_scales_among_the_bytes(path, cli):
    facts = json.loads(cli("summary", path, "--json").stdout)
    assert (facts["parameters"], facts["bytes"]) == (576, 16 * 34 + 128)
    shown = {key.removeprefix("header: "): value for key, value in facts["metadata"].items()}
    assert shown["llama.attention.layer_norm_rms_epsilon"] == "1e-05"
    assert (shown["general.file_type"], shown["tokenizer.ggml.tokens"]) == ("Q8_0", "a list of 600")
    text = cli("summary", path).stdout
    assert "llama.rope.freq_base" in text and "模型" in text and "\x1b" not in text


def test_parts_are_one_model(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    graph = layerglass.open_graph(second)
    assert sum(value.constant for value in graph.values) == 3 and "header: general.name" in graph.metadata
    first.unlink()
    with pytest.raises(layerglass.LayerglassError, match=r"00001-of-00002.gguf: .* every part is there"):
        layerglass.open_graph(second)
    with pytest.raises(layerglass.LayerglassError, match="one of 2 parts; keep their names"):
        layerglass.open_graph(second.rename(tmp_path / "m.gguf"))


def test_a_file_that_is_cut_short_is_refused(path):
    whole = path.read_bytes()
    for length in (3, 20, 100, len(whole) // 2, len(whole) - 800, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(layerglass.LayerglassError, match="truncated or not a GGUF file"):
            layerglass.open_graph(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"GGUF\3\0\0\0", b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\3", b"GGUF\4", "of version 4"),
        (b"GGUF\3\0\0\0\3" + bytes(7), b"GGUF\3\0\0\0" + b"\xff" * 8, "ends too soon"),
        (struct.pack("<QQI", 64, 4, 8), struct.pack("<QQI", 64, 4, 999), "unknown type 999; upgrade the gguf package"),
        (struct.pack("<QQI", 64, 4, 8), struct.pack("<QQI", 63, 4, 8), "do not fill the blocks"),
        (struct.pack("<QQI", 64, 4, 8), struct.pack("<QQI", 2**40, 2**40, 8), "impossible shape"),
    ],
)
def test_a_defect_is_named(path, old, new, message):
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(layerglass.LayerglassError, match=message):
        layerglass.open_graph(path)


def test_no_changed_byte_gives_a_traceback(path):
    whole, opened = path.read_bytes(), 0
    for place in (*range(330), *range(len(whole) - 900, len(whole) - 672)):
        path.write_bytes(whole[:place] + b"\x09" + whole[place + 1 :])
        with contextlib.suppress(layerglass.LayerglassError):
            opened += bool(layerglass.open_graph(path).values)
    assert 0 < opened < 558
