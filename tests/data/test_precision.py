"""Inputs whose variation is below the resolution of float32 are scaled before the cast."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose
from pyarrow import csv, parquet

from lrkit.data import load_dataset
from lrkit.training import Settings, load, train
from lrkit.training.scaling import Scaling

STEPS = np.arange(100)
LABELS = STEPS // 50
TIMESTAMPS = 1_700_000_000 + STEPS


def write_data(path, values):
    if path.suffix == ".npz":
        np.savez(path, x=values, y=LABELS)
    else:
        write_table = csv.write_csv if path.suffix == ".csv" else parquet.write_table
        write_table(pa.table({"x": values, "constant": [0.1] * 100, "label": LABELS}), path)
    return str(path)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".npz"])
@pytest.mark.parametrize(
    "values",
    [TIMESTAMPS, 10**18 + STEPS * 10**6, 1e6 + STEPS / 1e4, STEPS * 1e40, STEPS * 1e-50],
    ids=["seconds", "nanoseconds", "offset", "huge", "tiny"],
)
def test_scaled_inputs_keep_their_variation(tmp_path, suffix, values):
    dataset = load_dataset(write_data(tmp_path / f"data{suffix}", values))
    raw_inputs = torch.from_numpy(np.concatenate([dataset.train.x, dataset.test.x]))
    inputs = Scaling.from_dataset(dataset, "none")(raw_inputs)
    assert inputs.dtype == torch.float32
    assert_allclose(inputs[:, 0].sort().values.diff(), 1 / STEPS.std(), rtol=0.05)
    assert (inputs[:, 1:].abs() < 1e-6).all()


@pytest.mark.parametrize("values", [STEPS / 7, 2019 + STEPS % 3, TIMESTAMPS + STEPS * 86_400])
def test_ordinary_inputs_stay_in_float32(tmp_path, values):
    assert load_dataset(write_data(tmp_path / "data.csv", values)).train.x.dtype == np.float32


def test_run_on_timestamps_predicts_new_and_missing_values(tmp_path):
    train(tmp_path / "run", Settings(write_data(tmp_path / "data.csv", TIMESTAMPS), epochs=12))
    trained = load(tmp_path / "run")
    new_rows = {"x": TIMESTAMPS[[10, 63]], "constant": [None, 0.1]}
    assert trained.predict(new_rows) == ["0", "1"]
    assert trained.predict(np.array([[TIMESTAMPS[10], np.nan], [TIMESTAMPS[63], 0.1]])) == [
        "0",
        "1",
    ]
