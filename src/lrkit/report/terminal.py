"""Rendering of blocks in a terminal. User text is never interpreted as markup or escape codes."""

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from lrkit.report.blocks import Block, Chart, Heading, Paragraph, Table

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SEVERITY_STYLES = {"plain": "", "good": "green", "warning": "yellow"}
_PIPED_OUTPUT_WIDTH = 120


def print_note(message: str) -> None:
    """Print `message` on standard error, so that standard output contains only the result."""
    print(_replace_control_characters(message), file=sys.stderr)


def print_blocks(blocks: Iterable[Block]) -> None:
    """Print `blocks` on standard output."""
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else _PIPED_OUTPUT_WIDTH, highlight=False)
    for block in blocks:
        # A line break in a paragraph would corrupt schedule text that a user copies from it.
        console.print(_render_block(block, console.width), soft_wrap=isinstance(block, Paragraph))


def _render_block(block: Block, terminal_width: int) -> "RenderableType":
    match block:
        case Heading():
            return _render_text(f"\n{block.text}", "bold")
        case Paragraph():
            return _render_text(block.text, _SEVERITY_STYLES[block.severity])
        case Table():
            return _render_table(block)
        case Chart():
            from lrkit.report.terminal_chart import render_chart

            text = render_chart(block, terminal_width)
            text.plain = _replace_control_characters(text.plain)
            return text


def _render_table(table: Table) -> "RenderableType":
    import rich.box
    import rich.table

    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(table.header):
        rich_table.add_column(
            _render_text(name),
            justify="right" if table.is_numeric_column(index) else "left",
            overflow="fold",
        )
    for row in table.rows:
        rich_table.add_row(*map(_render_text, row))
    return rich_table


def _render_text(text: str, style: str = "") -> "Text":
    from rich.text import Text

    return Text(_replace_control_characters(text), style)


def _replace_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER_PATTERN.sub("�", text)
