"""Flatten parsed JSON into a `FieldTable`: records, lists of records, or one list per field."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from lrkit.errors import InputError
from lrkit.logs.field_names import (
    MAX_PARAM_GROUPS,
    METRIC_NAME_FIELDS,
    SETTING_ROLES,
    TOTAL_SUFFIX,
    TRACKER_STEP_FIELD,
    get_role,
    number_repeated_name,
)
from lrkit.logs.field_table import FieldTable

type Record = dict[str, Any]

_MAX_DEPTH = 20
#: The keys that may indicate whether a record is from training or from evaluation.
_SPLIT_KEYS = {"mode", "split", "phase", "stage", "type", "event"}
_VALIDATION_SPLIT = re.compile(r"val|eval|test|dev", re.I)
_COUNT_WITH_TOTAL = re.compile(r"(\d+)/(\d+)")
#: Generic container keys, which are omitted from the names of their nested fields.
_CONTAINER_KEY = re.compile(r"(?:\w+_)?(?:history|logs?|metrics|data|records|stats|results|epochs)")


class JsonFlattener:
    """Assigns a row to each record, and names nested fields by their path, as in "train/loss"."""

    def __init__(self, table: FieldTable) -> None:
        self._table = table
        self._next_row = 0

    def add_document(self, node: Any, prefix: str = "", depth: int = 0) -> None:
        """Add all records and series in a JSON value.

        Args:
            node: The parsed value.
            prefix: Starts the name of each field.
            depth: How deeply `node` is nested in its document.

        Raises:
            InputError: The value is nested too deeply.
        """
        _check_depth(depth)
        if isinstance(node, dict):
            self._add_mapping(node, prefix, depth)
        elif isinstance(node, list) and any(map(_is_run_history, node[:MAX_PARAM_GROUPS])):
            for history in node:
                self.add_document(history, prefix, depth + 1)
        elif isinstance(node, list):
            self.add_records([element for element in node if isinstance(element, dict)], prefix)
            points = [
                element for element in node if isinstance(element, list) and len(element) in (2, 3)
            ]
            self._add_points([point[-2:] for point in points], prefix)  # [time,] step, value

    def add_records(self, records: Sequence[Record], prefix: str = "") -> None:
        """Add each of `records` as a new row, with `prefix` before the names of its fields."""
        self._add_records_at(records, self._allocate_rows(len(records)), prefix, depth=0)

    def _allocate_rows(self, row_count: int) -> range:
        self._next_row += row_count
        return range(self._next_row - row_count, self._next_row)

    def _add_mapping(self, mapping: Record, prefix: str, depth: int) -> None:
        if mapping and all(key.isdecimal() for key in mapping):
            self._add_points(mapping.items(), prefix)
            return
        mapping = _transpose_split_table(mapping)
        series = {key: value for key, value in mapping.items() if _is_series(value)}
        rows = self._allocate_rows(max(map(len, series.values()), default=0))
        for key, values in series.items():
            self._add_column(prefix, key, values, rows[: len(values)], depth)

        scalars = {}
        for key, value in mapping.items():
            if not isinstance(value, list | dict):
                scalars[key] = value
            elif key not in series:
                self.add_document(value, _extend_prefix(prefix, key), depth + 1)
        is_standalone_record = len(scalars) == len(mapping) and depth == 0
        if not is_standalone_record:  # a summary or the settings, whose `lr` is not a measurement
            scalars = {key: scalars[key] for key in scalars if get_role(key) in SETTING_ROLES}
        self.add_records([scalars])

    def _add_points(self, points: Iterable[Sequence[Any]], prefix: str) -> None:
        """Add pairs of a step and either a record or a value of the field that `prefix` names."""
        name = prefix.rstrip("/") or "Value"
        records = []
        for step, value in points:
            fields = value if isinstance(value, dict) else {name: value}
            records.append({TRACKER_STEP_FIELD: step, **fields})
        self.add_records(records)

    def _add_records_at(
        self, records: Sequence[Record], rows: Sequence[int], prefix: str, depth: int
    ) -> None:
        """Group the records by their keys, so that each group can be added column by column."""
        _check_depth(depth)
        indices_by_keys: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, keys in enumerate(map(tuple, records)):
            indices_by_keys[keys].append(index)
        for keys, indices in indices_by_keys.items():
            group = [records[index] for index in indices]
            group_rows = array("q", [rows[index] for index in indices])
            has_metric_name = "value" in keys and METRIC_NAME_FIELDS.intersection(keys)
            if has_metric_name or _SPLIT_KEYS.intersection(keys):
                self._add_records_at(list(map(_rename_fields, group)), group_rows, prefix, depth)
                continue
            for key in keys:
                self._add_column(prefix, key, list(map(itemgetter(key), group)), group_rows, depth)

    def _add_column(
        self, prefix: str, key: str, values: list[Any], rows: Sequence[int], depth: int
    ) -> None:
        value_types = set(map(type, values))
        if dict in value_types:
            indices = [index for index, value in enumerate(values) if isinstance(value, dict)]
            records = [values[index] for index in indices]
            record_rows = [rows[index] for index in indices]
            self._add_records_at(records, record_rows, _extend_prefix(prefix, key), depth + 1)
        name = prefix + key
        if value_types <= {dict} or not self._table.register_field(name):
            return
        if value_types <= {int, float}:
            with suppress(OverflowError):  # an integer beyond the range of floats
                self._table.add_values(name, rows, array("d", values))
                return
        for row, value in zip(rows, values, strict=True):
            self._add_value(name, row, value)

    def _add_value(self, name: str, row: int, value: Any) -> None:
        for field_name, number in _split_value(name, value):
            with suppress(TypeError, ValueError, OverflowError):
                buffer = self._table.get_buffer(field_name)
                buffer.values.append(float(number))
                buffer.rows.append(row)


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise InputError(
            f"The log's JSON is nested over {_MAX_DEPTH} levels deep, expected at most that depth."
        )


def _split_value(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return the fields in `value`: a list has one per parameter group, and "7/100" has a total."""
    if isinstance(value, list):
        numbered_elements = enumerate(value[:MAX_PARAM_GROUPS], start=1)
        return [
            (number_repeated_name(name, occurrence), element)
            for occurrence, element in numbered_elements
        ]
    match = _COUNT_WITH_TOTAL.fullmatch(value) if isinstance(value, str) else None
    if match:
        return [(name, match[1]), (name + TOTAL_SUFFIX, match[2])]
    return [] if isinstance(value, bool) else [(name, value)]


