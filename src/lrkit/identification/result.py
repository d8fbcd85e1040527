"""The result of identifying a schedule."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Shape = Literal[
    "constant", "linear", "cosine", "sgdr", "step", "exponential", "polynomial", "inverse-sqrt",
    "one-cycle", "cyclic", "wsd", "plateau", "other",
]  # fmt: skip


class Candidate(NamedTuple):
    """A constructor call that may reproduce the logged learning rates.

    Attributes:
        constructor: The name of a function in `lrkit.schedule`.
        peak: The peak learning rate.
        arguments: The keyword arguments, with lengths as numbers on the log's axis.
    """

    constructor: str
    peak: float
    arguments: dict[str, Any]


class Discontinuity(NamedTuple):
    """An unintended deviation of the learning rate from its schedule, as after a faulty resume.

    Attributes:
        position: The first position after the deviation.
        lr_before: The last learning rate before it.
        lr_after: The first learning rate after it.
        is_reset: Whether the schedule starts again, as opposed to moving to another step.
    """

    position: float
    lr_before: float
    lr_after: float
    is_reset: bool


@dataclass(frozen=True)
class ScheduleFit:
    """The shape and the parameters of the schedule that a log follows.

    Attributes:
        shape: The name of the shape.
        peak: The peak learning rate.
        offset: The log position of the schedule's step 0.
        warmup: The length of the warmup, counted from `offset`.
        floor: The final learning rate, if the log determines it.
        total: The length to the end of the decay, counted from `offset`, if the log determines it.
        drops: The log positions of the drops of a step decay.
        restarts: The log positions of the warm restarts.
        discontinuities: The deviations from the schedule. The fit describes the rows before them.
        ends_in_warmup: Whether the log ends before the warmup does.
        rebounds: Whether a cosine rises again after `total`.
        candidates: The constructor calls to try, the simplest first.
        alternative_shapes: Other shapes, equally simple, that yield the same printed values.
        caveats: Sentences that state what the log cannot determine.
    """

    shape: Shape
    peak: float
    offset: float = 0.0
    warmup: float = 0.0
    floor: float | None = None
    total: float | None = None
    drops: tuple[float, ...] = ()
    restarts: tuple[float, ...] = ()
    discontinuities: tuple[Discontinuity, ...] = ()
    ends_in_warmup: bool = False
    rebounds: bool = False
    candidates: tuple[Candidate, ...] = ()
    alternative_shapes: tuple[Shape, ...] = ()
    caveats: tuple[str, ...] = ()

    @property
    def end_position(self) -> float | None:
        """The log position at which the decay ends, if the log determines it."""
        return None if self.total is None else self.total + self.offset
