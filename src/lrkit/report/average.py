"""The progress and the summary of `lrkit average`."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from lrkit.checkpoints.result import AverageResult, Interval
from lrkit.checkpoints.writing import ProgressCallback
from lrkit.report.blocks import Block, Paragraph, Table
from lrkit.report.terminal import print_note

# In a log file, a line of progress requires both of these since the previous line.
_MIN_LINE_SECONDS = 1.0
_MIN_LINE_FRACTION = 0.1


@contextmanager
def show_write_progress() -> Iterator[ProgressCallback]:
    """Show the written bytes on standard error: as a bar in a terminal, and otherwise as lines."""
    if not sys.stderr.isatty():
        yield _create_line_printer()
        return
    columns = ("averaging", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task_id = progress.add_task("", total=None)
        yield lambda written, total: progress.update(task_id, completed=written, total=total)


def build_average_summary(result: AverageResult) -> list[Block]:
    """Return the members, the schedule that their average stands for, and the notes."""
    member_rows = [
        [str(path), "–" if step is None else f"{step:,}", f"{weight:.4g}"]
        for path, step, weight in result.members
    ]
    blocks: list[Block] = [Table(["checkpoint", "step", "weight"], member_rows)]
    if result.intervals:
        blocks += _build_schedule_blocks(result.intervals, result.schedule)
    blocks += [Paragraph(note, "warning") for note in result.notes]
    return [*blocks, Paragraph(f"Wrote {result.output}", "good")]


def _build_schedule_blocks(intervals: list[Interval], schedule: str | None) -> list[Block]:
    header = ["steps", "update scale"]
    if intervals[0].lr is not None:
        header += ["mean lr of the run", "mean lr of the average"]
    rows = [
        [f"{start:,} to {stop:,}", f"{scale:.4g}"]
        + ([] if lr is None else [f"{lr:.4g}", f"{lr * scale:.4g}"])
        for start, stop, scale, lr in intervals
    ]
    blocks: list[Block] = [
        Paragraph("The average stands for a run whose updates are scaled as follows."),
        Table(header, rows),
    ]
    if schedule:
        window = f"{intervals[0].start:,} to {intervals[-1].stop:,}"
        blocks.append(Paragraph(f"Its schedule for steps {window}: {schedule}"))
    return blocks


def _create_line_printer() -> ProgressCallback:
    previous_time = time.monotonic()
    previous_bytes = 0

    def print_progress(written_bytes: int, total_bytes: int) -> None:
        nonlocal previous_time, previous_bytes
        is_due = time.monotonic() - previous_time >= _MIN_LINE_SECONDS
        if is_due and written_bytes - previous_bytes > _MIN_LINE_FRACTION * total_bytes:
            print_note(f"Averaged {written_bytes / total_bytes:.0%} of {total_bytes:,} bytes.")
            previous_time = time.monotonic()
            previous_bytes = written_bytes

    return print_progress
