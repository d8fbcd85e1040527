"""TensorBoard event files: records of a length, a checksum, an Event message and a checksum."""

import struct
from array import array
from collections.abc import Iterator
from functools import cache

from lrkit.logs.field_names import TRACKER_STEP_FIELD
from lrkit.logs.field_table import ColumnBuffer, FieldTable
from lrkit.logs.log_file import LogFile

NAME = "TensorBoard"
#: TensorBoard itself recognizes event files by this part of their names.
FILE_NAME_MARKER = "tfevents"

_FILE_VERSION_MARKER = b"brain.Event:"
_MESSAGE_SIZE = struct.Struct("<Q")
#: Checksums are not verified.
_CHECKSUM_SIZE = 4
_HEADER_SIZE = _MESSAGE_SIZE.size + _CHECKSUM_SIZE
_MAX_RECORD_SIZE = 512 << 20
_READ_SIZE = 1 << 20


def can_read(log_file: LogFile) -> bool:
    """Return whether the file's name or its first event marks it as an event file."""
    return FILE_NAME_MARKER in log_file.path.name or _FILE_VERSION_MARKER in log_file.signature


def read_fields(log_file: LogFile, table: FieldTable) -> None:
    """Add each scalar as a row, with its tag as the field name."""
    read_event_files({log_file: ""}, table)


def read_event_files(tag_prefixes: dict[LogFile, str], table: FieldTable) -> None:
    """Add the scalars of several event files, of which each later one counts as a resume.

    Args:
        tag_prefixes: The files in order, each with the prefix for the names of its fields.
        table: Receives a note for each file that ends in an incomplete record.
    """
    from google.protobuf.message import DecodeError

    steps = array("d")
    for log_file, tag_prefix in tag_prefixes.items():
        table.resume_rows.append(len(steps))
        try:
            _read_scalars(log_file, tag_prefix, steps, table)
        except (DecodeError, EOFError):
            table.notes.append(
                f"{log_file.path.name} ends in a truncated record, which is skipped."
            )
    table.add_values(TRACKER_STEP_FIELD, range(len(steps)), steps)


def _read_scalars(
    log_file: LogFile, tag_prefix: str, steps: "array[float]", table: FieldTable
) -> None:
    from lrkit.logs.formats.tensorboard.schema import Event, get_scalar  # loads protobuf

    @cache
    def find_buffer(tag: str) -> ColumnBuffer | None:
        name = tag_prefix + tag
        return table.get_buffer(name) if table.register_field(name) else None

    for messages in _iterate_message_batches(log_file):
        for event in map(Event.FromString, messages):
            for value in event.summary.value[:]:  # a list iterates much faster than the container
                buffer = find_buffer(value.tag)
                if buffer is None:
                    continue
                scalar = get_scalar(value)
                if scalar is not None:
                    buffer.rows.append(len(steps))
                    buffer.values.append(scalar)
                    steps.append(event.step)
        table.check_size()


def _iterate_message_batches(log_file: LogFile) -> Iterator[list[bytes]]:
    """Yield lists of serialized events, and raise `EOFError` at an incomplete record."""
    max_record_size = min(log_file.size, _MAX_RECORD_SIZE)
    remainder = b""
    record_size = 0
    with log_file.path.open("rb") as file:
        while record_size <= max_record_size and (chunk := file.read(max(_READ_SIZE, record_size))):
            messages, remainder = _split_records(remainder + chunk)
            yield messages
            record_size = 0
            if len(remainder) >= _HEADER_SIZE:
                (message_size,) = _MESSAGE_SIZE.unpack_from(remainder)
                if not message_size:  # a crash can leave zeros, after which nothing is valid
                    break
                record_size = _HEADER_SIZE + message_size + _CHECKSUM_SIZE
    if remainder:
        raise EOFError


def _split_records(record_bytes: bytes) -> tuple[list[bytes], bytes]:
    """Return the messages of the complete records in `record_bytes`, and the remaining bytes."""
    messages = []
    offset = 0
    byte_count = len(record_bytes)
    while (start := offset + _HEADER_SIZE) <= byte_count:
        end = start + _MESSAGE_SIZE.unpack_from(record_bytes, offset)[0]
        if end == start or end + _CHECKSUM_SIZE > byte_count:
            break
        messages.append(record_bytes[start:end])
        offset = end + _CHECKSUM_SIZE
    return messages, record_bytes[offset:]
