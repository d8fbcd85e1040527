"""The `lrkit show` command."""

from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Argument, Option

from lrkit.cli.options import (
    Epochs,
    Json,
    Page,
    Plot,
    Steps,
    StepsPerEpoch,
    TokensPerStep,
    bind_schedule_option,
)
from lrkit.cli.output import check_report_paths, print_json, save_page, save_plot
from lrkit.report import terminal
from lrkit.schedule import Schedule
from lrkit.schedule.peaks import REFERENCE_PEAK
from lrkit.schedule.units import Length

_MAX_JSON_CYCLES = 10_000
_MAX_JSON_UNBOUNDED_CYCLES = 20


def show(
    specs: Annotated[
        list[str],
        Argument(metavar="SPEC", help="A schedule, such as 'cosine(0.1, warmup=\"5%\")'."),
    ],
    steps: Steps = None,
    epochs: Epochs = None,
    steps_per_epoch: StepsPerEpoch = None,
    tokens_per_step: TokensPerStep = None,
    at: Annotated[
        str | None,
        Option(metavar="T,T", help="Print the learning rate at these steps: 0,500,2ep,50%."),
    ] = None,
    plot: Plot = None,
    page: Page = None,
    json: Json = False,
) -> None:
    """Plot schedules side by side, with their phases, cycles and probable errors."""
    from lrkit.report.schedules import describe_schedules  # `lrkit --help` must not load NumPy

    check_report_paths([], plot, page)
    schedules = [
        bind_schedule_option(
            text,
            steps=steps,
            epochs=epochs,
            steps_per_epoch=steps_per_epoch,
            tokens_per_step=tokens_per_step,
        )
        for text in specs
    ]
    positions = [position.strip() for position in (at or "").split(",") if position.strip()]
    lrs_by_schedule = [_evaluate_positions(schedule, positions) for schedule in schedules]
    if plot:
        save_plot(plot, schedules[0].plot(*schedules[1:]))
    if page:
        save_page(page, "Schedules", describe_schedules(schedules, positions, lrs_by_schedule))
    if json:
        print_json({"schedules": list(map(_serialize_schedule, schedules, lrs_by_schedule))})
    else:
        terminal.print_blocks(describe_schedules(schedules, positions, lrs_by_schedule))


def _evaluate_positions(schedule: Schedule, positions: list[str]) -> list[float]:
    schedule = schedule.fill_peak(REFERENCE_PEAK)
    return [schedule(_parse_position(schedule, position)) for position in positions]


def _parse_position(schedule: Schedule, position: str) -> float:
    """Convert a value of --at, which is a possibly fractional step or a length, to a step."""
    try:
        return int(position) if position.isdecimal() else float(position)
    except ValueError:
        run_length = replace(schedule.run_length, percentage_base=schedule.timeline.exact_end)
        return run_length.get_position(Length.from_argument("--at", position, allow_zero=True))


def _serialize_schedule(schedule: Schedule, lrs: list[float]) -> dict[str, Any]:
    max_cycles = _MAX_JSON_CYCLES if schedule.total else _MAX_JSON_UNBOUNDED_CYCLES
    return {
        "schedule": str(schedule),
        "has_peak": schedule.has_peak,
        "total": schedule.total,
        "values": lrs,
        "cycles": [asdict(cycle) for cycle in schedule.cycles[:max_cycles]],
        "findings": [finding._asdict() for finding in schedule.check()],
    }
