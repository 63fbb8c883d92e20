"""GGUF files in llama.cpp, on each build that is installed."""

import functools
import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from runtimes.gguf_models import BUILDS, NEWEST, files, model, needs_llama_cpp, on_each_build, tokens

import layerglass
from layerglass.runtimes import Placement, llama_cpp
from layerglass.runtimes.conformance import RuntimeConformance
from layerglass.runtimes.llama_cpp import abi
from layerglass.runtimes.llama_cpp.builds import find_library, host_of
from layerglass.runtimes.registry import open_model

pytestmark = [needs_llama_cpp, pytest.mark.slow]
BASE = "llama.rope.freq_base"


@pytest.fixture
def convert(tmp_path):
    return lambda golden, *kind, name="m.gguf", **changes: files.convert(golden, tmp_path / name, *kind, **changes)


def diff(golden, path, build=NEWEST, length=20, **options):
    return layerglass.diff(golden, path, tokens(length), suspect_provider=build, **options)


def only(part, change):
    return lambda name, weight: change(weight.copy()) if part in name else weight


def programs_of(build):
    return Path(build, "bin") if Path(build, "bin").is_dir() else Path(build)


@on_each_build
class TestConformance(RuntimeConformance):
    runtime = llama_cpp.RUNTIME

    @pytest.fixture(autouse=True)
    def _file(self, build, convert, monkeypatch):
        monkeypatch.setenv("PATH", str(programs_of(build)), prepend=os.pathsep)
        self.path = convert(model(), lambda name: "F16" if "attn_q" in name else "Q4_0")

    def example(self):
        return self.path, tokens(40)  # From 32 tokens on, BLAS takes the products.


@on_each_build
@pytest.mark.parametrize(("family", "kind"), [("llama3", "Q8_0"), ("qwen3", "F32"), ("gemma2", "F16")])
def test_a_sound_file_is_noise(build, family, kind, convert):
    report = diff(model(family), convert(model(family), kind), build)
    assert (report.verdict, report.coverage) == ("noise", 1)


@pytest.mark.parametrize(("family", "length"), [("qwen2", 36), ("gemma3", 10)])
def test_so_is_one_of_the_other_families(family, length, convert):
    report = diff(model(family), convert(model(family), "Q8_0"), length=length, min_top1=0.5)
    assert (report.verdict, report.coverage) == ("noise", 1)


@on_each_build
def test_a_missing_rotary_base_is_named_with_its_right_value(build, convert):
    report = diff(model(), convert(model(), metadata={"rope.freq_base": None}), build)
    assert [culprit.golden_module for culprit in report.culprits] == [f"model.layers.{n}.self_attn" for n in (0, 1)]
    assert all(x["cause"]["details"]["metadata"] == {BASE: 1e5} for x in report.to_dict()["culprits"])
    assert f"has no {BASE}" in report.culprits[0].explanation
    assert f"--override-kv {BASE}=float:100000" in report.culprits[0].explanation
    assert report.proof.complete and report.proof.output_error < 0.003 < 0.05 < report.output_error
    assert any(f"ran again in its runtime, with the right {BASE}" in note for note in report.notes)
    assert str(report).count("   cause ") == 1


LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
UNSCALED = {"rope.scaling.type": None, "rope.scaling.factor": None}


@pytest.mark.parametrize(
    ("family", "rope", "wrong", "right"),
    [
        ("qwen3", {}, {"attention.layer_norm_rms_epsilon": 1e-4}, {"attention.layer_norm_rms_epsilon": 1e-6}),
        ("gemma", {}, {"rope.dimension_count": 32}, {"rope.dimension_count": 64}),
        ("gemma2", {}, {"attention.sliding_window": 16}, {"attention.sliding_window": 8}),
        ("gemma2", {}, {"attn_logit_softcapping": None}, {"attn_logit_softcapping": 5.0}),
        ("gemma2", {}, {"final_logit_softcapping": 3.0}, {"final_logit_softcapping": 30.0}),
        ("llama", LINEAR, UNSCALED, {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}),
        ("qwen2", YARN, UNSCALED, {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}),
    ],
)
def test_other_wrong_keys_are_named(family, rope, wrong, right, convert):
    report = diff(model(family, **rope), convert(model(family, **rope), "Q8_0", metadata=wrong))
    named = [culprit.cause and culprit.cause.details.get("metadata") for culprit in report.culprits]
    assert named and all(keys == {f"{family}.{key}": value for key, value in right.items()} for keys in named)


