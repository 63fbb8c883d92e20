"""The verdict rests on what a model really gives, and on the model as it is really loaded."""

import copy
import itertools

import pytest
import torch
import transformers
import zoo
from older_releases import SHOWS_INSIDE
from torch import nn

import layerglass
from layerglass.runtimes.model import Placement
from layerglass.runtimes.registry import open_model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def relu_for_gelu(module, example):
    for node in module.graph.nodes:
        if "gelu" in str(node.target):
            node.target, node.kwargs = torch.relu, {}
    module.recompile()
    return module.forward


def doubled_gradient(module, example):
    return lambda *inputs: [2 * output - output.detach() for output in module(*inputs)]


def in_float32(module, example):
    return lambda *inputs: [output.bfloat16() for output in module(*(x.float() for x in inputs))]


def whole(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def one_block(model, backend):
    model.blocks[1] = torch.compile(model.blocks[1], backend=backend)
    return model


def its_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


WAYS = [whole, in_place, one_block, its_forward]


@pytest.mark.parametrize("way", WAYS)
def test_wrong_compiled_code_is_a_fault_of_its_real_size(way):
    golden, inputs = zoo.build("vit")
    suspect = way(copy.deepcopy(golden), relu_for_gelu)
    report = layerglass.diff(golden, suspect, inputs)
    blocks = ["blocks.1._orig_mod"] if way is one_block else ["blocks.0", "blocks.1", "blocks.2"]
    whole_part = "blocks.1" if way is one_block else ""
    assert zoo.modules(report) == ([f"{block}.mlp.1" for block in blocks] if SHOWS_INSIDE else [whole_part])
    assert report.culprits[0].stage == "optimized"
    with torch.no_grad():
        right, wrong = golden(**inputs), suspect(**inputs)
    assert report.output_error == pytest.approx(float((right - wrong).norm() / right.norm()), rel=1e-3)


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_with_other_weights_is_still_compiled_and_runs_them(way):
    golden, inputs = zoo.build("vit")
    other = zoo.build("vit", seed=1)[0]
    names = way(copy.deepcopy(golden), "eager").state_dict()
    weights = dict(zip(names, golden.state_dict().values(), strict=True))
    assert layerglass.diff(golden, way(copy.deepcopy(other), "eager"), inputs, weights=weights).verdict == "match"
    report = layerglass.diff(golden, way(other, relu_for_gelu), inputs, weights=weights)
    assert {culprit.stage for culprit in report.culprits} == {"optimized"}


def test_a_compiled_function_inside_the_model_is_run_too():
    golden, inputs = zoo.build("mlp")
    suspect = copy.deepcopy(golden)
    suspect[2] = zoo.Apply(torch.compile(lambda x: nn.functional.gelu(x), backend=relu_for_gelu))
    assert layerglass.diff(golden, suspect, inputs).verdict == "diverged"


def test_compiled_gradients_are_compared():
    golden, inputs = zoo.build("vit")
    suspect = whole(copy.deepcopy(golden), doubled_gradient)
    assert layerglass.diff(golden, suspect, inputs).verdict == "match"
    report = layerglass.diff(golden, suspect, inputs, backward=True)
    assert report.verdict == "diverged"
    assert "gradient" in report.culprits[0].explanation
    assert layerglass.diff(golden, whole(golden, "aot_eager"), inputs, backward=True).verdict == "match"


def test_compiled_code_that_is_more_exact_is_no_fault():
    golden, inputs = zoo.build("vit")
    golden = golden.bfloat16()
    report = layerglass.diff(golden, whole(golden, in_float32), inputs)
    assert (report.verdict, report.output_error > 1e-3) == ("noise", True)
    assert layerglass.diff(golden, whole(golden, relu_for_gelu), inputs).verdict == "diverged"


def test_a_wrongly_compiled_golden_is_no_reference():
    model, inputs = zoo.build("vit")
    report = layerglass.diff(whole(model, relu_for_gelu), model, inputs)
    assert (report.verdict, "golden's compiled" in report.headline) == ("inconclusive", True)


def test_compiled_code_that_does_not_build_never_passes():
    def failing(module, example):
        raise RuntimeError("no kernel")

    model, inputs = zoo.build("vit")
    report = layerglass.diff(model, whole(model, failing), inputs)
    assert (report.verdict, "no kernel" in report.headline) == ("inconclusive", True)


def test_a_sweep_runs_the_compiled_code():
    def wrong_for_long_batches(module, example):
        run = module.forward
        return lambda *inputs: [y * (2 if y.ndim and len(y) > 16 else 1) for y in run(*inputs)]

    model, inputs = zoo.build("mlp")
    suspect = whole(model, wrong_for_long_batches)
    assert layerglass.diff(model, suspect, inputs).verdict == "match"
    assert layerglass.diff(model, suspect, inputs, sweep=True).verdict == "diverged"


def test_a_model_that_changes_from_run_to_run_does_not_match():
    calls = itertools.count(1)
    golden, inputs = zoo.build("mlp")
    report = layerglass.diff(golden, nn.Sequential(golden, zoo.Apply(lambda x: x * next(calls))), inputs)
    assert (report.verdict, "from run to run" in report.headline) == ("inconclusive", True)


def test_the_untraced_run_leaves_the_model_unchanged():
    model, inputs = zoo.build("cnn")
    before = copy.deepcopy(model.train().state_dict())
    assert layerglass.diff(model, whole(model, "eager"), inputs).verdict == "match"
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


def t5():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=2, num_heads=4)
    return transformers.T5ForConditionalGeneration(config).eval()


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval()


class Decoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, memory):
        return self.model(decoder_input_ids=input_ids, encoder_outputs=(memory,), use_cache=False).logits


def test_a_decoder_is_not_judged_against_a_golden_that_ignores_its_input():
    model, inputs = t5(), {"input_ids": torch.tensor([[0, 4, 9, 2]]), "memory": torch.randn(1, 7, 16)}
    report = layerglass.diff(model, Decoder(model), inputs)
    assert (report.verdict, report.culprits, report.proof) == ("inconclusive", [], None)
    assert "ignores the suspect's input memory" in report.headline
    assert layerglass.diff(Decoder(model), Decoder(model), inputs).verdict == "match"


def test_a_mask_of_ones_that_only_the_suspect_takes_hides_no_fault():
    class Masked(nn.Sequential):
        def forward(self, input, attention_mask):
            return super().forward(input) * attention_mask

    golden, inputs = zoo.build("mlp")
    suspect = Masked(*copy.deepcopy(golden))
    zoo.change(suspect, "3.weight", torch.t)
    assert zoo.modules(layerglass.diff(golden, suspect, {**inputs, "attention_mask": torch.ones(12, 64)})) == ["3"]


@pytest.mark.parametrize(("make", "dtype"), [(llama, "bfloat16"), (t5, "float16"), (t5, "bfloat16")])
def test_a_cast_gives_the_dtypes_of_a_real_load(tmp_path, make, dtype):
    def dtypes(model):
        return {name: x.dtype for name, x in (*model.named_parameters(), *model.named_buffers())}

    model = make()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=getattr(torch, dtype))
    for given in (model, nn.Sequential(model)):
        cast = open_model(given, Placement(dtype=dtype), "suspect").module
        assert dtypes(cast if given is model else cast[0]) == dtypes(loaded)
    assert set(dtypes(model).values()) == {torch.float32}
