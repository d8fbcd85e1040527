import copy

import pytest
import torch
from torch import nn

import lrkit
from lrkit.snapshots import Snapshots


def randomize_parameter(parameter, step):
    nn.init.normal_(parameter)


@pytest.fixture
def save_members(tmp_path):
    """A function that saves snapshots with different weights, and also returns model copies."""

    def save_snapshots(model, snapshot_count=3, set_parameter=randomize_parameter):
        torch.manual_seed(0)
        snapshots = Snapshots(tmp_path, lrkit.sgdr(1, period=1))
        members = []
        for step in range(1, snapshot_count + 1):
            for parameter in model.parameters():
                set_parameter(parameter, step)
            snapshots.update(model, step)
            members.append(copy.deepcopy(model).eval())
        return snapshots, members

    return save_snapshots
