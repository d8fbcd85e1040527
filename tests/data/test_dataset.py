"""Splits and memory limits, which apply to every format."""

import zipfile
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from lrkit.data.dataset import Examples


@given(st.lists(st.integers(0, 3), min_size=5, max_size=60))
def test_stratified_split_partitions_every_class_proportionally(labels):
    examples = Examples(np.arange(len(labels)), np.array(labels))
    train, test = examples.split_stratified(5)
    assert sorted([*train.x, *test.x]) == list(examples.x)
    expected_counts = np.bincount(labels, minlength=4) / 5
    assert np.abs(np.bincount(test.y, minlength=4) - expected_counts).max() < 1


def write_npz_with_oversized_shape(path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**15,)}
    with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(entry, header)


def write_compressible_parquet(path):
    parquet.write_table(pa.table({"x": np.zeros(10**6), "label": np.zeros(10**6)}), path)


@pytest.mark.parametrize(
    ("file_name", "write_file"),
    [("data.npz", write_npz_with_oversized_shape), ("data.parquet", write_compressible_parquet)],
)
def test_small_file_that_exceeds_memory_is_rejected(
    run_cli, tmp_path, monkeypatch, file_name, write_file
):
    write_file(tmp_path / file_name)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**7))
    result = run_cli("train", "--data", tmp_path / file_name, "--out", tmp_path / "run")
    assert result.exit_code == 2
    assert " memory" in result.stderr
