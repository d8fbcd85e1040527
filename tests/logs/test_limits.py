"""Input that is not a log, or is too large, is rejected."""

import gzip

import numpy as np
import pytest
from log_samples import format_csv

from lrkit import InputError
from lrkit.logs import read
from lrkit.logs.log_file import MAX_FILE_SIZE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(np.random.default_rng(0).bytes(5000)), "is binary"),
        (b"", "no learning rate"),
        (b'{"a":' * 5000, "not JSON"),
        (b'{"a":' * 30 + b'"b"' + b"}" * 30, "nested over 20"),
        (b"x" * (17 << 20), "line of over 16 MB"),
    ],
    ids=["binary", "empty", "unclosed", "nested", "long line"],
)
def test_invalid_content_is_rejected(content, message, write_log):
    with pytest.raises(InputError, match=message):
        read(write_log(content))


def test_oversized_file_is_rejected_before_reading(write_log):
    path = write_log("")
    with path.open("wb") as file:
        file.truncate(MAX_FILE_SIZE + 1)
    with pytest.raises(InputError, match="over 4 GB"):
        read(path)


def test_value_count_is_limited(write_log, monkeypatch):
    path = write_log(format_csv("step,lr", [(step, 0.1) for step in range(50)]))
    monkeypatch.setattr("lrkit.logs.field_table.MAX_VALUE_COUNT", 100)
    assert len(read(path).rates) == 50
    monkeypatch.setattr("lrkit.logs.field_table.MAX_VALUE_COUNT", 99)
    with pytest.raises(InputError, match="over 99 positions"):
        read(path)


def test_missing_path_is_rejected(tmp_path):
    with pytest.raises(InputError, match="There is no log at"):
        read(tmp_path / "missing")


def test_directory_must_contain_exactly_one_log(tmp_path, write_log):
    with pytest.raises(InputError, match="contains no log"):
        read(tmp_path)
    write_log("step,lr\n1,0.1\n2,0.1\n", "a.csv")
    assert len(read(tmp_path).rates) == 2
    write_log("step,lr\n1,0.1\n", "b.csv")
    with pytest.raises(InputError, match=r"several logs.*a\.csv, b\.csv"):
        read(tmp_path)
