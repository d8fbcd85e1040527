"""Decode bytes to text."""

import math
import re
from pathlib import Path

from lrkit.errors import InputError

#: The first of these that decodes the data is used. UTF-16 and UTF-32 need a byte order mark.
#: Latin-1 decodes the five bytes that Windows-1252 leaves undefined.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
BYTE_ORDER_MARK = "\ufeff"

#: Excludes the characters that terminals use: bell, backspace, white space and escape.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x06\x0e-\x1a]")
_MAX_CONTROL_FRACTION = 0.02
_BINARY_SAMPLE_LENGTH = 64 << 10
#: Enough for a header. One corrupted byte in the sample would turn UTF-8 into Windows-1252.
_ENCODING_SAMPLE_SIZE = 256
#: A multiple of the code unit size of every encoding.
_ALIGNMENT = 4


def detect_encoding(content: bytes) -> str:
    """Return the name of the codec for `content`.

    Args:
        content: Encoded text that does not end inside a character. If it is valid UTF-8, the result
            is always "utf_8".
    """
    from charset_normalizer import from_bytes

    # Language statistics are turned off, because tables and logs are not prose: with them, a
    # short UTF-8 file that contains one "€" is detected as Japanese.
    matches = from_bytes(
        content,
        cp_isolation=_ENCODINGS,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    return matches[0].encoding


def detect_file_encoding(path: Path) -> str:
    """Return the name of the codec for the start of a file that is too large to read at once.

    Args:
        path: The file. It may end inside a character, and later bytes may not decode.
    """
    with path.open("rb") as file:
        sample = file.read(_ENCODING_SAMPLE_SIZE)
    end = len(sample) - len(sample) % _ALIGNMENT
    while not sample[:end][-1:].isascii():  # the sample may end inside a character
        end -= _ALIGNMENT
    return detect_encoding(sample[:end])


def is_binary(text: str) -> bool:
    """Return whether the start of the decoded `text` has too many control characters for text."""
    sample = text[:_BINARY_SAMPLE_LENGTH]
    return len(_CONTROL_CHARACTER.findall(sample)) > _MAX_CONTROL_FRACTION * len(sample)


def convert_to_utf_8(content: bytes, source_name: str) -> bytes:
    """Convert the contents of a text file to UTF-8, without a copy if they already are.

    Args:
        content: UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte order mark.
        source_name: The name of the file, for error messages.

    Returns:
        Valid UTF-8 without a byte order mark. Line endings are unchanged.

    Raises:
        InputError: `content` is binary.
    """
    encoding = detect_encoding(content)
    if encoding != "utf_8":
        content = content.decode(encoding).encode()
    if is_binary(content[:_BINARY_SAMPLE_LENGTH].decode(errors="ignore")):
        raise InputError(f"{source_name} is binary, expected text. Save it as UTF-8 text.")
    return content.removeprefix(BYTE_ORDER_MARK.encode())


def decode_text(content: bytes, source_name: str) -> str:
    """Return the result of `convert_to_utf_8`, which has the same arguments, as a string."""
    return convert_to_utf_8(content, source_name).decode()
