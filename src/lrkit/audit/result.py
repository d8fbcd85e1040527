"""The result of an audit."""

from dataclasses import dataclass
from typing import Any

from lrkit.audit.faults import Fault
from lrkit.identification.alignment import AlignedSchedule
from lrkit.identification.result import ScheduleFit, Shape
from lrkit.logs import Log
from lrkit.schedule import Schedule

#: Removes floating-point noise from fractional epochs in JSON.
_POSITION_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Audit:
    """A log, the schedule that it followed, and its faults. Lengths are on the log's axis.

    Attributes:
        log: The audited log.
        fit: The shape and the estimated parameters.
        fitted: `schedule` as a function of log positions, counted from `fit.offset`.
        error: The largest difference between `schedule` and a logged learning rate beyond its
            printed digits, as a fraction of the peak.
        expected: The expected schedule as a function of log positions, if there is one.
        faults: The faults, each with a `code`, a position `at` and a `message`.
        advice: What to check if the schedule has no fault but the loss did not decrease.
        notes: The choices made in reading the log, and what the log cannot determine.
    """

    log: Log
    fit: ScheduleFit
    fitted: AlignedSchedule
    error: float
    expected: AlignedSchedule | None
    faults: tuple[Fault, ...]
    advice: str | None
    notes: tuple[str, ...]

    @property
    def shape(self) -> Shape:
        """The name of the schedule's shape, such as "cosine"."""
        return self.fit.shape

    @property
    def warmup(self) -> float:
        """The length of the warmup."""
        return self.fit.warmup

    @property
    def schedule(self) -> Schedule:
        """The simplest schedule that yields the logged learning rates, up to any faulty resume."""
        return self.fitted.schedule

    def as_dict(self) -> dict[str, Any]:
        """Return the object that `lrkit audit --json` prints."""
        log = self.log
        fit = self.fit
        return {
            "format": log.format,
            "rate_field": log.rate_field,
            "position_field": log.position_field,
            "loss_field": log.loss.field if log.loss else None,
            "axis": log.axis,
            "points": len(log.rates),
            "first": [_serialize_position(log.positions[0]), float(log.rates[0])],
            "last": [_serialize_position(log.positions[-1]), float(log.rates[-1])],
            "max_lr": float(log.rates.max()),
            "shape": fit.shape,
            "warmup": _serialize_position(fit.warmup),
            "peak": fit.peak,
            "floor": fit.floor,
            "total": _serialize_position(fit.total) if fit.total else fit.total,
            "drops": [_serialize_position(position) for position in fit.drops],
            "restarts": [_serialize_position(position) for position in fit.restarts],
            "schedule": str(self.schedule),
            "offset": _serialize_position(fit.offset),
            "error": self.error,
            "expected": str(self.expected.schedule) if self.expected else None,
            "faults": [
                {**fault._asdict(), "at": _serialize_position(fault.at)} for fault in self.faults
            ],
            "advice": self.advice,
            "notes": list(self.notes),
        }


def _serialize_position(position: float) -> float:
    """Return an int for a whole position, else a rounded float."""
    return int(position) if position % 1 == 0 else round(float(position), _POSITION_DECIMALS)
