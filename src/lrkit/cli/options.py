"""Options that several commands have in common, with one spelling and one help text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from lrkit.cli.flags import describe_unbound_error
from lrkit.errors import InputError, ScheduleError
from lrkit.schedule import Schedule, arguments, binding, parse
from lrkit.schedule.units import MAX_LENGTH, UnboundError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _validate_output_path(path: Path | None) -> Path | None:
    """Expand `~`, and reject a missing directory before the command runs."""
    if path is None:
        return None
    path = path.expanduser()
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    return path


def _validate_plot_path(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"--plot {path} must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    return _validate_output_path(path)


def _parse_step_count(text: str) -> int:
    try:
        return int(arguments.validate_run_length(steps=text).steps or 0)
    except ScheduleError:
        raise BadParameter(
            f"Expected a number of steps from 1 to {MAX_LENGTH:.0e}, such as 5000 or 5k, "
            f"got {text!r:.60}."
        ) from None


def create_choice_option(choices: Sequence[str], help: str = "{}.") -> Any:
    """Return an option with shell completion. `choices` replace the `{}` in `help`."""
    help_text = help.format(", ".join(choices))
    return Option(metavar="NAME", help=help_text, autocompletion=lambda: list(choices))


def create_steps_option(help: str) -> Any:
    """Return an option for a step count, which accepts suffixes as in `5k`."""
    return Option(metavar="N", parser=_parse_step_count, help=help)


Plot = Annotated[
    Path | None,
    Option(metavar="FILE", callback=_validate_plot_path, help="Save a .png, .svg or .pdf."),
]
Page = Annotated[
    Path | None,
    Option(metavar="FILE", callback=_validate_output_path, help="Save the report as an HTML page."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Steps = Annotated[int | None, create_steps_option("The run's length in steps, such as 5000 or 5k.")]
Epochs = Annotated[float | None, Option(help="The run's length in epochs.")]
StepsPerEpoch = Annotated[int | None, Option(min=1, help="Optimizer steps per epoch.")]
TokensPerStep = Annotated[int | None, Option(min=1, help="Tokens per optimizer step.")]
LrField = Annotated[str | None, Option(help="The field that contains the learning rate.")]
PositionField = Annotated[str | None, Option(help="The field that contains the step or epoch.")]
LossField = Annotated[str | None, Option(help="The field that contains the loss.")]


def bind_schedule_option(text: str, **run_length: Any) -> Schedule:
    """Parse a schedule argument and bind it to the run length that the options specify.

    Args:
        text: The schedule's text.
        **run_length: The values of --steps, --epochs, --steps-per-epoch and --tokens-per-step.

    Raises:
        ScheduleError: The text is invalid, or needs an option that was not passed.
    """
    schedule = parse(text).bind(**run_length)
    try:
        binding.warn_on_length_mismatch(schedule, run_length)
    except UnboundError as error:
        raise ScheduleError(f"{text:.200}: {describe_unbound_error(error)}") from None
    return schedule
