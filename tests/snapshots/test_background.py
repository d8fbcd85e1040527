"""A large snapshot is written while training continues."""

import copy
import subprocess
import sys
import threading

import pytest
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from lrkit.snapshots import Snapshots, writer

SCHEDULE = "sgdr(1, period=2, cycles=3)"
TIMEOUT_SECONDS = 30

#: Saves one snapshot in the background without a framework, and ends in the way of `argv[2]`.
SCRIPT = """
import os, sys, time
import numpy as np
from lrkit.checkpoints.host_tensor import HostTensor
from lrkit.snapshots import files, store, writer

class ArrayStore(store.SnapshotStore):
    def _collect_weights(self, model):
        return writer.ModelWeights([HostTensor.from_array("weight", model)])

def write_slowly(*arguments, write_file=files.write_snapshot_file):
    time.sleep(0.1)
    write_file(*arguments)
    if sys.argv[2] == "kill":
        os._exit(0)

files.write_snapshot_file = write_slowly
writer.MIN_BACKGROUND_BYTES = 0
ArrayStore(sys.argv[1], every=2).update(np.full((1, 1), 7, np.float32), 2)
"""


@pytest.fixture
def write_permit(monkeypatch):
    """Treat every snapshot as large, and block background writes until the event is set."""
    permit = threading.Event()
    write_snapshot = writer.write_snapshot

    def write_when_permitted(*arguments, **options):
        if threading.current_thread() is not threading.main_thread():
            assert permit.wait(TIMEOUT_SECONDS)
        write_snapshot(*arguments, **options)

    monkeypatch.setattr(writer, "MIN_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(writer, "write_snapshot", write_when_permitted)
    yield permit
    permit.set()


def run_steps(snapshots, model, steps):
    for step in steps:
        nn.init.constant_(model.weight, step)
        path = snapshots.update(model, step)
    return path


@pytest.fixture
def model():
    return nn.Linear(1, 1, bias=False)


def test_training_continues_during_write_of_a_copy(tmp_path, model, write_permit):
    snapshots = Snapshots(tmp_path, SCHEDULE)
    run_steps(snapshots, model, [1, 2, 3])
    assert not list(tmp_path.iterdir())
    write_permit.set()
    assert snapshots.load(model, 2).weight.item() == 2


@pytest.mark.parametrize(
    "is_stored",
    [
        lambda path, directory: path.exists(),
        lambda path, directory: load_file(path)["weight"].item() == 2,
        lambda path, directory: Snapshots(directory).steps == [2],
    ],
    ids=["exists", "load-file", "reopen"],
)
def test_readers_wait_for_write(tmp_path, model, write_permit, is_stored):
    path = run_steps(Snapshots(tmp_path, SCHEDULE), model, [1, 2])
    threading.Timer(0.05, write_permit.set).start()
    assert is_stored(path, tmp_path)


def test_reused_buffer_keeps_tensors_of_any_size_apart(tmp_path, write_permit):
    write_permit.set()
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7).half(), nn.BatchNorm1d(7))
    model[0].requires_grad_(False)
    snapshots = Snapshots(tmp_path, every=1)
    states = {}
    for step in (1, 2, 3):
        nn.init.normal_(model[1].weight)
        states[step] = copy.deepcopy(model.state_dict())
        snapshots.update(model, step)
    for step, state in states.items():
        assert_close(snapshots.load(model, step).state_dict(), state, rtol=0, atol=0)


def test_all_files_exist_when_run_ends(tmp_path, model, write_permit):
    threading.Timer(0.05, write_permit.set).start()
    run_steps(Snapshots(tmp_path, SCHEDULE), model, range(1, 7))
    assert len(list(tmp_path.glob("step-*"))) == 3


def test_failed_write_raises_in_next_update(tmp_path, model, write_permit):
    directory = tmp_path / "snapshots"
    snapshots = Snapshots(directory, SCHEDULE)
    run_steps(snapshots, model, [1, 2])
    directory.rmdir()
    directory.touch()
    write_permit.set()
    for thread in threading.enumerate():
        if thread.name == "lrkit-write":
            thread.join()
    with pytest.raises(OSError, match="snapshots"):
        run_steps(snapshots, model, [3])


def run_script(directory, ending):
    subprocess.run([sys.executable, "-c", SCRIPT, directory, ending], check=True)


def test_process_exit_waits_for_write(tmp_path, model):
    run_script(tmp_path, "exit")
    assert Snapshots(tmp_path).load(model, 2).weight.item() == 7


def test_killed_write_leaves_no_snapshot_and_is_cleaned_up(tmp_path, model):
    run_script(tmp_path, "kill")
    assert Snapshots(tmp_path).steps == []
    path = run_steps(Snapshots(tmp_path, SCHEDULE), model, [1, 2])
    assert list(tmp_path.iterdir()) == [path]
