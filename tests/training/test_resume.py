"""Running `lrkit train` on a directory that already has contents."""

import json

import pytest

from lrkit.runs import RunRecord, lock_run_directory
from lrkit.training import Settings, train

SGDR = 'sgdr(0.1, period="2ep", mult=2)'


def test_finished_run_is_not_repeated(train_command, tmp_path, read_run_files):
    results = train_command().json
    run_files = read_run_files(tmp_path / "run")
    assert train_command().json == results
    assert read_run_files(tmp_path / "run") == run_files


def test_different_settings_are_rejected_and_leave_run_unchanged(
    train_command, tmp_path, read_run_files
):
    results = train_command().json
    run_files = read_run_files(tmp_path / "run")
    for result, message in [
        (train_command("--seed", 1), "--seed: expected 0, got 1"),
        (train_command(epochs=14), "--extend"),
        (train_command("--extend", schedule="cosine(0.1)", epochs=14), "At step 1, expected"),
        (train_command("--extend", epochs=2), "longer than the 12 completed steps"),
    ]:
        assert (result.exit_code, result.stdout) == (2, "")
        assert message in result.stderr
    assert read_run_files(tmp_path / "run") == run_files
    assert train_command().json == results


@pytest.mark.parametrize(
    ("short_schedule", "long_schedule", "epochs", "snapshot_steps"),
    [
        (SGDR, SGDR, 14, [4, 12, 28]),
        ("constant(0.1)", 'constant(0.1).cooldown("6ep", "2ep")', 6, [16]),
    ],
)
def test_extended_run_equals_uninterrupted_run(
    train_command, signals_path, tmp_path, short_schedule, long_schedule, epochs, snapshot_steps
):
    train_command(schedule=short_schedule)
    results = train_command("--extend", schedule=long_schedule, epochs=epochs).json
    settings = Settings(signals_path, schedule=long_schedule, epochs=epochs)
    expected_results = train(tmp_path / "reference", settings)["results"]
    assert [snapshot["step"] for snapshot in results["snapshots"]] == snapshot_steps
    assert results["test_loss"] == expected_results["test_loss"]
    assert (tmp_path / "run/log.csv").read_text() == (tmp_path / "reference/log.csv").read_text()


def test_extend_requires_checkpoint(train_command, tmp_path, read_run_files):
    train_command()
    (tmp_path / "run/checkpoint.pt").unlink()
    (tmp_path / "run/snapshots/.notes").write_text("notes")
    run_files = read_run_files(tmp_path / "run")
    assert "missing" in train_command("--extend", schedule="constant(1)", epochs=1).stderr
    assert read_run_files(tmp_path / "run") == run_files


@pytest.mark.parametrize(
    ("file_name", "text"), [("notes.txt", "notes"), ("run.json", '{"id": 1}'), ("run.json", "{")]
)
def test_directory_of_another_program_is_left_unchanged(train_command, tmp_path, file_name, text):
    directory = tmp_path / "run"
    directory.mkdir()
    (directory / file_name).write_text(text)
    assert train_command().exit_code == 2
    assert {path.name: path.read_text() for path in directory.iterdir()} == {file_name: text}


def test_corrupt_record_raises_input_error(train_command, tmp_path):
    train_command()
    record_path = tmp_path / "run/run.json"
    record_path.write_text(json.dumps({**json.loads(record_path.read_text()), "results": {}}))
    result = train_command()
    assert result.exit_code == 2
    assert "run.json is corrupt at 'results." in result.stderr


def test_locked_directory_is_rejected(train_command, tmp_path):
    with lock_run_directory(tmp_path / "run", "run.json", RunRecord):
        assert "in use by another process" in train_command().stderr
