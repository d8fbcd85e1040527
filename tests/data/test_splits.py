"""The rule by which names select the splits, in every format."""

import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import csv, parquet

from lrkit import InputError
from lrkit.data import load_dataset

ROW_COUNT = 10
LABELS = np.arange(ROW_COUNT) % 2


def create_values(part_index):
    """Return inputs whose integer part is the index of their file, directory or array."""
    return part_index + np.arange(1, ROW_COUNT + 1) / 16


def write_tables(root, file_names, unlabeled=None):
    """Write one table per name. `unlabeled` maps a name to its placeholder labels, or to None."""
    for index, file_name in enumerate(file_names):
        columns = {"x": create_values(index), "label": LABELS}
        if file_name in (unlabeled or {}):
            columns["label"] = unlabeled[file_name]
        table = pa.table({name: cells for name, cells in columns.items() if cells is not None})
        path = root / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npz":
            np.savez(path, **table.to_pydict())
        elif path.suffix.lower() == ".csv":
            csv.write_csv(table, path)
        else:
            parquet.write_table(table, path)
    return str(root)


def write_images(root, directories, classes=("cat", "dog"), first_index=0):
    """Write five images per class and directory. Their first pixel is the directory's index."""
    for index, directory in enumerate(directories, first_index):
        for class_index, class_name in enumerate(classes):
            (root / directory / class_name).mkdir(parents=True, exist_ok=True)
            for number in range(5):
                pixels = np.array([[index, class_index], [number, 0]], np.uint8)
                Image.fromarray(pixels).save(root / directory / class_name / f"{number}.png")
    return str(root)


def get_part_indices(dataset):
    """Return the indices of the parts in the training split and in the test split."""
    return tuple(
        sorted({int(example.flat[0]) for example in split.x})
        for split in (dataset.train, dataset.test)
    )


@pytest.mark.parametrize(
    "file_names",
    [
        ("train_test_split/train.parquet", "train_test_split/test.parquet"),
        ("train/train-00000-of-00001.parquet", "test/train-00000-of-00001.parquet"),
        ("training_data/train.parquet", "training_data/test.parquet"),
        ("test_project/train.csv", "test_project/val.csv"),
        ("en/train/0000.parquet", "en/validation/0000.parquet"),
        ("split=train/part-0.parquet", "split=test/part-0.parquet"),
        ("seg_train/seg_train/data.csv", "seg_test/seg_test/data.csv"),
        ("TrainSet.CSV", "TESTSET.CSV"),
        ("irisTrain.csv", "irisTest.csv"),
        ("a/train.parquet", "b/test.parquet"),
        ("train.npz", "holdout.npz"),
    ],
    ids=lambda names: names[1],
)
def test_test_file_is_never_trained_on(tmp_path, file_names):
    dataset = load_dataset(write_tables(tmp_path / "train" / "test", file_names))
    assert get_part_indices(dataset) == ([0], [1])
    assert (dataset.train_source, dataset.test_source) == file_names
    assert not dataset.omitted


def test_numbered_files_are_one_split_and_others_are_named(tmp_path, list_omitted):
    names = ["train_1.csv", "train_2.csv", "test.csv", "val.csv", "train_old.csv", "submission.csv"]
    write_tables(tmp_path, [*names, ".ipynb_checkpoints/train.csv"])
    (tmp_path / "notes.pdf").touch()
    dataset = load_dataset(str(tmp_path))
    assert get_part_indices(dataset) == ([0, 1], [2])
    assert sorted(list_omitted(dataset)) == sorted([*names[3:], "notes.pdf"])


def test_two_configurations_require_subset(tmp_path, list_omitted):
    names = [f"{subset}/{split}.parquet" for subset in ("de", "en") for split in ("train", "test")]
    data = write_tables(tmp_path, names)
    with pytest.raises(InputError, match=r"configurations: de, en. Pass one as `subset`"):
        load_dataset(data)
    dataset = load_dataset(data, subset="en")
    assert get_part_indices(dataset) == ([2], [3])
    assert sorted(list_omitted(dataset)) == sorted(names[:2])


