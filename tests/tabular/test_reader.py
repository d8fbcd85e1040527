"""Reading a table in which every row must match the header."""

import pytest

from lrkit import InputError
from lrkit.tabular.reader import read_table

CSV_TEXT = "size,color,label\n007,NA,true\n1.5,,é\n2,red,b\n"
EXPECTED_COLUMNS = {
    "size": ["007", "1.5", "2"],
    "color": ["NA", "", "red"],
    "label": ["true", "é", "b"],
}
EQUIVALENT_TEXTS = {
    "commas": CSV_TEXT,
    "tabs": CSV_TEXT.replace(",", "\t"),
    "semicolons": CSV_TEXT.replace(",", ";"),
    "vertical bars": CSV_TEXT.replace(",", "|"),
    "separator declaration": "sep=;\n" + CSV_TEXT.replace(",", ";"),
    "CRLF": CSV_TEXT.replace("\n", "\r\n"),
    "CR": CSV_TEXT.replace("\n", "\r"),
    "no final line ending": CSV_TEXT.rstrip(),
    "blank rows": "\n,,\n" + CSV_TEXT.replace("\n", "\n\n , ,\n,\n  \n"),
    "title": "Measurements, second batch\n\n" + CSV_TEXT,
    "title as wide as the table": "Exported,2024-01-01,\n" + CSV_TEXT,
    "padded names": CSV_TEXT.replace("color", " color "),
    "quote after a space": CSV_TEXT.replace("red", ' "red"'),
    "trailing separators": CSV_TEXT.replace("\n", ",\n"),
    "trailing separators below the header": CSV_TEXT.replace("\n", ",\n").replace(",\n", "\n", 1),
}


@pytest.fixture
def read_columns(tmp_path):
    def write_and_read_table(text, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(encoding))
        return read_table(path).table.to_pydict()

    return write_and_read_table


@pytest.mark.parametrize("variant", EQUIVALENT_TEXTS)
def test_layout_does_not_change_cells(variant, read_columns):
    assert read_columns(EQUIVALENT_TEXTS[variant]) == EXPECTED_COLUMNS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encoding_does_not_change_cells(encoding, read_columns):
    assert read_columns(CSV_TEXT, encoding) == EXPECTED_COLUMNS


def test_column_without_name_is_named_after_its_index(read_columns):
    assert list(read_columns(",size,label\n0,5,a\n")) == ["Unnamed: 0", "size", "label"]


def test_header_may_consist_of_numbers(read_columns):
    assert read_columns("0,1,label\n5,6,a\n") == {"0": ["5"], "1": ["6"], "label": ["a"]}


def test_semicolon_takes_precedence_over_comma(read_columns):
    assert read_columns("size, cm;label\n1,5;a\n") == {"size, cm": ["1,5"], "label": ["a"]}


def test_quoted_cell_keeps_separators_quotes_and_line_breaks(read_columns):
    columns = read_columns("text,label\n" + '"a, ""b""\nc\nd\ne\nf",x\n' * 3)
    assert columns == {"text": ['a, "b"\nc\nd\ne\nf'] * 3, "label": ["x"] * 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CSV_TEXT + "1,red\n", "line 7 has 2 cells, expected 3"),
        (CSV_TEXT.replace("true", "true,x"), "line 2 has 4 cells, expected 3"),
    ],
)
def test_ragged_row_error_names_line(text, message, read_columns):
    with pytest.raises(InputError, match=message):
        read_columns(text)


@pytest.mark.parametrize("text", ["", "a,b\n", "a\n1\n2\n"])
def test_table_requires_two_columns_and_one_row(text, read_columns):
    with pytest.raises(InputError, match="needs a header"):
        read_columns(text)
