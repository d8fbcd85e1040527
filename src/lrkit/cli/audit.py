"""The `lrkit audit` command."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from lrkit.cli.flags import replace_parameters_with_flags
from lrkit.cli.options import (
    Epochs,
    Json,
    LossField,
    LrField,
    Page,
    Plot,
    PositionField,
    Steps,
    StepsPerEpoch,
    TokensPerStep,
)
from lrkit.cli.output import check_report_paths, print_json, save_page, save_plot
from lrkit.report import terminal

if TYPE_CHECKING:
    from lrkit.audit import Audit


def audit(
    log: Annotated[str, Argument(help="A log file, a run directory, or - for standard input.")],
    expect: Annotated[
        str | None, Option(metavar="SPEC", help="The expected schedule; its peak is optional.")
    ] = None,
    running: Annotated[bool, Option("--running", help="The run is in progress.")] = False,
    plot: Plot = None,
    page: Page = None,
    rate_field: LrField = None,
    position_field: PositionField = None,
    loss_field: LossField = None,
    run: Annotated[
        int | None,
        Option(help="The index of the run in a file with several, from 1 [default: last]."),
    ] = None,
    steps: Steps = None,
    epochs: Epochs = None,
    steps_per_epoch: StepsPerEpoch = None,
    tokens_per_step: TokensPerStep = None,
    json: Json = False,
) -> None:
    """Identify the schedule that a training log followed, and report its faults.

    The exit code is 1 if there is a fault.
    """
    from lrkit import audit as audit_module
    from lrkit import logs
    from lrkit.report import audit as report

    check_report_paths([log], plot, page)
    parsed_log = logs.read(
        log, rate_field=rate_field, position_field=position_field, loss_field=loss_field, run=run
    )
    result = audit_module.audit(
        parsed_log,
        expect,
        running=running,
        steps=steps,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        tokens_per_step=tokens_per_step,
    )
    result = _use_flags_in_messages(result)
    if json:
        print_json(result.as_dict())
    else:
        terminal.print_blocks(report.build_summary(result))
    if plot:
        save_plot(plot, report.build_lr_chart(result))
    if page:
        save_page(page, f"Audit of {Path(log).name}", report.build_page(result))
    raise Exit(1 if result.faults else 0)


def _use_flags_in_messages(result: "Audit") -> "Audit":
    """Return `result` with the parameters in its faults and notes written as flags."""
    faults = tuple(
        fault._replace(message=replace_parameters_with_flags(fault.message))
        for fault in result.faults
    )
    notes = tuple(replace_parameters_with_flags(note) for note in result.notes)
    return replace(result, faults=faults, notes=notes)
