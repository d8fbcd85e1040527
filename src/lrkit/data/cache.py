"""A disk cache for arrays that are slow to compute, keyed by a digest of their source files."""

import hashlib
import os
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from lrkit.atomic_io import write_atomically
from lrkit.data.dataset import Array

#: Increment this when a reader's output changes for the same files.
_CACHE_VERSION = 2
_KEY_LENGTH = 32


def load_or_compute_arrays(
    name: str, source_paths: Iterable[str | Path], compute_arrays: Callable[[], dict[str, Array]]
) -> dict[str, Array]:
    """Return the cached result of `compute_arrays`, or call it and cache the result.

    A corrupt entry fails its checksum and is recomputed. The cache directory is `LRKIT_CACHE`, or
    else the user's cache directory.

    Args:
        name: Identifies the computation.
        source_paths: The files that the result depends on. Their contents are part of the key.
        compute_arrays: Returns the arrays by name.
    """
    path = _get_entry_path(name, source_paths)
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as archive:
        return dict(archive)
    arrays = compute_arrays()
    with suppress(OSError):  # an unwritable cache only slows the next run
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            write_atomically(path, wait=False) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez(file, allow_pickle=False, **arrays)
    return arrays


def _get_entry_path(name: str, source_paths: Iterable[str | Path]) -> Path:
    digest = hashlib.sha256(f"{_CACHE_VERSION} {name}".encode())
    for source_path in source_paths:
        with Path(source_path).open("rb", buffering=0) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    cache_directory = Path(os.environ.get("LRKIT_CACHE") or platformdirs.user_cache_dir("lrkit"))
    return cache_directory / f"{digest.hexdigest()[:_KEY_LENGTH]}.npz"
