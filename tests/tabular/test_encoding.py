"""Decoding bytes."""

import numpy as np
import pytest

from lrkit import InputError
from lrkit.tabular.encoding import decode_text, detect_file_encoding

WESTERN_TEXTS = ["", "é", "a,b\n1,€\n", "größe;farbe\n1,5;grün\n", "“x”,–\n", "ÿ§¶¤,¦¦±\n" * 5]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", WESTERN_TEXTS)
def test_short_text_round_trips(text, encoding):
    assert decode_text(text.encode(encoding), "a.csv") == text


def test_valid_utf_8_always_decodes_as_utf_8():
    generator = np.random.default_rng(0)
    alphabet = list("ab1,\n\x1b\bé€│█学ｒ🚀Ã©я\xa0")
    for length in generator.integers(1, 40, size=500):
        text = "".join(generator.choice(alphabet, length))
        assert decode_text(text.encode(), "a.csv") == text


def test_non_ascii_byte_at_end_of_large_file_decides_encoding():
    text = "1,2\n" * 3_000_000 + "café\n"
    assert decode_text(text.encode("cp1252"), "a.csv").endswith("café\n")
    assert decode_text(text.encode(), "a.csv").endswith("café\n")


def test_encoding_declaration_in_content_is_ignored():
    text = "# coding: cp1252\ncafé\n"
    assert decode_text(text.encode(), "a.csv") == text


@pytest.mark.parametrize("encoding", ["utf_8", "utf_16", "utf_32"])
@pytest.mark.parametrize("prefix_length", range(4))
def test_file_sample_may_end_inside_character(prefix_length, encoding, tmp_path):
    path = tmp_path / "train.log"
    path.write_text("a" * prefix_length + "学🚀é " * 200, encoding)
    assert detect_file_encoding(path) == encoding


def test_binary_data_is_rejected():
    with pytest.raises(InputError, match=r"a\.csv is binary"):
        decode_text(np.random.default_rng(0).bytes(5000), "a.csv")
