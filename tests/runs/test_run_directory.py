"""Records, the step log and the lock of a run directory."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lrkit.errors import InputError
from lrkit.runs import LogRow, RunDirectory, RunRecord, StepLog, lock_run_directory, write_record

SAMPLE_RUN = Path(__file__).parents[1] / "formats/1/run"


@pytest.fixture
def run_directory(tmp_path):
    return RunDirectory(shutil.copytree(SAMPLE_RUN, tmp_path / "run"))


def update_record(run_directory, **changes):
    record = json.loads(run_directory.record_path.read_text())
    write_record(run_directory.record_path, {**record, **changes})


def lock_directory(run_directory):
    return lock_run_directory(run_directory.path, "run.json", RunRecord)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def test_read_record_returns_stored_json_with_unknown_keys(run_directory):
    update_record(run_directory, comment="kept")
    assert run_directory.read_record() == json.loads(run_directory.record_path.read_text())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"results": {}}, "corrupt at 'results.schedule'"),
        ({"results": None}, "has no results"),
        ({"status": "paused"}, "corrupt at 'status'"),
        ({"settings": []}, "corrupt at 'settings'"),
        ({"data": {"steps_per_epoch": 1, "notes": []}}, "'data.kind' is missing"),
        ({"format": 3}, "Upgrade lrkit"),
    ],
)
@pytest.mark.parametrize("method_name", ["read_record", "read_state"])
def test_invalid_record_raises_input_error(run_directory, method_name, changes, message):
    update_record(run_directory, **changes)
    with pytest.raises(InputError, match=message):
        getattr(run_directory, method_name)()


def test_read_state_ignores_record_of_another_program(run_directory):
    run_directory.record_path.write_text('{"name": "baseline"}')
    assert run_directory.read_state() is None


def test_unfinished_run_is_running_only_while_locked(run_directory):
    update_record(run_directory, status="running", results=None)
    with lock_directory(run_directory):
        assert run_directory.read_state().is_running
    assert not run_directory.read_state().is_running


@pytest.mark.parametrize("has_lock_file", [False, True])
def test_read_state_does_not_modify_read_only_directory(run_directory, has_lock_file):
    update_record(run_directory, status="running", results=None)
    if has_lock_file:
        (run_directory.path / ".lock").touch(mode=0o444)
    run_directory.path.chmod(0o555)
    modification_times = get_modification_times(run_directory.path)
    state = run_directory.read_state()
    run_directory.path.chmod(0o755)
    assert state.is_running is not has_lock_file
    assert get_modification_times(run_directory.path) == modification_times


def test_locked_directory_cannot_be_locked_again(run_directory):
    with (
        lock_directory(run_directory),
        pytest.raises(InputError, match="in use by another process"),
        lock_directory(run_directory),
    ):
        pass


def test_lock_deletes_only_temporary_files(run_directory):
    temporary_path = run_directory.snapshot_directory / ".step-1.safetensors.7.partial"
    notes_path = run_directory.snapshot_directory / ".notes"
    temporary_path.touch()
    notes_path.touch()
    with lock_directory(run_directory):
        assert not temporary_path.exists()
        assert notes_path.exists()


@given(
    lr_loss_pairs=st.lists(
        st.tuples(st.floats(0, 1e9), st.floats(width=32, allow_nan=False)), min_size=1
    ),
    data=st.data(),
)
def test_step_log_round_trips_rows_after_truncation(tmp_path_factory, lr_loss_pairs, data):
    log = StepLog(tmp_path_factory.getbasetemp() / "round-trip.csv")
    rows = [LogRow(step, lr, loss) for step, (lr, loss) in enumerate(lr_loss_pairs)]
    row_count = data.draw(st.integers(1, len(rows)))
    log.replace_contents()
    log.append_rows(rows)
    log.replace_contents(log.read_verified_rows(row_count, checksum=None))
    assert log.read_losses().astype(np.float32).tolist() == [row.loss for row in rows[:row_count]]
    assert log.read_last_row()[:2] == rows[row_count - 1][:2]


@pytest.mark.parametrize(
    ("text", "expected_row"),
    [("", None), ("step,lr,loss\n", None), ("step,lr,loss\n0,0.1,2\n1,0.", LogRow(0, 0.1, 2.0))],
)
def test_read_last_row_skips_incomplete_row(tmp_path, text, expected_row):
    log = StepLog(tmp_path / "log.csv")
    log.path.write_text(text)
    assert log.read_last_row() == expected_row


def test_log_shorter_than_checkpoint_is_rejected(run_directory):
    with pytest.raises(InputError, match=r"is truncated or corrupt: expected 21 rows.*got 20"):
        run_directory.log.read_verified_rows(21, checksum=None)


def test_import_does_not_load_third_party_libraries():
    program = "import sys, lrkit.runs; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "numpy", "pydantic", "filelock"} & set(module_names)
