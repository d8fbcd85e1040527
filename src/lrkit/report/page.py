"""Rendering of blocks as one self-contained HTML page, with no script and no external resource."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import matplotlib

from lrkit.atomic_io import write_text_atomically
from lrkit.report.blocks import Block, Chart
from lrkit.report.figures import draw_chart

_CHART_WIDTH_INCHES = 6.5


def write_page(path: Path, title: str, blocks: Sequence[Block]) -> None:
    """Write an HTML page atomically. All text is escaped.

    Args:
        path: The file to create or replace.
        title: The page's title and top heading.
        blocks: The page's contents, in order.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lrkit.report", "."), autoescape=True, trim_blocks=True
    )
    html = environment.get_template("page.html").render(
        title=title,
        blocks=[(type(block).__name__, block) for block in blocks],
        encode_chart=_encode_chart,
    )
    write_text_atomically(path, html)


def _encode_chart(chart: Chart) -> str:
    """Return `chart` as an SVG data URL. A fixed salt and no date make it reproducible."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "lrkit", "svg.fonttype": "none"}):
        draw_chart(chart, _CHART_WIDTH_INCHES).savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
