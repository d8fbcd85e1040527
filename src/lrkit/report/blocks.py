"""The elements of a report. The terminal and the HTML page both render a list of blocks."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# A dash for a missing value, or a leading number that is not part of a name such as "1-cosine".
_NUMERIC_CELL_PATTERN = re.compile(r"–?$|[-+±]?[\d.,]+(?![\d.,]*-)")


class Heading(NamedTuple):
    """The title of a section."""

    text: str


class Paragraph(NamedTuple):
    """Plain text, which `severity` can highlight as a success or a warning."""

    text: str
    severity: Literal["plain", "good", "warning"] = "plain"


class Table(NamedTuple):
    """Rows of formatted cells under a header."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def is_numeric_column(self, column_index: int) -> bool:
        """Return whether all cells of the column start with a number, and so are right-aligned."""
        return all(_NUMERIC_CELL_PATTERN.match(row[column_index]) for row in self.rows)


class Series(NamedTuple):
    """One curve of a chart.

    Attributes:
        label: The legend entry, or "" for none.
        x: The horizontal coordinates.
        y: The vertical coordinates. Non-finite values are not drawn.
        style: How the points are drawn and connected.
        color: An index into the palette, so that related series can have the same color.
    """

    label: str
    x: "ArrayLike"
    y: "ArrayLike"
    style: Literal["line", "dashed", "steps", "dots", "line+dots"] = "line"
    color: int | None = None


class Chart(NamedTuple):
    """Series on one pair of axes. `marks` are labeled positions on the x axis."""

    x_label: str
    y_label: str
    series: Sequence[Series]
    log_y: bool = False
    marks: Sequence[tuple[float, str]] = ()
    log_x: bool = False

    def get_color_index(self, series_index: int) -> int:
        """Return the palette index of a series: its `color`, or else its index in the chart."""
        color = self.series[series_index].color
        return series_index if color is None else color


Block = Heading | Paragraph | Table | Chart
