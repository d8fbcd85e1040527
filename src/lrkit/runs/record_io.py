"""Reading and writing the JSON records that mark a directory as lrkit's."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from lrkit.atomic_io import write_text_atomically
from lrkit.errors import InputError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

PROGRAM_NAME = "lrkit"
#: Each format only adds keys to the one before it, so one schema describes all of them.
RECORD_FORMAT = 2


def read_record[Record](path: Path, record_type: type[Record]) -> Record:
    """Read a record and validate it.

    Args:
        path: The JSON file.
        record_type: The `TypedDict` that describes the record. Keys that it lacks are kept.

    Raises:
        InputError: The file is missing, corrupt, of another program or of a newer format.
    """
    from pydantic import ValidationError

    document = read_json(path)
    if not isinstance(document, dict) or document.get("program") != PROGRAM_NAME:
        raise InputError(f"{path} was not written by lrkit, so its directory is left unchanged.")
    if document.get("format") not in range(1, RECORD_FORMAT + 1):
        raise InputError(
            f"{path} has format {document.get('format')!r:.20}, but this lrkit reads formats 1 "
            f"to {RECORD_FORMAT}. Upgrade lrkit."
        )
    adapter: TypeAdapter[Record] = _create_adapter(cast(type, record_type))
    try:
        return adapter.validate_python(document, extra="allow")
    except ValidationError as error:
        first_error = error.errors()[0]
        key_path = ".".join(map(str, first_error["loc"]))
        raise InputError(f"{path} is corrupt at {key_path!r:.100}: {first_error['msg']}.") from None


def write_record(path: Path, record: Mapping[str, object]) -> None:
    """Write `record` atomically, preceded by the program's name and the format version."""
    document = {"program": PROGRAM_NAME, "format": RECORD_FORMAT, **record}
    write_text_atomically(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> object:
    """Return the unvalidated contents of a record's file, or raise an `InputError`."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{path.parent} is not an lrkit directory: it has no {path.name}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt, or was not written by lrkit: {error}") from error


@cache
def _create_adapter(record_type: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(record_type)
