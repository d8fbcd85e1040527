"""Convert dates and times to seconds since 1970, with PyArrow. A time without a zone is in UTC."""

from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute

from lrkit.array_types import FloatArray
from lrkit.errors import InputError

ISO_FORMAT = "ISO 8601"

_ISO_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_TICKS_PER_SECOND = {"us": 1e6, "ns": 1e9}
_DATE_FORMATS = (
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y-%m-%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%b %d %Y",
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class Dates(NamedTuple):
    """The seconds since 1970 of each cell, and the `strptime` format or `ISO_FORMAT` of all."""

    seconds: FloatArray
    format: str


def parse_dates(cells: pa.Array, column_name: str, known_format: str | None = None) -> Dates | None:
    """Convert a column in which all cells are dates of one format, or else return None.

    Args:
        cells: At least one string, and no nulls.
        column_name: The name of the column, for error messages.
        known_format: The format of earlier cells of this column. It settles an ambiguity.

    Raises:
        InputError: Both the day and the month can come first.
    """
    for timestamp_type in _ISO_TYPES:
        with suppress(pa.ArrowInvalid):
            cells[:1].cast(timestamp_type)
            ticks = np.asarray(cells.cast(timestamp_type).cast(pa.int64()))
            return Dates(ticks / _TICKS_PER_SECOND[timestamp_type.unit], ISO_FORMAT)
    readings = {}
    for date_format in _list_formats(cells):
        with suppress(pa.ArrowInvalid):
            compute.strptime(cells[:1], date_format, "s")
            seconds = compute.strptime(cells, date_format, "s").cast(pa.int64())
            readings[date_format] = Dates(np.asarray(seconds, np.float64), date_format)
    if known_format in readings:
        return readings[known_format]
    if len(readings) > 1:
        raise InputError(
            f"The date {cells[0].as_py()!r} in the column {column_name!r} is ambiguous: all of its "
            f"cells fit {' and '.join(readings)}. Write them as 2024-01-31, or name the column in "
            "`drop_columns`."
        )
    return next(iter(readings.values()), None)


def _list_formats(cells: pa.Array) -> list[str]:
    """Return the formats whose year has as many digits as that of the first cell."""
    formats = map("".join, product(_DATE_FORMATS, _TIME_FORMATS))
    if compute.match_substring_regex(cells[:1], r"\d{4}")[0].as_py():
        return list(formats)
    return [text.replace("%Y", "%y") for text in formats if not text.startswith("%Y")]
