"""Rendering of a `Chart` as a Matplotlib figure."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lrkit.report.blocks import Chart
from lrkit.schedule.plot import PALETTE, add_legend, create_axes

_LINE_PROPERTIES: dict[str, dict[str, Any]] = {
    "line": {},
    "dashed": {"linestyle": "--"},
    "steps": {"drawstyle": "steps-post"},
    "dots": {"linestyle": "none", "marker": "o", "markersize": 4},
    "line+dots": {"marker": "o", "markersize": 4},
}
_MARK_COLOR = "#b3261e"
# Ratios of a logarithmic axis's limits below which its minor tick labels do not overlap.
_MAX_RATIO_FOR_ALL_LABELS = 4
_MAX_RATIO_FOR_SPARSE_LABELS = 300


def draw_chart(chart: Chart, width: float = 8.0) -> Figure:
    """Return `chart` as a figure that is `width` inches wide."""
    figure, axes = create_axes(chart.x_label, chart.y_label, width)
    for index, series in enumerate(chart.series):
        color = PALETTE[chart.get_color_index(index) % len(PALETTE)]
        properties = _LINE_PROPERTIES[series.style]
        axes.plot(series.x, series.y, label=series.label, color=color, **properties)
    if all(np.asarray(series.x).dtype.kind == "i" for series in chart.series):
        axes.xaxis.set_major_locator(MaxNLocator(int(width), integer=True, steps=[1, 2, 5, 10]))
    if chart.log_x:
        axes.set_xscale("log")
    if chart.log_y:
        _set_log_y_scale(axes)
    for position, label in chart.marks:
        _draw_mark(axes, position, label)
    add_legend(figure, axes)
    return figure


def _set_log_y_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high / low < _MAX_RATIO_FOR_ALL_LABELS:
        labeled_digits = "123456789"
    elif high / low < _MAX_RATIO_FOR_SPARSE_LABELS:
        labeled_digits = "125"
    else:
        labeled_digits = ""

    def format_minor_tick(value: float, _: int | None) -> str:
        leading_digit = f"{value:e}"[0]
        return f"{value:g}" if leading_digit in labeled_digits else ""

    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(FuncFormatter(format_minor_tick))


def _draw_mark(axes: Axes, position: float, label: str) -> None:
    axes.axvline(position, color=_MARK_COLOR, linewidth=1, linestyle=":")
    axes.annotate(
        label,
        (position, 1),
        xycoords=("data", "axes fraction"),
        color=_MARK_COLOR,
        rotation=90,
        ha="right",
        va="top",
        fontsize=8,
        parse_math=False,
    )
