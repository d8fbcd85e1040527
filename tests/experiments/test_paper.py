"""The networks, training settings and experiments of the SGDR paper."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from lrkit import InputError, parse
from lrkit.experiments.reproduction.presets import EXPERIMENTS
from lrkit.models.size import measure_model_size
from lrkit.training import Machine, Settings
from lrkit.training.distributed import SINGLE_PROCESS
from lrkit.training.optimizers import build_optimizer
from lrkit.training.setup import build_training_setup
from lrkit.training.trainer import Trainer

IMAGE_SIZE = 8
CIFAR_STEPS_PER_EPOCH = 781


@pytest.fixture(scope="module")
def images_path(tmp_path_factory):
    """An .npz of 50 small random images in ten classes, 40 of which are used for training."""
    path = tmp_path_factory.mktemp("paper") / "images.npz"
    shape = (50, IMAGE_SIZE, IMAGE_SIZE, 3)
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    np.savez(path, x=images, y=np.arange(50) % 10)
    return path


@pytest.fixture(scope="module")
def eeg_path(tmp_path_factory):
    """An .npz of 20 random trials with the layout of EEG recordings."""
    path = tmp_path_factory.mktemp("paper") / "eeg.npz"
    trials = np.random.default_rng(0).normal(size=(20, 3, 300))
    np.savez(path, x=trials, y=np.arange(20) % 2, run=np.arange(20))
    return path


def get_full_scale_settings(experiment_name):
    return {row.name: row.settings for row in EXPERIMENTS[experiment_name].generate_rows("full")}


def bind_table1_schedule(schedule_name):
    settings = get_full_scale_settings("table1")[f"cifar10/wrn-28-10/{schedule_name}"]
    schedule = parse(settings.schedule)
    return schedule.bind(epochs=settings.epochs, steps_per_epoch=CIFAR_STEPS_PER_EPOCH)


@pytest.mark.parametrize(
    ("model_name", "expected_millions"), [("wrn-28-10", 36.5), ("wrn-28-20", 145.8)]
)
def test_parameter_count_matches_paper(model_name, expected_millions):
    parameter_count = measure_model_size(model_name, (32, 32, 3), 10).parameter_count
    assert round(parameter_count / 1e6, 1) == expected_millions


def test_model_larger_than_memory_is_rejected(images_path):
    with pytest.raises(InputError, match="GB of memory"):
        build_training_setup(Settings(images_path, model="wrn-100-100"), Machine("cpu"))


def test_velocity_optimizer_applies_lr_before_momentum():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = build_optimizer("velocity", model, momentum=0.9, weight_decay=0)
    for lr in (1.0, 0.0):
        optimizer.param_groups[0]["lr"] = lr
        model.weight.grad = torch.ones(1, 1)
        optimizer.step()
    assert model.weight.item() == pytest.approx(-1.9)


@pytest.mark.parametrize(
    ("augmentation", "padding", "padding_mode", "examples_per_epoch"),
    [("paper", 4, "constant", 80), ("crop-flip", 4, "reflect", 40), ("light", 2, "reflect", 40)],
)
def test_augmented_image_is_crop_of_source_or_its_mirror(
    images_path, augmentation, padding, padding_mode, examples_per_epoch
):
    settings = Settings(images_path, model="wrn-10-1", augment=augmentation)
    setup = build_training_setup(settings, Machine("cpu"))
    (images, labels), _ = next(setup.batches.iterate_from(0, SINGLE_PROCESS))
    source_images, source_labels = next(iter(setup.task.train))
    padded_images = F.pad(source_images, [padding] * 4, padding_mode)
    # Axes: mirrored, source, channel, row offset, column offset, row, column.
    crops = torch.stack([padded_images, padded_images.flip(3)])
    crops = crops.unfold(3, IMAGE_SIZE, 1).unfold(4, IMAGE_SIZE, 1)

    origins = set()
    for image, label in zip(images, labels, strict=True):
        is_match = (crops == image[:, None, None]).all((2, 5, 6))
        is_mirrored, source_index, *_ = is_match.nonzero()[0].tolist()
        assert source_labels[source_index] == label
        origins.add((source_index, is_mirrored))
    assert len(origins) == examples_per_epoch
    assert {is_mirrored for _, is_mirrored in origins} == {0, 1}


def test_table1_has_seven_schedules_for_two_models_and_two_datasets():
    assert len(get_full_scale_settings("table1")) == 28


@pytest.mark.parametrize(
    ("schedule_name", "expected_epochs"),
    [
        ("t0-10-x2", [10, 30, 70, 150]),
        ("t0-1-x2", [1, 3, 7, 15, 31, 63, 127]),
        ("t0-50", [50, 100, 150, 200]),
    ],
)
def test_table1_cycle_ends_match_paper(schedule_name, expected_epochs):
    cycles = bind_table1_schedule(schedule_name).cycles
    assert [cycle.end / CIFAR_STEPS_PER_EPOCH for cycle in cycles] == expected_epochs


def test_table1_step_decay_matches_paper():
    steps = np.array([59, 60, 120, 160]) * CIFAR_STEPS_PER_EPOCH
    assert bind_table1_schedule("step-0.1")(steps) == pytest.approx([0.1, 0.02, 0.004, 0.0008])


@pytest.mark.parametrize(
    ("experiment_name", "row_name"),
    [
        ("table1", "cifar100/wrn-28-20/step-0.1"),
        ("ensembles", "cifar10/wrn-28-10/t0-10-x2"),
        ("imagenet32", "imagenet32/wrn-28-10/t0-10-x2"),
        ("eeg", "eeg/eeg-deep/sgdr-lr0.025"),
        ("eeg", "eeg/eeg-shallow/step-480-lr0.05"),
    ],
)
def test_full_scale_preset_updates_weights(images_path, eeg_path, experiment_name, row_name):
    data_path = eeg_path if experiment_name == "eeg" else images_path
    settings = get_full_scale_settings(experiment_name)[row_name]
    settings = replace(settings, data=data_path, batch_size=4)
    trainer = Trainer(build_training_setup(settings, Machine(compile=False)))
    parameter = next(trainer.model.parameters())
    initial_value = parameter.clone()
    losses = [*trainer.train_until(1), *trainer.train_until(2)]
    assert np.isfinite(losses).all()
    assert not parameter.equal(initial_value)


def test_reproduce_runs_and_resumes_small_scale_row(run_cli, images_path, tmp_path):
    options = ["--data", images_path, "--out", tmp_path, "--seeds", 1, "--json"]
    result = run_cli("reproduce", "ensembles", *options)
    (row,) = result.json["rows"].values()
    assert "of training on this machine" in result.stderr
    assert row["grid"][-1]["paper"] == 3.51
    assert "cannot be compared" in (tmp_path / "report.html").read_text()
    assert run_cli("reproduce", "ensembles", *options).json == result.json


def test_dry_run_lists_selected_rows_without_writing(run_cli, images_path, tmp_path):
    options = ["--data", images_path, "--out", tmp_path / "out", "--row", "t0-50", "--json"]
    (row,) = run_cli("reproduce", "table1", "--dry-run", *options).json["rows"]
    assert row == {
        "row": "cifar10/wrn-10-1/t0-50",
        "schedule": 'sgdr(0.05, period="5ep")',
        "epochs": 20,
        "seeds": 1,
    }
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tabel1"], "Did you mean 'table1'"),
        (["table1", "--row", "t0-7"], "t0-50"),
        (["eeg"], "--data"),
        (["table1", "--scale", "big"], "--scale must be small or full"),
    ],
)
def test_invalid_reproduce_arguments_exit_2(run_cli, arguments, message):
    result = run_cli("reproduce", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
