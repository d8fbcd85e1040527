"""The choice of the converted schedule, and its comparison with the source at every step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lrkit.array_types import FloatArray, IndexArray
from lrkit.converters.interface import SampledSchedule, create_missing_length_error
from lrkit.converters.matching import match_single_schedule
from lrkit.converters.piecewise import MAX_POINTS, build_piecewise_schedule
from lrkit.converters.samples import APPROXIMATE_PRECISION, LrSamples
from lrkit.errors import ScheduleError
from lrkit.schedule import Schedule

_MAX_DIFFERENCES = 20
_MAX_DIFFERENCES_IN_MESSAGE = 3
#: A polyline whose error exceeds this fraction of the peak is rejected.
_MAX_POLYLINE_ERROR = 0.01
#: An error above this fraction of the peak cannot be the rounding of a float32 learning rate.
_MAX_ROUNDING_ERROR = 1e-3
#: A text of more characters is hard to read, so a shorter approximation is offered with it.
_MAX_READABLE_TEXT_LENGTH = 400


class Difference(NamedTuple):
    """A range of consecutive steps at which the result differs from the source.

    Attributes:
        start: The first step of the range.
        end: The step after its last.
        at: The step with the largest difference.
        theirs: The learning rate of the source at that step.
        ours: The learning rate of the result at that step.
    """

    start: int
    end: int
    at: int
    theirs: float
    ours: float


class Approximation(NamedTuple):
    """A single constructor call that is close to the source.

    Attributes:
        schedule: Its text.
        largest_gap: Its largest difference from the source, as a fraction of the peak.
    """

    schedule: str
    largest_gap: float


class Conversion(NamedTuple):
    """A converted schedule and its comparison with the source.

    Attributes:
        schedule: The converted schedule.
        source: The name of the source.
        compared: The number of steps that were compared.
        differing: The number of steps at which the learning rates differ.
        differences: The first ranges of such steps.
        largest_gap: The largest difference, as a fraction of the peak.
        notes: Messages about what the conversion does not preserve.
        nearest: A short approximation, if the text of `schedule` is long and one exists.
    """

    schedule: Schedule
    source: str
    compared: int = 0
    differing: int = 0
    differences: Sequence[Difference] = ()
    largest_gap: float = 0.0
    notes: Sequence[str] = ()
    nearest: Approximation | None = None

    @property
    def messages(self) -> list[str]:
        """A description of the differences, if there are any, followed by the notes."""
        if not self.differing:
            return list(self.notes)
        examples = "; ".join(
            f"step {difference.at} has {difference.theirs:.9g} in the source and "
            f"{difference.ours:.9g} in the result"
            for difference in self.differences[:_MAX_DIFFERENCES_IN_MESSAGE]
        )
        summary = (
            f"The learning rates differ from those of {self.source} at {self.differing:,} of "
            f"{self.compared:,} steps, by at most {self.largest_gap:.2g} of the peak: {examples}."
        )
        return [summary, *self.notes]

    def to_json(self) -> dict[str, Any]:
        """Return the object that `lrkit convert --json` prints."""
        return self._asdict() | {
            "schedule": str(self.schedule),
            "differences": [difference._asdict() for difference in self.differences],
            "nearest": self.nearest._asdict() if self.nearest else None,
        }


def build_conversion(source: SampledSchedule) -> Conversion:
    """Build the schedule for `source`, and compare the two at every sampled step.

    Args:
        source: The samples of another library's schedule.

    Returns:
        The schedule and the comparison.

    Raises:
        ScheduleError: An unbounded source has no closed form, or no polyline approximates `source`.
    """
    samples = source.samples
    schedule = _select_schedule(source)
    mismatched_steps = samples.find_mismatched_steps(schedule)
    errors = samples.compute_relative_errors(schedule)
    max_error = float(errors.max())
    notes = list(source.notes)
    if len(mismatched_steps):
        notes.append(_explain_mismatches(source.name, schedule, max_error))
    approximation = None
    if len(str(schedule)) > _MAX_READABLE_TEXT_LENGTH:
        notes.extend(_describe_epoch_schedule(source))
        approximation = _find_approximation(samples)
    return Conversion(
        schedule=schedule,
        source=source.name,
        compared=len(samples),
        differing=len(mismatched_steps),
        differences=list(_iterate_differences(schedule, samples, mismatched_steps, errors)),
        largest_gap=max_error,
        notes=notes,
        nearest=approximation,
    )


def _select_schedule(source: SampledSchedule) -> Schedule:
    if source.candidate is not None and _differs_only_by_rounding(source.candidate, source.samples):
        return source.candidate
    schedule = build_piecewise_schedule(source.samples, source.is_unbounded)
    if schedule is None:
        raise create_missing_length_error(source.name)
    return schedule


def _differs_only_by_rounding(schedule: Schedule, samples: LrSamples) -> bool:
    """Return whether all large errors are at phase boundaries, which float32 can shift."""
    try:
        errors = samples.compute_relative_errors(schedule)
    except ScheduleError:  # the schedule ends before the samples do
        return False
    for step in np.flatnonzero(errors > _MAX_ROUNDING_ERROR).tolist():
        phase = schedule.timeline.resolve_phase(step)
        if step not in (phase.start, phase.stop - 1):
            return False
    return True


def _explain_mismatches(source_name: str, schedule: Schedule, max_error: float) -> str:
    """Return a note on the cause of the mismatches, or reject an inaccurate polyline."""
    if not schedule.spec.has_call("points"):
        return f"The cause is rounding in {source_name}, which can shift a restart or a drop."
    if max_error > _MAX_POLYLINE_ERROR:
        raise ScheduleError(
            f"{source_name} has no closed form in lrkit, and {MAX_POINTS:,} points cannot "
            "approximate it. Write the intended schedule directly, such as sgdr(…)."
        )
    return f"The source has no closed form in lrkit, so {MAX_POINTS:,} points approximate it."


def _describe_epoch_schedule(source: SampledSchedule) -> Iterator[str]:
    """Yield a note if `source` is stepped once per epoch and has a closed form in epochs."""
    if source.epoch_samples is None:
        return
    schedule = match_single_schedule(source.epoch_samples)
    if schedule is not None:
        yield (
            "The text is long because the learning rate changes only once per epoch. Counted in "
            f'epochs, it is {schedule}: write those lengths as "10ep" for a learning rate that '
            "changes at every step."
        )


def _find_approximation(samples: LrSamples) -> Approximation | None:
    schedule = match_single_schedule(replace(samples, precision=APPROXIMATE_PRECISION))
    if schedule is None:
        return None
    return Approximation(str(schedule), float(samples.compute_relative_errors(schedule).max()))


def _iterate_differences(
    schedule: Schedule, samples: LrSamples, mismatched_steps: IndexArray, errors: FloatArray
) -> Iterator[Difference]:
    """Yield the first ranges of consecutive `mismatched_steps`."""
    if len(mismatched_steps) == 0:
        return
    split_indices = np.flatnonzero(np.diff(mismatched_steps) > 1)[:_MAX_DIFFERENCES] + 1
    for steps in np.split(mismatched_steps, split_indices)[:_MAX_DIFFERENCES]:
        worst_step = int(steps[errors[steps].argmax()])
        yield Difference(
            start=int(steps[0]),
            end=int(steps[-1]) + 1,
            at=worst_step,
            theirs=float(samples.values[worst_step]),
            ours=schedule(worst_step),
        )
