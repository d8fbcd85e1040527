"""Keras models whose weights decrease by exactly the applied learning rate."""

import keras
import numpy as np
import pytest

BACKEND = keras.config.backend()

torch_only = pytest.mark.skipif(
    BACKEND != "torch", reason="independent of the backend, and PyTorch is the fastest"
)


@keras.saving.register_keras_serializable()
class WeightSum(keras.layers.Layer):
    """Multiplies its input by the sum of its weights, so that the input is each one's gradient."""

    def __init__(self, group_count=1, **kwargs):
        super().__init__(**kwargs)
        self.group_weights = [
            self.add_weight((), "zeros", name=f"group{index}") for index in range(group_count)
        ]

    def call(self, inputs):
        return inputs * sum(weight * 1 for weight in self.group_weights)


@keras.saving.register_keras_serializable()
def compute_identity_loss(targets, outputs):
    return outputs


class WeightDecreaseRecorder(keras.callbacks.Callback):
    """Records how much each weight decreases in each batch, and resets the weights to 0."""

    def __init__(self):
        super().__init__()
        self.decreases = []

    def on_train_batch_end(self, batch, logs=None):
        weights = self.model.get_weights()
        self.decreases.append([-float(weight) for weight in weights])
        self.model.set_weights([np.zeros(())] * len(weights))


def compile_model(optimizer, group_count=1):
    model = keras.Sequential([keras.Input((1,)), WeightSum(group_count)])
    model.compile(optimizer, compute_identity_loss)
    return model


def fit_gradients(model, gradients, callbacks=(), has_length=True, **fit_arguments):
    """Train on one batch for each of `gradients`, and return the decreases of the weights."""
    recorder = WeightDecreaseRecorder()
    inputs = np.array(gradients, "float32")[:, None]
    if has_length:
        dataset = {"x": inputs, "y": inputs, "batch_size": 1}
    else:
        dataset = {"x": ((row[None], row[None]) for row in inputs)}
    callbacks = [*callbacks, recorder]
    model.fit(**dataset, shuffle=False, verbose=0, callbacks=callbacks, **fit_arguments)
    return recorder.decreases


def measure_lrs(model, batch_count, *callbacks, **fit_arguments):
    """Train with `batch_count` batches per epoch, and return each batch's learning rate."""
    return np.ravel(fit_gradients(model, [1] * batch_count, callbacks, **fit_arguments))


def interrupt_at_batch(batch_count):
    """Return a callback that raises `InterruptedError` before the batch after `batch_count`."""
    remaining_batches = iter(range(batch_count))

    def count_batch(batch, logs):
        if next(remaining_batches, None) is None:
            raise InterruptedError

    return keras.callbacks.LambdaCallback(on_train_batch_begin=count_batch)
