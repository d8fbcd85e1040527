"""`lrkit train`."""

from dataclasses import replace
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
from lrkit.cli.training_options import Extend, Out, add_training_options, print_resume_note
from lrkit.distributed_environment import is_main_process
from lrkit.errors import DivergedError, emit_warning
from lrkit.runs import RunDirectory
from lrkit.runs.extensions import find_result_directory
from lrkit.training import Machine, Settings


@add_training_options()
def train(
    out: Out,
    settings: Settings,
    machine: Machine,
    schedule: Annotated[
        list[str] | None, Option(metavar="SPEC", help="By default, the model's tuned schedule.")
    ] = None,
    extend: Extend = False,
    json: Json = False,
) -> None:
    """Train with a schedule, and save a snapshot after every cycle. The same command resumes."""
    if schedule and len(schedule) > 1:
        emit_warning("train uses only the last --schedule. For several, use lrkit compare.")
    settings = replace(settings, schedule=schedule[-1] if schedule else None)
    train_model = training.train  # reports a missing extra before the imports below can fail
    from lrkit.report import previews, progress, runs, terminal

    directory = RunDirectory(out)
    if is_main_process():
        print_resume_note(directory.record_path)
    try:
        with progress.show_progress_bar() as update_progress:
            record = train_model(
                out,
                settings,
                machine,
                extend=extend,
                progress=update_progress,
                on_setup=print_inputs,
                on_preview=lambda preview: terminal.print_note(previews.format_preview(preview)),
            )
    except DivergedError as error:
        if is_main_process():
            result_directory = find_result_directory(directory, error.record["schedule"])
            runs.write_run_page(
                result_directory.path, use_flags_in_record(result_directory.read_record())
            )
        raise
    if not is_main_process():
        return
    record = use_flags_in_record(record)
    runs.write_run_page(directory.path, record)
    if json:
        print_json({**runs.get_results(record), **serialize_inputs(record)})
    else:
        terminal.print_blocks(omit_printed_inputs(runs.build_run_summary(record), record))
    terminal.print_note(f"Report: {directory.report_path}")
