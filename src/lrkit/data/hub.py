"""Datasets that are downloaded from the Hugging Face Hub."""

from pathlib import Path

from lrkit.errors import InputError

#: The repository of each dataset that can be loaded by name.
HUB_DATASETS = {"cifar10": "uoft-cs/cifar10", "cifar100": "uoft-cs/cifar100"}


def download_dataset(repository: str) -> Path:
    """Download the Parquet files of a dataset into the Hub client's cache, if they are not cached.

    Args:
        repository: The dataset's identifier, as `owner/name`.

    Returns:
        The directory of the files.

    Raises:
        InputError: The download failed, or lacks the training or the test split.
    """
    from huggingface_hub import snapshot_download

    try:
        directory = Path(
            snapshot_download(repository, repo_type="dataset", allow_patterns="*.parquet")
        )
        if not all(any(directory.rglob(f"{split}*.parquet")) for split in ("train", "test")):
            raise FileNotFoundError("The download is incomplete.")
    except Exception as error:  # the client's errors have no common base class
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot download {repository} from the Hugging Face Hub: {reason} Retry, or download "
            "its Parquet files manually and pass their directory as `data`."
        ) from error
    return directory
