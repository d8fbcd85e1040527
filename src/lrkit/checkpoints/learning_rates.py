"""The learning rates of the run between the members, from the best record that they have."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from lrkit.array_types import FloatArray
from lrkit.checkpoints.reader import CheckpointReader
from lrkit.errors import ScheduleError
from lrkit.runs import LOG_NAME
from lrkit.schedule import Schedule, constant, parse

#: The steps at which a sum over an interval is sampled. Shorter intervals are summed exactly.
_MAX_SAMPLE_COUNT = 100_000
_CHECKPOINT_DIRECTORY_NAMES = ("snapshots", "checkpoints")


@dataclass(frozen=True)
class RunRates:
    """The learning rate as a function of the step.

    Attributes:
        schedule: The schedule between the members. It has no peak if only its shape is known.
        logged_rates: The steps and the rates to interpolate, if there is no schedule.
        is_assumed: Whether nothing is recorded, and the rate is taken to be constant.
    """

    schedule: Schedule | None
    logged_rates: tuple[Sequence[int], Sequence[float]] = ((), ())
    is_assumed: bool = False

    def evaluate_rates(self, steps: FloatArray) -> FloatArray:
        """Return the learning rate at each of `steps`, relative to the peak if that is unknown."""
        if self.schedule is None:
            return np.interp(steps, *self.logged_rates)
        schedule = self.schedule if self.schedule.has_peak else self.schedule.fill_peak(1.0)
        return schedule(np.minimum(steps, schedule.total or np.inf))

    def evaluate_rate(self, step: int) -> float:
        """Return the learning rate at one step."""
        return float(self.evaluate_rates(np.array([step], float))[0])

    def compute_interval_means(self, steps: Sequence[int]) -> FloatArray:
        """Return the mean learning rate between each of `steps` and the next."""
        means = []
        for start, stop in pairwise(steps):
            samples = np.linspace(start, stop - 1, min(stop - start, _MAX_SAMPLE_COUNT))
            means.append(self.evaluate_rates(samples).mean())
        return np.array(means)


def assume_constant_rates() -> RunRates:
    """Return the rates of a run that records none."""
    return RunRates(constant(), is_assumed=True)


def read_run_rates(
    readers: Sequence[CheckpointReader], steps: Sequence[int], *, is_in_epochs: bool
) -> RunRates:
    """Return the learning rates between the checkpoints `readers`.

    Args:
        readers: The members, oldest first.
        steps: The position of each.
        is_in_epochs: Whether the positions are epochs, to which no log of steps applies.
    """
    logged_rates = {} if is_in_epochs else _read_step_log(readers[-1].path.absolute().parent)
    for reader, step in zip(readers, steps, strict=True):
        history = reader.read_learning_rates()
        if not is_in_epochs:
            logged_rates.update(history.logged_rates)
        if history.current_rate is not None:
            logged_rates[step] = history.current_rate
    schedule = _parse_schedule(history.schedule)  # the latest includes all changes of plan
    # A scheduler with another count has another unit, or has not counted skipped steps.
    if schedule is not None and history.scheduler_step in (None, steps[-1]):
        return RunRates(schedule)
    logged_steps = sorted(step for step, rate in logged_rates.items() if 0 <= rate < np.inf)
    rates = [logged_rates[step] for step in logged_steps]
    # The window's rates are interpolated from the entries in it and from its two neighbors.
    first_index = max(int(np.searchsorted(logged_steps, steps[0], "right")) - 1, 0)
    last_index = max(int(np.searchsorted(logged_steps, steps[-1] - 1)), first_index + 1)
    window_rates = rates[first_index : last_index + 1]
    if len(window_rates) < 2 or not any(window_rates):
        return assume_constant_rates()
    if len(set(window_rates)) == 1:
        return RunRates(constant(window_rates[0]))
    return RunRates(None, (logged_steps, rates))


def _read_step_log(checkpoint_directory: Path) -> dict[int, float]:
    """Return the rates of an lrkit log.csv beside the checkpoints or their directory."""
    directories = [checkpoint_directory]
    if checkpoint_directory.name in _CHECKPOINT_DIRECTORY_NAMES:
        directories.append(checkpoint_directory.parent)
    for path in filter(Path.is_file, (directory / LOG_NAME for directory in directories)):
        with path.open(encoding="utf-8", errors="replace") as file, suppress(ValueError):
            if file.readline().strip().split(",")[:2] == ["step", "lr"]:
                rows = (line.split(",")[:2] for line in file if line.endswith("\n"))
                return {int(step): float(lr) for step, lr in rows}
    return {}


def _parse_schedule(text: str | None) -> Schedule | None:
    try:
        schedule = parse(text) if text else None
    except ScheduleError:  # written by a later version
        return None
    return schedule if schedule is not None and schedule.is_bound else None
