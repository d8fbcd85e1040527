"""Saving and loading the weights of wrapped and compiled PyTorch models."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lrkit import InputError
from lrkit.snapshots import Snapshots

ONE_STEP_SCHEDULE = "cosine(1, total=1)"


def test_loaded_copy_does_not_call_compiled_forward_of_original(save_members):
    model = nn.Linear(2, 3)
    snapshots, members = save_members(model)
    model.forward = torch.compile(model.forward, backend="eager")
    inputs = torch.rand(1, 2)
    assert_close(snapshots.load(model, 1)(inputs), members[0](inputs))


@pytest.mark.parametrize(
    "wrap_model",
    [
        lambda model: nn.DataParallel(torch.compile(model)),
        lambda model: nn.Sequential(torch.compile(model[0])),
    ],
    ids=["wrapped-model", "compiled-submodule"],
)
def test_snapshot_loads_with_and_without_wrappers(tmp_path, wrap_model):
    model = nn.Sequential(nn.Linear(2, 2))
    wrapped_model = wrap_model(model)
    snapshots = Snapshots(tmp_path, ONE_STEP_SCHEDULE)
    snapshots.update(wrapped_model, 1)
    inputs = torch.rand(1, 2)
    assert_close(snapshots.incumbent(nn.Sequential(nn.Linear(2, 2)))(inputs), model(inputs))
    assert_close(list(snapshots.incumbent(wrapped_model).parameters()), list(model.parameters()))


def test_meta_tensor_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"weight is on the meta device.*`model`"):
        Snapshots(tmp_path, ONE_STEP_SCHEDULE).update(nn.Linear(2, 2, device="meta"), 1)
    assert not list(tmp_path.iterdir())
