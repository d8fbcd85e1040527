"""The splits and classes of a directory of images, from the names of its subdirectories.

The difficulty is that a class may be named train or test. A split directory contains class
directories, and a class directory contains images.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from lrkit.data.context import ReadContext, join_names
from lrkit.data.files import RelativePath, format_directory, format_path
from lrkit.data.splits import (
    TRAIN_ROLE,
    WHOLE_DATA_NAME,
    SplitPart,
    is_evaluation_name,
    is_requested_name,
    parse_role,
)
from lrkit.errors import InputError

#: The conventional names of images that are in neither a training nor an evaluation split.
_AUXILIARY_NAME_PATTERN = re.compile(r"unlabel|unsup|extra|pred|infer|sample|submi", re.IGNORECASE)
#: Beside train/, an unrelated directory with this fraction of its images may be another class.
_MIN_CLASS_SIZE_FRACTION = 0.5


class ImageFile(NamedTuple):
    """An image, and the name of its class or None if it is in no class directory."""

    path: RelativePath
    class_name: str | None


@dataclass
class _Directory:
    """A directory that has images somewhere below it."""

    path: RelativePath
    images: list[RelativePath] = field(default_factory=list)
    children: dict[str, "_Directory"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""

    def list_all_images(self) -> list[RelativePath]:
        nested_images = (
            path for child in self.children.values() for path in child.list_all_images()
        )
        return sorted([*self.images, *nested_images])


def list_image_parts(
    context: ReadContext, images: Sequence[RelativePath]
) -> list[SplitPart[list[ImageFile]]]:
    """Group `images` by split. If they are not in splits, the result is one part without a name.

    Raises:
        InputError: It is ambiguous whether the directories are splits or classes.
    """
    root = _build_tree(images)
    if context.options.train_split == WHOLE_DATA_NAME:
        return [_create_part("", _skip_wrappers(root))]
    directories = _find_split_directories(context, root)
    if directories:
        context.record_omission("file", "in no split", _list_other_images(images, directories))
        return [_create_part(directory.name, directory) for directory in directories]
    class_root = _skip_wrappers(root)
    _check_are_classes(context, class_root)
    # A wrapper's name is kept, so that a lone test/ is not trained on.
    name = next(filter(parse_role, reversed(class_root.path)), "")
    parts = _list_class_first_parts(context, class_root)
    if not parts:
        _check_are_not_unnamed_splits(context, class_root)
    return parts or [_create_part(name, class_root)]


def _build_tree(images: Sequence[RelativePath]) -> _Directory:
    root = _Directory(())
    images_by_directory = defaultdict(list)
    for path in images:
        images_by_directory[path[:-1]].append(path)
    for directory_path, paths in images_by_directory.items():
        directory = root
        for name in directory_path:
            directory = directory.children.setdefault(name, _Directory((*directory.path, name)))
        directory.images = paths
    return root


def _find_split_directories(context: ReadContext, parent: _Directory) -> list[_Directory]:
    """Return the subdirectories of `parent` if they are splits, or else search below them."""
    children = list(parent.children.values())
    if not _are_splits(context, parent):
        return [split for child in children for split in _find_split_directories(context, child)]
    return [split for child in children for split in _expand_nested_splits(child)]


def _are_splits(context: ReadContext, parent: _Directory) -> bool:
    children = list(parent.children.values())
    nested_children = [child for child in children if child.children]
    if any(is_requested_name(context, child.name) for child in nested_children):
        return True
    for child in nested_children:
        siblings = [sibling for sibling in children if sibling is not child]
        if parse_role(child.name) == TRAIN_ROLE and _is_training_split(context, child, siblings):
            return True
        if is_evaluation_name(child.name) and any(
            _list_shared_classes(child, sibling) for sibling in siblings
        ):
            return True
    return False


def _is_training_split(
    context: ReadContext, directory: _Directory, siblings: list[_Directory]
) -> bool:
    """Tell whether a directory named train, which has subdirectories, is a split or a class."""
    if any(is_evaluation_name(sibling.name) for sibling in siblings):
        return True
    min_class_size = _MIN_CLASS_SIZE_FRACTION * len(directory.list_all_images())
    possible_classes = [
        sibling.name
        for sibling in siblings
        if not _has_split_name(sibling.name)
        and not _list_shared_classes(directory, sibling)
        and len(sibling.list_all_images()) >= min_class_size
    ]
    if possible_classes and not directory.images:
        raise InputError(
            f"{context.source}: {format_directory(directory.path)} may be the training split, or a "
            f"class beside {join_names(possible_classes)}. Pass `train_split={directory.name!r}` "
            f"for a split, or `train_split={WHOLE_DATA_NAME!r}` for a class."
        )
    return not possible_classes


def _expand_nested_splits(directory: _Directory) -> list[_Directory]:
    """Replace a training directory that is divided again, as train/{train,val}, with its parts."""
    children = list(_skip_wrappers(directory).children.values())
    is_divided = (
        parse_role(directory.name) == TRAIN_ROLE
        and any(parse_role(child.name) == TRAIN_ROLE and child.children for child in children)
        and any(is_evaluation_name(child.name) and child.children for child in children)
    )
    return children if is_divided else [directory]


def _list_class_first_parts(
    context: ReadContext, class_root: _Directory
) -> list[SplitPart[list[ImageFile]]]:
    """Return the parts of a layout such as cat/train/ and cat/test/, or none for another layout."""
    class_directories = class_root.children.values()
    if not any(
        any(parse_role(name) == TRAIN_ROLE for name in directory.children)
        and any(is_evaluation_name(name) for name in directory.children)
        for directory in class_directories
    ):
        return []
    files_by_split: dict[str, list[ImageFile]] = defaultdict(list)
    for directory in [class_root, *class_directories]:
        context.record_omission("file", "in no split", list(map(format_path, directory.images)))
    for directory in class_directories:
        for name, split_directory in directory.children.items():
            paths = split_directory.list_all_images()
            files_by_split[name] += [ImageFile(path, directory.name) for path in paths]
    return [
        SplitPart(name, format_directory((*class_root.path, "*", name)), files)
        for name, files in files_by_split.items()
    ]


def _check_are_classes(context: ReadContext, class_root: _Directory) -> None:
    names = list(class_root.children)
    has_train_split = any(parse_role(name) == TRAIN_ROLE for name in names)
    if has_train_split and all(map(_has_split_name, names)):
        raise InputError(
            f"{context.source} has the splits {join_names(names)}, but no class directories in "
            "them. Move the images to one directory per class or, if these names are classes, pass "
            f"`train_split={WHOLE_DATA_NAME!r}`."
        )


def _check_are_not_unnamed_splits(context: ReadContext, class_root: _Directory) -> None:
    """Refuse a layout such as learn/{cat,dog} and check/{cat,dog}: either level may be classes."""
    directories = [child for child in class_root.children.values() if not child.images]
    for first, second in pairwise(directories):
        shared_names = _list_shared_classes(first, second)
        if len(shared_names) > 1:
            raise InputError(
                f"{context.source}: {format_directory(first.path)} and "
                f"{format_directory(second.path)} both contain {join_names(shared_names)}, so they "
                "may be splits or classes. Name the splits in `train_split` and `test_split` or, "
                f"for classes, pass `train_split={WHOLE_DATA_NAME!r}`."
            )


def _create_part(name: str, directory: _Directory) -> SplitPart[list[ImageFile]]:
    class_root = _skip_wrappers(directory)
    depth = len(class_root.path)
    files = [
        ImageFile(path, path[depth] if len(path) > depth + 1 else None)
        for path in class_root.list_all_images()
    ]
    return SplitPart(
        name, format_directory(directory.path), files, format_path(directory.path[:-1])
    )


def _skip_wrappers(directory: _Directory) -> _Directory:
    """Descend through directories that only wrap another, as unpacking an archive creates."""
    while len(directory.children) == 1 and not directory.images:
        (child,) = directory.children.values()
        if not child.children:
            break
        directory = child
    return directory


def _list_shared_classes(first: _Directory, second: _Directory) -> list[str]:
    return sorted(_skip_wrappers(first).children.keys() & _skip_wrappers(second).children.keys())


def _has_split_name(name: str) -> bool:
    return bool(parse_role(name) or _AUXILIARY_NAME_PATTERN.search(name))


def _list_other_images(images: Sequence[RelativePath], directories: list[_Directory]) -> list[str]:
    paths_in_splits = {path for directory in directories for path in directory.list_all_images()}
    return [format_path(path) for path in images if path not in paths_in_splits]
