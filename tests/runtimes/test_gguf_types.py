"""Every type that the gguf package dequantizes passes as rounding, and a fault in one does not."""

import itertools

import gguf
import numpy as np
import pytest
from runtimes.gguf_models import NEWEST, files, model, needs_llama_cpp, quantizer, tokens

import layerglass
from layerglass.formats.gguf.file import TYPES
from layerglass.locating.noise.blocks import StoredInBlocks
from layerglass.locating.noise.weights import Fit
from layerglass.runtimes.llama_cpp.weights import rounding_of

KINDS = [kind for kind in gguf.quants._type_traits if kind.name != "BF16"]
Q4_0, Q8_0 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0
WEIGHT = np.random.default_rng(0).normal(0, 0.02, (64, 512)).astype(np.float32)


def judged(packed, kind, golden):
    return StoredInBlocks(gguf.dequantize(packed, kind), rounding_of(TYPES[kind])).restored(golden)


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_what_llama_cpps_quantizer_makes_is_rounding(kind):
    chance, shape = np.random.default_rng(1), (12, 512)
    weights = chance.normal(0, 0.02, shape), chance.uniform(-0.06, 0.06, shape), 0.02 * chance.standard_t(3, shape)
    importances = None, np.exp(2 * chance.standard_normal(512)).astype(np.float32)
    for weight, importance in itertools.product((*weights, weights[0] / 1000), importances):
        weight = weight.astype(np.float32)
        found = judged(quantizer().call("pack", weight, kind, importance), kind, weight)
        assert found.fit is Fit.ROUNDED and found.tensor is weight


@needs_llama_cpp
@pytest.mark.slow
def test_a_file_with_every_type_has_no_culprit(tmp_path):
    kinds, golden = itertools.cycle(KINDS), model("deep")

    def pack(weight, kind):
        return quantizer().call("pack", weight, kind) if weight.ndim > 1 else weight

    path = files.convert(
        golden, tmp_path / "m.gguf", lambda name: next(kinds).name if "blk" in name else "F16", pack=pack
    )
    assert {value.dtype for value in layerglass.open_graph(path).values} >= {kind.name for kind in KINDS}
    report = layerglass.diff(golden, path, tokens(), suspect_provider=NEWEST)
    assert (report.verdict, report.culprits, report.coverage) == ("degraded", [], 1)


@pytest.mark.parametrize(("kind", "factor"), [(Q4_0, 1.04), (Q4_0, -1), (Q8_0, 0.99)])
def test_a_factor_on_the_scales_stays_in(kind, factor):
    found = judged(gguf.quantize(WEIGHT * np.float32(factor), kind), kind, WEIGHT)
    np.testing.assert_allclose(found.tensor, WEIGHT * factor, rtol=5e-3)


@pytest.mark.parametrize(("kind", "scale"), [(Q4_0, 0), (Q4_0, np.nan), (Q4_0, 3), (Q8_0, 1.05)])
def test_one_block_with_a_wrong_scale_is_damage(kind, scale):
    packed = gguf.quantize(WEIGHT, kind)
    packed[7, :2].view(np.float16)[:] *= np.float16(scale)
    with np.errstate(invalid="ignore"):
        found = judged(packed, kind, WEIGHT)
    assert (found.fit, found.damage.details) == (Fit.DAMAGED, {"count": 32})
    assert np.argwhere((found.tensor != WEIGHT).any(1)).tolist() == [[7]]


def test_one_row_with_a_factor_is_damage():
    changed = WEIGHT.copy()
    changed[9] *= 1.2
    found = judged(gguf.quantize(changed, Q4_0), Q4_0, WEIGHT)
    assert (found.fit, np.argwhere((found.tensor != WEIGHT).any(1)).tolist()) == (Fit.DAMAGED, [[9]])


def test_a_weight_that_was_coarser_before_is_no_rounding():
    coarse = gguf.dequantize(gguf.quantize(WEIGHT, Q4_0), Q4_0)
    assert judged(gguf.quantize(coarse, Q8_0), Q8_0, WEIGHT) is None
