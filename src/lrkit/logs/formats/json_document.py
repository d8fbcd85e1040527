"""One JSON document, several in sequence, or the complete records of a truncated one."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lrkit.errors import InputError
from lrkit.logs.field_table import FieldTable
from lrkit.logs.json_records import JsonFlattener
from lrkit.logs.log_file import LogFile
from lrkit.logs.scheduler_settings import SETTINGS_SEARCH_LENGTH, find_scheduler_types

NAME = "JSON"

#: Each failure may scan the whole text. A truncated document has one per enclosing container.
_MAX_PARSE_FAILURES = 20
_DOCUMENT_START = re.compile(r'\s*(?:\[\s*)*\{\s*"|\s*\[\s*\[\s*\d')
#: Console output that starts with its settings as one line of JSON.
_SETTINGS_THEN_TEXT = re.compile(r"\s*\{.*\}[ \t]*\n\s*[^\s{]")
_CONTAINER_START = re.compile(r"[\[{]")


def can_read(log_file: LogFile) -> bool:
    """Return whether the file starts with an object, or with an array of objects or points."""
    head = log_file.head
    return bool(_DOCUMENT_START.match(head)) and not _SETTINGS_THEN_TEXT.match(head)


def read_fields(log_file: LogFile, table: FieldTable) -> None:
    """Parse the whole file in memory, and add the records and series in it."""
    table.schedulers = find_scheduler_types(log_file.head[:SETTINGS_SEARCH_LENGTH])
    documents = list(_iterate_documents(log_file.read_text(), table.notes))
    flattener = JsonFlattener(table)
    for document in documents:
        flattener.add_document(document)


def _iterate_documents(text: str, notes: list[str]) -> Iterator[Any]:
    """Yield each top-level container, or the containers inside one that does not parse."""
    decoder = json.JSONDecoder()
    offset = 0
    failure_count = 0
    while container_start := _CONTAINER_START.search(text, offset):
        try:
            document, offset = decoder.raw_decode(text, container_start.start())
            yield document
        except (ValueError, RecursionError):
            offset = container_start.end()
            failure_count += 1
        if failure_count == _MAX_PARSE_FAILURES:
            raise InputError(
                f"The log starts like JSON but is not JSON: {failure_count} parse errors by "
                f"character {offset:,}. Pass the unmodified file."
            )
    if failure_count:
        notes.append("The JSON is truncated or corrupted; its complete records were read.")
