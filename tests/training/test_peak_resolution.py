"""The peak that a run assigns to a schedule that has none."""

import pytest

import lrkit
from lrkit.errors import InputError
from lrkit.experiments.comparison.schedules import build_default_schedules
from lrkit.training import Machine, Settings, train
from lrkit.training.setup import build_training_setup
from lrkit.training.trainer import Trainer


def test_built_in_model_uses_tuned_peak(signals_path, tmp_path, read_run_files):
    record = train(tmp_path / "run", Settings(signals_path, schedule="cosine()", steps=4))
    train(tmp_path / "reference", Settings(signals_path, schedule="cosine(0.5)", steps=4))
    assert record["schedule"].startswith("cosine(0.5)")
    assert read_run_files(tmp_path / "run") == read_run_files(tmp_path / "reference")


def test_tuned_peak_of_another_optimizer_causes_warning(signals_path):
    settings = Settings(signals_path, schedule="cosine()", optimizer="adamw")
    with pytest.warns(lrkit.ScheduleWarning, match="`peak`.*`optimizer=adamw`"):
        build_training_setup(settings, Machine("cpu"))


def test_record_contains_learning_rate_of_task_optimizer(task_file, tmp_path):
    settings = Settings(task=f"{task_file}:build_streaming_task", schedule="linear()", steps=2)
    rmsprop_default_lr = 0.01
    assert lrkit.parse(train(tmp_path, settings)["schedule"]).peak == rmsprop_default_lr


def test_parameter_groups_peak_at_their_own_learning_rates(task_file):
    task = f"{task_file}:build_task_with_two_learning_rates"
    setup = build_training_setup(Settings(task=task, schedule="linear()", steps=4), Machine("cpu"))
    trainer = Trainer(setup)
    trainer.train_until(1)
    lrs = [group["lr"] for group in trainer.optimizer.param_groups]
    assert lrs == pytest.approx([0.75 * 0.02, 0.75 * 0.3])


def test_task_without_optimizer_requires_peak(task_file, tmp_path):
    settings = Settings(task=f"{task_file}:build_classification_task", schedule="cosine()")
    with pytest.raises(InputError, match="`peak`"):
        train(tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_absolute_floor_with_unequal_groups_is_rejected(task_file, tmp_path):
    settings = Settings(
        task=f"{task_file}:build_task_with_two_learning_rates", schedule="linear(floor=1e-6)"
    )
    with pytest.raises(InputError, match="percentage"):
        train(tmp_path / "run", settings)


def test_default_comparison_takes_peak_from_task_optimizer(task_file):
    setup = build_training_setup(
        Settings(task=f"{task_file}:build_task_with_two_learning_rates"), Machine()
    )
    expected_peak = max(group["lr"] for group in setup.build_optimizer().param_groups)
    assert {schedule.bind(steps=100).peak for schedule in build_default_schedules(setup)} == {
        expected_peak
    }
