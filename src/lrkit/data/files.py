"""Listing of the files below a data directory."""

import os
from pathlib import Path

from lrkit.data.context import ReadContext

#: The components of a path below the data directory. Nothing above that directory has a meaning.
type RelativePath = tuple[str, ...]

PARQUET_SUFFIXES = (".parquet", ".pq")
DELIMITED_SUFFIXES = (".csv", ".tsv")
ARRAY_SUFFIXES = (".npz",)
TEXT_SUFFIXES = (".txt", ".text", ".tokens")

#: Hidden files, and the lock files of Microsoft Office.
_HIDDEN_PREFIXES = (".", "~$")
#: In lowercase. Operating systems, archivers, Python and Spark create these beside the data.
_SYSTEM_NAMES = frozenset(
    {
        "$recycle.bin",
        "@eadir",
        "__macosx",
        "__pycache__",
        "_delta_log",
        "_temporary",
        "desktop.ini",
        "lost+found",
        "system volume information",
        "thumbs.db",
    }
)


def list_files(context: ReadContext, root: Path) -> list[RelativePath]:
    """Return the files below `root` in sorted order, except hidden and system files.

    Links are followed. Empty directories, and links that form a cycle, are recorded as left out.
    """
    files: list[RelativePath] = []

    def visit_directory(directory: RelativePath, real_ancestors: tuple[Path, ...]) -> None:
        real_path = root.joinpath(*directory).resolve()
        if any(ancestor.is_relative_to(real_path) for ancestor in real_ancestors):
            reason = "a link to a directory that contains it"
            context.record_omission("directory", reason, [format_directory(directory)])
            return
        with os.scandir(real_path) as all_entries:
            entries = [entry for entry in all_entries if not _is_ignored(entry.name)]
        if directory and not entries:
            context.record_omission("directory", "empty", [format_directory(directory)])
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_dir():
                visit_directory((*directory, entry.name), (*real_ancestors, real_path))
            elif entry.is_file():
                files.append((*directory, entry.name))
            else:
                reason = "a broken link or a special file"
                context.record_omission("file", reason, [format_path((*directory, entry.name))])

    visit_directory((), ())
    return files


def format_path(path: RelativePath) -> str:
    """Return `path` with a slash between its components."""
    return "/".join(path)


def format_directory(directory: RelativePath) -> str:
    """Return `directory` with a slash after each component."""
    return f"{format_path(directory) or '.'}/"


def get_suffix(path: RelativePath) -> str:
    """Return the file name extension of `path` in lowercase, with its dot."""
    _, dot, extension = path[-1].rpartition(".")
    return f".{extension.lower()}" if dot else ""


def _is_ignored(name: str) -> bool:
    return name.startswith(_HIDDEN_PREFIXES) or name.lower() in _SYSTEM_NAMES