@pytest.mark.parametrize(
    ("file_names", "option"),
    [
        (["train_fold1.csv", "train_fold2.csv"], "train_split"),
        (["train.csv", "val_matched.csv", "val_mismatched.csv"], "test_split"),
        (["first.csv", "second.csv"], "train_split"),
        (["test/train-00000-of-00001.parquet"], "train_split"),
        (["fold1/train.csv", "fold2/train.csv"], "subset"),
    ],
)
def test_ambiguous_files_name_the_option_that_settles_them(tmp_path, file_names, option):
    with pytest.raises(InputError, match=f"`{option}`"):
        load_dataset(write_tables(tmp_path, file_names))


@pytest.mark.parametrize("labels", [None, [-1] * ROW_COUNT, [None] * ROW_COUNT, ["?"] * ROW_COUNT])
def test_unlabeled_test_split_yields_to_validation(tmp_path, list_omitted, labels):
    names = ["train.parquet", "test.parquet", "validation.parquet"]
    data = write_tables(tmp_path, names, {"test.parquet": labels})
    dataset = load_dataset(data)
    assert get_part_indices(dataset) == ([0], [2])
    assert list_omitted(dataset) == ["test.parquet"]
    with pytest.raises(InputError, match=r"`test_split='test'`.*has no labels"):
        load_dataset(data, test_split="test")


def test_options_name_unconventional_splits(tmp_path):
    data = write_tables(tmp_path, ["2023.csv", "site_b/data.csv", "test.csv", "site_a.csv"])
    dataset = load_dataset(data, train_split="Site_A", test_split="site_b")
    assert get_part_indices(dataset) == ([3], [1])
    assert get_part_indices(load_dataset(data, train_split="2023.csv")) == ([0], [2])
    with pytest.raises(InputError, match=r"`train_split='site_c'`.*site_a"):
        load_dataset(data, train_split="site_c")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("split", ["train", "test"]),
        ("Usage", ["Training", "PublicTest"]),
        ("origin", ["train", "validation"]),
        ("is_test", [0, 1]),
        ("is_train", [True, False]),
    ],
)
def test_split_column_divides_rows_and_is_no_feature(load_columns, name, values):
    inputs = np.concatenate([create_values(0), create_values(1)])
    columns = {"x": inputs, name: np.repeat(values, ROW_COUNT), "label": np.tile(LABELS, 2)}
    dataset = load_columns(columns)
    assert get_part_indices(dataset) == ([0], [1])
    assert dataset.features == ["x"]


def test_split_column_records_unused_rows_and_follows_options(load_columns):
    columns = {
        "x": np.concatenate([create_values(index) for index in range(3)]),
        "split": np.repeat(["train", "val", "test"], ROW_COUNT),
        "label": np.tile(LABELS, 3),
    }
    dataset = load_columns(columns)
    assert get_part_indices(dataset) == ([0], [2])
    assert [omission["count"] for omission in dataset.omitted if omission["kind"] == "row"] == [
        ROW_COUNT
    ]
    assert get_part_indices(load_columns(columns, test_split="val")) == ([0], [1])
    assert get_part_indices(
        load_columns(columns, split="x>2", drop_columns=["split"], keep_columns=["x"])
    ) == ([0, 1], [2])


def test_category_named_train_is_not_a_split(load_columns):
    columns = {"mode": ["train", "bus", "test drive"] * 10, "label": np.tile(LABELS, 3)}
    assert load_columns(columns).features == ["mode=bus", "mode=test drive", "mode=train"]


@pytest.mark.parametrize(
    "keys",
    [
        ("x", "y", "x_valid", "y_valid"),
        ("train_images", "train_labels", "dev_images", "dev_labels"),
        ("Xtrain", "Ytrain", "Xtest", "Ytest"),
    ],
)
def test_array_names_select_splits(tmp_path, list_omitted, keys):
    arrays = dict(zip(keys, [create_values(0), LABELS, create_values(1), LABELS], strict=True))
    np.savez(tmp_path / "data.npz", **arrays, weights=LABELS)
    dataset = load_dataset(str(tmp_path / "data.npz"))
    assert get_part_indices(dataset) == ([0], [1])
    assert list_omitted(dataset) == ["weights"]


