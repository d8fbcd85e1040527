"""JSON Lines: one object per line."""

import json
from typing import Any

from lrkit.logs.field_table import FieldTable
from lrkit.logs.json_records import JsonFlattener
from lrkit.logs.log_file import LogFile
from lrkit.logs.scheduler_settings import SETTINGS_SEARCH_LENGTH, find_scheduler_types

NAME = "JSON lines"

_SAMPLE_LINE_COUNT = 50


def can_read(log_file: LogFile) -> bool:
    """Return whether two thirds of the first lines are objects, allowing for a truncated one."""
    lines = [line for line in log_file.head.splitlines()[:_SAMPLE_LINE_COUNT] if line.strip()]
    object_count = sum(isinstance(_parse_json(line), dict) for line in lines)
    return len(lines) > 1 and object_count >= max(2 * len(lines) / 3 - 1, 1)


def read_fields(log_file: LogFile, table: FieldTable) -> None:
    """Add each object as a row, and skip the other lines with a note."""
    table.schedulers = find_scheduler_types(log_file.head[:SETTINGS_SEARCH_LENGTH])
    flattener = JsonFlattener(table)
    skipped_count = 0
    for block in log_file.iterate_blocks(table):
        lines = list(filter(str.strip, block.split("\n")))
        # One call for the whole block is several times faster, unless a line is invalid.
        values = _parse_json(f"[{','.join(lines)}]") or map(_parse_json, lines)
        records = [value for value in values if isinstance(value, dict)]
        flattener.add_records(records)
        skipped_count += max(len(lines) - len(records), 0)
    if skipped_count:
        table.notes.append(f"Skipped {skipped_count:,} line(s) that are truncated or not JSON.")


def _parse_json(text: str) -> Any:
    """Return the value of `text`, or None if it is not valid JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
