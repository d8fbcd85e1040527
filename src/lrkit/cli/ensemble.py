"""`lrkit ensemble`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lrkit import training
from lrkit.cli.options import Json, Page, Plot
from lrkit.cli.output import check_report_paths, print_json, save_page, save_plot
from lrkit.cli.training_options import RUN_OUTPUT_FIELDS, add_training_options
from lrkit.report.terminal import print_blocks
from lrkit.runs import list_source_paths
from lrkit.training import Machine


@add_training_options("compile", *RUN_OUTPUT_FIELDS)
def ensemble(
    directories: Annotated[
        list[Path], Argument(metavar="DIR", help="Runs, or directories that contain runs.")
    ],
    machine: Machine,
    last: Annotated[
        int | None, Option(min=1, metavar="M", help="Snapshots from each run. By default, up to 3.")
    ] = None,
    task: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="Required for runs of your own task.")
    ] = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="The current path of the data, if it has moved.")
    ] = None,
    plot: Plot = None,
    page: Page = None,
    json: Json = False,
) -> None:
    """Evaluate the last snapshots of runs, their ensemble and their weight averages."""
    from lrkit.report.ensembles import build_ensemble_chart, build_ensemble_summary

    check_report_paths([*directories, *list_source_paths(data, task)], plot, page)
    with redirect_stdout(sys.stderr):  # keeps what a user's task prints out of the result
        result = training.pool(directories, last, task=task, data=data, machine=machine)
    if json:
        print_json(dict(result))
    else:
        print_blocks(build_ensemble_summary(result))
    if plot:
        save_plot(plot, build_ensemble_chart(result))
    if page:
        save_page(page, "Snapshot ensemble", build_ensemble_summary(result))
