"""The `lrkit` command line. The command NAME is the function NAME in `lrkit.cli.NAME`.

Command modules import heavy libraries inside the function, so that `--help` and `show` start fast.
"""

import io
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Annotated

import typer

from lrkit.cli.flags import describe_unbound_error, replace_parameters_with_flags, use_flags_of
from lrkit.errors import InputError, MissingExtraError, StoppedError
from lrkit.report.terminal import print_note
from lrkit.schedule.units import UnboundError

COMMANDS = [
    "show",
    "convert",
    "train",
    "compare",
    "ensemble",
    "average",
    "export",
    "find",
    "reproduce",
    "predict",
    "audit",
]

_BAD_INPUT_EXIT_CODE = 2
_INTERNAL_ERROR_EXIT_CODE = 3  # Python's default, 1, means that `audit` found a fault
_SIGNAL_EXIT_CODE_BASE = 128


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit. Bad input exits 2 with a message and no traceback.

    Args:
        arguments: The command line after the program's name. Defaults to `sys.argv[1:]`.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale cannot encode a terminal plot
    with ExitStack() as stack:
        if arguments and arguments[0] in COMMANDS:
            commands = [_import_command(arguments[0])]
            stack.enter_context(use_flags_of(commands[0]))
        else:
            commands = [_import_command(name) for name in COMMANDS]
        stack.enter_context(_report_errors())
        _build_app(commands)(arguments, prog_name="lrkit")


def _import_command(name: str) -> Callable[..., None]:
    command: Callable[..., None] = getattr(import_module(f"lrkit.cli.{name}"), name)
    return command


def _build_app(commands: list[Callable[..., None]]) -> typer.Typer:
    app = typer.Typer(
        callback=_handle_global_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for command in commands:
        summary = (command.__doc__ or "").partition("\n")[0]
        app.command(short_help=summary)(command)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"lrkit {version('lrkit')}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Learning-rate schedules: written once, exact in every framework."""


@contextmanager
def _report_errors() -> Iterator[None]:
    """Print warnings and errors with flags in place of parameters, and set the exit code."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda warning, *_: _print_message(f"Warning: {warning}")
        try:
            yield
        except (InputError, MissingExtraError, OSError, MemoryError) as error:
            _print_message(f"Error: {_describe_error(error)}")
            sys.exit(_BAD_INPUT_EXIT_CODE)
        except StoppedError as error:
            _print_message(str(error))
            sys.exit(_SIGNAL_EXIT_CODE_BASE + error.signal)
        except Exception:
            sys.excepthook(*sys.exc_info())
            sys.exit(_INTERNAL_ERROR_EXIT_CODE)


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, MemoryError):
        return f"the input does not fit in memory. {error}"
    if isinstance(error, UnboundError):
        return describe_unbound_error(error)
    return str(error)


def _print_message(message: str) -> None:
    print_note(replace_parameters_with_flags(message))
