"""Estimation of the peak for an expected schedule that omits it."""

from dataclasses import replace

import numpy as np

from lrkit.audit.comparison import LOOSE_TOLERANCE
from lrkit.errors import InputError, ScheduleError
from lrkit.identification.alignment import AlignedSchedule
from lrkit.identification.rounding import FLOAT32_DIGITS, round_significant
from lrkit.identification.samples import Samples

#: Bounds the run time: a peak is estimated and tested on about this many rows.
_FITTED_ROW_COUNT = 400


def fill_expected_peak(
    expected: AlignedSchedule, samples: Samples, fitted_peak: float
) -> AlignedSchedule:
    """Set the peak of `expected` from the log, so that a comparison checks only the shape.

    Args:
        expected: A schedule without a peak.
        samples: The rows of the log, without outliers.
        fitted_peak: The positive peak that was identified without `expected`.

    Returns:
        `expected` with `fitted_peak`. If only the least-squares peak matches the rows, with that:
        `fitted_peak` is an extrapolation when the log does not include the end of the warmup.

    Raises:
        InputError: If `expected` is invalid with that peak, because its floor is higher.
    """
    try:
        # A factor, as in `cosine() * 0.5`, makes the highest value differ from the argument.
        factor = expected.schedule.fill_peak(fitted_peak).peak / fitted_peak
        peak = fitted_peak / (factor or 1)
        filled_schedule = _fill_peak(expected, peak)
    except ScheduleError as error:
        raise InputError(
            f"`expect` has no peak, and is invalid with the peak of the log, {fitted_peak:.3g}. "
            f"Set its `peak`, or correct this error: {error}"
        ) from error
    rows = samples.select_rows(_FITTED_ROW_COUNT)
    if _matches_within_loose_tolerance(filled_schedule, rows):
        return filled_schedule
    try:
        refitted_schedule = _fill_peak(expected, _estimate_peak(expected, rows, peak))
    except ScheduleError:
        return filled_schedule
    return (
        refitted_schedule
        if _matches_within_loose_tolerance(refitted_schedule, rows)
        else filled_schedule
    )


def _fill_peak(expected: AlignedSchedule, peak: float) -> AlignedSchedule:
    schedule = expected.schedule.fill_peak(round_significant(peak, FLOAT32_DIGITS))
    return replace(expected, schedule=schedule)


def _matches_within_loose_tolerance(expected: AlignedSchedule, samples: Samples) -> bool:
    return replace(expected, relative_tolerance=LOOSE_TOLERANCE).matches_samples(samples)


def _estimate_peak(expected: AlignedSchedule, samples: Samples, initial_peak: float) -> float:
    """Return the least-squares peak, treating the learning rates as affine in the peak."""
    initial_lrs = _fill_peak(expected, initial_peak)(samples.positions)
    doubled_lrs = _fill_peak(expected, 2 * initial_peak)(samples.positions)
    slopes = (doubled_lrs - initial_lrs) / initial_peak
    corrections, *_ = np.linalg.lstsq(slopes[:, None], samples.lrs - initial_lrs)
    return initial_peak + float(corrections[0])
