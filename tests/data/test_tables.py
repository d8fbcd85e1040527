"""Tables as datasets, and prediction on new rows."""

import pytest
from pyarrow import csv, parquet

from lrkit import InputError, ScheduleWarning
from lrkit.data import load_dataset
from lrkit.training import Settings, load, train

TABLE = "size,color,kind\n" + "".join(
    f"{row % 2 * 3 + row / 64},{'red' if row % 3 else 'blue'},{'ab'[row % 2]}\n"
    for row in range(40)
)
TABLE_VARIANTS = {
    "tabs": TABLE.replace(",", "\t"),
    "decimal-comma": TABLE.replace(",", ";").replace(".", ","),
    "bom-crlf": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "blank-rows": TABLE.replace("\n", "\n\n,,\n"),
    "header-case": TABLE.replace("size,color,kind", "Size, COLOR ,Kind"),
    "title-row": "Measurements, second batch\n\n" + TABLE,
    "padded-title-row": "Exported,2024-01-01,\n" + TABLE,
    "category-case": TABLE.replace("red", "Red", 2),
    "full-width-category": TABLE.replace("red", "ｒｅｄ", 2),
    "padded-quotes": TABLE.replace(",red,", ', "red", ').replace("\n", "\n  \r"),
    "index-column": "".join(f"{row or ''},{line}\n" for row, line in enumerate(TABLE.splitlines())),
}


@pytest.fixture
def load_table(tmp_path):
    """A function that writes text to a CSV file and loads it as a dataset."""

    def write_and_load_table(text, label="kind", encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return load_dataset(str(tmp_path / "table.csv"), label)

    return write_and_load_table


@pytest.fixture(scope="module")
def zip_code_run(tmp_path_factory):
    """A run on a table whose categorical column `zip` has mostly numeric values."""
    directory = tmp_path_factory.mktemp("zip_codes")
    rows = "01234,1.5,a\n02139,1.5,b\nSW1A,1.5,c\n"
    (directory / "table.csv").write_text("zip,size,label\n" + rows * 20)
    train(directory / "run", Settings(directory / "table.csv"))
    return load(directory / "run")


@pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")
@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_formatting_does_not_change_dataset(load_table, variant):
    expected = load_table(TABLE)
    actual = load_table(TABLE_VARIANTS[variant])
    assert actual.features == expected.features == ["size", "color=blue", "color=red"]
    assert actual.fingerprints == expected.fingerprints


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_encoding_does_not_change_dataset(load_table, encoding):
    text = TABLE.replace("red", "écru")
    actual = load_table(text, encoding=encoding)
    assert actual.features == ["size", "color=blue", "color=écru"]
    assert actual.fingerprints == load_table(text).fingerprints


@pytest.mark.parametrize(("other_cell", "expected"), [("0.5", 2500), ("0,5", 2.5)])
def test_ambiguous_comma_follows_other_columns(load_table, other_cell, expected):
    rows = f"2,500;{other_cell};a\n2,500;1;a\n2,500;2;b\n"
    dataset = load_table("price;weight;kind\n" + rows * 5)
    assert set(dataset.train.x[:, 0].tolist()) == {expected}


def test_point_groups_digits_in_table_with_decimal_commas(load_table):
    rows = "800;8,41;a\n1.003;4,34;b\n"
    dataset = load_table("price;weight;kind\n" + rows * 5)
    assert set(dataset.train.x[:, 0].tolist()) == {800, 1003}


def test_parquet_and_csv_have_equal_fingerprints(load_table, tmp_path):
    expected = load_table(TABLE).fingerprints
    parquet.write_table(csv.read_csv(tmp_path / "table.csv"), tmp_path / "table.parquet")
    assert load_dataset(str(tmp_path / "table.parquet"), "kind").fingerprints == expected


def test_quoted_cell_keeps_separators_and_line_breaks(load_table):
    rows = '"a, ""b""", x\r\n "c\r\nd", "y"\r\n'
    dataset = load_table(f"word,label\r\n{rows * 9}", label=None)
    assert dataset.features == ['word=a, "b"', "word=c\nd"]
    assert dataset.classes == ["x", "y"]


@pytest.mark.parametrize(
    ("label", "message"),
    [(None, "as `label`"), ("knd", "`label='knd'`.*Did you mean 'kind'"), ("size", "not classes")],
)
def test_invalid_label_is_rejected(load_table, label, message):
    with pytest.raises(InputError, match=message):
        load_table(TABLE, label)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "inf,red,a\n", "'size' has an infinite value in data row 41"),
        (TABLE + "1.o,red,a\n", "'1.o' in data row 41"),
        ('a,kind\n"1,250",x\n"2,500",y\n', r"table\.csv.*thousands or decimals"),
        (TABLE + "1,red\n", "line 42"),
        (TABLE.replace(",b\n", ",a\n"), "one class"),
        ("", "header"),
    ],
    ids=["infinite", "typo", "ambiguous", "ragged", "one-class", "empty"],
)
def test_invalid_table_is_rejected(load_table, text, message):
    with pytest.raises(InputError, match=message):
        load_table(text)


def test_run_on_table_predicts_new_rows(tmp_path):
    (tmp_path / "table.csv").write_text(TABLE)
    record = train(tmp_path / "run", Settings(tmp_path / "table.csv", "kind"))
    assert record["results"]["test_error"] == 0
    new_rows = {"Color": ["red", "red"], "size": [3.2, 0.1]}
    assert load(tmp_path / "run").predict(new_rows) == ["b", "a"]


def test_predict_keeps_numeric_cells_of_categorical_column_as_text(zip_code_run, tmp_path):
    (tmp_path / "new.csv").write_text("note,size,zip\n,1.5,01234\n,1.5,02139\n")
    assert zip_code_run.predict(tmp_path / "new.csv") == ["a", "b"]


def test_predict_accepts_single_row_as_mapping(zip_code_run):
    assert zip_code_run.predict({"zip": "02139", "size": 1.5}) == ["b"]


def test_predict_matches_categories_of_data_frame_in_any_case(zip_code_run):
    import pandas as pd

    assert zip_code_run.predict(pd.DataFrame({"size": [1.5], "zip": ["sw1a"]})) == ["c"]


def test_predict_treats_unnamed_columns_as_encoded_features(zip_code_run):
    import pandas as pd

    assert zip_code_run.predict(pd.DataFrame([[0, 1, 0, 1.5]])) == ["b"]


def test_predict_accepts_table_without_rows(zip_code_run):
    assert zip_code_run.predict({"zip": [], "size": []}) == []


def test_predict_rejects_duplicate_column_names(zip_code_run):
    with pytest.raises(InputError, match="2 columns named 'size'"):
        zip_code_run.predict({"zip": "SW1A", "size": 1.5, "Size": 2})


def test_predict_warns_on_unknown_category(zip_code_run):
    with pytest.warns(ScheduleWarning, match="'N1' in the column 'zip'"):
        zip_code_run.predict({"zip": "N1", "size": 1.5})
