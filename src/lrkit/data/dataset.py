"""Labeled examples in memory, independent of the format that they were read from."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import psutil
from numpy.typing import NDArray

from lrkit.errors import InputError
from lrkit.runs.data_summary import (
    DataSummary,
    Imputation,
    InputEncoding,
    Omission,
)

Array = NDArray[Any]
#: An image is (height, width, channels), a signal (channels, samples), a table row (features,) and
#: a text example (characters,).
Kind = Literal["image", "signal", "table", "text"]

#: The axes of a batch along which the values belong to the same channel or feature.
FEATURE_REDUCTION_AXES = {"image": (0, 1, 2), "signal": (0, 2), "table": (0,)}
SPLIT_SEED = 0

_VALIDATION_INTERVAL = 10  # one example in ten is held out
_MAX_TAIL_EXAMPLES = 4000
_FINGERPRINT_LENGTH = 16
_BYTES_PER_GB = 1e9
_OVERLAP_BLOCK_BYTES = 1 << 20  # fits in the CPU cache


class Examples(NamedTuple):
    """The examples of one split.

    Attributes:
        x: The inputs, with the examples along axis 0.
        y: The labels, with the examples along axis 0.
    """

    x: Array
    y: Array

    def select_rows(self, rows: slice | Array) -> "Examples":
        """Return the examples that `rows`, a slice, index array or mask, selects."""
        return Examples(self.x[rows], self.y[rows])

    def split_at(self, train_count: int) -> "tuple[Examples, Examples | None]":
        """Return the first `train_count` examples, and the remaining ones or None."""
        if train_count >= len(self.y):
            return self, None
        return self.select_rows(slice(train_count)), self.select_rows(slice(train_count, None))

    def split_off_tail(self) -> "tuple[Examples, Examples]":
        """Hold out the last 10% of consecutive examples, but at most `_MAX_TAIL_EXAMPLES`.

        Returns:
            The remaining examples and the held-out examples.
        """
        tail_count = min(len(self.y) // _VALIDATION_INTERVAL, _MAX_TAIL_EXAMPLES)
        return self.select_rows(slice(-tail_count)), self.select_rows(slice(-tail_count, None))

    def split_stratified(self, interval: int) -> "tuple[Examples, Examples]":
        """Hold out one in `interval` examples of each class, chosen with `SPLIT_SEED`.

        Returns:
            The remaining examples, shuffled so that a prefix has all classes, and the held-out
            examples.

        Raises:
            InputError: There are fewer than `interval` examples.
        """
        example_count = len(self.y)
        if example_count < interval:
            raise InputError(
                f"Holding out a split requires at least {interval} examples, got {example_count}."
            )
        shuffled_rows = np.random.default_rng(SPLIT_SEED).permutation(example_count)
        rows_by_class = shuffled_rows[np.argsort(self.y[shuffled_rows], kind="stable")]
        is_held_out = np.zeros(example_count, bool)
        is_held_out[rows_by_class[interval - 1 :: interval]] = True
        remaining_rows = shuffled_rows[~is_held_out[shuffled_rows]]
        return self.select_rows(remaining_rows), self.select_rows(is_held_out)

    def compute_fingerprint(self) -> str:
        """Return a digest of the examples. Stored runs contain it, so keep the formula stable."""
        digest = hashlib.sha256(str(self.x.shape).encode())
        digest.update(np.ascontiguousarray(self.x).data)
        digest.update(np.ascontiguousarray(self.y).data)
        return digest.hexdigest()[:_FINGERPRINT_LENGTH]


@dataclass(frozen=True, eq=False)
class Dataset:
    """The training and test splits of a classification dataset.

    Attributes:
        kind: The kind of the inputs, which determines their axes.
        train: The training split. Its labels are indices into `classes`.
        test: The test split.
        classes: The class names.
        notes: Messages for the user about the reader's decisions.
        test_notes: Those of `notes` that describe the test split's labels.
        features: For a table, the name of each feature.
        encoding: The other values that prediction requires to encode new inputs.
        train_source: Where the training split came from.
        test_source: Where the test split came from.
        omitted: The parts of the input that are in neither split.
        imputed: The missing cells that were filled in.
    """

    kind: Kind
    train: Examples
    test: Examples
    classes: Sequence[str]
    notes: tuple[str, ...] = ()
    test_notes: tuple[str, ...] = ()
    features: Sequence[str] = ()
    encoding: InputEncoding = field(default_factory=InputEncoding)
    train_source: str = ""
    test_source: str = ""
    omitted: tuple[Omission, ...] = ()
    imputed: Imputation = field(
        default_factory=lambda: Imputation(cells=0, column_count=0, columns=[])
    )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return self.train.x.shape[1:]

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A digest of each split, by which a run detects changed data."""
        return {"train": self.train.compute_fingerprint(), "test": self.test.compute_fingerprint()}

    @cached_property
    def summary(self) -> DataSummary:
        """What was read and what was left out, for the run's record and its report."""
        return {
            "train": {"examples": len(self.train.y), "source": self.train_source},
            "test": {"examples": len(self.test.y), "source": self.test_source},
            "class_count": len(self.classes),
            "omitted": list(self.omitted),
            "imputed": self.imputed,
            "overlap_count": count_overlap(self.train.x, self.test.x),
        }

    def append_note(self, note: str) -> Self:
        """Return a copy with `note` at the end of `notes`."""
        return replace(self, notes=(*self.notes, note))

    def split_validation(self) -> Self:
        """Return a copy in which 10% of the training split is held out as the test split."""
        if self.kind == "text":
            train, validation = self.train.split_off_tail()
        else:
            train, validation = self.train.split_stratified(_VALIDATION_INTERVAL)
        dataset = replace(
            self,
            train=train,
            test=validation,
            test_source="held out of the training split",
            notes=tuple(note for note in self.notes if note not in self.test_notes),
            test_notes=(),
        )
        return dataset.append_note(
            f"Evaluated on {len(validation.y):,} examples held out of the training split, not on "
            "the test split."
        )

    def limit_training_examples(self, limit: int | None) -> Self:
        """Return a copy with only the first `limit` training examples, or with all for None.

        Raises:
            InputError: These examples have only one class.
        """
        train = self.train.select_rows(slice(limit))
        if train.y.min() == train.y.max():
            raise InputError(
                f"The examples within `limit={limit}` have only one class, "
                f"{self.classes[train.y[0]]!r}. Increase `limit`, or shuffle the data."
            )
        is_limited = len(train.y) < len(self.train.y)
        prefix = f"the first {limit:,} of " if is_limited else ""
        return replace(self, train=train, train_source=prefix + self.train_source)


