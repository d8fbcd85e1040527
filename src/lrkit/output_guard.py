"""The check that an output does not overwrite an input. Call it before the work starts."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lrkit.errors import InputError

#: The device and the inode of a file, which all of its paths and links have in common.
type _FileId = tuple[int, int]


def check_output_path(
    output_path: str | Path,
    input_paths: Iterable[str | Path | None],
    *,
    parameter: str,
    is_previous_output: Callable[[Path], bool] | None = None,
) -> None:
    """Check that replacing `output_path` destroys no input.

    Files are compared by inode, so relative paths, symbolic links and hard links are detected. A
    path that does not exist yet is accepted, also inside an input directory.

    Args:
        output_path: The file or directory that the caller creates or replaces.
        input_paths: The files and directories that the caller reads. None and paths that do not
            exist, such as the name of a built-in dataset, are skipped.
        parameter: The name of the output's parameter, for the error message.
        is_previous_output: Returns whether an existing file was written by an earlier call of the
            same kind. Such a file may be replaced inside an input directory.

    Raises:
        InputError: `output_path` is an input, contains one, or is in an input directory.
    """
    # Resolved first, because a writer may create the missing directory of "new/../input".
    output = _resolve_path(output_path)
    output_id = _get_file_id(output)
    if output_id is None:
        return
    is_replaceable = is_previous_output is not None and is_previous_output(output)
    for input_path in filter(None, input_paths):
        resolved_input = _resolve_path(input_path)
        input_id = _get_file_id(resolved_input)
        if input_id is None:
            continue
        if input_id == output_id:
            overwritten = f"the input {input_path}"
        elif output_id in map(_get_file_id, resolved_input.parents):
            overwritten = f"the input {input_path}, which it contains"
        elif not is_replaceable and output_id in _iterate_file_ids(resolved_input):
            overwritten = f"part of the input directory {input_path}"
        else:
            continue
        raise InputError(
            f"`{parameter}={output_path}` would overwrite {overwritten}. Choose another path."
        )


def _resolve_path(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def _get_file_id(path: Path) -> _FileId | None:
    """Return the identity of the file that `path` refers to, or None if there is none."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _iterate_file_ids(directory: Path) -> Iterator[_FileId | None]:
    """Yield the identity of everything below `directory`. Links are followed, each once."""
    visited_ids = set()
    for parent, directory_names, file_names in directory.walk(follow_symlinks=True):
        parent_id = _get_file_id(parent)
        if parent_id in visited_ids:
            directory_names.clear()
            continue
        visited_ids.add(parent_id)
        yield parent_id
        for name in file_names:
            yield _get_file_id(parent / name)
