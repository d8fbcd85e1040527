"""The environment variables through which `torchrun` identifies each process."""

import os


def get_rank() -> int:
    """Return the index of this process among all processes, or 0 without a launcher."""
    return int(os.environ.get("RANK", "0"))


def get_local_rank() -> int:
    """Return the index of this process on its node, or 0 without a launcher."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def get_world_size() -> int:
    """Return the number of processes that the launcher started, or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def is_main_process() -> bool:
    """Return whether this process has rank 0."""
    return get_rank() == 0
