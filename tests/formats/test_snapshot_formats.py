"""Snapshot directories of each format open and resume. Samples are never regenerated."""

import shutil
from pathlib import Path

from torch import nn

from lrkit.checkpoints import open_checkpoint
from lrkit.snapshots import Snapshots

SAMPLE_ROOT = Path(__file__).parent


def create_model(layer_count):
    return nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(layer_count)))


def read_weights(snapshots, step, layer_count):
    model = snapshots.load(create_model(layer_count), step)
    return [weight.item() for weight in model.parameters()]


def test_format_2_has_resumed_run_with_frozen_tied_and_final_weights():
    """The first run saved steps 2, 4 and 6. The second resumed at 2, and stopped at 5."""
    snapshots = Snapshots(SAMPLE_ROOT / "2/snapshots")
    assert (snapshots.steps, snapshots.final_step) == ([2, 4], 5)
    weights = [read_weights(snapshots, step, 3) for step in (2, 4, 5)]
    assert weights == [[-1, 2, 2], [-1, 14, 14], [-1, 15, 15]]
    with open_checkpoint(snapshots.folder / "set-aside/step-000000004.1.safetensors") as reader:
        assert [reader.read_tensor(f"{index}.weight").item() for index in range(3)] == [-1, 4, 4]


def test_format_1_directory_resumes(tmp_path):
    directory = shutil.copytree(SAMPLE_ROOT / "1/snapshots", tmp_path / "snapshots")
    model = create_model(2)
    for weight in model.parameters():
        nn.init.constant_(weight, 7)
    snapshots = Snapshots(directory, "sgdr(1, period=2, cycles=3)")
    for step in (5, 6):
        snapshots.update(model, step)
    reopened = Snapshots(directory)
    assert [read_weights(reopened, step, 2) for step in reopened.steps] == [[2, 2], [4, 4], [7, 7]]
