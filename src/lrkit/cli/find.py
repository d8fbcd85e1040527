"""`lrkit find`."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from lrkit import training
from lrkit.cli.options import Json, Page, Plot
from lrkit.cli.output import check_report_paths, print_json, save_page, save_plot
from lrkit.cli.run_inputs import print_paragraphs, use_flags_in_data
from lrkit.cli.training_options import RUN_OUTPUT_FIELDS, add_training_options
from lrkit.report.data_summary import describe_data
from lrkit.runs import list_source_paths
from lrkit.training import Machine, Settings


@add_training_options("verify_task", *RUN_OUTPUT_FIELDS)
def find(
    settings: Settings,
    machine: Machine,
    cost: Annotated[
        float, Option(help="The maximum number of steps, as a fraction of the run's length.")
    ] = 1.0,
    plot: Plot = None,
    page: Page = None,
    json: Json = False,
) -> None:
    """Suggest a schedule for a run, from short trials on the training set."""
    from lrkit.report import find as report
    from lrkit.report.progress import show_progress_bar
    from lrkit.report.terminal import print_blocks

    check_report_paths(list_source_paths(settings.data, settings.task), plot, page)
    with show_progress_bar() as update_progress:
        suggestion = training.find_for(settings, machine, cost=cost, progress=update_progress)
    suggestion = replace(suggestion, data=use_flags_in_data(suggestion.data))
    # Print the result first, so that it is not lost if a file cannot be written.
    if json:
        print_paragraphs(describe_data(suggestion.data))
        print_json(report.serialize_suggestion(suggestion))
    else:
        print_blocks(report.build_suggestion_summary(suggestion))
    if plot:
        save_plot(plot, report.plot(suggestion))
    if page:
        save_page(page, "Suggested schedule", report.build_suggestion_page(suggestion))
