"""MNIST-1D (Greydanus and Kobak), which is generated locally."""

import random
from importlib.metadata import version

import numpy as np

from lrkit.data.arrays import build_array_dataset
from lrkit.data.cache import load_or_compute_arrays
from lrkit.data.context import ReadContext
from lrkit.data.dataset import Array, Dataset


def load_mnist1d(context: ReadContext) -> Dataset:
    """Return the 4,000 training and 1,000 test signals, from the cache if possible."""
    arrays = load_or_compute_arrays(f"mnist1d {version('mnist1d')}", [], _generate_arrays)
    return build_array_dataset(context, arrays)


def _generate_arrays() -> dict[str, Array]:
    from mnist1d.data import make_dataset

    # `make_dataset` seeds both global generators.
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    arrays = make_dataset()
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    signals = {name: arrays[name][:, np.newaxis].astype(np.float32) for name in ("x", "x_test")}
    return {**signals, "y": arrays["y"], "y_test": arrays["y_test"]}
