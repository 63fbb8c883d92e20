"""Causes in models that compute with complex numbers: spectral filters, and rotary embeddings as Llama has them."""

import pytest
import torch
import torch.nn.functional as F
import zoo
from causes.planted import Fault, attending, rotary
from torch import fft, nn

import layerglass

pytestmark = pytest.mark.filterwarnings("error::numpy.exceptions.ComplexWarning")


def turns(base=100):
    angles = torch.arange(10.0)[:, None] * base ** -(torch.arange(4) / 4)
    return torch.polar(torch.ones_like(angles), angles)


def turning(table):
    return lambda x: torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * table).flatten(-2)


def spectral(change=lambda m, z: z * m.filter, transform=fft.rfft, back=fft.irfft):
    return lambda m, x: back(change(m, transform(x)))


def filtered(kind, words, change):
    return Fault(kind, words, spectral(), edit=lambda m: m.filter.copy_(change(m.filter.clone(), m)))


def changed(kind, words, right, wrong):
    return Fault(kind, words, spectral(right), spectral(wrong))


def turned(kind, words, right, wrong):
    return attending(kind, words, {"turn": right}, {"turn": wrong})


def magnitudes(transform):
    return lambda m, x: transform(x).abs()


FAULTS = {
    "scaled": filtered("weight-scaled", "is 2 times", lambda w, m: 2 * w),
    "rows-scaled": filtered("weight-scaled", "its own factor", lambda w, m: w * torch.arange(1, 11)[:, None]),
    "plus-one": filtered("weight-shifted", "plus one", lambda w, m: w + 1),
    "conjugated": filtered("weight-conjugated", "conjugate", lambda w, m: w.conj()),
    "flipped": filtered("weight-flipped", "axis of 17", lambda w, m: w.flip(1)),
    "reshaped": filtered("weight-transposed", "reshaped", lambda w, m: w.T.reshape(w.shape)),
    "shuffled": filtered("weight-reordered", "other places", lambda w, m: w[:, torch.randperm(17)]),
    "rounded": filtered(
        "weight-rounded", "float16", lambda w, m: torch.complex(*(x.half().float() for x in (w.real, w.imag)))
    ),
    "zeroed": filtered("weight-zeroed", "50 of its 170", lambda w, m: w * (torch.arange(17) < 12)),
    "ones": Fault(
        "weight-not-loaded", "all ones", spectral(lambda m, z: m.filter[:, :10] @ z), edit=lambda m: m.filter.fill_(1)
    ),
    "fresh": filtered("weight-not-loaded", "fresh", lambda w, m: torch.randn_like(w)),
    "norm": Fault("setting", "divided by √n", spectral(), spectral(transform=lambda x: fft.rfft(x, norm="ortho"))),
    "norm-back": Fault("setting", "is not scaled", spectral(), spectral(back=lambda z: fft.irfft(z, norm="forward"))),
    "axis": Fault(
        "axis", "dim=[1]", magnitudes(lambda x: fft.fft(x + 0j)), magnitudes(lambda x: fft.fft(x + 0j, dim=1))
    ),
    "scale": changed("scale", "0.25", lambda m, z: z * 0.5 * m.filter, lambda m, z: z * 0.25 * m.filter),
    "epsilon": changed("constant", "offset 0.5", lambda m, z: z / (z.abs() + 0.01), lambda m, z: z / (z.abs() + 0.5)),
    "no-filter": changed("missing-step", "mul", lambda m, z: z.tanh() * m.filter, lambda m, z: z.tanh()),
    "no-conjugate": changed(
        "missing-step", "conj", lambda m, z: z * z.roll(1, 1).conj(), lambda m, z: z * z.roll(1, 1)
    ),
    "parts": changed(
        "operand-order",
        "operands 1 and 2",
        lambda m, z: torch.complex(z.real.tanh(), z.imag.sin()),
        lambda m, z: torch.complex(z.imag.sin(), z.real.tanh()),
    ),
    "activation": changed("activation", "SiLU", lambda m, z: z * F.gelu(z.real), lambda m, z: z * F.silu(z.real)),
    "backwards": turned("rotary-direction", "other way", turning(turns()), turning(turns().conj().resolve_conj())),
    "cosines": turned("operand-order", "cosines and sines", turning(turns()), turning(1j * turns().conj())),
    "base": turned("rotary-base", "base 500 where the golden's is 100", turning(turns()), turning(turns(500))),
    "ported-to-halves": turned("rotary-pairing", "pairs the two halves", turning(turns()), rotary()),
    "ported-backwards": turned("rotary-direction", "other way", turning(turns()), rotary(True, -1)),
    "ported-from-halves": turned("rotary-pairing", "pairs neighbouring", rotary(), turning(turns())),
}


def models(fault):
    *pair, inputs = fault._replace(edit=None).models()
    for model in pair:
        torch.manual_seed(1)
        model[1].filter = nn.Parameter(torch.randn(10, 17, dtype=torch.complex64), requires_grad=False)
    if fault.edit:
        fault.edit(pair[1][1])
    return *pair, inputs


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_named_and_proven(name):
    fault = FAULTS[name]
    report = layerglass.diff(*models(fault))
    assert [culprit.cause and culprit.cause.kind for culprit in report.culprits] == [fault.kind], str(report)
    assert fault.words in report.culprits[0].explanation
    assert report.proof.complete, str(report)


def test_a_complex_rotary_embedding_that_was_exported_with_the_wrong_pairs(tmp_path):
    golden, suspect, inputs = models(FAULTS["ported-to-halves"])
    (culprit,) = layerglass.diff(golden, zoo.export(suspect, inputs, tmp_path / "suspect.onnx"), inputs).culprits
    assert culprit.cause.kind == "rotary-pairing"


def test_an_unknown_cause_stays_unknown_and_its_pattern_has_the_tensors_own_shape():
    fault = changed(
        None,
        "",
        lambda m, z: z.tanh(),
        lambda m, z: (z * (1 + (torch.arange(17) == 3))).tanh() * (1 + (torch.arange(17) == 3)),
    )
    (culprit,) = layerglass.diff(*models(fault)).culprits
    assert culprit.cause is None
    assert culprit.pattern == "The error is confined to 1 of 17 channels or positions (3), along axis 2 of [2, 10, 17]."


def test_no_guess_hands_a_transform_axes_that_would_kill_the_process():
    def wrong(m, x):
        return fft.irfft(fft.rfft(x[None, None]).sin())[0, 0]

    report = layerglass.diff(*models(Fault(None, "", spectral(lambda m, z: z.tanh()), wrong)))
    assert (report.verdict, [culprit.cause for culprit in report.culprits]) == ("diverged", [None])
