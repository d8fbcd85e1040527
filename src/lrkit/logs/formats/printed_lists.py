"""A history that is printed at once, with a list or a row of numbers per field."""

import re

from lrkit.logs.field_table import FieldTable
from lrkit.logs.json_records import JsonFlattener
from lrkit.logs.log_file import LogFile

NAME = "lists"

_NUMBER = r"-?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)"
_ITEM = rf"(?:(?:np\.float\d+|tensor)\()?\[?{_NUMBER}[\])]?"
#: Four or more items. A shorter list is more likely a setting, such as Adam's betas.
_SERIES = re.compile(rf"(?<=[\[,;\t])(?>{_ITEM})(?:[,;\s]+(?>{_ITEM})){{3,}}+", re.I)
_VALUE = re.compile(rf"(?<!\w){_NUMBER}", re.I)
_LABEL = re.compile(r"""([A-Za-z_][\w/ ]*?)["']?(?: *[:=] *(?:array\()?\[|[,;\t])$""")
_MAX_LABEL_LENGTH = 80
_MAX_HEADER_LENGTH = 1000


def can_read(log_file: LogFile) -> bool:
    """Return whether the file is text, since the lists can be anywhere in it."""
    return not log_file.is_binary


def read_fields(log_file: LogFile, table: FieldTable) -> None:
    """Add each list under its label, or under its column name if it is a cell of a CSV row."""
    text = "".join(log_file.iterate_blocks(table))
    column_names = iter(text[:_MAX_HEADER_LENGTH].partition("\n")[0].split(","))
    history = {}
    for series in _SERIES.finditer(text):
        label = _LABEL.search(text, max(series.start() - _MAX_LABEL_LENGTH, 0), series.start())
        name = label[1] if label else ""
        if not name and text.endswith('"[', 0, series.start()):
            name = next(column_names, "").strip()
        if name:
            history[name] = [float(number) for number in _VALUE.findall(series[0])]
    JsonFlattener(table).add_document(history)
