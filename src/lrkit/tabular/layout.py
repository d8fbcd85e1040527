"""Find the separator and the header row of a delimited table."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice

#: In order of precedence. The comma comes late because it also occurs inside names and numbers.
SEPARATORS = "\t;,|"
#: As a separator, it stands for any run of white space.
SPACE = " "

_MAX_HEADER_INDEX = 300
_SAMPLE_ROW_COUNT = 30
#: Below this, a line is a title or a message that happens to contain the separator.
_MIN_MATCHING_FRACTION = 1 / 3

#: A line, or several lines if a quoted cell contains line breaks.
_RECORD = re.compile(
    r'(?:(?<![^\n\t;,|]) *+"(?:[^"]++|"")*+"(?= *+(?:[\n\t;,|]|\Z))|[^\n" ]++| ++|")++'
)
#: Blank rows and rules such as "|---|---|" do not match.
_CONTENT = re.compile(r"\w")
#: Excel reads and writes this line above the header.
_SEPARATOR_DECLARATION = re.compile(r'"?sep=')


@dataclass(frozen=True)
class Layout:
    """The structure of a delimited table.

    Attributes:
        separator: The character between cells.
        header: The column names, stripped. A column without a name has an empty string.
        column_count: The most common number of cells in a row. It differs from the length of
            `header` if only the header or only the rows end in a separator.
        header_index: The number of non-blank rows above the header.
        body_offset: The index in the text of the first character after the header.
        sample_rows: The cells of the first non-blank rows below the header.
    """

    separator: str
    header: list[str]
    column_count: int
    header_index: int = 0
    body_offset: int = 0
    sample_rows: tuple[list[str], ...] = ()


def find_layouts(text: str, separators: str = SEPARATORS) -> Iterator[Layout]:
    """Yield a layout for each row that can be the header of the rows below it, from the top.

    The caller takes the first layout that has the content it expects.

    Args:
        text: The start of a file, with "\\n" line endings.
        separators: The separators to try, in order of precedence.
    """
    records = _iterate_records(text)
    window = deque(islice(records, 1 + _SAMPLE_ROW_COUNT))
    get_cells = cache(split_row)
    for header_index in range(_MAX_HEADER_INDEX):
        if not window:
            return
        record = window.popleft()
        for separator in separators:
            header = get_cells(record[0], separator)
            if sum(map(bool, header)) < 2:
                continue
            rows = tuple(get_cells(row[0], separator) for row in window)
            widths = [len(row) for row in rows if matches_header(row, header)]
            if len(widths) >= _MIN_MATCHING_FRACTION * len(rows):
                column_count = Counter(widths or [len(header)]).most_common(1)[0][0]
                yield Layout(separator, header, column_count, header_index, record.end(), rows)
        window.extend(islice(records, 1))


def matches_header(row: list[str], header: list[str]) -> bool:
    """Return whether `row` has a cell for every name in `header` and no value beyond it."""
    return not any(header[len(row) :]) and not any(row[len(header) :])


def split_row(row: str, separator: str) -> list[str]:
    """Return the cells of `row`, stripped and unquoted."""
    if separator == SPACE:
        return row.lstrip("# ").replace('"', "").split()  # `numpy.savetxt` starts a header with #
    try:
        cells = next(csv.reader([row], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a cell is over the module's limit of 128 kB, or a quote is misplaced
        return [row]
    return [cell.strip() for cell in cells]


def _iterate_records(text: str) -> Iterator[re.Match[str]]:
    for record in _RECORD.finditer(text):
        if _CONTENT.search(record[0]) and not _SEPARATOR_DECLARATION.match(record[0]):
            yield record