def test_a_key_that_the_build_ignores_is_not_named(convert):
    """Gemma's scale comes from the size of its heads."""
    golden = model("gemma")
    path = convert(golden)
    scaled = type(golden)(golden.config).eval()
    scaled.load_state_dict(golden.state_dict())
    scaled.model.layers[1].self_attn.scaling = 0.1
    (culprit,) = diff(scaled, path).culprits
    assert culprit.golden_module == "model.layers.1.self_attn"
    assert culprit.cause.kind == "scale" and "metadata" not in culprit.cause.details


def test_a_missing_table_of_rotary_factors_is_named(convert):
    assert "lacks the tensor rope_freqs.weight" in diff(model("llama3"), convert(model())).culprits[0].explanation


def unpermuted(name, weight):
    is_rotated = ".attn_q." in name or ".attn_k." in name
    return weight.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(weight.shape) if is_rotated else weight


@pytest.mark.parametrize(
    ("family", "edit", "module", "cause"),
    [
        ("llama", unpermuted, "0.self_attn", "rotary-pairing"),
        ("llama", only("0.ffn_gate", np.transpose), "0.mlp.gate_proj", "weight-transposed"),
        ("llama", only("1.attn_k", lambda weight: 1.1 * weight), "1.self_attn.k_proj", "quantization-scale"),
        ("gemma", only("1.ffn_norm", lambda gain: gain - 1), "1.post_attention_layernorm", "weight-shifted"),
    ],
)
def test_a_converters_mistake_in_a_weight_shows_under_four_bits(family, edit, module, cause, convert):
    report = diff(model(family), convert(model(family), "Q4_0", edit=edit))
    assert (report.culprits[0].golden_module, report.culprits[0].cause.kind) == (f"model.layers.{module}", cause)
    assert len(report.culprits) == 1 + (edit is unpermuted) and report.proof.complete


@on_each_build
def test_it_generates_with_its_cache(build, convert):
    report = diff(model(), convert(model()), build, length=6, generate=5)
    assert (report.verdict, report.generation.top1) == ("noise", 1)
    assert 0 < report.generation.kl < 1e-5


def test_a_window_that_only_decoding_reaches_is_found(convert):
    golden = model("gemma2")
    report = diff(golden, convert(golden, metadata={"attention.sliding_window": 16}), length=5, generate=8)
    assert report.verdict == "diverged"
    assert report.culprits[0].decoding_step == 4


def test_the_golden_may_be_a_gguf_file_in_another_build(convert):
    golden, older = convert(model(), "Q8_0", name="golden.gguf"), str(list(BUILDS.values())[-1])
    assert not diff(golden, convert(model(), "Q4_0"), golden_provider=older).culprits
    report = diff(
        golden, convert(model(), "Q4_0", name="n.gguf", metadata={"rope.freq_base": None}), golden_provider=older
    )
    assert {tuple(culprit.cause.details["metadata"].items()) for culprit in report.culprits} == {((BASE, 1e5),)}


