"""`lrkit compare`."""

from typing import Annotated

from typer import Option

from lrkit import training
from lrkit.cli.options import Json
from lrkit.cli.output import print_json
from lrkit.cli.run_inputs import (
    omit_printed_inputs,
    print_inputs,
    serialize_inputs,
    use_flags_in_record,
)
from lrkit.cli.training_options import (
    PREVIEW_FIELDS,
    Extend,
    Out,
    Ray,
    Workers,
    add_training_options,
    print_resume_note,
)
from lrkit.experiments.results import COMPARISON_RECORD_NAME
from lrkit.report.terminal import print_blocks, print_note
from lrkit.runs.directory import REPORT_FILENAME
from lrkit.training import Machine, Settings


@add_training_options(*PREVIEW_FIELDS)
def compare(
    out: Out,
    settings: Settings,
    machine: Machine,
    schedule: Annotated[
        list[str] | None,
        Option(
            metavar="SPEC",
            help="Repeat for each schedule. By default constant, step, linear, cosine and SGDR.",
        ),
    ] = None,
    seeds: Annotated[int, Option(help="The number of runs of each schedule.")] = 3,
    workers: Workers = None,
    ray: Ray = None,
    extend: Extend = False,
    json: Json = False,
) -> None:
    """Train several schedules with the same seeds, and report their test errors."""
    from lrkit.report.comparisons import build_comparison_summary, write_comparison_page
    from lrkit.report.progress import show_progress_bar
    from lrkit.report.runs import write_run_page

    print_resume_note(out / COMPARISON_RECORD_NAME)
    with show_progress_bar() as update_progress:
        record = training.compare(
            out,
            schedule or [],
            settings,
            machine,
            seeds=seeds,
            workers=workers,
            ray=ray,
            extend=extend,
            then=write_run_page,
            progress=update_progress,
            on_setup=print_inputs,
        )
    record = use_flags_in_record(record)
    write_comparison_page(out.expanduser(), record)
    if json:
        print_json({"schedules": record["schedules"], **serialize_inputs(record)})
    else:
        print_blocks(omit_printed_inputs(build_comparison_summary(record), record))
    print_note(f"Report: {out / REPORT_FILENAME}")
