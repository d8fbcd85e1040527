"""Detection of the columns that predict the label without describing the example."""

import re

import numpy as np

from lrkit.data.categories import CategoricalColumn
from lrkit.data.columns import NumericColumn
from lrkit.data.dataset import Array

#: As pandas and Arrow name an index that was saved with the data, or a column without a name.
_SAVED_INDEX_PATTERN = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__|level_0")
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[#№]")
#: With one of these as its first or last word, a column of distinct values identifies its rows.
_IDENTIFIER_WORDS = frozenset({"id", "idx", "uid", "uuid", "guid", "key", "pk", "identifier"})
_IDENTIFIER_NAMES = frozenset({"index", "row", "rowid", "rowname", "rownames", "userid", "serial"})
#: With one of these as its last word, a column is an identifier if it is sorted and distinct.
_COUNTER_WORDS = frozenset(
    {"#", "№", "no", "nr", "num", "number", "index", "code", "ref", "seq", "line", "entry", "item"}
    | {"record", "case", "obs", "sample", "subject", "patient", "customer", "user", "order"}
)
#: With one of these as a word, a column is a measurement even if it is consecutive.
_MEASUREMENT_WORDS = frozenset(
    {"time", "timestamp", "second", "minute", "hour", "day", "week", "month", "year", "age", "rank"}
    | {"size", "length", "width", "height", "depth", "weight", "distance", "dose", "temperature"}
    | {"price", "amount", "count", "score", "level", "value", "duration", "speed", "date"}
)
#: A few rows may repeat an identifier, as duplicated records do.
_MIN_DISTINCT_FRACTION = 0.95
#: In fewer rows, a feature can count up or match the label by chance.
_MIN_ROW_COUNT = 10
_MIN_ROWS_PER_CLASS = 4
#: Deleted rows leave gaps between row numbers. In a short table, such values occur by chance.
_MIN_ADJACENT_FRACTION = 0.5
_MIN_ROW_COUNT_WITH_GAPS = 40
#: Consecutive integers above this may be timestamps or the readings of a meter.
_MAX_ROW_NUMBER = 10**7
_PROBE_ROW_COUNT = 1000


def is_saved_index(name: str) -> bool:
    """Return whether `name` stands for a column that has no name of its own."""
    return _SAVED_INDEX_PATTERN.fullmatch(name.lower()) is not None


def is_identifier(name: str, column: NumericColumn | CategoricalColumn, train_count: int) -> bool:
    """Return whether a column numbers or identifies its rows.

    Being sorted or distinct does not suffice. The values must be distinct under a name such as
    `id`, sorted under a name such as `sample`, or consecutive integers in any order.

    Args:
        name: The name of the column, in its original letter case.
        column: Its values.
        train_count: The number of rows before those of a test file, which may be numbered anew.
    """
    words = [word.lower() for word in _WORD_PATTERN.findall(name)] or [""]
    has_identifier_name = (
        not _IDENTIFIER_WORDS.isdisjoint([words[0], words[-1]])
        or "".join(words) in _IDENTIFIER_NAMES
    )
    if isinstance(column, CategoricalColumn):
        return has_identifier_name and _are_distinct(column.codes[:train_count])
    values = column.values
    if "unit" in column.format or "date_format" in column.format or not _are_integers(values):
        return False
    if has_identifier_name:
        return _are_distinct(values[:train_count])
    if any(word.removesuffix("s") in _MEASUREMENT_WORDS for word in words):
        return False
    has_counter_name = words[-1] in _COUNTER_WORDS
    if has_counter_name and is_strictly_sorted(values[:train_count]):
        return True
    return any(
        is_consecutive(rows) and (has_counter_name or np.nanmin(rows) < _MAX_ROW_NUMBER)
        for rows in (values, values[:train_count])
    )


def is_consecutive(values: Array) -> bool:
    """Return whether `values` are distinct integers, most of which have their successor."""
    values = values[~np.isnan(values)]
    if len(values) < _MIN_ROW_COUNT or not _are_integers(values):
        return False
    if not _are_distinct(values[:_PROBE_ROW_COUNT]):
        return False
    gaps = np.diff(np.sort(values))
    is_long = len(values) >= _MIN_ROW_COUNT_WITH_GAPS
    min_fraction = _MIN_ADJACENT_FRACTION if is_long else _MIN_DISTINCT_FRACTION
    return bool((gaps == 1).mean() >= min_fraction and (gaps > 0).mean() >= _MIN_DISTINCT_FRACTION)


def is_strictly_sorted(values: Array) -> bool:
    """Return whether `values` are integers that only increase or only decrease."""
    if len(values) < _MIN_ROW_COUNT or not _are_integers(values):
        return False
    differences = np.diff(values)
    return bool((differences > 0).all() or (differences < 0).all())


def is_label_copy(column: NumericColumn | CategoricalColumn, class_indices: Array) -> bool:
    """Return whether a column has one value per class, and a different one for each class."""
    values = column.codes if isinstance(column, CategoricalColumn) else column.values
    for rows in (slice(_PROBE_ROW_COUNT), slice(None)):
        is_present = ~np.isnan(values[rows])
        present_values = values[rows][is_present]
        present_classes = class_indices[rows][is_present]
        class_values = np.full(class_indices[rows].max() + 1, np.nan)
        class_values[present_classes] = present_values
        if (class_values[present_classes] != present_values).any():
            return False
    class_count = class_indices.max() + 1
    has_enough_rows = len(present_values) >= max(_MIN_ROW_COUNT, _MIN_ROWS_PER_CLASS * class_count)
    distinct_count = len(np.unique(class_values[~np.isnan(class_values)]))
    return bool(has_enough_rows and distinct_count == np.count_nonzero(np.bincount(class_indices)))


def _are_integers(values: Array) -> bool:
    return not any((np.floor(part) < part).any() for part in (values[:_PROBE_ROW_COUNT], values))


def _are_distinct(values: Array) -> bool:
    return bool(len(np.unique(values)) >= _MIN_DISTINCT_FRACTION * len(values))
