"""A progress bar on standard error. It is shown only if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from lrkit.distributed_environment import is_main_process

_REFRESHES_PER_SECOND = 4


@contextmanager
def show_progress_bar() -> Iterator[Callable[[int, int, float, float], None]]:
    """Show a progress bar during the block, and redirect standard output to standard error.

    The redirection keeps what a user's task prints out of the command's result.

    Yields:
        A function of the completed steps, the total steps, the learning rate and the loss.
    """
    is_visible = sys.stderr.isatty() and is_main_process()
    progress = Progress(
        BarColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not is_visible,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=_REFRESHES_PER_SECOND,
    )
    task_id = progress.add_task("starting", total=None)

    def update_progress(completed_steps: int, total_steps: int, lr: float, loss: float) -> None:
        if completed_steps < progress.tasks[0].completed:  # the next row of an experiment
            progress.reset(task_id)
        description = (
            f"{completed_steps:,}/{total_steps:,}  lr {lr:<8.3g} loss {loss:<7.4g} time remaining"
        )
        progress.update(
            task_id, completed=completed_steps, total=total_steps, description=description
        )

    with progress if is_visible else nullcontext(), redirect_stdout(sys.stderr):
        yield update_progress
