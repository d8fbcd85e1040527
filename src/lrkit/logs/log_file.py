"""Read a log file as text, without terminal control sequences and the effects of a crash."""

import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, TextIO
from unicodedata import normalize

from lrkit.errors import InputError
from lrkit.logs.field_table import FieldTable
from lrkit.tabular.encoding import BYTE_ORDER_MARK, detect_file_encoding, is_binary

MAX_FILE_SIZE = 4 << 30
MAX_LINE_SIZE = 16 << 20
HEAD_LENGTH = 64 << 10
BLOCK_SIZE = 2 << 20
#: How far a read is extended to reach the end of a line.
_MAX_LOOKAHEAD = 1 << 20
_SIGNATURE_SIZE = 64

#: The truncation check compares this many characters of the last line and of the text before it.
_TRUNCATION_CONTEXT_LENGTH = 20_000
_COMPARED_LINE_COUNT = 4
#: A last number this many ranges away from its predecessors has lost digits or its exponent.
_OUTLIER_RANGE_MULTIPLE = 3

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*\x07?)?")
_NUMBER = re.compile(r"(?<![\w.])\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")
#: Stands for a number in the template of a line. Cleaned text never contains it.
_NUMBER_MASK = "\0"


class LogFile:
    """One file of a log.

    Attributes:
        path: The path of the file.
        name: What error messages call the file.
        size: The size in bytes.
        signature: The first bytes, for detecting a binary format.

    Raises:
        InputError: The file is larger than `MAX_FILE_SIZE`.
    """

    def __init__(self, path: Path, name: str = "") -> None:
        self.path = path
        self.name = name or str(path)
        self.size = path.stat().st_size
        if self.size > MAX_FILE_SIZE:
            raise InputError(
                f"{self.name} is over 4 GB. Keep only the lines with the learning rate."
            )
        with path.open("rb") as file:
            self.signature = file.read(_SIGNATURE_SIZE)

    @cached_property
    def head(self) -> str:
        """The start of the text, for detecting a text format. It is empty for a binary file."""
        return "" if self.is_binary else _clean_text(self._raw_head)

    @cached_property
    def is_binary(self) -> bool:
        """Whether the file is not text."""
        return is_binary(self._raw_head)

    @cached_property
    def _encoding(self) -> str:
        return detect_file_encoding(self.path)

    @cached_property
    def _raw_head(self) -> str:
        """The first characters and two more lines, so that even a long header has a row."""
        with self._open_text() as file:
            text = file.read(HEAD_LENGTH)
            text += file.readline(_MAX_LOOKAHEAD) + file.readline(_MAX_LOOKAHEAD)
        return _remove_encoding_artifacts(text)

    def read_text(self) -> str:
        """Return the whole text, in which undecodable bytes are replaced."""
        with self._open_text() as file:
            return _remove_encoding_artifacts(file.read())

    def iterate_blocks(self, table: FieldTable) -> Iterator[str]:
        """Yield the blocks of `iterate_raw_blocks` as cleaned text."""
        return map(decode_block, self.iterate_raw_blocks(table))

    def iterate_raw_blocks(self, table: FieldTable) -> Iterator[bytes]:
        """Yield the file as UTF-8, in blocks of whole lines. A carriage return also ends a line.

        Args:
            table: The table that the caller fills. Its size is checked after each block, and it
                gets a note if the last line is truncated.

        Raises:
            InputError: A line is longer than `MAX_LINE_SIZE`, or `table` is too large.
        """
        block = b""
        partial_line = b""
        for chunk in self._iterate_chunks():
            lines_end = (chunk.rfind(b"\n") + 1) or (chunk.rfind(b"\r") + 1)
            if len(partial_line) + _measure_first_line(chunk) > MAX_LINE_SIZE:
                raise InputError(f"{self.name} has a line of over 16 MB: it is not a log.")
            if lines_end:
                block = partial_line + chunk[:lines_end]
                partial_line = b""
                yield block
                table.check_size()
            partial_line += chunk[lines_end:]

        complete_lines, line_ending, last_line = decode_block(partial_line).rpartition("\n")
        if line_ending:
            block = (complete_lines + line_ending).encode()
            yield block
        if not last_line.strip():
            return
        earlier_lines = decode_block(block[-_TRUNCATION_CONTEXT_LENGTH:]).splitlines()
        if _is_truncated(last_line[:_TRUNCATION_CONTEXT_LENGTH], earlier_lines):
            table.notes.append("The last line is truncated, as by a crash, and is skipped.")
        else:
            yield f"{last_line}\n".encode()

    def _iterate_chunks(self) -> Iterator[bytes]:
        """Yield the contents as UTF-8, in chunks that may end inside a line."""
        if self._encoding == "utf_8":
            with self.path.open("rb") as file:
                # The first chunk is short, because every format decodes it for its header.
                yield _read_to_line_end(file, HEAD_LENGTH)
                yield from iter(partial(_read_to_line_end, file, BLOCK_SIZE), b"")
        else:
            with self._open_text() as text_file:
                yield from map(str.encode, iter(partial(text_file.read, BLOCK_SIZE), ""))

    def _open_text(self) -> TextIO:
        return self.path.open(encoding=self._encoding, errors="replace")


