"""The report of an audit: its faults, its curves and its estimated parameters."""

import numpy as np

from lrkit import logs
from lrkit.audit import Audit
from lrkit.audit.faults import format_position
from lrkit.identification.filters import select_rows_and_jumps
from lrkit.identification.samples import Samples
from lrkit.report.blocks import Block, Chart, Heading, Paragraph, Series, Table

_LINE_POINT_COUNT = 1500
#: More markers for logged learning rates would hide the lines.
_MARKER_COUNT = 100
#: A loss that varies by more than this ratio is plotted on a logarithmic axis.
_MAX_LINEAR_AXIS_RATIO = 10
#: Longer lists of drops or restarts are truncated.
_MAX_LISTED_POSITIONS = 20
#: The label of each field of `Audit.as_dict` that the parameter table shows.
_FIELD_LABELS = {
    "format": "format",
    "rate_field": "learning rate field",
    "position_field": "position field",
    "loss_field": "loss field",
    "warmup": "warmup ({axis}s)",
    "peak": "peak",
    "floor": "floor",
    "total": "total ({axis}s)",
    "drops": "drops ({axis}s)",
    "restarts": "restarts ({axis}s)",
}


def build_summary(audit: Audit) -> list[Block]:
    """Return the blocks for a terminal: the faults, the learning rate chart and the notes."""
    return [*_describe_result(audit), build_lr_chart(audit), *map(Paragraph, audit.notes)]


def build_page(audit: Audit) -> list[Block]:
    """Return the blocks for an HTML page, which adds the loss and the estimated parameters."""
    return [
        *_describe_result(audit),
        build_lr_chart(audit),
        *_build_loss_charts(audit),
        Heading("Log fields and estimated parameters"),
        _build_parameter_table(audit),
        *map(Paragraph, audit.notes),
    ]


def build_lr_chart(audit: Audit) -> Chart:
    """Return a chart of the logged, fitted and expected learning rates, with the faults marked."""
    samples = select_rows_and_jumps(Samples.from_log(audit.log), _MARKER_COUNT)
    positions = np.linspace(samples.first_position, samples.last_position, _LINE_POINT_COUNT)
    fitted_positions = positions
    if audit.fit.discontinuities:
        fitted_positions = positions[positions < audit.fit.discontinuities[0].position]
    series = [
        Series("logged", samples.positions, samples.lrs, "dots"),
        Series("fitted", fitted_positions, audit.fitted(fitted_positions - audit.fit.offset)),
    ]
    if audit.expected:
        series.append(Series("expected", positions, audit.expected(positions), "dashed"))
    return Chart(audit.log.axis, "learning rate", series, marks=_list_fault_marks(audit))


def _describe_result(audit: Audit) -> list[Block]:
    """Return a paragraph for each fault and the advice, followed by the schedules."""
    blocks: list[Block] = [
        Paragraph(f"{fault.code}: {fault.message}", "warning") for fault in audit.faults
    ]
    if not audit.faults:
        blocks.append(Paragraph("No fault found.", "good"))
    if audit.advice:
        blocks.append(Paragraph(audit.advice, "warning"))
    blocks += [Paragraph(_describe_log(audit)), Paragraph(_describe_fitted_schedule(audit))]
    if audit.expected:
        blocks.append(Paragraph(f"Expected: {audit.expected.schedule}"))
    return blocks


def _describe_log(audit: Audit) -> str:
    log = audit.log
    return (
        f"{len(log.rates):,} learning rates in {log.rate_field!r}, from "
        f"{format_position(log, log.positions[0])} to {format_position(log, log.positions[-1])}. "
        f"Shape: {audit.shape}."
    )


def _describe_fitted_schedule(audit: Audit) -> str:
    accuracy = f"to within {audit.error:.2%} of the peak" if audit.error else "to the last digit"
    if not audit.fit.discontinuities:
        return f"Fitted, {accuracy}: {audit.schedule}"
    end = format_position(audit.log, audit.fit.discontinuities[0].position)
    return f"Fitted up to {end}, {accuracy}: {audit.schedule}"


def _list_fault_marks(audit: Audit) -> list[tuple[float, str]]:
    return [(fault.at, fault.code) for fault in audit.faults]


def _build_loss_charts(audit: Audit) -> list[Chart]:
    """Return one chart of the training and validation losses, or none if no loss is finite."""
    losses = {"training": audit.log.loss, "validation": audit.log.val_loss}
    series = [_downsample_loss(label, loss) for label, loss in losses.items() if loss]
    values = np.concatenate([np.empty(0), *(np.asarray(line.y) for line in series)])
    values = values[np.isfinite(values)]
    if not values.size:
        return []
    log_y = bool(values.min() > 0 and values.max() > _MAX_LINEAR_AXIS_RATIO * values.min())
    return [Chart(audit.log.axis, "loss", series, log_y=log_y, marks=_list_fault_marks(audit))]


def _downsample_loss(label: str, loss: logs.Series) -> Series:
    """Return the means of equal bins of `loss`, with NaN where a mean is not finite."""
    row_count = len(loss.values)
    bin_starts = np.arange(0, row_count, row_count // _LINE_POINT_COUNT + 1)
    means = np.add.reduceat(loss.values, bin_starts) / np.diff(bin_starts, append=row_count)
    return Series(label, loss.positions[bin_starts], np.where(np.isfinite(means), means, np.nan))


def _build_parameter_table(audit: Audit) -> Table:
    fields = audit.as_dict()
    rows = [
        (label.format(axis=audit.log.axis), _format_value(fields[name]))
        for name, label in _FIELD_LABELS.items()
        if fields[name] not in (None, [])
    ]
    return Table(("parameter", "value"), rows)


def _format_value(value: object) -> str:
    if isinstance(value, list):
        element_texts = [_format_value(element) for element in value[:_MAX_LISTED_POSITIONS]]
        if len(value) > _MAX_LISTED_POSITIONS:
            element_texts.append("…")
        return "; ".join(element_texts)
    return f"{value:,.10g}" if isinstance(value, int | float) else str(value)
