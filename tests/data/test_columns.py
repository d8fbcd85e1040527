"""The choice, parsing and imputation of a table's columns, and its labels."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from lrkit import InputError
from lrkit.data import load_dataset
from lrkit.data.features import encode_new_rows, fill_missing_features

ROWS = np.arange(100)
NOISE = np.random.default_rng(0).normal(size=100).round(4)
SORTED_LABELS = np.repeat(["a", "b"], 50)
SHUFFLED_ROWS = np.random.default_rng(0).permutation(100)
DAYS = np.datetime64("2024-01-01") + ROWS


def get_sorted_values(dataset, feature="x"):
    index = dataset.features.index(feature)
    return np.sort(np.concatenate([dataset.train.x[:, index], dataset.test.x[:, index]]))


def encode_rows(dataset, columns):
    matrix = encode_new_rows("rows", pa.table(columns), dataset.features, dataset.encoding)
    return fill_missing_features("rows", matrix, dataset.features, dataset.encoding).tolist()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Id", ROWS),
        ("Unnamed: 0", ROWS % 30),
        ("", ROWS),
        ("n", ROWS + 1),
        ("position", SHUFFLED_ROWS),
        ("PassengerId", 7 * ROWS + 892),
        ("customer_id", 10**6 + 13 * SHUFFLED_ROWS),
        ("Sample No.", ROWS + 1001),
        ("n", SHUFFLED_ROWS + 5001),
        ("entry_point", np.sort(np.random.default_rng(0).choice(130, 100, replace=False)) + 300),
        ("blocks", ROWS + 1000 * (ROWS // 50 + 1)),
        ("sample", 7 * ROWS + 10),
        ("name", [f"person {row}" for row in ROWS]),
    ],
)
def test_identifier_is_left_out_unless_kept(load_columns, list_omitted, name, values):
    columns = {name: values, "noise": NOISE, "label": SORTED_LABELS}
    dataset = load_columns(columns)
    assert dataset.features == ["noise"]
    (omitted_name,) = list_omitted(dataset)
    assert omitted_name == (name or "Unnamed: 0")
    assert len(load_columns(columns, keep_columns=[omitted_name]).features) > 1


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("year", ROWS + 1920),
        ("age", ROWS),
        ("x", np.sort(NOISE)),
        ("population", 1000 + ROWS**2),
        ("created", 1_700_000_000 + ROWS),
        ("store_id", ROWS % 7),
        ("price_index", 100 + 3 * ROWS),
        ("acid", 3 * ROWS),
    ],
)
def test_sorted_or_distinct_feature_is_kept(load_columns, name, values):
    dataset = load_columns({name: values, "noise": NOISE, "label": SORTED_LABELS})
    assert dataset.features == [name, "noise"]


@pytest.mark.parametrize("values", [SORTED_LABELS, ROWS // 50, np.repeat(["yes", "no"], 50)])
def test_copy_of_label_is_left_out(load_columns, list_omitted, values):
    dataset = load_columns({"outcome": values, "noise": NOISE, "label": SORTED_LABELS})
    assert (dataset.features, list_omitted(dataset)) == (["noise"], ["outcome"])


def test_strong_predictor_is_not_a_copy_of_label(load_columns):
    dataset = load_columns({"x": ROWS // 49 > 0, "noise": NOISE, "label": SORTED_LABELS})
    assert dataset.features == ["x=False", "x=True", "noise"]


def test_column_options_are_applied_and_checked(load_columns, list_omitted):
    columns = {"Id": ROWS, "Noise": NOISE, "x": NOISE[::-1], "label": SORTED_LABELS}
    dataset = load_columns(columns, drop_columns=["noise"])
    assert (dataset.features, list_omitted(dataset)) == (["x"], ["Noise", "Id"])
    with pytest.raises(InputError, match=r"`drop_columns` has 'nois'.*Did you mean 'noise'"):
        load_columns(columns, drop_columns=["nois"])
    with pytest.raises(InputError, match=r"no feature column.*Id.*`keep_columns`"):
        load_columns(columns, drop_columns=["noise", "x"])


@pytest.mark.parametrize(
    "classes",
    [["AA", "Aa", "BB", "aa"], ["EU", "NA"], ["None", "mild"], ["Polish", "polish"], ["001", "01"]],
)
def test_distinct_labels_are_distinct_classes(load_columns, classes):
    assert load_columns({"x": NOISE, "label": np.resize(classes, 100)}).classes == classes


@pytest.mark.parametrize(
    ("labels", "note"),
    [(["1", "1.0", "2"], "one class: '1' = '1.0'"), (range(18, 43), "25 unordered classes")],
)
def test_doubtful_numeric_labels_have_note(load_columns, labels, note):
    assert note in " ".join(load_columns({"x": NOISE, "label": np.resize(labels, 100)}).notes)


@pytest.mark.parametrize("spelling", ["Cat", "cat.", "ｃａｔ"])
def test_mistyped_label_is_merged_with_note(load_columns, spelling):
    dataset = load_columns({"x": NOISE, "label": [spelling, *["cat", "dog", "cat"] * 33]})
    assert dataset.classes == ["cat", "dog"]
    assert f"{spelling!r} as 'cat'" in dataset.notes[-1]


def test_case_sensitive_codes_are_distinct_features(load_columns):
    dataset = load_columns({"gene": np.resize(["AA", "Aa", "aa"], 100), "label": SORTED_LABELS})
    assert dataset.features == ["gene=AA", "gene=Aa", "gene=aa"]
    assert encode_rows(dataset, {"gene": ["aa", "Aa"]}) == [[0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize(("classes", "marker"), [(["a", "b"], ""), (["0", "1"], "NA")])
def test_row_without_label_is_left_out(load_columns, list_omitted, classes, marker):
    dataset = load_columns({"x": NOISE, "label": [*np.resize(classes, 99), marker]})
    assert dataset.classes == classes
    assert list_omitted(dataset) == ["data row 100 of table.csv"]


@pytest.mark.parametrize(
    "labels", [NOISE, 1000 * (SHUFFLED_ROWS // 1.4).astype(int), [f"${row // 2}" for row in ROWS]]
)
def test_continuous_labels_are_rejected(load_columns, labels):
    with pytest.raises(InputError, match=r"not classes.*`task`"):
        load_columns({"x": NOISE, "label": labels})


@pytest.mark.parametrize(
    ("format_value", "separator"),
    [
        ("{}%".format, ","),
        ("{} kg".format, ","),
        ("USD {:,.2f}".format, ","),
        (lambda value: f"${value:,}.00" if value >= 0 else f"(${-value:,}.00)", ","),
        (lambda value: f"{value}" if value >= 0 else f"{-value}-", ","),
        (lambda value: f"{value:,},00 €".replace(",", ".", abs(value) > 999), ";"),
        ("{:,}".format, ","),
        (lambda value: f"{value:,}".replace(",", "."), ";"),
        (lambda value: f"{value:,}".replace(",", "'"), ";"),
    ],
    ids=["percent", "unit", "code", "accounting", "minus", "euro", "commas", "points", "quotes"],
)
def test_numbers_stored_as_text_are_one_feature(load_columns, format_value, separator):
    values = 70 * ROWS - 1500
    cells = [format_value(value) for value in values.tolist()]
    dataset = load_columns({"x": cells, "label": SORTED_LABELS}, separator)
    assert dataset.features == ["x"]
    assert_array_equal(get_sorted_values(dataset), values)
    assert encode_rows(dataset, {"x": cells[50:51]}) == [[2000]]


def test_decimal_commas_below_the_first_rows_settle_grouped_digits(load_columns):
    columns = {
        "x": ["1.003", "2.500"] * 150,
        "w": [*["1"] * 299, "0,5"],
        "label": ["a", "b", "b"] * 100,
    }
    assert set(get_sorted_values(load_columns(columns, ";"))) == {1003, 2500}


@pytest.mark.parametrize("cells", [["3G", "4G", "5G"], ["1", "2", "none"], ["1", "2", "3+"]])
def test_few_codes_with_digits_are_categories(load_columns, cells):
    dataset = load_columns({"x": np.resize(cells, 100), "label": SORTED_LABELS})
    assert dataset.features == [f"x={cell}" for cell in cells]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{row + 1} {'kg' if row % 9 else 'lb'}" for row in ROWS], "'kg', but has '1 lb'"),
        ([f"{row}" if row % 4 else "<5" for row in ROWS], "'<5' in data row 1 .*`keep_columns`"),
        (["800", "1.003"] * 50, "thousands or decimals"),
        ([f"{row % 12 + 1}/{row % 11 + 1}/2024" for row in ROWS], "ambiguous"),
    ],
    ids=["units", "censored", "point", "date"],
)
def test_column_with_two_readings_is_rejected(load_columns, cells, message):
    with pytest.raises(InputError, match=message):
        load_columns({"x": cells, "label": SORTED_LABELS})


def test_new_rows_in_another_unit_are_rejected(load_columns):
    dataset = load_columns({"x": [f"{row} kg" for row in ROWS], "label": SORTED_LABELS})
    with pytest.raises(InputError, match="unit 'lb', expected kg"):
        encode_rows(dataset, {"x": ["3 lb"]})


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d %b %Y %H:%M"])
def test_dates_are_seconds(load_columns, date_format):
    cells = [day.strftime(date_format) for day in DAYS.tolist()]
    dataset = load_columns({"x": cells, "label": SORTED_LABELS})
    seconds = DAYS.astype("datetime64[s]").astype(int)
    assert_array_equal(get_sorted_values(dataset), seconds)
    assert encode_rows(dataset, {"x": cells[1:2]}) == [[seconds[1]]]


@pytest.mark.parametrize("marker", ["", "-", "NA", "nan", "?", "#DIV/0!", "None"])
def test_missing_number_is_the_median_of_the_training_split(load_columns, marker):
    columns = {
        "x": [marker, *range(3, 150, 3), marker, *range(1000, 1049)],
        "split": np.repeat(["train", "test"], 50),
        "label": ROWS % 2,
    }
    dataset = load_columns(columns)
    assert dataset.train.x[0, 0] == dataset.test.x[0, 0] == 75
    assert dataset.summary["imputed"] == {"cells": 2, "column_count": 1, "columns": ["x"]}
    assert encode_rows(dataset, {"x": [marker, "4"]}) == [[75], [4]]


def test_held_out_rows_do_not_affect_imputation(load_columns):
    dataset = load_columns(
        {"x": ["", *NOISE[1:]], "row": ROWS, "label": SORTED_LABELS}, keep_columns=["row"]
    )
    train_values = NOISE[[row for row in dataset.train.x[:, 1].astype(int) if row]]
    assert dataset.encoding["fill_values"]["x"] == np.median(train_values) != np.median(NOISE[1:])


def test_missing_category_is_its_own_or_else_the_most_frequent(load_columns):
    columns = {
        "a": ["", "u", "v", "v"] * 25,
        "b": ["p", "q", "q", "q"] * 25,
        "label": SORTED_LABELS,
    }
    dataset = load_columns(columns)
    assert dataset.features == ["a=", "a=u", "a=v", "b=p", "b=q"]
    assert encode_rows(dataset, {"a": [None], "b": [None]}) == [[1, 0, 0, 0, 1]]


def test_empty_column_is_left_out(load_columns, list_omitted):
    assert list_omitted(load_columns({"x": NOISE, "e": [""] * 100, "label": SORTED_LABELS})) == [
        "e"
    ]


def test_typed_columns_are_read_like_text(tmp_path, list_omitted):
    columns = {
        "x": pa.array([None, *NOISE[1:]], pa.float32()),
        "time": DAYS.astype("datetime64[ns]"),
        "price": pa.array([f"${row}" for row in ROWS], pa.large_string()),
        "__index_level_0__": ROWS,
        "label": pa.array(SORTED_LABELS).dictionary_encode(),
    }
    parquet.write_table(pa.table(columns), tmp_path / "table.parquet")
    dataset = load_dataset(str(tmp_path / "table.parquet"))
    assert dataset.features == ["x", "time", "price"]
    assert (dataset.imputed["cells"], list_omitted(dataset)) == (1, ["__index_level_0__"])


def test_constant_features_are_rejected(load_columns):
    with pytest.raises(InputError, match="constant after decoding"):
        load_columns({"Id": ROWS, "x": [1.5] * 100, "label": SORTED_LABELS})


@pytest.mark.parametrize(
    ("file_name", "features", "class_count"),
    [
        ("id-column.csv", ["noise"], 2),
        ("case-sensitive-labels.csv", ["value"], 4),
        ("label-na.csv", ["value"], 2),
        ("numbers-as-text.csv", ["usage", "price", "age"], 2),
        ("one-empty-cell.csv", ["first", "second"], 2),
        ("grouped-digits.csv", ["price", "weight"], 2),
    ],
)
def test_sample_tables_have_their_features_and_classes(
    shared_directory, file_name, features, class_count
):
    dataset = load_dataset(str(shared_directory / "cases" / "tables" / file_name))
    assert (dataset.features, len(dataset.classes)) == (features, class_count)


def test_run_without_recorded_encoding_keeps_its_features_and_rejects_missing_numbers():
    features = ["id", "usage=1%", "usage=2%"]
    table = pa.table({"usage": ["2%", "1%"], "Id": [7, None]})
    matrix = encode_new_rows("rows", table, features, None)
    assert_array_equal(matrix, [[7, 0, 1], [np.nan, 1, 0]])
    with pytest.raises(InputError, match="'id' is missing in data row 2"):
        fill_missing_features("rows", matrix, features, None)
