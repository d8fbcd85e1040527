"""The `lrkit predict` command."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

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
    bind_schedule_option,
)
from lrkit.cli.output import check_report_paths, print_json, save_page, save_plot
from lrkit.errors import InputError
from lrkit.report.terminal import print_blocks
from lrkit.schedule import Schedule, constant, parse
from lrkit.schedule.units import MAX_LENGTH

if TYPE_CHECKING:
    from lrkit.logs import Log
    from lrkit.predict.logged_runs import LoggedRuns


def predict(
    logs: Annotated[list[str], Argument(metavar="LOG", help="Log files or run directories.")],
    schedule: Annotated[
        list[str] | None, Option(metavar="SPEC", help="A schedule to predict.")
    ] = None,
    best: Annotated[bool, Option("--best", help="Find the best decay for --steps.")] = False,
    cooldown: Annotated[
        bool, Option("--cooldown", help="Predict cooldowns from the end of the last LOG.")
    ] = False,
    ran: Annotated[
        list[str] | None, Option(metavar="SPEC", help="The schedule of each LOG, in their order.")
    ] = None,
    level: Annotated[float, Option(help="The nominal coverage of the intervals.")] = 0.9,
    plot: Plot = None,
    page: Page = None,
    rate_field: LrField = None,
    position_field: PositionField = None,
    loss_field: LossField = None,
    steps: Steps = None,
    epochs: Epochs = None,
    steps_per_epoch: StepsPerEpoch = None,
    tokens_per_step: TokensPerStep = None,
    json: Json = False,
) -> None:
    """Fit a law to logged runs of one model, and predict the loss under other schedules."""
    from lrkit.predict import best_decay, cooldowns, fit, forecast
    from lrkit.report.predict import PredictionReport

    if not (schedule or best or cooldown):
        raise InputError("Pass at least one of --schedule SPEC, --best --steps N, and --cooldown.")
    if ran and len(ran) != len(logs):
        raise InputError(
            f"Pass --ran once for each of the {len(logs)} logs, in their order, got {len(ran)}."
        )
    check_report_paths(logs, plot, page)
    logs_by_path = _read_logs(
        logs, rate_field=rate_field, position_field=position_field, loss_field=loss_field
    )
    steps_per_epoch = steps_per_epoch or _get_recorded_steps_per_epoch(logs_by_path.values())
    units: dict[str, Any] = {"steps_per_epoch": steps_per_epoch, "tokens_per_step": tokens_per_step}
    run_length = {"steps": steps, "epochs": epochs, **units}
    candidates = [bind_schedule_option(text, **run_length) for text in schedule or []]
    total_steps = constant(1.0).bind(**run_length).total
    if best and not total_steps:
        raise InputError(
            "--best needs the run's length: --steps, or --epochs and --steps-per-epoch."
        )

    declared_schedules = {
        path: _bind_declared_schedule(text, **units)
        for path, text in zip(logs, ran or [], strict=False)
    }
    logged_runs = _convert_logs_to_runs(
        logs_by_path,
        schedules=declared_schedules,
        steps_per_epoch=steps_per_epoch,
        warmup=max((candidate.timeline.warmup for candidate in candidates), default=None),
        validation=loss_field is None,
    )
    law = fit(logged_runs.runs)

    forecasts = {}
    if candidates:
        forecasts["schedules"] = [forecast(law, candidate, level) for candidate in candidates]
    if best and total_steps:
        forecasts["best_decay"] = best_decay(law, total_steps, level)
    if cooldown:
        current_schedule, last_step = _get_schedule_and_last_step(logged_runs, logs[-1])
        forecasts["cooldowns"] = cooldowns(law, current_schedule, last_step, level=level)

    report = PredictionReport(logged_runs, law, forecasts, level)
    if json:
        print_json(report.to_json())
    else:
        print_blocks(report.build_blocks())
    if plot:
        save_plot(plot, report.build_overview_chart())
    if page:
        save_page(page, "Predicted losses", report.build_blocks())


def _bind_declared_schedule(text: str, **units: Any) -> Schedule:
    """Bind a value of --ran. --steps and --epochs describe the predicted run, and do not apply."""
    schedule = parse(text).bind(**units)
    if not schedule.is_bound and schedule.bind(steps=MAX_LENGTH).is_bound:
        raise InputError(f"--ran {text:.200} needs the length of the logged run. Add total= to it.")
    return bind_schedule_option(text, **units)


def _read_logs(paths: list[str], **field_names: Any) -> dict[str, "Log"]:
    from lrkit.logs import read
    from lrkit.predict.inputs import prefix_errors_with

    logs = {}
    for path in dict.fromkeys(paths):
        with prefix_errors_with(path):
            logs[path] = read(path, **field_names)
    return logs


def _get_recorded_steps_per_epoch(logs: Iterable["Log"]) -> int | None:
    """Return the epoch length of the first log that records one in its schedule."""
    for log in logs:
        steps_per_epoch = parse(log.schedule).run_length.steps_per_epoch if log.schedule else None
        if steps_per_epoch:
            return round(steps_per_epoch) or None
    return None


def _convert_logs_to_runs(logs: Mapping[str, "Log"], **arguments: Any) -> "LoggedRuns":
    """Call `from_logs`, with flags in place of parameters in its errors and notes."""
    from lrkit.predict import from_logs

    try:
        logged_runs = from_logs(logs, **arguments)
    except InputError as error:
        raise InputError(_translate_message(str(error))) from None
    return logged_runs._replace(notes=[_translate_message(note) for note in logged_runs.notes])


def _translate_message(message: str) -> str:
    """Replace parameters with flags, including `schedules`, whose option has another name."""
    return replace_parameters_with_flags(message.replace("`schedules`", "`ran`"))


def _get_schedule_and_last_step(logged_runs: "LoggedRuns", path: str) -> tuple[Schedule, int]:
    run = logged_runs.runs[path]
    if not isinstance(run.schedule, Schedule):
        raise InputError(
            f"--cooldown modifies a schedule, but {path} records none. Pass the schedule of each "
            "log with --ran; `lrkit audit LOG` identifies it."
        )
    return run.schedule, int(run.steps[-1])
