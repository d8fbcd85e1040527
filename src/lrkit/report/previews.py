"""The previews of a cooldown, in the terminal and on a run's page."""

from collections.abc import Iterator

import numpy as np

from lrkit.report.blocks import Block, Chart, Paragraph, Series, Table
from lrkit.report.metrics import format_metric
from lrkit.runs import RunResults
from lrkit.runs.records import Preview

_MAX_LISTED_PREVIEWS = 5


def format_preview(preview: Preview) -> str:
    """Return the line that is printed when a preview has been evaluated."""
    return (
        f"Step {preview['step']:,}: test loss {format_metric(preview['raw_loss'])}, and "
        f"{format_metric(preview['test_loss'])} for the average of the last "
        f"{len(preview['members'])} snapshots."
    )


def describe_previews(results: RunResults) -> Iterator[Block]:
    """Yield a table of the last previews of a run, if it has any."""
    previews = results.get("previews", [])[-_MAX_LISTED_PREVIEWS:]
    if not previews:
        return
    yield Paragraph("Preview of the cooldown, from the average of the last snapshots:")
    yield Table(
        ["step", "snapshots", "test loss", "of the average"],
        [
            [
                f"{preview['step']:,}",
                str(len(preview["members"])),
                format_metric(preview["raw_loss"]),
                format_metric(preview["test_loss"]),
            ]
            for preview in previews
        ],
    )


def build_preview_chart(results: RunResults) -> Chart:
    """Plot the test loss of the weights and of their average, and that of the final weights."""
    previews = results.get("previews", [])
    steps = [preview["step"] for preview in previews]
    raw_losses = np.array([preview["raw_loss"] for preview in previews], float)
    averaged_losses = np.array([preview["test_loss"] for preview in previews], float)
    series = [
        Series("latest weights", steps, raw_losses, "line+dots"),
        Series("average of the last snapshots", steps, averaged_losses, "line+dots"),
    ]
    final = results.get("final")
    if final and final["test_loss"] is not None:
        series.append(Series("final weights", [final["step"]], [final["test_loss"]], "dots"))
    return Chart("step", "test loss", series)
