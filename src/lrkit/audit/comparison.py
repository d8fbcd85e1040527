"""Comparison of a log with its expected schedule."""

from dataclasses import replace

import numpy as np

from lrkit.array_types import FloatArray, IndexArray
from lrkit.audit import faults
from lrkit.audit.causes import CAUSE_DETECTORS, Evidence, detect_wrong_warmup
from lrkit.audit.faults import MIN_COMPLETE_FRACTION, Fault
from lrkit.audit.lr_faults import MAX_REMAINING_DECAY, detect_faults
from lrkit.identification.alignment import AlignedSchedule
from lrkit.identification.filters import remove_outliers
from lrkit.identification.result import ScheduleFit
from lrkit.identification.samples import MIN_SIGNIFICANT_LAG, Samples
from lrkit.logs import Log

#: A relative difference below this is not a fault, unless a known cause explains it exactly.
LOOSE_TOLERANCE = 0.01
#: Bounds the run time: the comparison uses about this many evenly spaced rows.
_COMPARED_ROW_COUNT = 400
#: It adds this many of the largest changes and errors, which even spacing would miss.
_EXTREME_ROW_COUNT = 20
#: If the peaks differ by more than this fraction, the fault is a mismatch despite other faults.
_PEAK_TOLERANCE = 0.05
#: An overrun of the schedule's end by at most this fraction of the run is too short to report.
_MAX_OVERRUN_FRACTION = 0.05
#: The number of points at which the unlogged part of a schedule is searched for its minimum.
_REMAINDER_GRID_SIZE = 200


def compare_with_expected(
    samples: Samples, fit: ScheduleFit, log: Log, expected: AlignedSchedule, running: bool
) -> list[Fault]:
    """Detect the faults of a log whose schedule is known.

    Args:
        samples: All rows.
        fit: The identified schedule.
        log: The source of the axis, the epoch length and the logged resumes.
        expected: The expected schedule on the log's axis.
        running: Whether the run may continue after the last row.

    Returns:
        The faults. A cause that explains the rows exactly takes precedence over an approximate
        match with `expected`.
    """
    compared_samples = _select_compared_rows(remove_outliers(samples), expected)
    strict_evidence = Evidence(compared_samples, fit, log, expected)
    loose_evidence = strict_evidence._replace(
        expected=replace(expected, relative_tolerance=LOOSE_TOLERANCE)
    )
    for evidence in (strict_evidence, loose_evidence):
        if evidence.expected.matches_samples(compared_samples) or _matches_per_epoch_stepping(
            evidence
        ):
            return _detect_wrong_length(evidence, running)
        for detect_cause in CAUSE_DETECTORS:
            fault = detect_cause(evidence)
            if fault:
                return [fault]
    warmup_fault = detect_wrong_warmup(loose_evidence)
    if warmup_fault:
        return [warmup_fault]

    # An early end does not explain learning rates that differ from the expected ones.
    explanatory_faults = [
        fault
        for fault in detect_faults(samples, fit, log, running)
        if fault.code not in ("cut-short", "warmup-unfinished")
    ]
    expected_peak = expected.schedule.peak
    if explanatory_faults and abs(fit.peak - expected_peak) < _PEAK_TOLERANCE * expected_peak:
        return explanatory_faults
    return [_describe_mismatch(loose_evidence)]


def _select_compared_rows(samples: Samples, expected: AlignedSchedule) -> Samples:
    """Return a subsample that includes the largest changes and the largest errors."""
    if len(samples) <= _COMPARED_ROW_COUNT:
        return samples
    change_indices = _find_largest_indices(np.abs(np.diff(samples.lrs)))
    error_indices = _find_largest_indices(np.abs(expected(samples.positions) - samples.lrs))
    even_indices = samples.select_indices(_COMPARED_ROW_COUNT)
    indices = np.concatenate([even_indices, change_indices, change_indices + 1, error_indices])
    return samples[np.unique(indices)]


def _find_largest_indices(values: FloatArray) -> IndexArray:
    return np.argpartition(values, -_EXTREME_ROW_COUNT)[-_EXTREME_ROW_COUNT:]


def _matches_per_epoch_stepping(evidence: Evidence) -> bool:
    """Return whether the log follows the expected decay, but is stepped only once per epoch."""
    samples, _, log, expected = evidence
    epoch_length = log.epoch_length
    if not epoch_length or log.axis != "step":
        return False

    def map_to_epoch_start(positions: FloatArray) -> FloatArray:
        epoch_starts = positions // epoch_length * epoch_length
        return np.where(positions < expected.warmup, positions, epoch_starts)

    return expected.matches_samples(samples, map_to_epoch_start)


def _detect_wrong_length(evidence: Evidence, running: bool) -> list[Fault]:
    """Detect a run that has the expected learning rates, but ends too late or too early."""
    samples, _, log, expected = evidence
    last_position = samples.last_position
    total = expected.total
    max_overrun = max(
        _MAX_OVERRUN_FRACTION * last_position, MIN_SIGNIFICANT_LAG * samples.resolution
    )
    if total and last_position - total > max_overrun:
        middle_lr, final_lr = expected(np.array([total / 2, total]))
        if final_lr == 0:
            return [faults.build_zero_lr_fault(log, total, last_position)]
        return [faults.build_ended_early_fault(log, total)] if final_lr < middle_lr else []
    if running:
        return []
    next_position = last_position + samples.logging_interval
    if next_position < expected.warmup:
        return [faults.build_unfinished_warmup_fault(log)]
    if total and next_position + samples.resolution < MIN_COMPLETE_FRACTION * total:
        min_lr = expected(np.linspace(last_position, total, _REMAINDER_GRID_SIZE)).min()
        if samples.lrs[-1] - min_lr > MAX_REMAINING_DECAY * (expected.schedule.peak - min_lr):
            return [faults.build_cut_short_fault(log, total)]
    return []


def _describe_mismatch(evidence: Evidence) -> Fault:
    """Report the first row that differs, and whether a constant scale explains all rows."""
    samples, fit, log, expected = evidence
    index = evidence.find_first_outlier()
    position = float(samples.positions[index])
    scale = None
    if fit.peak and expected.schedule.peak:
        ratio = fit.peak / expected.schedule.peak
        rescaled_samples = Samples(
            samples.positions, samples.lrs / ratio, samples.tolerances / ratio
        )
        scale = ratio if expected.matches_samples(rescaled_samples) else None
    expected_lr = float(expected(position))
    return faults.build_mismatch_fault(log, position, samples.lrs[index], expected_lr, scale)
