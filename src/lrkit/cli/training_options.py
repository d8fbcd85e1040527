"""The options of the commands that train, which become `Settings` and `Machine`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lrkit.cli.options import create_choice_option, create_steps_option
from lrkit.models import MODEL_NAMES
from lrkit.report.terminal import print_note
from lrkit.training.allocator import enable_memory_reuse
from lrkit.training.optimizers import OPTIMIZER_NAMES
from lrkit.training.settings import AUGMENTATIONS, PRECISIONS, Machine, Settings

type Command = Callable[..., None]

Out = Annotated[Path, Option(metavar="DIR", help="The directory to write, or to resume.")]
Extend = Annotated[
    bool,
    Option("--extend", help="Continue with a longer schedule that matches the completed steps."),
]
Workers = Annotated[int | None, Option(min=1, help="Concurrent runs. By default, one per core.")]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Distribute the runs over this Ray cluster.")
]

#: The option of every field of `Settings` and `Machine`, in the order of `--help`.
_FIELD_OPTIONS = {
    "data": Option(
        metavar="NAME_OR_PATH",
        help="mnist1d (the default), cifar10, cifar100, a directory of Parquet shards or images, "
        "an .npz, a table, or a text file.",
    ),
    "label": Option(metavar="COLUMN", help="The label column, or the label array of an .npz."),
    "split": Option(metavar="TEST", help="The test set of an .npz or a table, as 'run>=11'."),
    "train_split": Option(metavar="NAME", help="The split to train on. By default, train."),
    "test_split": Option(
        metavar="NAME", help="The split to evaluate on. By default, test or else validation."
    ),
    "subset": Option(metavar="NAME", help="The configuration to read, if the data has several."),
    "keep_columns": Option(
        "--keep-column", metavar="NAME", help="Use a column that would be left out. Repeatable."
    ),
    "drop_columns": Option("--drop-column", metavar="NAME", help="Leave a column out. Repeatable."),
    "model": create_choice_option(
        MODEL_NAMES, "{}, or another wrn-D-K. By default, one that suits the data."
    ),
    "task": Option(metavar="MODULE:FUNCTION", help="Your own model, loaders, loss and metric."),
    "epochs": Option(help="The run's length. By default, the schedule's or the model's."),
    "steps": create_steps_option("The run's length in steps, instead of --epochs."),
    "seed": Option(help="The seed of the initial weights and the data order."),
    "limit": Option(metavar="N", help="Train on the first N examples."),
    "holdout": Option("--holdout", help="Evaluate on a tenth of the training set, for tuning."),
    "batch_size": Option(help="Examples per step, over all processes."),
    "optimizer": create_choice_option(OPTIMIZER_NAMES),
    "momentum": Option(help="The momentum or, for AdamW, beta1."),
    "weight_decay": Option(help="The weight decay of all parameters except biases."),
    "augment": create_choice_option(AUGMENTATIONS, "For images: {}."),
    "device": create_choice_option(["auto", "cpu", "cuda"]),
    "precision": create_choice_option(PRECISIONS),
    "compile": Option(help="Use torch.compile. By default, for runs long enough to amortize it."),
    "threads": Option(min=1, help="CPU threads to use. By default, all."),
    "checkpoint_every": Option(
        metavar="SECONDS", help="The checkpoint interval. The end of a cycle also saves one."
    ),
    "score_every": Option(metavar="EPOCHS", help="The evaluation interval in the first cycle."),
    "tensorboard": Option("--tensorboard", help="Also write TensorBoard events."),
    "snapshot_every": Option(
        metavar="LENGTH", help="Also save a snapshot at this interval: 100, 2ep or 5%."
    ),
    "preview": Option(
        "--preview", help="In a constant phase, evaluate the average of the last snapshots."
    ),
    "preview_last": Option(metavar="M", help="The maximum number of snapshots in a preview."),
    "verify_task": Option(help="Refuse a run whose --task has changed since it started."),
}
#: The fields of previews, which only `train` reports.
PREVIEW_FIELDS = ("preview", "preview_last")
#: The fields that only affect what a run writes, for commands that write no run to exclude.
RUN_OUTPUT_FIELDS = (
    "checkpoint_every",
    "score_every",
    "tensorboard",
    "snapshot_every",
    *PREVIEW_FIELDS,
)
#: The types of the options whose field has a type that typer does not support.
_OPTION_TYPES: dict[Any, Any] = {tuple[str, ...]: list[str] | None, int | str | None: str | None}
#: The parameters of a command that are expanded into one option per field.
_CONFIG_CLASSES: dict[str, Any] = {"settings": Settings, "machine": Machine}


def print_resume_note(record_path: Path) -> None:
    """Print a note that the command resumes, if its record already exists."""
    if record_path.expanduser().exists():
        print_note(f"{record_path.parent} exists. It is resumed if its settings match.")


def add_training_options(*excluded_fields: str) -> Callable[[Command], Command]:
    """Return a decorator that expands a command's `settings` and `machine` into options.

    The decorated command also tunes the allocator of its process for training.

    Args:
        *excluded_fields: The fields that get no option. `schedule` never gets one, because the
            commands differ in how they take it.
    """

    def expand_parameters(command: Command) -> Command:
        command_parameters = inspect.signature(command).parameters
        fields_by_parameter = {
            parameter_name: _select_fields(config_class, excluded_fields)
            for parameter_name, config_class in _CONFIG_CLASSES.items()
            if parameter_name in command_parameters
        }

        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            for parameter_name, config_fields in fields_by_parameter.items():
                values = {field.name: arguments.pop(field.name) for field in config_fields}
                values = {name: value for name, value in values.items() if value is not None}
                arguments[parameter_name] = _CONFIG_CLASSES[parameter_name](**values)
            enable_memory_reuse()
            command(**arguments)

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for name, parameter in command_parameters.items()
            if name not in fields_by_parameter
        ]
        for config_fields in fields_by_parameter.values():
            parameters += map(_create_option_parameter, config_fields)
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return expand_parameters


def _select_fields(config_class: Any, excluded_fields: tuple[str, ...]) -> list[Field[Any]]:
    """Return the fields of a dataclass that become options, in the order of `--help`."""
    fields_by_name = {field.name: field for field in fields(config_class)}
    return [
        fields_by_name[name]
        for name in _FIELD_OPTIONS
        if name in fields_by_name and name not in excluded_fields
    ]


def _create_option_parameter(field: Field[Any]) -> inspect.Parameter:
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if field.type in _OPTION_TYPES else field.default,
        annotation=Annotated[_OPTION_TYPES.get(field.type, field.type), _FIELD_OPTIONS[field.name]],
    )
