import gc

import pytest


@pytest.fixture
def frozen_heap():
    """Hide existing objects from the garbage collector, which the trainers invoke for every run."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def no_tensorflow_import():
    """Keep Keras from importing TensorFlow on the other backends, which takes seconds."""
    from lrkit.keras._compat import prevent_tensorflow_import

    with prevent_tensorflow_import():
        yield
