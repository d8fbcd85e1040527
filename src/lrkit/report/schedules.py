"""The report of `lrkit show`, and the learning-rate chart that other reports include."""

from collections.abc import Iterator, Sequence
from itertools import islice

from lrkit.report.blocks import Block, Chart, Heading, Paragraph, Series, Table
from lrkit.schedule import Schedule
from lrkit.schedule.peaks import REFERENCE_PEAK
from lrkit.schedule.sampling import get_plot_horizon, sample_schedule
from lrkit.schedule.schedule import format_label

_MAX_TABLE_ROWS = 12
_NO_PEAK_NOTE = (
    f"The schedule has no peak, so its learning rates are shown for a peak of {REFERENCE_PEAK:g}. "
    "In training, the peak is the optimizer's learning rate."
)


def build_lr_chart(schedules: Sequence[Schedule], labels: Sequence[str]) -> Chart:
    """Build a chart of bound `schedules`, with one of `labels` for each."""
    end = max(get_plot_horizon(schedule.timeline) for schedule in schedules)
    series = [
        Series(label, *sample_schedule(schedule.timeline, end))
        for label, schedule in zip(labels, schedules, strict=True)
    ]
    return Chart("step", "learning rate", series)


def describe_schedules(
    schedules: Sequence[Schedule],
    positions: Sequence[str],
    lrs_by_schedule: Sequence[Sequence[float]],
) -> Iterator[Block]:
    """Yield a chart of all schedules, and then a section about each one.

    Args:
        schedules: The bound schedules.
        positions: The positions that the user requested, in their original text.
        lrs_by_schedule: For each schedule, its learning rates at `positions`.
    """
    yield build_lr_chart(schedules, [format_label(schedule) for schedule in schedules])
    for schedule, lrs in zip(schedules, lrs_by_schedule, strict=True):
        yield Heading(str(schedule))
        total_text = _format_step(schedule, schedule.total) if schedule.total else "unbounded"
        yield Paragraph(f"Steps: {total_text}")
        if not schedule.has_peak:
            yield Paragraph(_NO_PEAK_NOTE)
        yield _build_phase_table(schedule)
        cycle_table = _build_cycle_table(schedule)
        if len(cycle_table.rows) > 1:
            yield cycle_table
        if positions:
            rows = list(zip(positions, map(_format_lr, lrs), strict=True))
            yield Table(["step", "learning rate"], rows)
        for finding in schedule.check():
            yield Paragraph(f"{finding.code}: {finding.message}", "warning")


def _build_phase_table(schedule: Schedule) -> Table:
    rows = [
        [
            phase.shape,
            _format_step(schedule, phase.start),
            _format_step(schedule, phase.end),
            _format_lr(phase.first),
            _format_lr(phase.last),
        ]
        for phase in islice(schedule.phases(), _MAX_TABLE_ROWS + 1)
    ]
    return _build_truncated_table(["phase", "start", "end", "start lr", "end lr"], rows)


def _build_cycle_table(schedule: Schedule) -> Table:
    rows = [
        [
            str(cycle.index),
            _format_step(schedule, cycle.start),
            _format_step(schedule, cycle.end),
            _format_lr(cycle.peak),
            _format_lr(cycle.floor),
        ]
        for cycle in schedule.cycles[: _MAX_TABLE_ROWS + 1]
    ]
    return _build_truncated_table(["cycle", "start", "end", "peak", "floor"], rows)


def _build_truncated_table(header: list[str], rows: list[list[str]]) -> Table:
    if len(rows) <= _MAX_TABLE_ROWS:
        return Table(header, rows)
    truncation_row = ["and more"] + [""] * (len(header) - 1)
    return Table(header, [*rows[:_MAX_TABLE_ROWS], truncation_row])


def _format_lr(lr: float | None) -> str:
    return "–" if lr is None else f"{lr:.6g}"


def _format_step(schedule: Schedule, step: int | None) -> str:
    if step is None:
        return "–"
    steps_per_epoch = schedule.run_length.steps_per_epoch
    if steps_per_epoch and step:
        return f"{step:,} ({float(step / steps_per_epoch):.4g} ep)"
    return f"{step:,}"
