"""The result of a learning-rate search."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lrkit.runs import DatasetInfo
from lrkit.schedule import Schedule


class Trial(NamedTuple):
    """One learning rate that the search evaluated.

    Attributes:
        peak: The peak learning rate of a trial, or the learning rate of a sweep step.
        loss: The mean training loss over the trial's last batches, or infinity if it diverged.
    """

    peak: float
    loss: float


@dataclass(frozen=True)
class Suggestion:
    """A schedule for a run of a given length, and the measurements that support it.

    Attributes:
        schedule: The suggested schedule, bound to the run's length.
        reason: An explanation of the choice.
        sweep: The loss on one batch, before the first step and after each step of the sweep.
        trials: The trials, in ascending order of peak.
        good_peaks: The lowest and the highest peak whose loss is close to that of the best trial.
        untrained_loss: The initial model's loss on the batches that the trials are evaluated on.
        trial_updates: The number of steps in one trial.
        updates: The number of steps in the whole search.
        lr_scales: The factor that multiplies the schedule in each parameter group.
        notes: The decisions made while reading the dataset.
        data: The description of the data, as in the record of a run. Empty for `find`.
    """

    schedule: Schedule
    reason: str
    sweep: tuple[Trial, ...]
    trials: tuple[Trial, ...]
    good_peaks: tuple[float, float]
    untrained_loss: float
    trial_updates: int
    updates: int
    lr_scales: tuple[float, ...]
    notes: tuple[str, ...] = ()
    data: DatasetInfo = field(default_factory=lambda: DatasetInfo(), compare=False)

    @property
    def peak(self) -> float:
        """The peak learning rate of `schedule`."""
        return self.schedule.peak

    def __str__(self) -> str:
        return f"{self.schedule}\n{self.reason}"
