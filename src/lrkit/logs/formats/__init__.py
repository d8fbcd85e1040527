"""The log formats, with one module or package per format.

To add a format, write a module that implements `LogFormat`, and list it in `FORMATS`.
"""

from typing import Protocol

from lrkit.errors import InputError
from lrkit.logs.field_table import FieldTable
from lrkit.logs.formats import (
    console,
    delimited,
    json_document,
    json_lines,
    mlflow,
    printed_lists,
    tensorboard,
)
from lrkit.logs.log_file import LogFile

#: A larger file is parsed only with the first format that can read it.
_MAX_RETRY_SIZE = 16 << 20


class LogFormat(Protocol):
    """The interface of a format's module.

    Attributes:
        NAME: The value of `Log.format`.
    """

    NAME: str

    def can_read(self, log_file: LogFile) -> bool:
        """Return whether the start of `log_file` matches this format."""

    def read_fields(self, log_file: LogFile, table: FieldTable) -> None:
        """Add to `table` the values of each field for which `table.register_field` is true."""


#: In the order in which they are tried, from the most to the least specific.
FORMATS: tuple[LogFormat, ...] = (
    tensorboard,
    json_lines,
    json_document,
    mlflow,
    delimited,
    console,
    printed_lists,
)


def detect_format(log_file: LogFile) -> LogFormat:
    """Return the first format that can read `log_file`.

    Raises:
        InputError: The file is in an unsupported binary format.
    """
    for log_format in FORMATS:
        if log_format.can_read(log_file):
            return log_format
    raise InputError(
        f"{log_file.name} is binary, not a training log. Pass a text, CSV or JSON log, TensorBoard "
        "events, or the directory of an MLflow or lrkit run."
    )


def load_file(log_file: LogFile, requested_fields: tuple[str, ...]) -> FieldTable:
    """Parse `log_file` with the first format that finds a series of learning rates in it.

    More than one may match: a notebook is JSON, but its learning rates are in console output.

    Args:
        log_file: The file to parse.
        requested_fields: Fields to keep even if their names have no role.

    Returns:
        The table from the first matching format, if no format finds such a series.
    """

    def parse_with_format(log_format: LogFormat) -> FieldTable:
        table = FieldTable(requested_fields, log_format.NAME)
        log_format.read_fields(log_file, table)
        table.check_size()
        return table

    first_format = detect_format(log_file)
    first_table = parse_with_format(first_format)
    if first_table.has_lr_series() or log_file.size > _MAX_RETRY_SIZE:
        return first_table
    later_formats = FORMATS[FORMATS.index(first_format) + 1 :]
    tables = (
        parse_with_format(log_format)
        for log_format in later_formats
        if log_format.can_read(log_file)
    )
    return next(filter(FieldTable.has_lr_series, tables), first_table)
