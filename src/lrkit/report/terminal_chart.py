"""Rendering of a `Chart` as lines of braille characters."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from plotille import Canvas
from rich.text import Text

from lrkit.array_types import FloatArray
from lrkit.report.blocks import Chart, Series

_COLORS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_ROW_COUNT = 12
_MIN_COLUMN_COUNT = 20
_MAX_CHART_WIDTH = 100
_MARGIN_WIDTH = 11
_DOTS_PER_COLUMN = 2
_DOTS_PER_ROW = 4
_BLANK_BRAILLE = "\u2800"


class _Axis(NamedTuple):
    """The range of an axis. On a logarithmic axis, `low` and `high` are base-10 logarithms."""

    low: float
    high: float
    is_log: bool

    def to_indices(self, coordinates: FloatArray, index_count: int) -> FloatArray:
        """Return the nearest of `index_count` evenly spaced positions for each coordinate."""
        fractions = (coordinates - self.low) / (self.high - self.low or 1)
        indices: FloatArray = np.round(fractions.clip(0, 1) * (index_count - 1))
        return indices

    def format_limits(self, linear_format: str) -> tuple[str, str]:
        if self.is_log:
            return f"{10**self.low:.3g}", f"{10**self.high:.3g}"
        return format(self.low, linear_format), format(self.high, linear_format)


def render_chart(chart: Chart, terminal_width: int) -> Text:
    """Return `chart` with its axes and legend, or empty text if it has no finite point.

    Args:
        chart: The chart to render.
        terminal_width: The number of available columns.
    """
    points = [_get_finite_points(series, chart) for series in chart.series]
    all_x = np.concatenate([x for x, _ in points])
    all_y = np.concatenate([y for _, y in points])
    if not all_x.size:
        return Text()
    x_axis = _Axis(all_x.min(), all_x.max(), chart.log_x)
    y_axis = _select_y_axis(all_y, chart.log_y)

    available_columns = min(terminal_width, _MAX_CHART_WIDTH) - _MARGIN_WIDTH - 1
    column_count = max(available_columns, _MIN_COLUMN_COUNT)
    dot_width = column_count * _DOTS_PER_COLUMN
    dot_height = _ROW_COUNT * _DOTS_PER_ROW
    canvas = Canvas(column_count, _ROW_COUNT, xmax=dot_width, ymax=dot_height)
    for index, (x, y) in enumerate(points):
        dots = np.column_stack([x_axis.to_indices(x, dot_width), y_axis.to_indices(y, dot_height)])
        _draw_series(canvas, dots, chart.series[index], _get_color(chart, index))

    lines = [
        Text(chart.y_label, "dim"),
        *_render_rows(canvas, y_axis),
        *_render_x_axis(chart, x_axis, column_count),
        *_render_legend(chart),
    ]
    return Text("\n").join(lines)


def _get_finite_points(series: Series, chart: Chart) -> tuple[FloatArray, FloatArray]:
    """Return the drawable points, as logarithms on a logarithmic axis."""
    x = np.asarray(series.x, float)
    y = np.asarray(series.y, float)
    with np.errstate(all="ignore"):
        x = np.log10(x) if chart.log_x else x
        y = np.log10(y) if chart.log_y else y
    is_finite = np.isfinite(x) & np.isfinite(y)
    return x[is_finite], y[is_finite]


def _select_y_axis(values: FloatArray, is_log: bool) -> _Axis:
    """Start a linear axis at 0, unless the values would then vary within its upper half only."""
    low = float(values.min())
    high = float(values.max())
    varies_in_upper_half = high / 2 < low < high
    if not (is_log or varies_in_upper_half):
        low = min(low, 0)
    return _Axis(low, high, is_log)


def _get_color(chart: Chart, series_index: int) -> str:
    return _COLORS[chart.get_color_index(series_index) % len(_COLORS)]


def _draw_series(canvas: Canvas, dots: FloatArray, series: Series, color: str) -> None:
    # A long series maps many consecutive points to one dot, and the canvas draws in Python.
    is_new_dot = np.diff(dots, axis=0, prepend=-1).any(axis=1)
    distinct_dots = dots[is_new_dot].tolist()
    for x, y in distinct_dots:
        canvas.point(x, y, color=color)
    if series.style != "dots":
        for (x0, y0), (x1, y1) in pairwise(distinct_dots):
            canvas.line(x0, y0, x1, y1, color=color)


def _render_rows(canvas: Canvas, y_axis: _Axis) -> Iterator[Text]:
    low_label, high_label = y_axis.format_limits(".3g")
    ticks = {0: f"{high_label} ┤", _ROW_COUNT - 1: f"{low_label} ┤"}
    for index, row in enumerate(canvas.plot().replace(_BLANK_BRAILLE, " ").splitlines()):
        tick = ticks.get(index, "│").rjust(_MARGIN_WIDTH)
        yield Text.assemble((tick, "dim"), Text.from_ansi(row))


def _render_x_axis(chart: Chart, x_axis: _Axis, column_count: int) -> Iterator[Text]:
    positions = np.array([position for position, _ in chart.marks], float)
    marked_columns = x_axis.to_indices(
        np.log10(positions) if chart.log_x else positions, column_count
    )
    rule = "".join("▲" if column in marked_columns else "─" for column in range(column_count))
    yield Text("└".rjust(_MARGIN_WIDTH) + rule, "dim")

    low_label, high_label = x_axis.format_limits(",.12g")
    title = chart.x_label.center(column_count - len(low_label) - len(high_label))
    yield Text(" " * _MARGIN_WIDTH + low_label + title + high_label, "dim")


def _render_legend(chart: Chart) -> Iterator[Text]:
    if len(chart.series) > 1:
        for index, series in enumerate(chart.series):
            if series.label:
                yield Text(" " * _MARGIN_WIDTH + f"⠤⠤ {series.label}", _get_color(chart, index))