@on_each_build
@pytest.mark.parametrize("switch", ["on", "off"])
def test_flash_attention_follows_llama_cpps_own_variable(build, switch, convert, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_FLASH_ATTN", switch)
    opened = open_model(convert(model()), Placement("cpu", build), "model")
    operators = {node.op for node in opened.trace(tokens(), False).graph.nodes}
    assert operators & {"FLASH_ATTN_EXT", "SOFT_MAX"} == {"FLASH_ATTN_EXT" if switch == "on" else "SOFT_MAX"}


def test_a_model_in_parts_runs_by_any_of_them(convert, tmp_path):
    whole = convert(model(), "Q8_0")
    split = [programs_of(NEWEST) / "llama-gguf-split", "--split-max-tensors", "12", whole, tmp_path / "模型"]
    subprocess.run(split, check=True, capture_output=True)
    assert diff(whole, tmp_path / "模型-00002-of-00002.gguf", golden_provider=NEWEST).output_error == 0


BROKEN_BUILDS = {
    "forgets the last block of a row": (
        """void ggml_vec_dot_q4_0_q8_0_generic(int, float *, long, void *, long, void *, long, int);
        void ggml_vec_dot_q4_0_q8_0(int n, float *s, long a, void *x, long b, void *y, long c, int rows) {
            ggml_vec_dot_q4_0_q8_0_generic(n - 32, s, a, x, b, y, c, rows);
        }""",
        "blk.1.ffn_up",
    ),
    "writes other values to the cache": (
        """unsigned short ggml_fp32_to_fp16(float);
        void ggml_cpu_fp32_to_fp16(float *x, unsigned short *y, long n) {
            for (long i = 0; i < n; i++) y[i] = ggml_fp32_to_fp16(n == 128 && i == 5 ? 0 : x[i]);
        }""",
        "blk.0",
    ),
}


@pytest.mark.skipif("9222" not in BUILDS or not shutil.which("cc"), reason="it needs build 9222 and a C compiler")
@pytest.mark.parametrize("fault", BROKEN_BUILDS)
def test_a_fault_in_the_build_itself_is_found(fault, convert, tmp_path):
    """A library that depends on the real one takes the place of one of its functions."""
    (source, module), real = BROKEN_BUILDS[fault], BUILDS["9222"] / "lib"
    linking = [f"-L{real}", f"-Wl,-rpath,{real},--no-as-needed", "-lllama", "-o", tmp_path / "libllama.so"]
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", *linking], input=source.encode(), check=True)
    report = diff(model(), convert(model(), lambda name: "Q4_0" if "1.ffn_up" in name else "Q8_0"), str(tmp_path))
    host_of(tmp_path / "libllama.so").close()
    assert (report.verdict, report.culprits[0].module) == ("diverged", module)


def test_a_crash_costs_one_answer(convert):
    aborting = convert(model("qwen3"), metadata={"rope.dimension_count": 32}, name="bad.gguf")
    with pytest.raises(layerglass.LayerglassError, match=r"bad.gguf: .*llama.cpp crashed .*GGML_ASSERT\(n_embd_head"):
        diff(model("qwen3"), aborting)
    opened = open_model(convert(model()), Placement(provider=NEWEST), "model")
    before = opened.run(tokens())
    host_of(find_library(Path(), NEWEST)).close()
    np.testing.assert_equal(opened.run(tokens()), before)


@pytest.mark.parametrize(
    ("metadata", "inputs", "message"),
    [
        ({"block_count": 3}, tokens(), r"does not load it \(missing tensor 'blk.2"),
        ({}, {"input_ids": np.ones((2, 4), int)}, r"has the shape \[1, tokens\], and got \[2, 4\]"),
        ({}, {**tokens(3), "attention_mask": np.array([[0, 1, 1]])}, "no padding before it"),
    ],
)
def test_bad_input_gets_one_line(metadata, inputs, message, convert):
    with pytest.raises(layerglass.LayerglassError, match=message):
        layerglass.diff(model(), convert(model(), metadata=metadata), inputs, suspect_provider=NEWEST)


def test_a_token_beyond_the_vocabulary_is_refused_before_llama_cpp_sees_it(convert):
    with pytest.raises(layerglass.LayerglassError, match="not among the 96"):
        open_model(convert(model()), Placement(provider=NEWEST), "model").trace({"input_ids": np.array([[96]])}, True)


def test_the_build_is_found_by_a_folder_a_program_its_library_or_the_path(tmp_path, monkeypatch):
    find = functools.partial(find_library, Path("m.gguf"))
    library, program = find(NEWEST), programs_of(NEWEST) / "llama-quantize"
    (tmp_path / "llama-cli").symlink_to(program)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert {find(str(program)), find(str(program.parent)), find(str(library)), find(None)} == {library}
    (tmp_path / "llama-cli").unlink()
    with pytest.raises(layerglass.LayerglassError, match=r"m.gguf: running it needs llama.cpp"):
        find(None)
    shutil.copy(program, tmp_path / "llama-cli")
    with pytest.raises(layerglass.LayerglassError, match="no libllama in or beside it"):
        find(None)


def test_a_library_that_is_not_a_known_llama_cpp_is_refused(convert, tmp_path):
    path, fake = convert(model()), tmp_path / "libllama.so"
    fake.write_text("no library")
    with pytest.raises(layerglass.LayerglassError, match=r"libllama.so: it does not load"):
        diff(model(), path, str(fake))
    (other := tmp_path / "other").mkdir()
    shutil.copy(np.random.mtrand.__file__, other / "libllama.so")
    with pytest.raises(layerglass.LayerglassError, match=r"does not know this build of llama.cpp \(it has no llama_"):
        diff(model(), path, str(other))


def context_defaults(counts, enums, floats=(0, 0, -1, 1, 32, 1), before_callback=b""):
    start = struct.pack(f"{4 + counts + enums}i6fIf", 512, 2048, 512, 1, *[4] * counts, *[-1] * enums, *floats, 0, -1)
    start += b"\xaa" * (-len(start) % 8) + before_callback
    return (start + bytes(16) + struct.pack("2i", 1, 1) + bytes(16) + b"\0\1\1").ljust(512, b"\xaa")


def test_a_layout_is_read_from_its_defaults_and_an_unknown_one_is_refused():
    assert abi.context_layout(context_defaults(2, 3)) == (72, 114, "?")
    assert abi.context_layout(context_defaults(2, 4)) == (72, 36, "i")
    assert abi.context_layout(context_defaults(4, 4)) == (80, 44, "i")
    assert abi.context_layout(context_defaults(2, 5)) is None
    assert abi.context_layout(context_defaults(2, 4, before_callback=bytes(8))) is None
    assert abi.context_layout(bytes(512)) is None
    known = struct.pack("2P3i", 0, 0, -1, 1, 0) + b"\xaa" * 4 + bytes(33) + b"\1"
    assert abi.is_known_model_layout(known)
    assert not abi.is_known_model_layout(known[:32] + bytes(8) + known[32:])


def test_a_missing_rotary_base_is_not_taken_for_a_lost_cache_entry(convert):
    report = diff(model(), convert(model(), metadata={"rope.freq_base": None}), generate=4)
    assert all(culprit.cause.details["metadata"] == {BASE: 1e5} for culprit in report.culprits) and report.culprits


def test_a_capture_of_a_quantized_file_holds_its_fault(convert, cli, tmp_path):
    np.savez(tmp_path / "x.npz", **tokens(20))
    for name, changes in {"sound": {}, "faulty": {"metadata": {"rope.freq_base": None}}}.items():
        path = convert(model(), "Q8_0", name=f"{name}.gguf", **changes)
        done = cli("capture", path, "-o", tmp_path / name, "--input", tmp_path / "x.npz", "--provider", NEWEST)
        assert done.exit_code == 0, done.output
    assert (report := layerglass.diff(model(), tmp_path / "sound")).verdict == "noise", str(report)
    assert layerglass.diff(model(), tmp_path / "faulty").culprits[0].golden_module == "model.layers.0.self_attn"
