"""An estimate of an experiment's training time, from timing a few steps of each model."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import replace

from lrkit.experiments.reproduction.presets import ExperimentRow
from lrkit.training.settings import Machine, Settings
from lrkit.training.setup import build_training_setup
from lrkit.training.trainer import Trainer

#: A timed batch on a CPU is reduced to this much work, as a full batch can take minutes.
_MAX_CPU_BATCH_MULTIPLY_ADDS = 2e10
_MIN_BATCH_SIZE = 2  # BatchNorm needs two examples


def estimate_training_seconds(rows: Sequence[ExperimentRow], machine: Machine) -> float:
    """Return the approximate time to perform all runs of `rows` in sequence, uncompiled."""
    eager_machine = replace(machine, compile=False)
    epoch_seconds_by_workload: dict[tuple[str | None, str | None], float] = {}
    total_seconds = 0.0
    for row in rows:
        settings = row.settings
        workload = (settings.data, settings.model)
        if workload not in epoch_seconds_by_workload:
            epoch_seconds_by_workload[workload] = _estimate_epoch_seconds(settings, eager_machine)
        epoch_count = (settings.epochs or 0) * row.seed_count
        total_seconds += epoch_seconds_by_workload[workload] * epoch_count
    return total_seconds


def _estimate_epoch_seconds(settings: Settings, machine: Machine) -> float:
    setup = build_training_setup(settings, machine)
    batch_size = setup.settings.batch_size or 1
    examples_per_epoch = setup.batches.steps_per_epoch * batch_size
    is_cpu = setup.device_config.device.type == "cpu"
    if is_cpu and setup.multiply_adds * batch_size > _MAX_CPU_BATCH_MULTIPLY_ADDS:
        batch_size = max(int(_MAX_CPU_BATCH_MULTIPLY_ADDS / setup.multiply_adds), _MIN_BATCH_SIZE)
        setup = build_training_setup(replace(settings, batch_size=batch_size), machine)
    with setup.device_config.activate(), warnings.catch_warnings(action="ignore"):
        trainer = Trainer(setup)
        trainer.train_until(1)  # the first step includes initialization
        start_time = time.perf_counter()
        timed_steps = len(trainer.train_until(setup.steps))  # returns after a fraction of a second
        elapsed_seconds = time.perf_counter() - start_time
    return elapsed_seconds / (timed_steps * batch_size) * examples_per_epoch