def test_whole_array_beside_its_splits_is_not_trained_on(tmp_path, list_omitted):
    arrays = {"x": create_values(2), "x_train": create_values(0), "x_val": create_values(1)}
    labels = dict.fromkeys(["y", "y_train", "y_val"], LABELS)
    np.savez(tmp_path / "data.npz", **arrays, **labels, x_test=create_values(3))
    dataset = load_dataset(str(tmp_path / "data.npz"))
    assert get_part_indices(dataset) == ([0], [1])
    assert list_omitted(dataset) == ["x_test", "x and y"]


def test_array_of_split_names_divides_examples(tmp_path):
    inputs = np.concatenate([create_values(1), create_values(0)])
    splits = np.repeat(["test", "train"], ROW_COUNT)
    np.savez(tmp_path / "data.npz", x=inputs, digit=np.tile(LABELS, 2), split=splits)
    assert get_part_indices(load_dataset(str(tmp_path / "data.npz"), "digit")) == ([0], [1])


def test_text_files_are_splits(tmp_path):
    for name, text in {"wiki.train.txt": "ab", "wiki.valid.txt": "ba.", "README.txt": "c"}.items():
        (tmp_path / name).write_text(text * 400)
    dataset = load_dataset(str(tmp_path))
    assert dataset.classes == [".", "a", "b"]
    assert (dataset.train.x.min(), dataset.test.x.min()) == (1, 0)


