"""The differences between the backends of Keras. Only the active backend is imported."""

from collections.abc import Callable
from typing import Any, cast

import keras


def is_traced(value: Any) -> bool:
    """Return whether `value` is a tensor without data, so that its formula must be compiled."""
    if keras.config.backend() == "jax":
        import jax

        return isinstance(value, jax.core.Tracer)
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        return bool(tf.is_tensor(value)) and not tf.executing_eagerly()
    return False


def disable_source_conversion[F: Callable[..., Any]](function: F) -> F:
    """Keep AutoGraph and TorchDynamo from translating `function` and the Python that it calls."""
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        return cast(F, tf.autograph.experimental.do_not_convert(function))
    if keras.config.backend() == "torch":
        import torch

        return cast(F, torch.compiler.disable(function))
    return function
