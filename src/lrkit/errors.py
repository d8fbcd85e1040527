"""The exceptions and warnings that lrkit raises.

A message names a library parameter in backticks, as `batch_size` or `batch_size=0`, and never
names a flag. The command line replaces these with its flags (`lrkit.cli.flags`).
"""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from signal import SIGTERM
from typing import Any

_PACKAGE_DIRECTORY = f"{Path(__file__).parent}{os.sep}"
_MAX_SUGGESTION_INPUT_LENGTH = 100  # matching is quadratic in the length of the input


class InputError(ValueError):
    """An argument or an input file is invalid. The message names the cause and the fix."""


class ScheduleError(InputError):
    """A schedule cannot be built, bound or evaluated with the given arguments."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


class DivergedError(InputError):
    """The training loss diverged. The run's earlier checkpoint and snapshots remain.

    Attributes:
        record: The contents of the run's `run.json`.
    """

    def __init__(self, message: str, record: Any = None) -> None:
        super().__init__(message)
        self.record = record or {}


class NoLearningError(InputError):
    """No learning rate reduces the loss, so `find` has no schedule to suggest."""

    def __init__(self, evidence: str, doubt: str = "") -> None:
        super().__init__(
            f"{evidence} The cause is in the data or the model, not in the learning rate, so "
            f"there is no schedule to suggest.{doubt}"
        )


class StoppedError(Exception):
    """A run saved a checkpoint and stopped after a signal.

    Attributes:
        signal: The number of the signal.
    """

    def __init__(self, message: str, signal: int = SIGTERM) -> None:
        super().__init__(message)
        self.signal = signal


class ScheduleWarning(UserWarning):
    """The run continues, but its configuration is probably not the intended one."""


def emit_warning(message: str) -> None:
    """Emit a `ScheduleWarning` that is attributed to the first caller outside lrkit."""
    warnings.warn(message, ScheduleWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Translate a failed import in the block into an error with the install command.

    Args:
        extra: The name of the lrkit extra that provides the imported packages.

    Raises:
        MissingExtraError: A module is not installed.
    """
    try:
        yield
    except (ModuleNotFoundError, MissingExtraError) as error:  # the outermost extra is the fix
        raise MissingExtraError(
            f"{error.name} is not installed. In lrkit's checkout, run: pip install '.[{extra}]' "
            f"(this is the extra lrkit[{extra}])",
            name=error.name,
        ) from error


def suggest_choice(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that proposes the choice closest to `name`, or else lists all `choices`."""
    from difflib import get_close_matches

    choices = list(choices)
    matches = get_close_matches(name[:_MAX_SUGGESTION_INPUT_LENGTH].lower(), choices, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from {', '.join(choices)}."