@pytest.mark.parametrize(
    "directories",
    [
        ("trainset", "testset"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/data/TRAIN", "archive/data/Valid"),
        ("train/images", "val/images"),
        ("train2017", "val2017"),
        ("train", "holdout"),
        ("train/train", "train/val"),
        ("training_images/train", "training_images/test"),
    ],
    ids=lambda names: names[1],
)
def test_image_split_directories_are_not_classes(tmp_path, directories):
    dataset = load_dataset(write_images(tmp_path, directories))
    assert dataset.classes == ["cat", "dog"]
    assert get_part_indices(dataset) == ([0], [1])


def test_splits_with_unknown_names_are_not_read_as_classes(tmp_path):
    path = write_images(tmp_path, ["learn", "check"])
    with pytest.raises(InputError, match=r"both contain cat, dog.*`train_split`"):
        load_dataset(path)
    dataset = load_dataset(path, train_split="learn", test_split="check")
    assert get_part_indices(dataset) == ([0], [1])
    assert load_dataset(path, train_split=".").classes == ["check", "learn"]


def test_splits_inside_class_directories_stay_apart(tmp_path):
    write_images(tmp_path, ["."], ["cat/train", "dog/train"])
    write_images(tmp_path, ["."], ["cat/test", "dog/test"], first_index=1)
    dataset = load_dataset(str(tmp_path))
    assert dataset.classes == ["cat", "dog"]
    assert get_part_indices(dataset) == ([0], [1])


@pytest.mark.parametrize("directories", [["."], ["train", "test"]])
@pytest.mark.parametrize(
    "classes",
    [["bus", "train"], ["car", "test", "train"], ["control", "test"], ["invalid", "valid"]],
)
def test_class_named_like_a_split_stays_a_class(tmp_path, directories, classes):
    assert load_dataset(write_images(tmp_path, directories, classes)).classes == classes


def test_train_directory_that_may_be_a_class_requires_train_split(tmp_path):
    data = write_images(tmp_path, ["."], ["car/sedan", "car/van", "train/metro", "train/steam"])
    with pytest.raises(InputError, match="`train_split='train'` for a split"):
        load_dataset(data)
    assert load_dataset(data, train_split=".").classes == ["car", "train"]
    assert load_dataset(data, train_split="train").classes == ["metro", "steam"]


def test_splits_without_class_directories_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no class directories"):
        load_dataset(write_images(tmp_path, ["."], ["train", "test"]))


def test_image_configurations_require_subset(tmp_path):
    data = write_images(tmp_path, ["day/train", "day/test", "night/train", "night/test"])
    with pytest.raises(InputError, match="day, night"):
        load_dataset(data)
    assert get_part_indices(load_dataset(data, subset="night")) == ([2], [3])


@pytest.mark.parametrize("unlabeled_directory", ["test", "test/images", "test/test"])
def test_unlabeled_image_split_yields_to_validation(tmp_path, list_omitted, unlabeled_directory):
    write_images(tmp_path, ["train", "val"])
    dataset = load_dataset(write_images(tmp_path, ["."], [unlabeled_directory]))
    assert get_part_indices(dataset) == ([0], [1])
    assert list_omitted(dataset) == ["test/"]


def test_every_image_directory_is_read_or_named(tmp_path, list_omitted):
    write_images(tmp_path, ["train", "train_2", "test", "holdout", "backup"])
    (tmp_path / "train" / "cat" / "boxes.xml").touch()
    (tmp_path / "train" / "bird").mkdir()
    dataset = load_dataset(str(tmp_path))
    assert get_part_indices(dataset) == ([0, 1], [2])
    assert dataset.train_source == "train/, train_2/"
    expected = ["backup/", "holdout/", "train/bird/", "train/cat/boxes.xml"]
    assert sorted(list_omitted(dataset)) == expected


def test_hidden_and_system_directories_are_ignored(tmp_path):
    write_images(tmp_path, [".", "cat/.ipynb_checkpoints", "__MACOSX", "dog/@eaDir"])
    dataset = load_dataset(str(tmp_path))
    assert get_part_indices(dataset) == ([0], [0])
    assert not dataset.omitted


def test_linked_directories_are_followed_without_cycles(tmp_path, list_omitted):
    write_images(tmp_path, ["data", "store"])
    (tmp_path / "data" / "cat" / "more").symlink_to(tmp_path / "store" / "cat")
    (tmp_path / "data" / "dog" / "loop").symlink_to(tmp_path)
    (tmp_path / "data" / "gone").symlink_to(tmp_path / "missing")
    dataset = load_dataset(str(tmp_path / "data"))
    assert len(dataset.train.y) + len(dataset.test.y) == 15
    assert list_omitted(dataset) == ["dog/loop/", "gone"]


def test_class_missing_from_test_split_is_noted(tmp_path):
    write_images(tmp_path, ["train"], ["bird", "cat", "dog"])
    dataset = load_dataset(write_images(tmp_path, ["test"]))
    assert dataset.notes == ("The test split has no example of these classes: bird.",)
    assert dataset.test.y.tolist() == [1] * 5 + [2] * 5
    assert "bird" not in "".join(dataset.split_validation().notes)


def test_shifted_test_labels_are_rejected(tmp_path):
    inputs = create_values(0)
    np.savez(tmp_path / "data.npz", x=inputs, y=LABELS, x_test=inputs, y_test=LABELS + 1)
    with pytest.raises(InputError, match="test split has the class '2'"):
        load_dataset(str(tmp_path / "data.npz"))


def test_summary_counts_examples_in_both_splits(tmp_path):
    test_inputs = np.concatenate([create_values(0)[[0, 0, 5]], create_values(1)[3:]])
    np.savez(tmp_path / "data.npz", x=create_values(0), y=LABELS, x_test=test_inputs, y_test=LABELS)
    dataset = load_dataset(str(tmp_path / "data.npz"))
    assert dataset.summary["overlap_count"] == 3
    summary = dataset.limit_training_examples(4).summary
    assert summary["overlap_count"] == 2
    assert summary["train"] == {"examples": 4, "source": "the first 4 of x and y"}


def test_summary_is_bounded(tmp_path):
    write_tables(tmp_path, ["train.csv"])
    for index in range(200):
        (tmp_path / f"{index}.log").touch()
    summary = load_dataset(str(tmp_path)).summary
    assert summary["omitted"][0]["count"] == 200
    assert len(json.dumps(summary)) < 600
