"""Datasets in .npz files."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lrkit import InputError
from lrkit.data import load_dataset

LABELS = np.arange(40) % 2


def test_equivalent_layouts_have_equal_fingerprints(tmp_path, image_pixels):
    np.savez(
        tmp_path / "canonical.npz",
        x=image_pixels[:30],
        y=LABELS[:30],
        x_test=image_pixels[30:],
        y_test=LABELS[30:],
    )
    np.savez(
        tmp_path / "channels_first.npz",
        X=image_pixels.transpose(0, 3, 1, 2),
        Y=np.eye(2)[LABELS],
        run=np.arange(40),
    )
    expected = load_dataset(str(tmp_path / "canonical.npz"))
    actual = load_dataset(str(tmp_path / "channels_first.npz"), split="run >= 30")
    assert actual.fingerprints == expected.fingerprints


@pytest.mark.parametrize(
    ("stored_shape", "dtype", "kind", "shape"),
    [
        ((), np.float64, "table", (1,)),
        ((5,), np.uint8, "table", (5,)),
        ((4, 4), np.float32, "signal", (4, 4)),
        ((2, 9), np.uint8, "signal", (2, 9)),
        ((4, 4), np.uint8, "image", (4, 4, 1)),
        ((3, 5, 5), np.float32, "image", (5, 5, 3)),
    ],
)
def test_kind_is_inferred_from_shape_and_dtype(tmp_path, stored_shape, dtype, kind, shape):
    inputs = np.random.default_rng(0).integers(200, size=(40, *stored_shape)).astype(dtype)
    np.savez(tmp_path / "data.npz", x=inputs, y=LABELS)
    dataset = load_dataset(str(tmp_path / "data.npz"))
    assert (dataset.kind, dataset.shape) == (kind, shape)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((9, 2))}, "x and y"),
        ({"x": np.ones((9, 2)), "y": np.arange(8)}, "one label per example"),
        ({"x": np.ones((9, 2)), "y": np.ones(9)}, "one class"),
        ({"x": np.ones((9, 2)), "y": np.arange(9) / 7}, "regression, use `task`"),
        ({"x": np.full((9, 2), np.nan), "y": np.arange(9) % 2}, "missing value"),
        ({"x": np.array([{}]), "y": np.ones(1)}, "plain arrays"),
    ],
)
def test_invalid_arrays_are_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_dataset(str(tmp_path / "data.npz"))


@pytest.mark.parametrize("split", ["session>=3", "run", "x>0"])
def test_invalid_split_is_rejected(tmp_path, split):
    np.savez(tmp_path / "data.npz", x=np.ones((40, 2)), y=LABELS, run=np.arange(40))
    with pytest.raises(InputError, match=f"`split='{split}'`"):
        load_dataset(str(tmp_path / "data.npz"), split=split)


def test_downsampled_imagenet_batches_are_read_as_images(tmp_path, image_pixels):
    rows = image_pixels.transpose(0, 3, 1, 2).reshape(40, -1)
    one_based_labels = LABELS + 1
    np.savez(tmp_path / "train_data_batch_1.npz", data=rows[:30], labels=one_based_labels[:30])
    np.savez(tmp_path / "val_data.npz", data=rows[30:], labels=one_based_labels[30:])
    dataset = load_dataset(str(tmp_path))
    assert_array_equal(dataset.test.x, image_pixels[30:])
    assert_array_equal(dataset.test.y, LABELS[30:])


def test_missing_value_in_matrix_is_the_median_of_the_training_split(tmp_path):
    inputs = np.array([[1, 0], [2, 1], [9, 0], [np.nan, 1]])
    test_inputs = np.array([[np.nan, 0], [100, 1]])
    np.savez(tmp_path / "data.npz", x=inputs, y=LABELS[:4], x_test=test_inputs, y_test=LABELS[:2])
    dataset = load_dataset(str(tmp_path / "data.npz"))
    assert_array_equal(dataset.train.x[:, 0], [1, 2, 9, 2])
    assert_array_equal(dataset.test.x[:, 0], [2, 100])
    assert dataset.summary["imputed"]["cells"] == dataset.encoding["fill_values"]["x0"] == 2


def test_files_with_different_class_numbering_are_refused(tmp_path):
    for name, classes in {"train": ["cat", "dog"], "test": ["dog", "cat"]}.items():
        np.savez(tmp_path / f"{name}.npz", x=np.arange(40.0), y=LABELS, classes=classes)
    with pytest.raises(InputError, match="numbers its classes as dog, cat"):
        load_dataset(str(tmp_path))


@pytest.mark.parametrize("shape", [(7, 7, 20), (20, 7, 7)])
def test_square_patches_with_many_channels_keep_their_axes(tmp_path, shape):
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).random((40, *shape)), y=LABELS)
    assert load_dataset(str(tmp_path / "data.npz")).shape == (7, 7, 20)
