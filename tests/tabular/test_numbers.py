"""Converting strings to floats."""

import numpy as np
import pyarrow as pa
import pytest

from lrkit import InputError
from lrkit.tabular.numbers import detect_decimal_mark, is_number, parse_numbers


def parse_values(cells, decimal_mark=None):
    return parse_numbers(pa.array(cells, pa.string()), "size", decimal_mark).values.tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5e3", "+2", ".5", "3.", "-inf"], [1500, 2, 0.5, 3, -np.inf]),
        ([" 1.5 ", "−2"], [1.5, -2]),
        (["1,234.5", "2,500"], [1234.5, 2500]),
        (["1.234,5", "2.500", "2,500"], [1234.5, 2500, 2.5]),
        (["1 234,5", "1\u202f000", "1,5E-3"], [1234.5, 1000, 0.0015]),
        (["1'234.5"], [1234.5]),
        (["0,500", "2,500"], [0.5, 2.5]),
        (["1,000,000", "2,500"], [1e6, 2500]),
        (["2.500"], [2.5]),
        (["2,500E-04"], [2.5e-4]),
        ([], []),
    ],
)
def test_column_determines_its_notation(cells, expected):
    assert parse_values(cells) == expected


@pytest.mark.parametrize("cells", [["7", "2,500"], ["0,5", "0.5", "2,500"]])
def test_ambiguous_value_error_names_column_and_value(cells):
    with pytest.raises(InputError, match=r"'2,500' in the column 'size'"):
        parse_values(cells)


def test_decimal_mark_resolves_ambiguous_values():
    assert parse_values(["2,500", "2.500"], ".") == [2500, 2.5]
    assert parse_values(["2,500", "2.500"], ",") == [2.5, 2500]


def test_column_overrides_decimal_mark_of_table():
    assert parse_values(["0.5", "2.500"], ",") == [0.5, 2.5]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["0.5", "x"], "."), (["0,5", "x"], ","), (["1", "1.250"], None), (["0,5", "0.5"], None)],
)
def test_detect_decimal_mark_uses_all_string_columns(cells, expected):
    assert detect_decimal_mark(pa.table({"a": ["2,500", "1"], "b": cells, "c": [1, 2]})) == expected


def test_text_and_nulls_are_skipped():
    cells = pa.chunked_array([["1", None, "red"], ["", "2.5", "1.o", "1,2,3"]])
    numbers = parse_numbers(cells, "size")
    assert numbers.indices.tolist() == [0, 4]
    assert numbers.values.tolist() == [1, 2.5]
    assert np.flatnonzero(is_number(cells)).tolist() == [0, 4]


@pytest.mark.parametrize("decimal_mark", ".,")
def test_floats_round_trip_exactly(decimal_mark):
    generator = np.random.default_rng(0)
    values = (generator.normal(size=2000) * 10.0 ** generator.integers(-300, 300, 2000)).tolist()
    assert parse_values([repr(value).replace(".", decimal_mark) for value in values]) == values
