"""The Keras adapter, for its JAX, PyTorch and TensorFlow backends."""

from lrkit.errors import require_extra

with require_extra("keras"):
    from lrkit.keras.callback import ScheduleCallback
    from lrkit.keras.rate import LearningRate

__all__ = ["LearningRate", "ScheduleCallback"]
