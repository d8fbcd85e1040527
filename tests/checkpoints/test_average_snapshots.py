"""Averaging lrkit's snapshots on disk."""

from pathlib import Path

import numpy as np
import pytest
from checkpoint_fixtures import assert_is_mean, create_model, randomize_weights

import lrkit
from lrkit import InputError
from lrkit.checkpoints import average_checkpoints, open_checkpoint
from lrkit.snapshots import Snapshots

RELEASED_RUN = Path(__file__).parents[1] / "formats/1/run"


def save_snapshots(directory, model, step_count, schedule="constant(0.5, total=9)"):
    snapshots = Snapshots(directory, schedule, every=1)
    states = []
    for step in range(1, step_count + 1):
        states.append(randomize_weights(model, step + step_count))
        snapshots.update(model, step)
    return states


def read_state(path):
    with open_checkpoint(path, "torch") as reader:
        return {name: reader.read_tensor(name).clone() for name in reader.list_tensor_names()}


def test_output_directory_opens_as_snapshots_with_tied_and_frozen_weights(tmp_path):
    model = create_model()
    model[3].requires_grad_(False)
    states = save_snapshots(tmp_path / "run", model, 3)
    result = average_checkpoints(tmp_path / "run", tmp_path / "average", weights="cosine")
    assert lrkit.parse(result.schedule)([1, 2, 3]) == pytest.approx([0.5, 0.25, 0])
    actual = Snapshots(tmp_path / "average").load(create_model(), 3).state_dict()
    assert_is_mean(actual, states, [member.weight for member in result.members])


def test_snapshots_of_replaced_run_are_not_members(tmp_path):
    save_snapshots(tmp_path / "run", create_model(), 4)
    states = save_snapshots(tmp_path / "run", create_model(), 2)
    output = average_checkpoints(tmp_path / "run", tmp_path / "average.safetensors").output
    assert_is_mean(read_state(output), states)
    with pytest.raises(InputError, match="different runs"):
        average_checkpoints((tmp_path / "run").glob("step-*"), tmp_path / "mixed")


def test_directories_of_different_runs_are_rejected(tmp_path):
    for name in "ab":
        save_snapshots(tmp_path / name, create_model(), 2)
    with pytest.raises(InputError, match="different runs"):
        average_checkpoints([tmp_path / "a", tmp_path / "b"], tmp_path / "average")


def test_changed_bit_is_detected(tmp_path):
    save_snapshots(tmp_path / "run", create_model(), 2)
    path = tmp_path / "run/step-000000001.safetensors"
    data = path.read_bytes()
    path.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    with pytest.raises(InputError, match=r"001\.safetensors is corrupt: the tensor '"):
        average_checkpoints(tmp_path / "run", tmp_path / "average")


@pytest.mark.filterwarnings("ignore:The BatchNorm statistics")
def test_released_run_directory_is_averaged(tmp_path):
    result = average_checkpoints(RELEASED_RUN, tmp_path / "average.safetensors")
    assert [member.step for member in result.members] == [10, 20]
    assert_is_mean(read_state(result.output), [read_state(path) for path, _, _ in result.members])


def test_rates_come_from_log_if_snapshots_have_no_schedule(tmp_path):
    save_snapshots(tmp_path / "snapshots", create_model(), 3, schedule=None)
    (tmp_path / "log.csv").write_text("step,lr,loss\n0,1,9\n1,0.5,9\n2,0.25,9\n")
    result = average_checkpoints(tmp_path, tmp_path / "average")
    assert [interval.lr for interval in result.intervals] == [0.5, 0.25]


def test_jax_snapshots_are_averaged_in_bfloat16(tmp_path):
    jax_numpy = pytest.importorskip("jax.numpy")
    from lrkit.snapshots.jax import TreeSnapshots

    snapshots = TreeSnapshots(tmp_path / "run", "sgdr(1, period=1)")
    for step in (1, 2):
        parameters = {"dense": {"kernel": jax_numpy.full((2, 2), step, jax_numpy.bfloat16)}}
        snapshots.update(parameters, step)
    average_checkpoints(tmp_path / "run", tmp_path / "average")
    actual = TreeSnapshots(tmp_path / "average").load(parameters, 2)["dense"]["kernel"]
    assert actual.dtype == jax_numpy.bfloat16
    assert np.all(actual == 1.5)
