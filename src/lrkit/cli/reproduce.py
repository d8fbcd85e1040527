"""`lrkit reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lrkit.cli.options import Json, create_choice_option
from lrkit.cli.output import print_json, save_page
from lrkit.cli.run_inputs import print_inputs
from lrkit.cli.training_options import PREVIEW_FIELDS, Ray, Workers, add_training_options
from lrkit.errors import InputError, require_extra
from lrkit.experiments.reproduction.presets import EXPERIMENTS
from lrkit.experiments.results import Scale
from lrkit.report.terminal import print_blocks, print_note
from lrkit.runs import SetupRecord
from lrkit.runs.directory import REPORT_FILENAME
from lrkit.training import Machine

_SCALES: tuple[Scale, ...] = ("small", "full")


@add_training_options("verify_task", *PREVIEW_FIELDS)
def reproduce(
    name: Annotated[
        str, Argument(help=f"{', '.join(EXPERIMENTS)}.", autocompletion=lambda: list(EXPERIMENTS))
    ],
    machine: Machine,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default, runs/NAME-SCALE.")] = None,
    scale: Annotated[
        str, create_choice_option(_SCALES, "small, for a CPU, or full, as in the paper.")
    ] = "small",
    data: Annotated[
        str | None,
        Option(metavar="PATH", help="Your copy of the data. CIFAR is otherwise downloaded."),
    ] = None,
    row: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Only rows whose name contains this, as cifar10/t0-10-x2."),
    ] = None,
    seeds: Annotated[
        int | None, Option(min=1, help="Runs of each row. By default, the experiment's number.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the rows and their estimated time, and exit.")
    ] = False,
    workers: Workers = None,
    ray: Ray = None,
    json: Json = False,
) -> None:
    """Run an experiment of the SGDR paper, and report the errors beside the paper's."""
    if scale not in _SCALES:
        raise InputError(f"--scale must be small or full, got {scale!r}.")
    with require_extra("train"):
        from lrkit.experiments.reproduction.row_selection import select_rows
        from lrkit.experiments.reproduction.runner import run_experiment
        from lrkit.experiments.reproduction.time_estimation import estimate_training_seconds
    from lrkit.report import reproduction as report
    from lrkit.report.progress import show_progress_bar
    from lrkit.report.runs import write_run_page

    rows = select_rows(name, scale, data, row or [], seeds)
    estimated_seconds = estimate_training_seconds(rows, machine)
    print_note(f"{name} at {scale} scale: {report.describe_workload(rows, estimated_seconds)}.")
    if dry_run:
        if json:
            print_json({"rows": report.serialize_rows(rows), "seconds": estimated_seconds})
        else:
            print_blocks([report.build_row_table(rows)])
        return

    output_directory = (out or Path("runs", f"{name}-{scale}")).expanduser()
    printed_datasets = []

    def print_new_inputs(setup_record: SetupRecord) -> None:
        if setup_record["data"]["fingerprints"] not in printed_datasets:
            printed_datasets.append(setup_record["data"]["fingerprints"])
            print_inputs(setup_record)

    with show_progress_bar() as update_progress:
        record = run_experiment(
            output_directory,
            name,
            scale,
            rows,
            machine,
            max_workers=workers,
            ray_address=ray,
            on_run_finish=write_run_page,
            progress=update_progress,
            on_setup=print_new_inputs,
        )
    report_path = output_directory / REPORT_FILENAME
    blocks = list(report.build_reproduction_summary(record))
    save_page(report_path, f"SGDR paper: {name}, {scale} scale", blocks)
    if json:
        print_json(dict(record))
    else:
        print_blocks(blocks)
    print_note(f"Report: {report_path}")
