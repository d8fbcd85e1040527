"""Construction of a `Dataset` from raw examples: validation, label encoding and the test split."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lrkit.data.context import join_names
from lrkit.data.dataset import SPLIT_SEED, Array, Dataset, Examples, Kind
from lrkit.errors import InputError

MAX_CLASSES = 50_000
#: The Hugging Face Hub and many competitions give this label to examples whose class is withheld.
WITHHELD_LABEL = -1

# Labels that are nearly all distinct are identifiers or regression targets, unless there are few.
_MAX_DISTINCT_LABEL_FRACTION = 0.9
_ALWAYS_ALLOWED_CLASS_COUNT = 20
# So are integers with wide gaps between them, if many occur only once.
_MAX_MEAN_LABEL_GAP = 2
_MAX_SINGLETON_FRACTION = 0.25
#: If more test examples have a class that training lacks, the splits use different labels.
_MAX_UNSEEN_CLASS_FRACTION = 0.01
_TEST_INTERVAL = 5  # one example in five is held out
#: A smaller test split can be constant by chance.
_MIN_VARYING_TEST_COUNT = 20


def build_dataset(
    source: str,
    kind: Kind,
    train: Examples,
    test: Examples | None,
    class_names: Sequence[str] = (),
) -> Dataset:
    """Validate raw examples, encode their labels as indices, and hold out a missing test split.

    Args:
        source: The name of the data, for error messages.
        kind: The kind of the inputs.
        train: The training examples, whose labels are integers or strings.
        test: The test examples, or None if the source has no test split.
        class_names: The names that integer labels index. By default, the classes are the distinct
            labels in sorted order.

    Raises:
        InputError: The shapes are inconsistent, a value is missing, the inputs are constant, or
            the labels are not classes.
    """
    splits = [train] if test is None else [train, test]
    for examples in splits:
        _validate_examples(source, examples, train.x.shape[1:])
    labels = np.concatenate([examples.y for examples in splits])
    classes, class_indices = _encode_labels(source, labels, class_names)
    train_count = len(train.y)
    train = Examples(train.x, class_indices[:train_count])
    if train.y.min() == train.y.max():
        raise InputError(
            f"{source} has only one class in its training split, {classes[train.y[0]]!r}. Training "
            "requires at least two."
        )
    if test is not None:
        dataset = Dataset(kind, train, Examples(test.x, class_indices[train_count:]), classes)
        dataset = _compare_split_classes(source, dataset)
    else:
        train, test = train.split_stratified(_TEST_INTERVAL)
        fraction = f"{1 / _TEST_INTERVAL:.0%} of each class"
        dataset = Dataset(kind, train, test, classes, test_source=f"{fraction}, held out")
        dataset = dataset.append_note(
            f"There is no test split, so {fraction} ({len(test.y):,} examples) is held out, "
            f"sampled with seed {SPLIT_SEED}."
        )
    check_inputs_vary(source, dataset)
    if not class_names and labels.dtype.kind in "iuf" and _may_be_quantities(labels, len(classes)):
        dataset = dataset.append_note(
            f"The labels from {classes[0]} to {classes[-1]} are read as {len(classes):,} unordered "
            "classes. For regression, use `task`."
        )
    return dataset


def _may_be_quantities(labels: Array, class_count: int) -> bool:
    """Return whether there are many numeric labels that are not the indices from 0 or 1."""
    return bool(class_count > _ALWAYS_ALLOWED_CLASS_COUNT and labels.max() > class_count)


def check_inputs_vary(source: str, dataset: Dataset) -> None:
    """Raise an `InputError` if all inputs of a split are identical."""
    splits = {"training": dataset.train}
    if len(dataset.test.y) >= _MIN_VARYING_TEST_COUNT and np.ptp(dataset.test.y):
        splits["test"] = dataset.test
    for split_name, (inputs, _) in splits.items():
        if all(np.array_equal(example, inputs[0]) for example in inputs):
            raise InputError(
                f"{source}: the {len(inputs):,} {split_name} inputs are constant after decoding: "
                f"all are identical, with values from {inputs[0].min():g} to {inputs[0].max():g}. "
                "Check how the data was exported."
            )


def select_common_class_names(source: str, names_by_file: Mapping[Path, list[str]]) -> list[str]:
    """Return the class names on which the files agree, or an empty list if they have none."""
    common_names: list[str] = []
    for path, names in names_by_file.items():
        if names and common_names and names != common_names:
            raise InputError(
                f"{path} numbers its classes as {join_names(names)}, but other files in "
                f"{source} as {join_names(common_names)}. Export them with one numbering."
            )
        common_names = common_names or names
    return common_names


def are_labels_withheld(train_labels: Array, test_labels: Array) -> bool:
    """Return whether all numeric `test_labels` are NaN, or a -1 that is not a training class."""
    if test_labels.dtype.kind not in "if":
        return False
    is_placeholder = (test_labels == WITHHELD_LABEL) & (WITHHELD_LABEL not in train_labels)
    return bool((is_placeholder | np.isnan(test_labels)).all())


def _validate_examples(source: str, examples: Examples, expected_shape: tuple[int, ...]) -> None:
    inputs, labels = examples
    if labels.ndim != 1 or len(inputs) != len(labels):
        raise InputError(
            f"{source}: inputs of shape {inputs.shape} require one label per example, but the "
            f"labels have the shape {labels.shape}."
        )
    if inputs.size == 0:
        raise InputError(f"{source} has a split with no examples (input shape {inputs.shape}).")
    if inputs.shape[1:] != expected_shape:
        raise InputError(
            f"{source}: the test inputs have the shape {inputs.shape[1:]}, but the training inputs "
            f"have {expected_shape}."
        )
    check_finite(source, "input", inputs)
    check_finite(source, "label", labels)


def check_finite(source: str, array_name: str, values: Array) -> None:
    """Raise an `InputError` that names the first example in `values` that is not finite."""
    if values.dtype.kind != "f":
        return
    is_finite = np.isfinite(values)
    if not is_finite.all():
        example_index = np.argwhere(~is_finite)[0][0]
        raise InputError(
            f"{source}: the {array_name} at index {example_index} has an infinite or missing value."
        )


def _encode_labels(
    source: str, labels: Array, class_names: Sequence[str]
) -> tuple[list[str], Array]:
    """Return the class names, and the class index of each label."""
    if labels.dtype.kind == "f":
        fractional_labels = labels[labels != labels.round()]
        if fractional_labels.size:
            raise InputError(
                f"{source}: the labels include the fraction {fractional_labels[0]:g}, so they are "
                "not classes. For regression, use `task`."
            )
        labels = labels.astype(np.int64)
    distinct_labels, class_indices = np.unique(labels, return_inverse=True)
    _check_labels_are_classes(source, distinct_labels, class_indices, bool(class_names))
    if class_names and np.issubdtype(labels.dtype, np.integer):
        if distinct_labels[0] < 0:
            raise InputError(f"{source} has unlabeled examples, marked {distinct_labels[0]}.")
        if distinct_labels[-1] < len(class_names):
            return list(class_names), labels.astype(np.int64)
    return [str(label) for label in distinct_labels.tolist()], class_indices


def _check_labels_are_classes(
    source: str, distinct_labels: Array, class_indices: Array, has_class_names: bool
) -> None:
    class_count = len(distinct_labels)
    example_count = len(class_indices)
    if class_count <= _ALWAYS_ALLOWED_CLASS_COUNT:
        return
    is_quantity = (
        distinct_labels.dtype.kind in "iu"
        and not has_class_names
        and np.ptp(distinct_labels.astype(np.float64)) > _MAX_MEAN_LABEL_GAP * class_count
        and (np.bincount(class_indices) == 1).mean() > _MAX_SINGLETON_FRACTION
    )
    if is_quantity or class_count > min(_MAX_DISTINCT_LABEL_FRACTION * example_count, MAX_CLASSES):
        raise InputError(
            f"{source} has {class_count:,} distinct labels in {example_count:,} examples, so they "
            "are not classes. Pass another column as `label` or, for regression, use `task`."
        )


def _compare_split_classes(source: str, dataset: Dataset) -> Dataset:
    """Append a note for the classes that only one split has.

    Raises:
        InputError: More than a few test examples have a class that the training split lacks.
    """
    class_names = np.array(dataset.classes, object)
    train_counts = np.bincount(dataset.train.y, minlength=len(class_names))
    test_counts = np.bincount(dataset.test.y, minlength=len(class_names))
    is_test_only = (train_counts == 0) & (test_counts > 0)
    is_train_only = (train_counts > 0) & (test_counts == 0)
    if test_counts[is_test_only].sum() > _MAX_UNSEEN_CLASS_FRACTION * test_counts.sum():
        raise InputError(
            f"{source}: the test split has the class {class_names[is_test_only][0]!r}, but "
            f"the training split has only {join_names(class_names[train_counts > 0].tolist())}. "
            "Use the same labels in both, or pass another `test_split`."
        )
    notes = tuple(
        f"The {split_name} split has no example of these classes: "
        f"{join_names(class_names[is_absent].tolist())}."
        for split_name, is_absent in (("training", is_test_only), ("test", is_train_only))
        if is_absent.any()
    )
    return replace(dataset, notes=notes, test_notes=notes)
