"""The format-independent result of reading a training log."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lrkit.array_types import FloatArray

type Axis = Literal["step", "epoch"]


class Series(NamedTuple):
    """The values of one field.

    Attributes:
        field: The name of the field in the log.
        positions: The step or epoch of each value, ascending.
        values: The logged values. A loss may be NaN or infinite.
    """

    field: str
    positions: FloatArray
    values: FloatArray


@dataclass(frozen=True, eq=False)
class Log:
    """One training run.

    Attributes:
        positions: The step or epoch of each learning rate, strictly ascending. They count from 0
            or from 1, as the log does.
        rates: The learning rates.
        precision: The largest rounding error of each learning rate, given its printed digits.
        axis: The unit of `positions`.
        loss: The training loss.
        val_loss: The validation loss.
        format: The name of the log's format.
        rate_field: The field that `rates` come from.
        position_field: The field that `positions` come from.
        total: The run's configured length in the unit of `axis`, if the log states it.
        epoch_length: The number of steps per epoch, if the log counts both.
        resumes: The first position after each resume that the log shows.
        previous: The run before this one in the same file.
        warmups: The warmup lengths among the settings that the log prints.
        schedulers: The scheduler types among the settings that the log prints.
        schedule: The text of the schedule, for a run of lrkit's trainer.
        running: Whether a run of lrkit's trainer is still in progress.
        diverged: Whether a run of lrkit's trainer ended by divergence.
        notes: What the reader skipped or chose.
    """

    positions: FloatArray
    rates: FloatArray
    precision: FloatArray
    axis: Axis = "step"
    loss: Series | None = None
    val_loss: Series | None = None
    format: str = ""
    rate_field: str = "lr"
    position_field: str = "step"
    total: float | None = None
    epoch_length: float | None = None
    resumes: tuple[float, ...] = ()
    previous: "Log | None" = None
    warmups: tuple[float, ...] = ()
    schedulers: frozenset[str] = frozenset()
    schedule: str | None = None
    running: bool = False
    diverged: bool = False
    notes: tuple[str, ...] = ()
