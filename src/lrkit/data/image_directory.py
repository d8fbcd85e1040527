"""A directory of image files with one subdirectory per class."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from lrkit.data.context import ReadContext
from lrkit.data.dataset import SPLIT_SEED, Dataset, Examples
from lrkit.data.files import RelativePath, format_directory, format_path, get_suffix
from lrkit.data.image_layout import ImageFile, list_image_parts
from lrkit.data.images import EncodedImage, load_images, record_image_conversions
from lrkit.data.labels import build_dataset
from lrkit.data.pixels import UNSUPPORTED_FORMATS, is_image
from lrkit.data.splits import read_splits
from lrkit.errors import InputError

#: Looking these up does not require the import of all of Pillow's plugins.
_COMMON_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
#: Annotations and other data, which may be as many as the images and are not opened.
_NON_IMAGE_SUFFIXES = (".csv", ".json", ".md", ".npy", ".npz", ".parquet", ".tsv", ".txt", ".xml")
#: Images that Pillow decodes only with a plugin.
_FOREIGN_IMAGE_SUFFIXES = (".cr2", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".svg")


def select_image_files(root: Path, files: Sequence[RelativePath]) -> list[RelativePath]:
    """Return the files that have the extension of an image, or an unknown one and its header."""

    def is_image_file(file: RelativePath) -> bool:
        suffix = get_suffix(file)
        if suffix in _NON_IMAGE_SUFFIXES:
            return False
        if suffix in _COMMON_IMAGE_SUFFIXES or suffix in _get_image_suffixes():
            return True
        return is_image(root.joinpath(*file))

    return list(filter(is_image_file, files))


def read_image_directory(
    context: ReadContext,
    root: Path,
    images: Sequence[RelativePath],
    other_files: Sequence[RelativePath],
) -> Dataset:
    """Read a directory of images.

    Args:
        context: Provides the options, and records what is left out.
        root: Contains the class directories, or split directories that each contain them.
        images: The image files below `root`.
        other_files: The remaining files.

    Raises:
        InputError: The layout is ambiguous, a class has no readable image or is only in the test
            split, or an image is unreadable.
    """
    context.reject_options(
        "a directory of images", "label", "split", "keep_columns", "drop_columns"
    )
    _check_classes_are_decodable(context, images, other_files)
    train_files, test_files = read_splits(
        context,
        "directory",
        list_image_parts(context, images),
        lambda parts: [file for part in parts for file in part],
        _has_labels,
    )
    train_files = _select_labeled_files(context, train_files)
    files = train_files + _select_labeled_files(context, test_files or [])
    if not train_files:
        raise InputError(
            f"{root} has no class directories in {context.train_source}. Move the images to one "
            "directory per class."
        )
    paths = [f"{root}/{format_path(file.path)}" for file in files]

    def iterate_images() -> Iterator[EncodedImage]:
        return (EncodedImage(path, Path(path).read_bytes()) for path in paths)

    batch = load_images(
        context.source, iterate_images, len(paths), cache_name="images", source_paths=paths
    )
    labels = np.array([file.class_name for file in files])
    train, test = Examples(batch.pixels, labels).split_at(len(train_files))
    # The files are sorted by class. Shuffle them, so that a prefix has all classes.
    train = train.select_rows(np.random.default_rng(SPLIT_SEED).permutation(len(train_files)))
    dataset = build_dataset(context.source, "image", train, test)
    _note_nested_directories(context, files)
    return record_image_conversions(context, dataset, batch)


@cache
def _get_image_suffixes() -> frozenset[str]:
    formats = Image.registered_extensions()
    readable_formats = Image.OPEN.keys() - UNSUPPORTED_FORMATS
    return frozenset(suffix for suffix, name in formats.items() if name in readable_formats)


def _has_labels(train_files: list[ImageFile], test_files: list[ImageFile]) -> bool:
    """A split has no labels if it has no class directory, or a single one such as `images`."""
    test_classes = {file.class_name for file in test_files} - {None}
    return len(test_classes) > 1 or any(file.class_name in test_classes for file in train_files)


def _select_labeled_files(context: ReadContext, files: list[ImageFile]) -> list[ImageFile]:
    unlabeled_paths = [format_path(file.path) for file in files if file.class_name is None]
    context.record_omission("file", "in no class directory", unlabeled_paths)
    return [file for file in files if file.class_name is not None]


def _check_classes_are_decodable(
    context: ReadContext, images: Sequence[RelativePath], other_files: Sequence[RelativePath]
) -> None:
    """Check that no directory beside a class directory has only images that cannot be decoded."""
    image_directories = {path[:-1] for path in images}
    parents = {directory[:-1] for directory in image_directories}
    for file in other_files:
        is_beside_classes = len(file) > 1 and file[:-2] in parents
        is_foreign = get_suffix(file) in _FOREIGN_IMAGE_SUFFIXES
        if is_foreign and is_beside_classes and file[:-1] not in image_directories:
            raise InputError(
                f"{context.source}: the class directory {format_directory(file[:-1])} contains no "
                f"images that Pillow reads, but {file[-1]}. Convert them, for example to PNG."
            )


def _note_nested_directories(context: ReadContext, files: list[ImageFile]) -> None:
    nested_file = next((file for file in files if file.path[-2] != file.class_name), None)
    if nested_file is not None:
        context.notes.append(
            f"The subdirectories of a class are merged: {format_directory(nested_file.path[:-1])} "
            f"is in the class {nested_file.class_name!r}."
        )
