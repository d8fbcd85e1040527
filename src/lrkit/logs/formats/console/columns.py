"""Find the fields of tables in console output: a header line, and rows of numbers below it."""

import re

from lrkit.logs.field_names import TRAINING_WORDS, VALIDATION_WORDS, get_role
from lrkit.logs.formats.console.labels import NUMBER, FieldSpan, build_spans, mask_timestamps

_QUALIFIER = "|".join([*VALIDATION_WORDS, *TRAINING_WORDS, "learning", "best"])
_CELL = re.compile(r"[^\s|]+")
#: A column name in a header that has two or more spaces between its names.
_PHRASE_NAME = re.compile(r"[^\s|]+(?: [^\s|]+)*")
#: A column name of one word, with an optional qualifier and unit: "val loss (avg)".
_WORD_NAME = re.compile(rf"(?:(?:{_QUALIFIER}) )?[^\s|]+(?: \(\S+\))?", re.I)
_DIGITS_TO_ZERO = str.maketrans("123456789", "000000000")


def is_table_header(line: str, requested_fields: tuple[str, ...]) -> bool:
    """Return whether `line` names a learning rate and another field, and is not a sentence.

    Args:
        line: One line of console output.
        requested_fields: Names that count as a learning rate, regardless of their role.
    """
    line = mask_timestamps(line)
    names = _WORD_NAME.findall(line)
    roles = ["lr" if name in requested_fields else get_role(name) for name in names]
    field_indices = [index for index, role in enumerate(roles) if role != "other"]
    if "lr" not in roles or any(name[0].isdigit() for name in names[field_indices[0] :]):
        return False
    has_wide_gaps = len(_PHRASE_NAME.findall(line)) > 2
    return len(field_indices) > 1 and (has_wide_gaps or len(field_indices) >= len(names) / 2)


def find_row_fields(line: str, header: str) -> list[FieldSpan]:
    """Return the fields of `line` if it is a row of the table with `header`, or else none."""
    line = mask_timestamps(line)
    header = mask_timestamps(re.sub(r"^#(?= )", " ", header))
    prefix_length = _measure_logger_prefix(line, header)
    cells = list(_CELL.finditer(line, prefix_length))
    numbers = [_match_number(cell) for cell in cells]
    number_indices = [index for index, number in enumerate(numbers) if number]
    if len(number_indices) < max(len(cells) / 2, 2):
        return []
    names = _assign_column_names(cells, number_indices[-1] + 1, header, prefix_length)
    spans = []
    for name, number in zip(names, numbers, strict=False):
        if number:
            spans += build_spans(name, number, label_length=0)
    return spans


def _measure_logger_prefix(line: str, header: str) -> int:
    """Return the length of the prefix that both lines have, ignoring the values of digits."""
    pairs = zip(line.translate(_DIGITS_TO_ZERO), header.translate(_DIGITS_TO_ZERO), strict=False)
    return next(
        (
            index
            for index, (line_character, header_character) in enumerate(pairs)
            if line_character != header_character
        ),
        0,
    )


def _match_number(cell: re.Match[str]) -> re.Match[str] | None:
    start = cell.start() + 1 if cell[0].startswith(("[", "(")) else cell.start()
    return NUMBER.match(cell.string, start)


def _assign_column_names(
    cells: list[re.Match[str]], value_count: int, header: str, prefix_length: int
) -> list[str]:
    """Name the cells in order if the header has as many names, and otherwise by alignment.

    Cells after the first `value_count` may be an annotation, such as "<- best".
    """
    for pattern in (_PHRASE_NAME, _WORD_NAME):
        names = list(pattern.finditer(header, prefix_length))
        names_by_start = {name.start(): name[0] for name in names}
        names_by_end = {name.end(): name[0] for name in names}
        aligned_names = [
            names_by_end.get(cell.end()) or names_by_start.get(cell.start(), "")
            for cell in cells[:value_count]
        ]
        if all(aligned_names) and len(cells) < len(names):
            return aligned_names
        if len(names) in (len(cells), value_count):
            return [name[0] for name in names]
    return []
