"""Matplotlib figures of schedules, and the style that all lrkit charts share."""

import io
import math
import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lrkit.schedule.sampling import get_plot_horizon, sample_schedule
from lrkit.schedule.timeline import Timeline

#: These colors are distinguishable with the common kinds of color blindness.
PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31"]

_FIGURE_HEIGHT_INCHES = 3.4
_LEGEND_CHARACTERS_PER_INCH = 12
#: The width of a legend entry's line sample and padding, in characters.
_LEGEND_HANDLE_CHARACTERS = 9
_LEGEND_ROW_INCHES = 0.2


def plot_timelines(labeled_timelines: Sequence[tuple[str, Timeline]]) -> Figure:
    """Plot `(label, timeline)` pairs on one pair of axes."""
    figure, axes = create_axes("step", "learning rate")
    axes.set_prop_cycle(color=PALETTE)
    end = max(get_plot_horizon(timeline) for _, timeline in labeled_timelines)
    for label, timeline in labeled_timelines:
        axes.plot(*sample_schedule(timeline, end), label=label)
    axes.set_ylim(bottom=0)
    add_legend(figure, axes)
    return figure


def render_png(figure: Figure) -> bytes:
    """Return `figure` as the contents of a PNG file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def create_axes(x_label: str, y_label: str, width: float = 8.0) -> tuple[Figure, Axes]:
    """Create an empty chart without pyplot, which would open a window and keep a reference.

    Args:
        x_label: The label of the horizontal axis, as plain text.
        y_label: The label of the vertical axis, as plain text.
        width: The width in inches.

    Returns:
        The figure and its only axes.
    """
    figure = Figure(figsize=(width, _FIGURE_HEIGHT_INCHES), layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8ebef", linewidth=0.8)
    return figure, axes


def add_legend(figure: Figure, axes: Axes) -> None:
    """Add a legend of the labeled lines below `axes`, and enlarge `figure` by its height."""
    handles, labels = axes.get_legend_handles_labels()
    if not handles:
        return
    row_width = int(figure.get_figwidth() * _LEGEND_CHARACTERS_PER_INCH)
    labels = [textwrap.fill(label, row_width, max_lines=3) for label in labels]
    column_width = max(map(len, labels)) + _LEGEND_HANDLE_CHARACTERS
    column_count = max(1, row_width // column_width)
    legend = figure.legend(
        handles, labels, loc="outside lower left", frameon=False, fontsize=9, ncols=column_count
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    line_count = sum(label.count("\n") + 1 for label in labels)
    row_count = math.ceil(line_count / column_count)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * row_count)
