"""Directories of image files, and prediction on new images."""

import pytest
from PIL import Image

from lrkit import InputError
from lrkit.data import load_dataset
from lrkit.training import Settings, load, train

CLASS_NAMES = ("dark", "light")


@pytest.fixture(scope="module")
def write_images(image_pixels, encode_png):
    """A function that writes images to one subdirectory per class."""

    def write_class_directories(directory, indices=range(40)):
        for index in indices:
            class_directory = directory / CLASS_NAMES[index % 2]
            class_directory.mkdir(parents=True, exist_ok=True)
            (class_directory / f"{index}.PNG").write_bytes(encode_png(image_pixels[index]))
        return directory

    return write_class_directories


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, write_images):
    """The images, with a hidden file and a large grayscale JPEG among them."""
    directory = write_images(tmp_path_factory.mktemp("images"))
    (directory / "dark" / ".DS_Store").touch()
    Image.new("L", (90, 70), 30).save(directory / "dark" / "large.jpg")
    return directory


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory, image_directory):
    run_directory = tmp_path_factory.mktemp("runs") / "run"
    train(run_directory, Settings(image_directory, model="quick-8", epochs=8, batch_size=8))
    return load(run_directory)


def test_mixed_sizes_are_resized_to_median(image_directory):
    dataset = load_dataset(str(image_directory))
    assert dataset.shape == (12, 12, 3)
    assert "12x12" in dataset.notes[-1]


def test_missing_test_split_is_held_out_with_note(image_directory):
    dataset = load_dataset(str(image_directory))
    assert sorted(dataset.test.y) == [0] * 4 + [1] * 4
    assert "seed 0" in dataset.notes[0]


def test_split_directories_are_recognized_by_name(tmp_path, write_images):
    write_images(tmp_path / "Training", range(30))
    write_images(tmp_path / "val_set", range(30, 40))
    dataset = load_dataset(str(tmp_path))
    assert (len(dataset.train.y), len(dataset.test.y)) == (30, 10)
    assert dataset.classes == list(CLASS_NAMES)


def test_class_only_in_test_split_is_rejected(tmp_path, write_images):
    write_images(tmp_path / "train", range(8))
    write_images(tmp_path / "test", [8, 9])
    (tmp_path / "test" / "light").rename(tmp_path / "test" / "Light")
    with pytest.raises(InputError, match="test split has the class 'Light'"):
        load_dataset(str(tmp_path))


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="contains no data"):
        load_dataset(str(tmp_path))


def test_truncated_image_is_rejected(tmp_path, write_images):
    image_path = write_images(tmp_path) / "dark" / "4.PNG"
    image_path.write_bytes(image_path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"4\.PNG is not a readable image"):
        load_dataset(str(tmp_path))


def test_predict_accepts_list_of_paths(trained_run, image_directory):
    paths = [image_directory / "light" / "1.PNG", image_directory / "dark" / "2.PNG"]
    assert trained_run.predict(paths) == ["light", "dark"]


def test_predict_accepts_single_path_as_string(trained_run, image_directory):
    assert trained_run.predict(str(image_directory / "light" / "1.PNG")) == ["light"]


def test_predict_accepts_pillow_images_of_any_size(trained_run, image_pixels):
    images = [Image.fromarray(image_pixels[1]).resize((30, 20)), Image.fromarray(image_pixels[2])]
    assert trained_run.predict(images) == ["light", "dark"]


def test_predict_rejects_directory(trained_run, image_directory):
    with pytest.raises(InputError, match=f"{image_directory.name} is a "):
        trained_run.predict(image_directory)
