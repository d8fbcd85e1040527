"""`lrkit export`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lrkit import training
from lrkit.cli.options import Json, create_choice_option
from lrkit.cli.output import print_json
from lrkit.report.terminal import print_blocks

_WEIGHTS_OPTION = create_choice_option(
    ["final", "average", "ensemble"],
    "{}. By default the ensemble or, if the run ends inside a cycle, the final weights.",
)


def export(
    directory: Annotated[Path, Argument(metavar="RUN", help="The run directory.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .pt2 or .onnx file.")],
    weights: Annotated[str | None, _WEIGHTS_OPTION] = None,
    last: Annotated[
        int | None, Option(min=1, metavar="M", help="Snapshots to combine. By default, up to 3.")
    ] = None,
    task: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="Required for a run of your own task.")
    ] = None,
    data: Annotated[
        str | None, Option(metavar="PATH", help="The current path of the data, for an average.")
    ] = None,
    verify_task: Annotated[
        bool, Option(help="Refuse a run whose --task has changed since it started.")
    ] = True,
    json: Json = False,
) -> None:
    """Write a run's model, average or ensemble to a file that predicts without lrkit."""
    from lrkit.report.export import build_export_summary

    with redirect_stdout(sys.stderr):  # keeps what a user's task prints out of the result
        result = training.export_run(
            directory,
            out,
            weights=weights,
            last=last,
            task=task,
            data=data,
            verify_task=verify_task,
        )
    if json:
        print_json(dict(result))
    else:
        print_blocks(build_export_summary(result))