def _rename_fields(record: Record) -> Record:
    """Move the record's split, and the metric name that goes with its "value", into its keys."""
    fields = {key: value for key, value in record.items() if key not in _SPLIT_KEYS}
    metric_keys = METRIC_NAME_FIELDS & fields.keys()
    if metric_keys and "value" in fields:
        metric_name = str(fields[min(metric_keys)])
        fields = {key: value for key, value in fields.items() if key not in METRIC_NAME_FIELDS}
        fields[metric_name] = fields.pop("value")
    splits = [record[key] for key in _SPLIT_KEYS & record.keys()]
    if not any(isinstance(split, str) and _VALIDATION_SPLIT.match(split) for split in splits):
        return fields
    losses = {f"val {key}": value for key, value in fields.items() if "loss" in key}
    if "iter" in fields:  # it counts the validation batches
        return losses
    return {key: value for key, value in fields.items() if "loss" not in key} | losses


def _transpose_split_table(mapping: Record) -> Record:
    """Convert the {"columns": names, "data": rows} of pandas and W&B to one list per field."""
    if not all(isinstance(mapping.get(key), list) for key in ("columns", "data")):
        return mapping
    rows = [row for row in mapping["data"] if isinstance(row, list)]
    columns = map(list, zip(*rows, strict=False))
    return dict(zip(map(str, mapping["columns"]), columns, strict=False))


def _is_series(value: Any) -> bool:
    """Return whether `value` is a list of scalars, or of lists with one learning rate per group."""
    if not (isinstance(value, list) and value):
        return False
    first_element = value[0]
    if isinstance(first_element, list):
        return bool(first_element) and isinstance(first_element[0], float) and first_element[0] < 1
    return not isinstance(first_element, dict)


def _is_run_history(element: Any) -> bool:
    """Return whether `element` has a list with more than `MAX_PARAM_GROUPS` values."""
    if not isinstance(element, dict):
        return False
    return any(
        isinstance(value, list) and len(value) > MAX_PARAM_GROUPS for value in element.values()
    )


def _extend_prefix(prefix: str, key: str) -> str:
    return prefix if _CONTAINER_KEY.fullmatch(key) else f"{prefix}{key}/"
