"""Runs that lrkit 0.2.0 stopped partway resume to the result of an uninterrupted run."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from lrkit.errors import InputError
from lrkit.runs import RunDirectory
from lrkit.training import Settings, train

SAMPLE_DIRECTORY = Path(__file__).parent / "1"
#: The samples were computed on another processor, which may round differently.
RELATIVE_TOLERANCE = 1e-4

BUILT_IN_SETTINGS = Settings(
    SAMPLE_DIRECTORY / "table.csv",
    label="kind",
    schedule="sgdr(0.02, period=10, cycles=2)",
    batch_size=8,
)
MUON_SCHEDULE = "sgdr(0.002, period=10, cycles=2)"
#: The test loss with which lrkit 0.2.0 ends the run of `MUON_SCHEDULE`.
MUON_LOSS = 0.160025239
#: This task has dropout, a shuffling loader and random augmentation.
TASK_SETTINGS = Settings(
    task="example_tasks:build_classification_task", schedule="sgdr(0.1, cycles=3)", epochs=4
)


@pytest.mark.parametrize(
    ("sample_name", "settings", "checkpoint_step"),
    [("interrupted-run", BUILT_IN_SETTINGS, 7), ("interrupted-task-run", TASK_SETTINGS, 12)],
)
def test_interrupted_run_resumes_to_uninterrupted_result(
    tmp_path, sample_name, settings, checkpoint_step
):
    run_path = shutil.copytree(SAMPLE_DIRECTORY / sample_name, tmp_path / "run")
    reported_steps = []
    record = train(run_path, settings, progress=lambda step, *_: reported_steps.append(step))
    expected_record = train(tmp_path / "reference", settings)

    assert reported_steps[0] > checkpoint_step
    losses = RunDirectory(run_path).log.read_losses()
    expected_losses = RunDirectory(tmp_path / "reference").log.read_losses()
    assert losses == pytest.approx(expected_losses, rel=RELATIVE_TOLERANCE)
    for key in ("steps", "test_error", "test_loss", "ensemble_error", "ensemble_loss"):
        expected_value = expected_record["results"][key]
        assert record["results"][key] == pytest.approx(expected_value, rel=RELATIVE_TOLERANCE)


def test_interrupted_muon_run_resumes_with_the_optimizer_that_it_began_with(tmp_path):
    run_path = shutil.copytree(SAMPLE_DIRECTORY / "interrupted-muon-run", tmp_path / "run")
    settings = replace(BUILT_IN_SETTINGS, optimizer="muon", schedule=MUON_SCHEDULE)
    for _ in range(2):  # the second call reads the record of format 2
        record = train(run_path, settings)
        assert record["results"]["test_loss"] == pytest.approx(MUON_LOSS, rel=RELATIVE_TOLERANCE)
        assert [group["lr_scale"] for group in record["optimizer"]["groups"]] == [8]


@pytest.mark.parametrize(("name", "offset"), [("checkpoint.pt", 40_000), ("log.csv", 40)])
def test_damaged_file_without_recorded_checksum_is_refused(tmp_path, name, offset):
    run_path = shutil.copytree(SAMPLE_DIRECTORY / "interrupted-run", tmp_path / "run")
    with (run_path / name).open("rb+") as file:
        file.seek(offset)
        file.write(bytes(4))
    with pytest.raises(InputError, match=f"{name} is.* corrupt"):
        train(run_path, BUILT_IN_SETTINGS)
