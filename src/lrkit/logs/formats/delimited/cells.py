"""The forms in which logs print a number in a cell."""

import re

_NUMERIC_CELL = re.compile(
    r"[\s'\[(]*(?:tensor\()?[-+−]?(?:[.,]?\d[^A-DF-Za-df-z]*|nan|inf)$", re.I
)

PLAIN_NUMBER_PATTERN = r"^ *[-+]?\d*[.,]?\d*(?:[eE][-+]?\d+)? *$"
#: Captures the first number in cells such as "[0.1, 0.2]", "tensor(0.1)", "7/100" and "31.5%".
WRAPPED_NUMBER_PATTERN = (
    r"(?i)^[\s'\[(]*(?:[\w.]+\()?"
    r"([-+−]?(?:(?:\d+(?:[.,'’ ]\d{3})*(?:[.,]\d+|\.)?|[.,]\d+)(?:e[-+−]?\d+)?|nan|inf(?:inity)?))"
    r"(?:[^a-z\d.\x{FFFD}].*)?$"
)


def is_numeric_cell(cell: str) -> bool:
    """Return whether `cell` is a number, a list of numbers, or a date or time in digits."""
    return bool(_NUMERIC_CELL.match(cell))
