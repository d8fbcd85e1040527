"""Text files as datasets of characters."""

import numpy as np
import pytest

from lrkit import InputError
from lrkit.data import load_dataset

TEXT = "".join(np.random.default_rng(0).choice(["warm ", "restart ", "café\n", "decay "], 2000))


@pytest.fixture
def text_path(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


def decode_tokens(dataset, *token_arrays):
    return "".join(dataset.classes[token] for token in np.concatenate(token_arrays).flat)


@pytest.mark.parametrize("holdout", [False, True])
def test_test_split_is_tail_and_labels_are_next_characters(text_path, holdout):
    dataset = load_dataset(str(text_path))
    if holdout:
        dataset = dataset.split_validation()
    assert TEXT.startswith(decode_tokens(dataset, dataset.train.x, dataset.test.x))
    assert TEXT[1:].startswith(decode_tokens(dataset, dataset.train.y, dataset.test.y))
    assert len(dataset.test.y) / len(dataset.train.y) == pytest.approx(1 / 9, rel=0.05)


def test_validation_split_partitions_training_split(text_path):
    dataset = load_dataset(str(text_path))
    holdout_dataset = dataset.split_validation()
    assert len(holdout_dataset.train.y) + len(holdout_dataset.test.y) == len(dataset.train.y)


@pytest.mark.parametrize(
    ("text", "encoding", "newline"),
    [
        (TEXT.replace("é", "e\u0301"), "utf-8-sig", "\r\n"),
        (TEXT, "utf-16", "\r\n"),
        (TEXT, "cp1252", "\r"),
    ],
    ids=["decomposed", "utf-16", "cp1252"],
)
def test_encoding_does_not_change_dataset(text_path, tmp_path, text, encoding, newline):
    (tmp_path / "NOTES.MD").write_text(text, encoding=encoding, newline=newline)
    expected = load_dataset(str(text_path))
    actual = load_dataset(str(tmp_path / "NOTES.MD"))
    assert actual.classes == expected.classes
    assert actual.fingerprints == expected.fingerprints


def test_rare_characters_share_last_class(text_path):
    rare_characters = "".join(map(chr, range(0x4E00, 0x5600)))
    text_path.write_text("ab" * 500 + rare_characters, encoding="utf-8")
    dataset = load_dataset(str(text_path))
    assert len(dataset.classes) == dataset.test.y.max() + 1 == 1024
    assert decode_tokens(dataset, dataset.train.x).startswith("abab")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "0 characters"),
        (b"short", "5 characters"),
        (b"a" * 999, "one distinct character"),
        (b"a\0b\0" * 999, "is not text"),
        (np.random.default_rng(0).bytes(999), "is not text"),
    ],
    ids=["empty", "short", "uniform", "null-bytes", "random-bytes"],
)
def test_invalid_text_is_rejected(text_path, content, message):
    text_path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_dataset(str(text_path))