def decode_block(block: bytes) -> str:
    """Return a raw block as text, with "\\n" line endings and no terminal control sequences."""
    text = block.decode(errors="replace")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _clean_text(text)


def _read_to_line_end(file: BinaryIO, min_size: int) -> bytes:
    """Read `min_size` bytes and the rest of the line in one call, which saves joining the two."""
    start = file.tell()
    file.seek(start + min_size)
    size = min_size + len(file.readline(_MAX_LOOKAHEAD))
    file.seek(start)
    return file.read(size)


def _measure_first_line(chunk: bytes) -> int:
    line_ending = re.search(rb"[\r\n]", chunk)
    return line_ending.start() if line_ending else len(chunk)


def _clean_text(text: str) -> str:
    text = _remove_encoding_artifacts(text)
    if "\x1b" in text:
        text = _ESCAPE_SEQUENCE.sub("", text)
    return normalize("NFKC", _remove_character(text, "\b"))


def _remove_encoding_artifacts(text: str) -> str:
    """Remove byte order marks, and the NULs that a crash or UTF-16 without such a mark leaves."""
    return _remove_character(_remove_character(text, BYTE_ORDER_MARK), "\0")


def _remove_character(text: str, character: str) -> str:
    # The search is many times faster than a `replace` that finds nothing.
    return text.replace(character, "") if character in text else text


def _is_truncated(last_line: str, earlier_lines: list[str]) -> bool:
    """Compare an unterminated line with earlier ones, because it may only lack its line ending."""
    template = _mask_numbers(last_line)
    earlier_templates = [_mask_numbers(line) for line in earlier_lines]
    similar_lines = [
        line
        for line, earlier_template in zip(earlier_lines, earlier_templates, strict=True)
        if earlier_template == template
    ]
    if not similar_lines:
        prefix = re.sub(f"(?<={_NUMBER_MASK})[eE][-+]?$", "", template)
        return any(earlier_template.startswith(prefix) for earlier_template in earlier_templates)
    if not template.endswith(_NUMBER_MASK) or len(similar_lines) < 2:
        return False
    return _is_last_number_truncated(last_line, similar_lines[-_COMPARED_LINE_COUNT:])


def _is_last_number_truncated(last_line: str, similar_lines: list[str]) -> bool:
    """Return whether the final number is shorter than those of `similar_lines`, and an outlier."""
    number = _NUMBER.findall(last_line)[-1]
    earlier_numbers = [_NUMBER.findall(line)[-1] for line in similar_lines]
    values = [float(earlier_number) for earlier_number in earlier_numbers]
    tolerance = _OUTLIER_RANGE_MULTIPLE * (max(values) - min(values))
    is_outlier = abs(float(number) - values[-1]) > tolerance
    return is_outlier and len(number) < min(map(len, earlier_numbers))


def _mask_numbers(line: str) -> str:
    return "".join(_NUMBER.sub(_NUMBER_MASK, line).split())