def count_overlap(train_inputs: Array, test_inputs: Array) -> int:
    """Count the test inputs that equal a training input, in time linear in their size."""
    test_rows = [row for block in _iterate_row_bytes(test_inputs) for row in block]
    unseen_rows = set(test_rows)
    for block in _iterate_row_bytes(train_inputs):
        unseen_rows.difference_update(block)
    return sum(row not in unseen_rows for row in test_rows)


def _iterate_row_bytes(inputs: Array) -> Iterator[list[bytes]]:
    """Yield the bytes of each example, in blocks, so that the array is never copied as a whole."""
    row_bytes = inputs[0].nbytes
    block_size = max(_OVERLAP_BLOCK_BYTES // row_bytes, 1)
    for start in range(0, len(inputs), block_size):
        block = np.ascontiguousarray(inputs[start : start + block_size])
        yield np.frombuffer(block, f"V{row_bytes}").tolist()


def fits_in_memory(required_bytes: float) -> bool:
    """Return whether `check_memory` accepts `required_bytes`."""
    return bool(required_bytes <= psutil.virtual_memory().available)


def check_memory(
    source: str, required_bytes: float, suggestion: str = "Stream the data with `task`."
) -> None:
    """Check that an allocation fits in memory, before the system swaps or kills the process.

    Args:
        source: The name of the data or model, for the error message.
        required_bytes: The estimated peak memory.
        suggestion: The last sentence of the error message.

    Raises:
        InputError: Less than `required_bytes` is available.
    """
    available_bytes = psutil.virtual_memory().available
    if required_bytes > available_bytes:
        raise InputError(
            f"{source} requires about {required_bytes / _BYTES_PER_GB:,.1f} GB of memory, but "
            f"{available_bytes / _BYTES_PER_GB:.1f} GB is available. {suggestion}"
        )
