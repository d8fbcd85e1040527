"""Separate the number from the unit in cells such as "$1,200.50", "12 %", "(3.5)" and "70 kg"."""

from typing import NamedTuple

import pyarrow as pa
from pyarrow import compute

from lrkit.tabular.numbers import Cells

_SPACES = r"\p{Zs}*"
#: Latin, Greek, Cyrillic and CJK. The class of all letters takes far longer to compile.
_UNIT_LETTERS = "A-Za-zµÀ-žΑ-ωА-я㌀-鿿"
_QUANTITY_PATTERN = (
    rf"^(?P<parenthesis>\(?)(?P<sign>[-+−]?){_SPACES}"
    rf"(?P<prefix>[A-Z]{{0,3}}\p{{Sc}}|[A-Z]{{3}}\p{{Zs}}|){_SPACES}"
    rf"(?P<inner_sign>[-−(]?)"
    rf"(?P<number>[.,]?\d(?:[\d.,'’\p{{Zs}}]*\d)?\.?(?:[eE][+-]?\d+)?){_SPACES}"
    rf"(?P<suffix>[%‰°\p{{Sc}}{_UNIT_LETTERS}][\p{{Sc}}{_UNIT_LETTERS}/²³.]*|)"
    rf"(?P<trailing_sign>[-−)]?)$"
)
#: Compiles much faster, and matches every cell that may have a unit or an unusual sign.
_CANDIDATE_PATTERN = r"^(?:[A-Z]{1,3}[^\w]|[^A-Za-z\d+-]|[\d+-].*[^\d.,])"
_FULL_WIDTH_DIGIT_PATTERN = "[０-９]"
#: The signs of a number, in the order in which they appear. Accountants write -3 as (3) or 3-.
_NEGATIVE_SIGNS = ("-", "−", "()")
_POSITIVE_SIGNS = ("", "+")


class Quantities(NamedTuple):
    """The parts of each cell.

    Attributes:
        numbers: The number with a leading sign, for `parse_numbers`. Other text is unchanged.
        units: The currency or the unit, or an empty string.
    """

    numbers: Cells
    units: Cells


def split_quantities(cells: Cells) -> Quantities:
    """Split each of the stripped strings `cells` into its number and its unit."""
    if not compute.any(compute.match_substring_regex(cells, _CANDIDATE_PATTERN)).as_py():
        return Quantities(cells, pa.repeat("", len(cells)))
    has_full_width_digits = compute.match_substring_regex(cells, _FULL_WIDTH_DIGIT_PATTERN)
    if compute.any(has_full_width_digits).as_py():
        cells = compute.if_else(has_full_width_digits, compute.utf8_normalize(cells, "NFKC"), cells)
    matches = compute.extract_regex(cells, _QUANTITY_PATTERN)

    def join_groups(*names: str) -> Cells:
        groups = [compute.struct_field(matches, name) for name in names]
        return compute.binary_join_element_wise(*groups, "")

    signs = join_groups("parenthesis", "sign", "inner_sign", "trailing_sign")
    is_negative = compute.is_in(signs, pa.array(_NEGATIVE_SIGNS))
    is_quantity = compute.or_(is_negative, compute.is_in(signs, pa.array(_POSITIVE_SIGNS)))
    numbers = compute.binary_join_element_wise(
        compute.if_else(is_negative, "-", ""), join_groups("number"), ""
    )
    units = compute.utf8_trim_whitespace(join_groups("prefix", "suffix"))
    return Quantities(
        compute.if_else(is_quantity, numbers, cells), compute.if_else(is_quantity, units, "")
    )
