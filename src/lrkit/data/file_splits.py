"""Assignment of the data files in a directory to splits, by their paths."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from lrkit.data.context import ReadContext
from lrkit.data.files import RelativePath, format_path
from lrkit.data.splits import (
    TRAIN_ROLE,
    SplitPart,
    is_requested_name,
    parse_role,
    read_splits,
)

#: As the Hugging Face Hub numbers shards: train-00001-of-00003, perhaps followed by a hash.
_SHARD_NUMBER_PATTERN = re.compile(r"[-_]?\d+-of-(?P<shard_count>\d+).*")
#: As Spark, Dask, Arrow and the Hub's converter name the files of one table.
_ANONYMOUS_SHARD_PATTERN = re.compile(r"(?:part|shard|chunk)[-_.]?\d.*|\d+", re.IGNORECASE)


def list_file_parts(
    context: ReadContext, root: Path, files: Sequence[RelativePath]
) -> list[SplitPart[Path]]:
    """Assign each file to the split that its nearest directory names, or else its own name.

    A directory with the files of several splits, such as `training_data/{train,test}.csv`, is not a
    split. An evaluation directory beside a training split remains one, whatever it contains.

    Args:
        context: Provides the names that the user requested.
        root: The data directory.
        files: The data files below it, all of one format.
    """
    file_roles = defaultdict(set)
    for file in files:
        file_roles[file[:-1]].add(parse_role(_get_file_split_name(file)))
    mixed_directories = {key for key, roles in file_roles.items() if len(roles - {None}) > 1}
    indices = {file: _find_split_directory(context, file) for file in files}
    has_train_split = any(_get_role(file, index) == TRAIN_ROLE for file, index in indices.items())
    parts = []
    for file, index in indices.items():
        file_name = _get_file_split_name(file)
        may_be_container = _get_role(file, index) == TRAIN_ROLE or not has_train_split
        is_in_container = file[:-1] in mixed_directories and may_be_container
        if index is None or is_in_container:
            name = file_name
            subset = file[:-1]
        else:
            name = file[index]
            subset = file[:index]
        parts.append(SplitPart(name, format_path(file), root.joinpath(*file), format_path(subset)))
    return parts


def read_file_splits[Split](
    context: ReadContext,
    parts: Sequence[SplitPart[Path]],
    read_files: Callable[[list[Path]], Split],
    has_labels: Callable[[Split, Split], bool],
) -> tuple[Split, Split | None]:
    """Call `read_splits`, which describes the arguments, and note any shards that are missing."""

    def read_split(paths: list[Path]) -> Split:
        match = _SHARD_NUMBER_PATTERN.search(paths[0].name)
        if match and int(match["shard_count"]) > len(paths):
            context.notes.append(
                f"Only {len(paths)} of the {int(match['shard_count'])} shards in the split of "
                f"{paths[0].name} are present."
            )
        return read_files(paths)

    return read_splits(context, "file", parts, read_split, has_labels)


def _find_split_directory(context: ReadContext, file: RelativePath) -> int | None:
    """Return the index of the nearest directory that names a split, or None.

    A directory that repeats the role of its parent, as in seg_train/seg_train, belongs to it.
    """
    for index in reversed(range(len(file) - 1)):
        role = parse_role(file[index])
        repeats_parent = index > 0 and role is not None and role == parse_role(file[index - 1])
        if (role and not repeats_parent) or is_requested_name(context, file[index]):
            return index
    return None


def _get_role(file: RelativePath, directory_index: int | None) -> str | None:
    name = _get_file_split_name(file) if directory_index is None else file[directory_index]
    return parse_role(name)


def _get_file_split_name(file: RelativePath) -> str:
    """Return the file's name without its extension and shard number, or that of its directory."""
    name = _SHARD_NUMBER_PATTERN.sub("", Path(file[-1]).stem).removesuffix(".snappy")
    if name and not _ANONYMOUS_SHARD_PATTERN.fullmatch(name):
        return name
    return file[-2] if len(file) > 1 else ""
