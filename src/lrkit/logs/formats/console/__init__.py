"""Console output: lines with labeled numbers, or printed tables.

A log has few distinct lines once their digits are ignored. Each such template is analyzed once,
and the numbers of later lines are sliced out at the same offsets.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from lrkit.logs.field_names import get_role
from lrkit.logs.field_table import FieldTable
from lrkit.logs.formats.console.columns import find_row_fields, is_table_header
from lrkit.logs.formats.console.labels import FieldSpan, find_labeled_fields
from lrkit.logs.log_file import LogFile
from lrkit.logs.scheduler_settings import find_scheduler_types

NAME = "text"

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_RESUME_MESSAGE = re.compile(
    r"\bresum(?:ed|ing)\b|\bresume (?:from|training|checkpoint)|continuing training"
    r"|\b(?:load(?:ed|ing)|restor(?:ed|ing)) (?:from |the |model |last )*(?:checkpoint|ckpt)",
    re.I,
)
_ASCII_REPLACEMENTS = {
    "学习率": " lr", "损失": " loss", "训练": " train", "验证": " val", "测试": " test",
    "轮次": " epoch", "轮": " epoch", "Эпоха": "epoch", "Época": "epoch", "Époque": "epoch",
    "│": "|", "┃": "|", "║": "|",
}  # fmt: skip
_LONG_FRACTION = re.compile(rb"\.\d{12,}")
_PADDED_FRACTION_LENGTH = 21
_MAX_ANALYZED_LENGTH = 50_000
#: A longer line that mentions resuming is a dump of the settings.
_MAX_RESUME_MESSAGE_LENGTH = 500
_MAX_CACHED_TEMPLATES = 100_000
_MAX_TABLE_HEADERS = 8

#: For one field: the appenders of its row and its value, its parser, and its offsets in the line.
type _Extractor = tuple[
    Callable[[int], None], Callable[[float], None], Callable[[bytes], float], slice
]


class _Template(NamedTuple):
    """How to read the lines that differ only in their digits.

    Attributes:
        extractors: One per needed field.
        group_label: The offsets of a learning rate's label that contains a digit, as in "lr/pg0".
            Lines that differ there are different fields.
        is_resume_message: Whether the line states that training resumes.
    """

    extractors: list[_Extractor]
    group_label: slice | None
    is_resume_message: bool


def can_read(log_file: LogFile) -> bool:
    """Return whether the file is text."""
    return not log_file.is_binary


def read_fields(log_file: LogFile, table: FieldTable) -> None:
    """Add each line as a row."""
    templates: dict[bytes, _Template] = {}
    headers: list[str] = []

    def add_template(key: bytes, line: bytes) -> _Template:
        templates[key] = _build_template(line[:_MAX_ANALYZED_LENGTH].decode(), table, headers)
        return templates[key]

    row = 0
    for block in map(_normalize_block, log_file.iterate_blocks(table)):
        if len(templates) > _MAX_CACHED_TEMPLATES:
            templates.clear()
        keys = block.translate(_DIGITS_TO_ZERO).split(b"\n")
        for line, key in zip(block.split(b"\n"), keys, strict=True):
            row += 1
            template = templates.get(key) or add_template(key, line)
            if template.group_label:
                key += b"\n" + line[template.group_label]
                template = templates.get(key) or add_template(key, line)
            for append_row, append_value, parse_value, span in template.extractors:
                append_row(row)
                append_value(parse_value(line[span]))
            if template.is_resume_message:
                table.resume_rows.append(row)


def _normalize_block(block: str) -> bytes:
    """Return `block` in ASCII, with one record per line."""
    if not block.isascii():
        for word, replacement in _ASCII_REPLACEMENTS.items():
            block = block.replace(word, replacement)
    ascii_block = block.encode("ascii", "replace").replace(
        b"}, {", b"}\n{"
    )  # a printed list of records
    # Unrounded floats vary in length, which would require a separate template for each line.
    return _LONG_FRACTION.sub(_pad_fraction, ascii_block)


def _pad_fraction(fraction: re.Match[bytes]) -> bytes:
    return fraction[0].ljust(_PADDED_FRACTION_LENGTH, b"0")


def _build_template(line: str, table: FieldTable, headers: list[str]) -> _Template:
    table.schedulers |= find_scheduler_types(line)
    extractors: list[_Extractor] = []
    group_label = None
    for name, label_start, start, end in _find_fields(line, table, headers):
        if not table.register_field(name):
            continue
        span = slice(start, end)
        number = line[span]
        table.sample_texts.setdefault(name, number)
        parse_value = _parse_thousands if "," in number or number[-1] in "kK" else float
        buffer = table.get_buffer(name)
        extractors.append((buffer.rows.append, buffer.values.append, parse_value, span))
        if not group_label and get_role(name) == "lr" and re.search(r"\d", name.split("#")[0]):
            group_label = slice(label_start, start)
    is_resume = len(line) < _MAX_RESUME_MESSAGE_LENGTH and bool(_RESUME_MESSAGE.search(line))
    return _Template(extractors, group_label, is_resume)


def _find_fields(line: str, table: FieldTable, headers: list[str]) -> list[FieldSpan]:
    """Name numbers by their labels or by one of `headers`, to which a header line is added."""
    labeled_fields = find_labeled_fields(line)
    if any(get_role(field.name) in ("lr", "loss") for field in labeled_fields):
        return labeled_fields
    if len(headers) < _MAX_TABLE_HEADERS and is_table_header(line, table.requested_fields):
        headers.insert(0, line)
    row_fields = (find_row_fields(line, header) for header in headers)
    return next(filter(None, row_fields), labeled_fields)


def _parse_thousands(number: bytes) -> float:
    """Parse "1,000" or "1k"."""
    value = float(number.replace(b",", b"").rstrip(b"kK"))
    return 1000 * value if number.endswith((b"k", b"K")) else value
