"""OpenVINO IR files, run with the CPU's default precision."""

from torch import nn

from faults.reported.case import Case
from faults.reported.parts import hf, tokens
from faults.runtimes.builds import Logits, changed, effect, run_openvino, to_openvino
from faults.runtimes.mobile import mobile, padding


def _case(folder, golden, inputs, mistake, where, truth, finish=lambda converted: converted):
    suspect = to_openvino(changed(golden, mistake), inputs, folder / "suspect.xml", finish)
    control = to_openvino(golden, inputs, folder / "control.xml", finish)
    return Case(golden, suspect, control, inputs, where, truth, effect=effect(golden, inputs, run_openvino))


def openvino_gelu_for_silu(folder):
    """One layer of a converted Llama has another activation."""

    def mistake(model):
        model.net.model.layers[1].mlp.act_fn = nn.GELU()

    return _case(folder, Logits(hf("Llama")), tokens(), mistake, ("layers.1.mlp.act_fn",), "GELU for SiLU")


def openvino_int4_weight_scaled(folder):
    """Under 4-bit weight compression, one matrix is 10% too large."""
    import nncf

    def mistake(model):
        model.net.model.layers[0].self_attn.o_proj.weight.data *= 1.1

    def compress(model):
        return nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=32)

    return _case(
        folder, Logits(hf("Llama")), tokens(), mistake, ("layers.0.self_attn.o_proj",), "weight times 1.1", compress
    )


def openvino_int8_padding(folder):
    """A statically quantized network pads one strided convolution on one side."""
    import nncf

    golden, inputs = mobile()

    def quantize(model):
        return nncf.quantize(model, nncf.Dataset([inputs["image"].numpy()]), subset_size=1)

    return _case(folder, golden, inputs, padding, ("blocks.1.depthwise",), "padding only after", quantize)
