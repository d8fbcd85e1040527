"""The training runs that every adapter must reproduce.

The loss is the sum of the weights, so each weight decreases by exactly the applied learning rate.
A driver trains a `Case` in its framework and returns those: one row per step, one column per group.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np

import lrkit

SCHEDULES = {
    "warmup-cosine": 'cosine(0.3, warmup=3, floor="10%", warmup_from=0.01)',
    "sgdr": 'sgdr(0.3, period="1ep", mult=2, floor=0.003)',
    "wsd": 'wsd(0.3, warmup=2, decay="40%", shape="sqrt", warmup_from=0.1)',
    "steps": 'step_decay(0.3, factor=0.5, every="1ep")',
}


class Case(NamedTuple):
    """A training run.

    Attributes:
        schedule_text: The unbound schedule.
        epochs: The number of epochs.
        batches_per_epoch: The number of batches in an epoch, on each process.
        accumulation_steps: The number of batches per optimizer step.
        stop_step: The run stops after this many steps, and resumes in new objects.
        overflow_steps: The attempted steps whose loss is infinite, under a loss scaler.
        is_fused: Whether the optimizer is fused.
        lr_scales: The ratio of each parameter group's learning rate to the schedule.
        has_length: Whether the dataset has a length.
        optimizer_lr: The peak for a `schedule_text` that omits it, which the optimizer provides.
    """

    schedule_text: str = SCHEDULES["sgdr"]
    epochs: int = 3
    batches_per_epoch: int = 5
    accumulation_steps: int = 1
    stop_step: int | None = None
    overflow_steps: tuple[int, ...] = ()
    is_fused: bool = False
    lr_scales: tuple[float, ...] = (1.0,)
    has_length: bool = True
    optimizer_lr: float = 0.3

    @property
    def steps_per_epoch(self):
        return math.ceil(self.batches_per_epoch / self.accumulation_steps)

    @property
    def total_steps(self):
        return self.epochs * self.steps_per_epoch

    @property
    def run_length(self):
        return {"steps": self.total_steps, "steps_per_epoch": self.steps_per_epoch}

    @property
    def bound_schedule(self):
        return lrkit.parse(self.schedule_text).fill_peak(self.optimizer_lr).bind(**self.run_length)

    @property
    def has_overrun(self):
        return self.bound_schedule.total < self.total_steps


CASES = {name: Case(text) for name, text in SCHEDULES.items()} | {
    "short-last-window": Case(batches_per_epoch=7, accumulation_steps=3),
    "resume-mid-epoch": Case(stop_step=7),
    "resume-at-restart": Case(stop_step=5),
    "resume-accumulating": Case(batches_per_epoch=7, accumulation_steps=3, stop_step=4),
    "overflow": Case(overflow_steps=(0, 1, 6)),
    "overflow-fused": Case(overflow_steps=(0, 1, 6), is_fused=True),
    "overflow-and-resume": Case(overflow_steps=(2, 7), is_fused=True, stop_step=7),
    "groups": Case(lr_scales=(0.1, 1.0, 2.0), stop_step=7),
    "no-length": Case(SCHEDULES["warmup-cosine"], has_length=False),
    "overrun": Case("cosine(0.3, total=8, floor=0.03)"),
}


def compute_expected_lrs(case):
    """Return the learning rate of each attempted step and group. A skipped step has 0."""
    is_applied = np.array([step not in case.overflow_steps for step in range(case.total_steps)])
    completed_steps = np.minimum(np.cumsum(is_applied) - is_applied, case.bound_schedule.total)
    return np.outer(case.bound_schedule(completed_steps) * is_applied, case.lr_scales)


def assert_conformance(case, driver, *driver_arguments, tolerance=1e-12, can_warn=True):
    """Train `case` with `driver`, and check the applied learning rates and the warnings.

    `can_warn` is False where the step count is traced, so that an overrun cannot be detected.
    """
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        applied_lrs = driver(case, *driver_arguments)
    np.testing.assert_allclose(applied_lrs, compute_expected_lrs(case), rtol=tolerance, atol=0)
    messages = [
        str(record.message) for record in records if record.category is lrkit.ScheduleWarning
    ]
    if case.has_overrun:
        assert "hold its end value" in messages[0]
        assert sum("past the end" in message for message in messages) == can_warn
    else:
        assert not messages
