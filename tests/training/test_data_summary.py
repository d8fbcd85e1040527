"""Every command states what it read, in the terminal, its records and its page."""

import json

import pytest

from lrkit.errors import InputError
from lrkit.training import Settings, train

HOSTILE_NAME = "<b>[red]x\x1b[2J"
EXPECTED_TEXTS = [
    "Training set: 32 examples",
    "Test set: 8 examples",
    "2 classes",
    "Left out 1 column",
]


@pytest.fixture
def table_options(tmp_path):
    """The options of a table with a column to drop, and a class name that looks like markup."""
    rows = [
        f"{index % 2 + index / 97},{index * 7 % 5},{['a', HOSTILE_NAME][index % 2]}"
        for index in range(40)
    ]
    path = tmp_path / "table.csv"
    path.write_text("\n".join(["size,batch,kind", *rows]))
    return ["--data", path, "--label", "kind", "--drop-column", "batch"]


@pytest.mark.parametrize(
    ("command", "record_name"),
    [(["train"], "run.json"), (["compare", "--seeds", 1, "--workers", 1], "compare.json")],
)
def test_run_prints_and_records_its_data(run_cli, table_options, tmp_path, command, record_name):
    command = [
        *command,
        "--out",
        tmp_path / "out",
        *table_options,
        "--schedule",
        "linear(0.1, total=2)",
    ]
    result = run_cli(*command, "--json")
    page = (tmp_path / "out/report.html").read_text()
    for report in (result.stderr, page):
        assert all(text in report for text in EXPECTED_TEXTS)
        assert "\x1b" not in report
    assert "<b>[red]x" in result.stderr
    assert "<b>" not in page
    recorded_data = json.loads((tmp_path / "out" / record_name).read_text())["data"]
    for data in (recorded_data, result.json["data"]):
        assert data["summary"]["omitted"][0]["names"] == ["batch"]
        assert (data["features"], data["output"]) == (["size"], "logits")


def test_find_prints_its_data(run_cli, table_options):
    result = run_cli("find", *table_options, "--steps", 150, "--json")
    assert all(text in result.stderr for text in EXPECTED_TEXTS)
    assert result.json["data"]["summary"]["train"]["examples"] == 32


def test_task_states_the_sizes_of_its_loaders(run_cli, tmp_path):
    options = ["--task", "example_tasks:build_regression_task", "--steps", 2, "--json"]
    result = run_cli("train", "--out", tmp_path, *options)
    assert "Training set: 61 examples in 7 batches." in result.stderr
    assert "The test loader is the training loader" in result.stderr
    assert result.json["data"]["output"] == "values"


@pytest.mark.parametrize(("old", "new"), [(",a", ",b"), ("size,", "weight,"), ("\n0.0,", "\n0.5,")])
def test_changed_table_is_refused(table_options, tmp_path, old, new):
    path = table_options[1]
    settings = Settings(path, label="kind", steps=3)
    train(tmp_path / "out", settings)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match="contains a run on different data"):
        train(tmp_path / "out", settings)


def test_error_names_repeatable_flag(run_cli, tmp_path):
    result = run_cli("train", "--out", tmp_path, "--task", "a:b", "--keep-column", "id")
    assert "so omit --keep-column." in result.stderr
