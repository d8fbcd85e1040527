"""TensorBoard event files."""

import subprocess
import sys

import pytest
from log_samples import ROWS, STEPS, assert_matches_sample_run, write_events

from lrkit import InputError
from lrkit.logs import read


def test_event_file_and_its_directory_are_read(tmp_path):
    assert_matches_sample_run(read(write_events(tmp_path, ROWS)))
    assert_matches_sample_run(read(tmp_path))


def test_scalar_tensors_are_read(tmp_path):
    assert_matches_sample_run(read(write_events(tmp_path, ROWS, use_tensors=True)))


def test_reading_imports_neither_tensorboard_nor_tensorflow(tmp_path):
    script = (
        "import sys; from lrkit.logs import read; log = read(sys.argv[1]);"
        "print(len(log.rates), {'tensorboard', 'tensorflow', 'pyarrow'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, write_events(tmp_path, ROWS)]
    assert subprocess.check_output(command, text=True).strip() == f"{len(ROWS)} set()"


def test_missing_lr_error_lists_tags(tmp_path):
    path = write_events(tmp_path, ROWS)
    path.write_bytes(path.read_bytes().replace(b"train/lr", b"train/iu"))
    with pytest.raises(InputError, match=r"no learning rate.*'train/iu'"):
        read(path)


def test_second_event_file_is_resume(tmp_path):
    write_events(tmp_path, ROWS[:25])
    write_events(tmp_path, ROWS[20:])
    log = read(tmp_path)
    assert_matches_sample_run(log)
    assert log.resumes == (STEPS[20],)


def test_truncation_drops_only_last_event(tmp_path):
    path = write_events(tmp_path, ROWS)
    path.write_bytes(path.read_bytes()[:-5])
    log = read(path)
    assert_matches_sample_run(log)
    assert "truncated" in log.notes[0]


def test_records_may_span_reads(tmp_path, monkeypatch):
    monkeypatch.setattr("lrkit.logs.formats.tensorboard._READ_SIZE", 37)
    steps = [0, 1, 127, 128, 16_384, 2**21, 2**35, 2**49 + 1]
    log = read(write_events(tmp_path, [(step, 0.5, 0.0) for step in steps]))
    assert (log.positions.tolist(), log.notes) == (steps, ())
    assert log.loss.values.tolist() == [0] * len(steps)


@pytest.mark.parametrize("tail", [bytes(100), b"\xff" * 100], ids=["zeros", "huge length"])
def test_corrupted_tail_is_skipped_with_note(tail, tmp_path):
    path = write_events(tmp_path, ROWS)
    path.write_bytes(path.read_bytes() + tail)
    log = read(path)
    assert_matches_sample_run(log)
    assert "truncated" in log.notes[0]
