"""The `lrkit convert` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from lrkit.cli.flags import replace_parameters_with_flags
from lrkit.cli.options import Epochs, Json, Steps, StepsPerEpoch
from lrkit.cli.output import print_json
from lrkit.convert import conversion
from lrkit.report.terminal import print_note

if TYPE_CHECKING:
    from lrkit.converters.comparison import Conversion


def convert(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A .json or .yaml file of Transformers or DeepSpeed.")
    ],
    steps: Steps = None,
    epochs: Epochs = None,
    steps_per_epoch: StepsPerEpoch = None,
    learning_rate: Annotated[float | None, Option(help="The trainer's peak learning rate.")] = None,
    warmup_steps: Annotated[float | None, Option(help="The trainer's warmup.")] = None,
    json: Json = False,
) -> None:
    """Convert a configuration file to the schedule with the same learning rate at every step.

    The options override the trainer's settings, and supply DeepSpeed's "auto" values.
    """
    result = conversion(
        file,
        steps=steps,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        learning_rate=learning_rate,
        warmup_steps=warmup_steps,
    )
    result = result._replace(notes=[replace_parameters_with_flags(note) for note in result.notes])
    if json:
        print_json(result.to_json())
    else:
        _print_conversion(result)


def _print_conversion(result: "Conversion") -> None:
    """Print the schedule on standard output, and the comparison on standard error."""
    print(result.schedule)
    if not result.differing:
        extent = "all" if result.schedule.total else "the first"
        print_note(
            f"The learning rates match {result.source} at {extent} {result.compared:,} steps."
        )
    for message in result.messages:
        print_note(message)
    if result.nearest:
        print_note(
            f"A shorter schedule is within {result.nearest.largest_gap:.2g} of the peak at every "
            f"step: {result.nearest.schedule}"
        )
