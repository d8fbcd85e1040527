"""The experiments of the SGDR paper (Loshchilov and Hutter, 2017), as tables of settings."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from lrkit.experiments.results import Scale
from lrkit.schedule import Schedule, multistep, sgdr
from lrkit.training.settings import Settings


class EnsembleSize(NamedTuple):
    """An ensemble of the last `snapshot_count` snapshots of each of `run_count` runs."""

    run_count: int
    snapshot_count: int


class ExperimentRow(NamedTuple):
    """One schedule of an experiment.

    Attributes:
        name: "dataset/model/schedule", which is also the row's relative directory.
        settings: The settings of the row's runs.
        seed_count: The number of runs.
        paper_error: The test error in percent that the paper reports.
        paper_ensemble_errors: The paper's test errors, for a row whose runs form ensembles.
    """

    name: str
    settings: Settings
    seed_count: int
    paper_error: float | None = None
    paper_ensemble_errors: dict[EnsembleSize, float] | None = None

    @property
    def dataset_name(self) -> str:
        """The first component of `name`."""
        return self.name.partition("/")[0]


class Experiment(NamedTuple):
    """One table or figure of the paper.

    Attributes:
        generate_rows: Yields the rows at a given scale.
        claim: The result that the paper reports.
        small_scale_differences: How the small scale differs from the paper.
    """

    generate_rows: Callable[[Scale], Iterator[ExperimentRow]]
    claim: str
    small_scale_differences: str


_CIFAR_DATASETS = ("cifar10", "cifar100")
_CIFAR_PEAK = 0.05

_SMALL_EPOCH_DIVISOR = 10
_SMALL_MODEL = "wrn-10-1"
_SMALL_CIFAR_EXAMPLES = 5000
_SMALL_IMAGENET_EXAMPLES = 50_000


class _StepDecayPreset(NamedTuple):
    """The baseline of Table 1. Lengths are in epochs at full scale."""

    peak: float
    epochs: int = 200
    drop_epochs: tuple[int, ...] = (60, 120, 160)

    def build_schedule(self, scale: Scale) -> Schedule:
        drops = [_format_epochs(_scale_epochs(epoch, scale)) for epoch in self.drop_epochs]
        return multistep(self.peak, factor=0.2, at=drops)


class _RestartPreset(NamedTuple):
    """SGDR with T₀ = `period` and T_mult = `mult`. Lengths are in epochs at full scale."""

    period: int
    mult: int = 1
    epochs: int = 200
    peak: float = _CIFAR_PEAK

    def build_schedule(self, scale: Scale) -> Schedule:
        period = _format_epochs(_scale_epochs(self.period, scale))
        return sgdr(self.peak, period=period, mult=self.mult)


# A run with doubling periods stops at its last complete cycle, whose snapshot is the incumbent.
_TABLE1_SCHEDULES: dict[str, _StepDecayPreset | _RestartPreset] = {
    "step-0.1": _StepDecayPreset(peak=0.1),
    "step-0.05": _StepDecayPreset(peak=0.05),
    "t0-50": _RestartPreset(period=50),
    "t0-100": _RestartPreset(period=100),
    "t0-200": _RestartPreset(period=200),
    "t0-1-x2": _RestartPreset(period=1, mult=2, epochs=127),
    "t0-10-x2": _RestartPreset(period=10, mult=2, epochs=150),
}
#: Test errors in percent by model and dataset, in the order of `_TABLE1_SCHEDULES`.
_TABLE1_ERRORS = {
    ("wrn-28-10", "cifar10"): (4.24, 4.13, 4.17, 4.07, 3.86, 4.09, 4.03),
    ("wrn-28-10", "cifar100"): (20.33, 20.21, 19.99, 19.87, 19.98, 19.74, 19.58),
    ("wrn-28-20", "cifar10"): (4.08, 3.96, 4.01, 3.77, 3.66, 3.91, 3.74),
    ("wrn-28-20", "cifar100"): (19.53, 19.67, 19.28, 19.24, 19.69, 18.90, 18.70),
}
_TABLE1_SEED_COUNTS = {"small": {"wrn-28-10": 1}, "full": {"wrn-28-10": 5, "wrn-28-20": 2}}

_ENSEMBLE_ERRORS = {
    "cifar10": {
        EnsembleSize(1, 1): 4.03,
        EnsembleSize(1, 3): 3.51,
        EnsembleSize(3, 3): 3.25,
        EnsembleSize(16, 3): 3.14,
    },
    "cifar100": {
        EnsembleSize(1, 1): 19.57,
        EnsembleSize(1, 3): 17.75,
        EnsembleSize(3, 3): 16.64,
        EnsembleSize(16, 3): 16.21,
    },
}
_ENSEMBLE_SEED_COUNTS = {"small": 3, "full": 16}

_EEG_MODELS = ("eeg-shallow", "eeg-deep")
_EEG_PEAKS = {"small": (0.005,), "full": (0.025, 0.05)}
_EEG_STEP_DECAY_EPOCHS = {"small": (7, 15, 31), "full": (30, 60, 120, 240, 480)}
_EEG_DROP_FRACTIONS = (1 / 3, 1 / 2, 2 / 3)
# The paper omits the EEG period. Doubling from one epoch ends a cycle near each of its lengths.
_EEG_SGDR_EPOCHS = {"small": 31, "full": 511}
_EEG_SEED_COUNT = 5

# The paper stops after about 40 epochs, when the incumbent is the snapshot of epoch 30.
_IMAGENET_SCHEDULE = _RestartPreset(period=10, mult=2, epochs=30, peak=0.01)
_IMAGENET_ERROR = 39.24


def _scale_epochs(full_scale_epochs: int, scale: Scale) -> float:
    return full_scale_epochs / (1 if scale == "full" else _SMALL_EPOCH_DIVISOR)


def _format_epochs(epochs: float) -> str:
    return f"{epochs:g}ep"


def _configure_wide_resnet(
    dataset_name: str,
    model_name: str,
    schedule_name: str,
    preset: _StepDecayPreset | _RestartPreset,
    scale: Scale,
    small_example_count: int = _SMALL_CIFAR_EXAMPLES,
) -> tuple[str, Settings]:
    """Return the name and the settings of a row. The small scale replaces `model_name`."""
    if scale == "small":
        model_name = _SMALL_MODEL
    # These follow the authors' code where it differs from the paper.
    settings = Settings(
        optimizer="velocity",  # the learning rate is inside the velocity
        momentum=0.9,
        weight_decay=1e-3,  # the penalty 5e-4·Σw² has no factor ½
        augment="paper",  # an epoch contains each image and its mirror
        batch_size=128,
        data=dataset_name,
        model=f"{model_name}-he",
        schedule=str(preset.build_schedule(scale)),
        epochs=_scale_epochs(preset.epochs, scale),
        limit=small_example_count if scale == "small" else None,
    )
    return f"{dataset_name}/{model_name}/{schedule_name}", settings


def _generate_table1_rows(scale: Scale) -> Iterator[ExperimentRow]:
    for model_name, seed_count in _TABLE1_SEED_COUNTS[scale].items():
        for dataset_name in _CIFAR_DATASETS:
            errors = _TABLE1_ERRORS[model_name, dataset_name]
            for schedule_name, paper_error in zip(_TABLE1_SCHEDULES, errors, strict=True):
                row_name, settings = _configure_wide_resnet(
                    dataset_name, model_name, schedule_name, _TABLE1_SCHEDULES[schedule_name], scale
                )
                yield ExperimentRow(row_name, settings, seed_count, paper_error)


def _generate_ensemble_rows(scale: Scale) -> Iterator[ExperimentRow]:
    for dataset_name, errors in _ENSEMBLE_ERRORS.items():
        row_name, settings = _configure_wide_resnet(
            dataset_name, "wrn-28-10", "t0-10-x2", _TABLE1_SCHEDULES["t0-10-x2"], scale
        )
        single_model_error = errors[EnsembleSize(1, 1)]
        seed_count = _ENSEMBLE_SEED_COUNTS[scale]
        yield ExperimentRow(row_name, settings, seed_count, single_model_error, errors)


def _generate_eeg_rows(scale: Scale) -> Iterator[ExperimentRow]:
    for model_name in _EEG_MODELS:
        for peak in _EEG_PEAKS[scale]:
            name_suffix = f"-lr{peak}" if len(_EEG_PEAKS[scale]) > 1 else ""
            for schedule_name, schedule, epochs in _generate_eeg_schedules(peak, scale):
                yield ExperimentRow(
                    f"eeg/{model_name}/{schedule_name}{name_suffix}",
                    Settings(data="eeg", model=model_name, schedule=str(schedule), epochs=epochs),
                    _EEG_SEED_COUNT,
                )


def _generate_eeg_schedules(peak: float, scale: Scale) -> Iterator[tuple[str, Schedule, int]]:
    """Yield the name, the schedule and the epochs of each step decay, and then of SGDR."""
    for epochs in _EEG_STEP_DECAY_EPOCHS[scale]:
        drops = [_format_epochs(epochs * fraction) for fraction in _EEG_DROP_FRACTIONS]
        yield f"step-{epochs}", multistep(peak, factor=0.1, at=drops), epochs
    yield "sgdr", sgdr(peak, period="1ep", mult=2), _EEG_SGDR_EPOCHS[scale]


def _generate_imagenet32_rows(scale: Scale) -> Iterator[ExperimentRow]:
    row_name, settings = _configure_wide_resnet(
        "imagenet32", "wrn-28-10", "t0-10-x2", _IMAGENET_SCHEDULE, scale, _SMALL_IMAGENET_EXAMPLES
    )
    yield ExperimentRow(row_name, settings, seed_count=1, paper_error=_IMAGENET_ERROR)


def _describe_small_scale(example_count: int) -> str:
    return (
        f"{_SMALL_MODEL} in place of the paper's networks, a tenth of the epochs, and the first "
        f"{example_count:,} images"
    )


EXPERIMENTS = {
    "table1": Experiment(
        _generate_table1_rows,
        "The paper reports that SGDR matches or outperforms step decay, and reaches a low error "
        "2 to 4 times sooner.",
        _describe_small_scale(_SMALL_CIFAR_EXAMPLES),
    ),
    "ensembles": Experiment(
        _generate_ensemble_rows,
        "The paper reports that the last three snapshots of one run are about as good as three "
        "independent runs.",
        _describe_small_scale(_SMALL_CIFAR_EXAMPLES),
    ),
    "eeg": Experiment(
        _generate_eeg_rows,
        "On its own recordings, the paper reports about 9% error for both SGDR and step decay, "
        "and 1 to 2 points less for SGDR's snapshot ensemble.",
        "7 to 31 epochs in place of 30 to 480, and one lower learning rate in place of two",
    ),
    "imagenet32": Experiment(
        _generate_imagenet32_rows,
        f"The paper reports a top-1 error of {_IMAGENET_ERROR}% on ImageNet at 32x32 pixels.",
        _describe_small_scale(_SMALL_IMAGENET_EXAMPLES),
    ),
}
