"""Selection of the reader for a dataset's name or path.

Each reader is imported on demand, so that a run loads only the libraries of its data format.
"""

from collections.abc import Sequence
from pathlib import Path

from lrkit.data.context import ReadContext, ReaderOptions, join_names
from lrkit.data.dataset import Dataset
from lrkit.data.file_splits import list_file_parts
from lrkit.data.files import (
    ARRAY_SUFFIXES,
    DELIMITED_SUFFIXES,
    PARQUET_SUFFIXES,
    TEXT_SUFFIXES,
    RelativePath,
    format_path,
    get_suffix,
    list_files,
)
from lrkit.data.hub import HUB_DATASETS, download_dataset
from lrkit.data.splits import TRAIN_ROLE, SplitPart, parse_role
from lrkit.errors import InputError, suggest_choice

_MNIST1D_NAME = "mnist1d"
#: If a directory has several formats, the first with a training split is read.
_FORMAT_SUFFIXES = (PARQUET_SUFFIXES, DELIMITED_SUFFIXES, ARRAY_SUFFIXES, TEXT_SUFFIXES)
_DOCUMENTATION_PREFIXES = ("readme", "license", "licence")
_IMAGENET_BATCH_PREFIX = "train_data_batch_"


def load_dataset(
    data: str,
    label: str | None = None,
    split: str | None = None,
    *,
    train_split: str | None = None,
    test_split: str | None = None,
    subset: str | None = None,
    keep_columns: Sequence[str] = (),
    drop_columns: Sequence[str] = (),
) -> Dataset:
    """Read a dataset into memory.

    Args:
        data: The path of a file or directory, or `"mnist1d"`, `"cifar10"` or `"cifar100"`. An
            existing path takes precedence over a name.
        label: The label column of a table, or the label array of an .npz file. By default, the one
            with a conventional name.
        split: A comparison that selects the test examples of a table or an .npz file, such as
            `"run>=11"`.
        train_split: The name of the split to train on, or `"."` for all of the data. By default,
            the split named train.
        test_split: The name of the split to evaluate on. By default, the first of test and
            validation that has labels.
        subset: The configuration to read from a directory that has several.
        keep_columns: The columns of a table to use as features although they would be left out.
        drop_columns: The columns of a table to leave out.

    Returns:
        The dataset, whose `summary` lists what was read and left out. If the source has no test
        split, part of it is held out.

    Raises:
        InputError: `data` does not exist, is invalid or ambiguous, or does not fit in memory.
    """
    options = ReaderOptions(
        label,
        split,
        train_split,
        test_split,
        subset,
        _to_tuple(keep_columns),
        _to_tuple(drop_columns),
    )
    path = Path(data).expanduser()
    context = ReadContext(str(path), options)
    if path.is_dir():
        dataset = _read_directory(context, path)
    elif path.exists():
        dataset = _read_file(context, path)
    else:
        dataset = _load_named_dataset(context, data)
    return context.annotate_dataset(dataset)


def _to_tuple(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _load_named_dataset(context: ReadContext, data: str) -> Dataset:
    name = data.lower().replace("-", "")
    if name == _MNIST1D_NAME:
        from lrkit.data.mnist1d import load_mnist1d

        return load_mnist1d(context)
    if name in HUB_DATASETS:
        return _read_directory(context, download_dataset(HUB_DATASETS[name]))
    message = f"`data={data!r}` does not exist."
    path = Path(data)
    if len(path.parts) <= 1 and not path.suffix:
        message += f" {suggest_choice(data, [_MNIST1D_NAME, *HUB_DATASETS])}"
    raise InputError(message)


def _read_file(context: ReadContext, path: Path) -> Dataset:
    context.reject_options("a single file", "subset")
    suffix = path.suffix.lower()
    parts = [SplitPart("", path.name, path)]
    if suffix in ARRAY_SUFFIXES:
        from lrkit.data.arrays import read_npz

        return read_npz(context, path)
    if suffix in PARQUET_SUFFIXES + DELIMITED_SUFFIXES or context.options.label:
        return _read_tables(context, parts)
    from lrkit.data.text import read_text

    return read_text(context, parts)


def _read_directory(context: ReadContext, root: Path) -> Dataset:
    files = list_files(context, root)
    if any(file[-1].startswith(_IMAGENET_BATCH_PREFIX) for file in files):
        from lrkit.data.downsampled_imagenet import read_downsampled_imagenet

        return read_downsampled_imagenet(context, root, files)
    data_files = _select_data_files(context, root, files)
    suffix = get_suffix(data_files[0]) if data_files else None
    has_parquet_splits = suffix in PARQUET_SUFFIXES and _has_train_split(context, root, data_files)
    if not has_parquet_splits:
        from lrkit.data.image_directory import read_image_directory, select_image_files

        images = select_image_files(root, files)
        # A few images in one directory beside other data are its illustrations.
        if images and (not data_files or len({image[:-1] for image in images}) > 1):
            other_files = _record_other_files(context, files, images, "not an image")
            return read_image_directory(context, root, images, other_files)
    if suffix is None:
        raise InputError(
            f"{root} contains no data. Expected one directory of images per class, or Parquet, "
            "CSV, .npz or text files. It has: "
            f"{join_names(list(map(format_path, files))) or 'no files'}."
        )
    _record_other_files(context, files, data_files, f"not a {suffix} data file")
    parts = list_file_parts(context, root, data_files)
    if suffix in ARRAY_SUFFIXES:
        from lrkit.data.arrays import read_npz_files

        return read_npz_files(context, parts)
    if suffix in TEXT_SUFFIXES and not context.options.label:
        from lrkit.data.text import read_text

        return read_text(context, parts)
    return _read_tables(context, parts)


def _select_data_files(
    context: ReadContext, root: Path, files: list[RelativePath]
) -> list[RelativePath]:
    """Return the files of the first format that has a training split, or else that has any."""
    files_by_format = [
        [
            file
            for file in files
            if file[-1].lower().endswith(suffixes)
            and not file[-1].lower().startswith(_DOCUMENTATION_PREFIXES)
        ]
        for suffixes in _FORMAT_SUFFIXES
    ]
    candidates = list(filter(None, files_by_format))
    split_candidates = (files for files in candidates if _has_train_split(context, root, files))
    return next(split_candidates, candidates[0] if candidates else [])


def _has_train_split(context: ReadContext, root: Path, files: list[RelativePath]) -> bool:
    return any(
        parse_role(part.name) == TRAIN_ROLE for part in list_file_parts(context, root, files)
    )


def _record_other_files(
    context: ReadContext, files: list[RelativePath], used_files: list[RelativePath], reason: str
) -> list[RelativePath]:
    other_files = sorted(set(files).difference(used_files))
    context.record_omission("file", reason, list(map(format_path, other_files)))
    return other_files


def _read_tables(context: ReadContext, parts: Sequence[SplitPart[Path]]) -> Dataset:
    from lrkit.data.rows import has_text_form
    from lrkit.data.table_splits import read_labeled_rows

    labeled_rows = read_labeled_rows(context, parts)
    if not all(map(has_text_form, labeled_rows.rows.table.schema.types)):
        from lrkit.data.image_columns import build_image_dataset, find_image_column

        image_column = find_image_column(labeled_rows.rows)
        if image_column is not None:
            return build_image_dataset(context, labeled_rows, image_column)
    from lrkit.data.tables import build_table_dataset

    return build_table_dataset(context, labeled_rows)
