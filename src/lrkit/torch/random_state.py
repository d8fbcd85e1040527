"""Isolation of the global random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    """Restore the random state of Python, NumPy, and PyTorch on the CPU and on `device`."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
