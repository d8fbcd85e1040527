"""Reading checkpoints without a model."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from lrkit import InputError
from lrkit.checkpoints import TensorInfo, open_checkpoint
from lrkit.snapshots import Snapshots

DTYPE_NAMES = [
    "bool",
    "uint8",
    "int16",
    "int64",
    "float8_e4m3fn",
    "float8_e5m2",
    "bfloat16",
    "float16",
    "float32",
    "float64",
    "complex64",
]


@pytest.fixture
def checkpoint_path(tmp_path):
    """A safetensors file without metadata."""
    path = tmp_path / "model.safetensors"
    save_file({"weight": torch.arange(6.0).view(2, 3), "step": torch.tensor(7)}, path)
    return path


def test_reader_lists_shapes_and_dtypes(checkpoint_path):
    with open_checkpoint(checkpoint_path) as reader:
        assert reader.list_tensors() == {
            "weight": TensorInfo((2, 3), "float32"),
            "step": TensorInfo((), "int64"),
        }


def test_reader_does_not_require_metadata(checkpoint_path):
    with open_checkpoint(checkpoint_path) as reader:
        assert reader.get_metadata() == {}


def test_reader_returns_metadata_of_other_programs(tmp_path):
    save_file({"bias": torch.zeros(1)}, tmp_path / "model.safetensors", {"format": "pt"})
    with open_checkpoint(tmp_path / "model.safetensors") as reader:
        assert reader.get_metadata() == {"format": "pt"}


def test_reader_returns_numpy_arrays_by_default(checkpoint_path):
    with open_checkpoint(checkpoint_path) as reader:
        weight = reader.read_tensor("weight")
    assert isinstance(weight, np.ndarray)
    assert weight.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("dtype_name", DTYPE_NAMES)
def test_listed_dtype_matches_tensor_that_is_read(tmp_path, dtype_name):
    expected = torch.tensor([0.0, 1.0]).to(getattr(torch, dtype_name))
    save_file({"weight": expected}, tmp_path / "model.safetensors")
    with open_checkpoint(tmp_path / "model.safetensors", "torch") as reader:
        assert reader.list_tensors()["weight"].dtype == dtype_name
        actual = reader.read_tensor("weight")
    assert_close(actual, expected, rtol=0, atol=0)


def test_snapshot_lists_tied_tensor_under_every_name(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    snapshot_path = Snapshots(tmp_path, "cosine(1, total=1)").update(model, 1)
    with open_checkpoint(snapshot_path, "torch") as reader:
        state = {name: reader.read_tensor(name) for name in reader.list_tensors()}
    assert_close(state, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("tied_names", ['{"head": "absent"}', '["weight"]', "{", '{"head": []}'])
def test_snapshot_with_invalid_tied_names_is_rejected(tmp_path, tied_names):
    path = tmp_path / "model.safetensors"
    save_file({"weight": torch.zeros(1)}, path, {"lrkit_format": "1", "tied": tied_names})
    with pytest.raises(InputError, match=r"model\.safetensors is corrupt.*'tied'"):
        open_checkpoint(path)


def test_unknown_tensor_error_names_tensor_and_file(checkpoint_path):
    with (
        open_checkpoint(checkpoint_path) as reader,
        pytest.raises(InputError, match=r"'bias' of .*model\.safetensors"),
    ):
        reader.read_tensor("bias")


def test_truncated_checkpoint_is_rejected(checkpoint_path):
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
        open_checkpoint(checkpoint_path)


def test_missing_checkpoint_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"model\.safetensors does not exist"):
        open_checkpoint(tmp_path / "model.safetensors")


def test_unsupported_format_error_lists_supported_formats(tmp_path):
    (tmp_path / "model.onnx").touch()
    with pytest.raises(InputError, match=r"model\.onnx .*safetensors"):
        open_checkpoint(tmp_path / "model.onnx")


def test_reading_numpy_arrays_does_not_import_torch(checkpoint_path):
    program = (
        "import sys; from lrkit.checkpoints import open_checkpoint;"
        "print(open_checkpoint(sys.argv[1]).read_tensor('step'), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, checkpoint_path], text=True)
    assert output.split() == ["7", "False"]
