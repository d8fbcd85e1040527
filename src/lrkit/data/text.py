"""Text files as a dataset for a character-level language model."""

from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from lrkit.data.context import ReadContext
from lrkit.data.dataset import Array, Dataset, Examples, check_memory
from lrkit.data.file_splits import read_file_splits
from lrkit.data.splits import SplitPart
from lrkit.errors import InputError
from lrkit.tabular.encoding import decode_text

CONTEXT_LENGTH = 32
#: Bounds the size of a batch's logits. The last class represents all rarer characters.
MAX_VOCABULARY_SIZE = 1024

_UNKNOWN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_MIN_EXAMPLES = 20
_PEAK_BYTES_PER_FILE_BYTE = 24


def read_text(context: ReadContext, parts: Sequence[SplitPart[Path]]) -> Dataset:
    """Read text files as consecutive windows, whose labels are the next characters.

    Without a test file, the test split is the end of the text, because shuffled windows would share
    sentences with the training split.

    Raises:
        InputError: A file is binary, or the text is too short, has only one distinct character or
            does not fit in memory.
    """
    context.reject_options("text", "split", "keep_columns", "drop_columns")

    def read_code_points(paths: list[Path]) -> Array:
        required_bytes = _PEAK_BYTES_PER_FILE_BYTE * sum(path.stat().st_size for path in paths)
        check_memory(context.source, required_bytes, "Train on a subset of the text.")
        text = "\n".join(map(_read_normalized_text, paths))
        return np.frombuffer(text.encode("utf-32-le"), np.uint32)

    train_text, test_text = read_file_splits(context, parts, read_code_points, lambda *_: True)
    _check_length(context.train_source, train_text, _MIN_EXAMPLES)
    code_point_counts = np.bincount(train_text)
    if np.count_nonzero(code_point_counts) == 1:
        raise InputError(
            f"{context.source} has only one distinct character, {chr(train_text[0])!r}. Training "
            "requires at least two."
        )
    if test_text is not None:
        _check_length(context.test_source, test_text, 1)
        code_point_counts = np.bincount(np.concatenate([train_text, test_text]))
    distinct_count = int(np.count_nonzero(code_point_counts))
    vocabulary_size = min(distinct_count, MAX_VOCABULARY_SIZE - 1)
    classes, class_by_code_point = _build_vocabulary(code_point_counts, vocabulary_size)
    train = _split_into_windows(class_by_code_point[train_text])
    if test_text is None:
        train, test = train.split_off_tail()
        context.test_source = f"the last {test.y.size:,} characters"
    else:
        test = _split_into_windows(class_by_code_point[test_text])
    notes = [
        f"Read as text, in examples of {CONTEXT_LENGTH} characters. The test split is "
        f"{context.test_source}, and the loss is in nats per character."
    ]
    if vocabulary_size < distinct_count:
        classes.append(_UNKNOWN_CHARACTER)
        notes.append(f"The {distinct_count - vocabulary_size:,} rarest characters share one class.")
    return Dataset("text", train, test, classes, tuple(notes))


def _check_length(name: str, code_points: Array, min_example_count: int) -> None:
    min_length = min_example_count * CONTEXT_LENGTH + 1
    if len(code_points) < min_length:
        raise InputError(
            f"{name} has {len(code_points):,} characters, but requires at least {min_length}."
        )


def _split_into_windows(tokens: Array) -> Examples:
    length = (len(tokens) - 1) // CONTEXT_LENGTH * CONTEXT_LENGTH
    inputs = tokens[:length].reshape(-1, CONTEXT_LENGTH)
    return Examples(inputs, tokens[1 : length + 1].reshape(-1, CONTEXT_LENGTH))


def _read_normalized_text(path: Path) -> str:
    """Return the file's text in Unicode form NFC, with line feeds as line endings."""
    try:
        text = decode_text(path.read_bytes(), str(path))
    except InputError as error:
        raise InputError(
            f"{path} is not text, and is not an .npz, .csv, .tsv or .parquet file."
        ) from error
    return normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _build_vocabulary(code_point_counts: Array, vocabulary_size: int) -> tuple[list[str], Array]:
    """Select the `vocabulary_size` most frequent characters in `code_point_counts`.

    Returns:
        These characters in code point order, and the class of each code point. All other code
        points have the class `vocabulary_size`.
    """
    vocabulary_code_points = np.sort(
        np.argsort(-code_point_counts, kind="stable")[:vocabulary_size]
    )
    class_by_code_point = np.full(len(code_point_counts), vocabulary_size, np.int64)
    class_by_code_point[vocabulary_code_points] = np.arange(vocabulary_size)
    return [chr(code_point) for code_point in vocabulary_code_points], class_by_code_point
