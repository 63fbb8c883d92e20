import json
import pickle

import numpy as np
import pytest
import torch
import zoo
from safetensors.torch import save_file

import layerglass
from layerglass.runtimes.inputs.files import read_inputs
from layerglass.runtimes.inputs.fitting import fit_inputs
from layerglass.runtimes.onnx.model import OnnxModel

IDS = np.array([[3, 1, 4], [1, 5, 9]])
WRITERS = {
    "in.npz": lambda path: np.savez(path, ids=IDS),
    "ids.npy": lambda path: np.save(path, IDS),
    "in.safetensors": lambda path: save_file({"ids": torch.tensor(IDS)}, path),
    "in.pt": lambda path: torch.save({"ids": torch.tensor(IDS)}, path),
    "IN.JSON": lambda path: path.write_text(json.dumps({"ids": IDS.tolist()})),
    "marked.json": lambda path: path.write_bytes(b'\xef\xbb\xbf{"ids":\r\n[[3, 1, 4],\r\n[1, 5, 9]]}\r\n'),
    "wide.json": lambda path: path.write_text(json.dumps({"ids": IDS.tolist()}), encoding="utf-16"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file(name, tmp_path):
    WRITERS[name](tmp_path / name)
    np.testing.assert_equal(read_inputs([str(tmp_path / name)]), {"ids": IDS})
    np.testing.assert_equal(read_inputs([f"tokens={tmp_path / name}"]), {"tokens": IDS})


def test_bfloat16_tensors(tmp_path):
    save_file({"x": torch.tensor([1.5, -2], dtype=torch.bfloat16)}, tmp_path / "in.safetensors")
    assert read_inputs([str(tmp_path / "in.safetensors")])["x"].astype(float).tolist() == [1.5, -2]


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("in.pt", lambda thing, path: torch.save({"x": thing}, path)),
        ("in.npy", lambda thing, path: np.save(path, np.array([thing]))),
        ("in.npz", lambda thing, path: path.write_bytes(pickle.dumps(thing))),
    ],
)
def test_pickled_code_never_runs(name, save, tmp_path):
    save(RunsCode(tmp_path / "ran"), tmp_path / name)
    with pytest.raises(layerglass.LayerglassError, match=name):
        read_inputs([str(tmp_path / name)])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "said"),
    [('{"x": [[1, 2], [3]]}', "differ in length"), ('{"x": [1,', "not valid JSON"), ("{}", "holds no tensor")],
)
def test_bad_json(text, said, tmp_path):
    (tmp_path / "in.json").write_text(text)
    with pytest.raises(layerglass.LayerglassError, match=said):
        read_inputs([str(tmp_path / "in.json")])


def fitted(folder, declared, inputs, body="y = Constant <value_float = 1.0> ()", **weights):
    model = OnnxModel(zoo.write_onnx(folder / "m.onnx", f"g ({declared}) => (float y) {{ {body} }}", **weights))
    (feeds,), notes = fit_inputs([model], inputs)
    return feeds.arguments, " ".join(notes)


def test_inputs_that_only_an_export_takes_are_derived_and_reported(tmp_path):
    declared = "int32[b, s] input_ids, int64[b, s] position_ids, int64[b, t] attention_mask, float[b, 2, p, 4] past_key"
    arguments, notes = fitted(tmp_path, declared, {"input_ids": IDS, "unused": IDS})
    assert arguments["input_ids"].dtype == np.int32
    assert arguments["position_ids"].tolist() == [[0, 1, 2]] * 2
    assert arguments["attention_mask"].tolist() == [[1, 1, 1]] * 2
    assert arguments["past_key"].shape == (2, 2, 0, 4)
    assert all(said in notes for said in ("Derived position_ids", "empty cache", "does not take unused"))


def test_seeded_indices_stay_inside_their_table(tmp_path):
    arguments, notes = fitted(tmp_path, "int64[batch, n] x", None, "y = Gather(table, x)", table=zoo.normal(3, 4))
    assert set(arguments["x"].ravel()) == {0, 1, 2}
    assert "random ones" in notes


def test_channels_move_to_where_the_model_wants_them(tmp_path):
    image = zoo.normal(1, 3, 5, 6)
    arguments, _ = fitted(tmp_path, "float16[1, 5, 6, 3] pixels", {"image": image})
    np.testing.assert_array_equal(arguments["pixels"], image.transpose(0, 2, 3, 1).astype(np.float16))


@pytest.mark.parametrize(
    ("inputs", "said"), [({"a": [0.5], "b": [1]}, "cannot hold those values"), ({"a": [1]}, "needs the input 'b'")]
)
def test_inputs_that_do_not_fit(inputs, said, tmp_path):
    with pytest.raises(layerglass.LayerglassError, match=said):
        fitted(tmp_path, "int64[1] a, int64[1] b", inputs)
