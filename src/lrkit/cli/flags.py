"""Translation of the library parameters that a message names into the running command's flags."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import get_args

from typer.models import OptionInfo

from lrkit.schedule.units import UnboundError

_PARAMETER_PATTERN = re.compile(r"`(?P<name>[a-z_]+)(?:=(?P<value>[^`]+))?`")
#: The flag of each parameter of the running command, without its leading dashes.
_flag_names: ContextVar[Mapping[str, str]] = ContextVar("flag_names", default=MappingProxyType({}))


@contextmanager
def use_flags_of(command: Callable[..., None]) -> Iterator[None]:
    """Make `replace_parameters_with_flags` use the options of `command` inside the block."""
    names = {
        name: _get_flag_name(name, metadata)
        for name, parameter in inspect.signature(command).parameters.items()
        for metadata in get_args(parameter.annotation)
        if isinstance(metadata, OptionInfo)
    }
    token = _flag_names.set(names)
    try:
        yield
    finally:
        _flag_names.reset(token)


def replace_parameters_with_flags(message: str) -> str:
    """Return `message` with each parameter in backticks written as the option of the same name.

    `batch_size` becomes --batch-size, `epochs=3` becomes --epochs 3, and `extend=True` becomes
    --extend. A parameter that is not an option of the running command is unchanged.
    """
    return _PARAMETER_PATTERN.sub(_format_flag, message)


def describe_unbound_error(error: UnboundError) -> str:
    """Return the message of `error` with the fix that applies to the running command."""
    if error.parameter not in _flag_names.get():
        return f"{error.reason} Write the length in steps."
    if error.parameter == "steps":
        return f"{error.reason} Pass --steps, or --epochs and --steps-per-epoch."
    return replace_parameters_with_flags(f"{error.reason} Pass `{error.parameter}`.")


def _get_flag_name(parameter_name: str, option: OptionInfo) -> str:
    # In an annotation, an option's first argument is its flag, which typer stores as `default`.
    if isinstance(option.default, str):
        return option.default.removeprefix("--").partition("/")[0]
    return parameter_name.replace("_", "-")


def _format_flag(match: re.Match[str]) -> str:
    if match["name"] not in _flag_names.get():
        return match[0]
    flag = _flag_names.get()[match["name"]]
    if match["value"] in (None, "True"):
        return f"--{flag}"
    if match["value"] == "False":
        return f"--no-{flag}"
    return f"--{flag} {match['value']}"
