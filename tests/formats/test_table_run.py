"""A stored run on a table predicts with the encoding in its record."""

from pathlib import Path

from lrkit.training import load

#: Trained on 40 rows whose label is "late" for the second half of 40 consecutive timestamps.
RUN_DIRECTORY = Path(__file__).parent / "2" / "table-run"


def test_stored_units_fill_values_and_float64_scaling_are_applied():
    rows = {"time": [1_700_000_003, 1_700_000_036], "price": ["1.500 €", None]}
    assert load(RUN_DIRECTORY).predict(rows) == ["early", "late"]
