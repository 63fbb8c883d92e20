import dataclasses
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import layerglass
from layerglass import LayerglassError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
        self.first, self.second, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(1, 1)
        self.second.weight = self.first.weight

    def forward(self, x):
        return tuple(self.second(self.first(self.body(x))).max(1))


PARAMETERS = sum(parameter.numel() for parameter in Net().parameters())
COST = 8 * 9 + 2 * 64


@pytest.fixture(scope="module")
def program():
    return torch.export.export(Net().eval(), (torch.ones(2, 1, 4, 4),), dynamic_shapes=[{0: torch.export.Dim("b")}])


def test_a_module_with_inputs_gives_its_operators_and_all_its_parameters():
    facts = layerglass.summary((Net().eval(), torch.ones(1, 1, 4, 4)))
    assert (facts.format, facts.parameters, facts.multiply_adds) == ("pytorch", PARAMETERS, COST)
    assert facts.ops["convolution"] == 1


def test_a_module_that_does_not_run_on_guessed_inputs_shows_its_layers():
    facts = layerglass.summary(Net())
    assert facts.ops == {"Linear": 3, "BatchNorm2d": 1, "Conv2d": 1, "Flatten": 1}
    assert (facts.parameters, facts.multiply_adds) == (PARAMETERS, None)
    assert "give (module, inputs)" in facts.metadata["shown"]


def test_inputs_that_do_not_fit_are_an_error():
    with pytest.raises(LayerglassError, match="does not run on these inputs"):
        layerglass.summary((Net(), torch.ones(3)))


def test_a_module_can_be_named_by_its_file(saved):
    path = saved("net.py", "import torch\ndef build():\n    return torch.nn.Linear(3, 2), torch.ones(5, 3)\n")
    facts = layerglass.summary(f"{path}:build")
    assert (facts.parameters, facts.multiply_adds) == (8, 30)


def test_an_exported_program_keeps_scopes_sources_and_tied_weights(program):
    facts, conv = layerglass.summary(program), layerglass.open_graph(program).nodes[0]
    assert (conv.op, conv.domain, conv.scope) == ("conv2d", "aten", ("body", "0"))
    assert conv.source.startswith(__file__)
    dropped = 0 if "unused.weight" in program.graph_signature.parameters else 2  # As older releases do.
    assert (facts.parameters, facts.multiply_adds) == (PARAMETERS - dropped, COST)
    assert [output["dtype"] for output in facts.outputs] == ["float32", "int64"]


def test_a_saved_program_reads_the_same_without_pytorch(program, tmp_path):
    torch.export.save(program, path := tmp_path / "net.pt2")
    assert dataclasses.replace(layerglass.summary(path), metadata={}) == layerglass.summary(program)
    script = "import sys, layerglass; layerglass.summary(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "False\n"


@pytest.mark.parametrize(("member", "cause"), [("data.pkl", "holds no graph"), ("m/models/model.json", "the schema")])
def test_another_archive_is_refused(tmp_path, member, cause):
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        archive.writestr(member, "{}")
    with pytest.raises(LayerglassError, match=cause):
        layerglass.summary(tmp_path / "net.pt2")
