"""The report of a learning-rate search."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lrkit.report.blocks import Block, Chart, Heading, Paragraph, Series, Table
from lrkit.report.data_summary import describe_data
from lrkit.report.schedules import build_lr_chart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from lrkit.experiments.find import Suggestion, Trial

# The chart omits points outside these limits: a diverging loss, or the long flat start of the
# sweep, would compress the rest.
_LOSS_AXIS_MARGIN = 0.125  # above the untrained loss, as a fraction of it
_LR_AXIS_MARGIN = 100  # below the lowest trial's peak, as a ratio


def build_suggestion_summary(suggestion: "Suggestion") -> list[Block]:
    """Return the terminal report. The schedule is on the last line, for scripts to read."""
    return [
        *_describe_trials(suggestion),
        Paragraph(suggestion.reason),
        Paragraph(str(suggestion.schedule), "good"),
    ]


def build_suggestion_page(suggestion: "Suggestion") -> list[Block]:
    """Return the HTML report, which starts with the schedule and plots it."""
    return [
        Paragraph(str(suggestion.schedule), "good"),
        Paragraph(suggestion.reason),
        build_lr_chart([suggestion.schedule], [""]),
        Heading("Trials"),
        *_describe_trials(suggestion),
    ]


def serialize_suggestion(suggestion: "Suggestion") -> dict[str, Any]:
    """Return the JSON report, in which the loss of a diverged trial is null."""

    def serialize_loss(trial: "Trial") -> float | None:
        return trial.loss if math.isfinite(trial.loss) else None

    return {
        **vars(suggestion),
        "peak": suggestion.peak,
        "schedule": str(suggestion.schedule),
        "steps": suggestion.schedule.total,
        "trials": [
            {"peak": trial.peak, "loss": serialize_loss(trial)} for trial in suggestion.trials
        ],
        "sweep": [
            {"rate": point.peak, "loss": serialize_loss(point)} for point in suggestion.sweep
        ],
    }


def plot(suggestion: "Suggestion") -> "Figure":
    """Plot the loss of the sweep and of the trials against the learning rate.

    Args:
        suggestion: The result of `lrkit.find`.

    Returns:
        A Matplotlib figure in which the suggested peak is marked.
    """
    from lrkit.report.figures import draw_chart

    return draw_chart(_build_loss_chart(suggestion))


def _describe_trials(suggestion: "Suggestion") -> list[Block]:
    rows = [
        [f"{trial.peak:.2g}", f"{trial.loss:.4g}" if math.isfinite(trial.loss) else "diverged"]
        for trial in suggestion.trials
    ]
    return [
        *describe_data(suggestion.data),
        _build_loss_chart(suggestion),
        Table(["peak learning rate", "training loss"], rows),
    ]


def _build_loss_chart(suggestion: "Suggestion") -> Chart:
    untrained_loss = max(suggestion.untrained_loss, suggestion.sweep[0].loss)
    max_loss = untrained_loss + _LOSS_AXIS_MARGIN * abs(untrained_loss)
    min_lr = suggestion.trials[0].peak / _LR_AXIS_MARGIN

    def select_coordinates(trials: Sequence["Trial"]) -> tuple[list[float], list[float]]:
        visible_trials = [
            trial for trial in trials if trial.loss <= max_loss and trial.peak >= min_lr
        ]
        return [trial.peak for trial in visible_trials], [trial.loss for trial in visible_trials]

    series = [
        Series("annealed trials, by peak", *select_coordinates(suggestion.trials), "line+dots"),
        Series("sweep on one batch", *select_coordinates(suggestion.sweep), "dashed"),
    ]
    marks = [(suggestion.peak, f"peak {suggestion.peak:g}")]
    return Chart("learning rate", "training loss", series, marks=marks, log_x=True)
