"""Detection of likely mistakes in a schedule, before it is used for training."""

from fractions import Fraction
from typing import NamedTuple

from lrkit.schedule.grids import ExplicitGrid
from lrkit.schedule.segments import StepDecaySegment
from lrkit.schedule.timeline import Timeline
from lrkit.schedule.units import UNBOUNDED_STEP

#: A warmup over more of the run than this is usually a length in the wrong unit.
_MAX_WARMUP_FRACTION = 0.25
#: A warmup of the run's length divided by this is long enough for Adam, whatever its β₂.
_SUFFICIENT_WARMUP_DIVISOR = 10
#: A learning rate at or below this fraction of the peak no longer changes the weights.
_VANISHING_LR_RATIO = 1e-6
#: The tail of an ordinary decay can vanish, but not for more of the run than this.
_MAX_VANISHING_FRACTION = 0.25
_VANISHING_SAMPLE_COUNT = 40


class Finding(NamedTuple):
    """A likely mistake in a schedule.

    Attributes:
        code: A stable identifier, such as `"long-warmup"`.
        message: The description, with a suggested fix.
    """

    code: str
    message: str


def check_timeline(
    timeline: Timeline, steps_per_epoch: Fraction | None, beta2: float | None
) -> list[Finding]:
    """Run all checks.

    Args:
        timeline: The timeline to check. Only the warmup of an unbounded one is checked.
        steps_per_epoch: If known, messages also state lengths in epochs.
        beta2: Adam's β₂, or None for another optimizer.

    Returns:
        The findings.
    """
    findings = [_check_short_warmup(timeline, beta2)]
    if timeline.total is not None:
        findings += [
            _check_last_cycle(timeline, steps_per_epoch),
            _check_long_warmup(timeline, steps_per_epoch),
            _check_unused_drop(timeline, steps_per_epoch),
            _check_vanishing_lr(timeline),
        ]
    return [finding for finding in findings if finding is not None]


def _check_short_warmup(timeline: Timeline, beta2: float | None) -> Finding | None:
    """Require half of the 2/(1 − β₂) Adam warmup steps that Ma and Yarats (2021) suggest."""
    if beta2 is None or not beta2 < 1:
        return None
    recommended_steps = round(2 / (1 - beta2))
    sufficient_steps = max(timeline.stop // _SUFFICIENT_WARMUP_DIVISOR, 1)
    first_phase = timeline.resolve_phase(0)
    warmup_steps = first_phase.stop if first_phase.is_increasing else 0
    if warmup_steps >= min(recommended_steps / 2, sufficient_steps):
        return None
    suggestion = (
        f"{recommended_steps} steps" if recommended_steps <= sufficient_steps else "10% of the run"
    )
    return Finding(
        "short-warmup",
        f"A warmup of {warmup_steps} steps is short for Adam with beta2={beta2:g}, whose second "
        f"moment stabilizes after about 2/(1 - beta2) = {recommended_steps} steps. If early "
        f"training is unstable, lengthen the warmup to {suggestion}.",
    )


def _check_last_cycle(timeline: Timeline, steps_per_epoch: Fraction | None) -> Finding | None:
    cycle = timeline.cycles[-1]
    if cycle.end is None or cycle.end <= timeline.stop:
        return None
    alternative_totals = " or ".join(
        _format_steps(total, steps_per_epoch) for total in (cycle.start, cycle.end) if total
    )
    peak_fraction = timeline.compute_lr(timeline.stop) / (timeline.cycles.max_peak or 1)
    return Finding(
        "ends-mid-cycle",
        f"The run ends in the middle of a cycle, at {peak_fraction:.1%} of the peak, so its last "
        f"{_format_steps(timeline.stop - cycle.start, steps_per_epoch)} produce no snapshot. To "
        f"end on a minimum, train for {alternative_totals}, or pass cycles= instead of period=.",
    )


def _check_long_warmup(timeline: Timeline, steps_per_epoch: Fraction | None) -> Finding | None:
    if timeline.warmup <= _MAX_WARMUP_FRACTION * timeline.stop:
        return None
    return Finding(
        "long-warmup",
        f"The warmup takes {timeline.warmup / timeline.stop:.0%} of the run: "
        f"{_format_steps(timeline.warmup, steps_per_epoch)} of {timeline.stop}. "
        "A typical warmup takes 1% to 10%.",
    )


def _check_unused_drop(timeline: Timeline, steps_per_epoch: Fraction | None) -> Finding | None:
    segment = timeline.sections[-1].segment
    if not (isinstance(segment, StepDecaySegment) and isinstance(segment.grid, ExplicitGrid)):
        return None
    next_drop = segment.grid.get_start(segment.grid.find_index(timeline.stop) + 1)
    if next_drop == UNBOUNDED_STEP:
        return None
    return Finding(
        "unused-drop",
        f"The run ends after {_format_steps(timeline.stop, steps_per_epoch)}, before the drop at "
        f'{_format_steps(next_drop, steps_per_epoch)}. Positions such as "60%" fit any run.',
    )


def _check_vanishing_lr(timeline: Timeline) -> Finding | None:
    threshold = _VANISHING_LR_RATIO * timeline.cycles.max_peak
    sample_steps = [
        timeline.stop * (index + 0.5) / _VANISHING_SAMPLE_COUNT
        for index in range(_VANISHING_SAMPLE_COUNT)
    ]
    vanishing_count = sum(timeline.compute_lr(step) <= threshold for step in sample_steps)
    vanishing_fraction = vanishing_count / _VANISHING_SAMPLE_COUNT
    if vanishing_fraction <= _MAX_VANISHING_FRACTION:
        return None
    return Finding(
        "vanishing-rate",
        f"For about {vanishing_fraction:.0%} of the run, the learning rate is below "
        f"{_VANISHING_LR_RATIO:g} times the peak, so those steps have no effect. A length without "
        'a unit is in steps: for epochs, write "10ep".',
    )


def _format_steps(steps: int, steps_per_epoch: Fraction | None) -> str:
    if not steps_per_epoch:
        return f"{steps} steps"
    return f"{steps} steps ({float(steps / steps_per_epoch):.6g} epochs)"
