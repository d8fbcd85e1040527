"""Everything that depends on undocumented behavior of Keras."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.utils.module_utils import tensorflow as lazy_tensorflow


@contextmanager
def prevent_tensorflow_import() -> Iterator[None]:
    """Make Keras treat TensorFlow as unavailable in the block, unless it is already imported.

    On every backend, `get_config` imports an installed TensorFlow only to test whether a value has
    a TensorFlow type. That takes seconds, and fails if the installation is broken. No value can
    have such a type before the import, so skipping the test does not change the result.
    """
    if "tensorflow" in sys.modules:
        yield
        return
    previous_availability = lazy_tensorflow._available
    lazy_tensorflow._available = False
    try:
        yield
    finally:
        lazy_tensorflow._available = previous_availability


def register_fit_hook(hook: Callable[[Any], None]) -> None:
    """Call `hook` with the `CallbackList` of every `fit`, before its callbacks begin.

    Keras has no public equivalent. It shows a callback none of the others, and runs no code of a
    schedule once the training step is traced. An error from within that step is no substitute,
    because on JAX it destroys the model's variables.
    """
    begin_training = keras.callbacks.CallbackList.on_train_begin

    @functools.wraps(begin_training)
    def begin_training_with_hook(callback_list: Any, logs: object = None) -> None:
        hook(callback_list)
        begin_training(callback_list, logs)

    keras.callbacks.CallbackList.on_train_begin = begin_training_with_hook


def get_lr_object(optimizer: Any) -> Any:
    """Return the schedule, callable or variable that `optimizer.learning_rate` evaluates."""
    return getattr(optimizer, "_learning_rate", None)


def get_batch_count(optimizer: Any) -> int:
    """Return the number of batches that an optimizer has applied or accumulated."""
    return int(keras.ops.convert_to_numpy(optimizer._iterations))


def get_moving_averages(optimizer: Any) -> dict[int, Any]:
    """Return the moving average of each weight, by the weight's `id`, if `use_ema` is set."""
    if not optimizer.use_ema or get_batch_count(optimizer) == 0:  # the averages start as zeros
        return {}
    pairs = zip(
        optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True
    )
    return {id(weight): average for weight, average in pairs if average is not None}


def clone_architecture(model: Any) -> Any:
    """Return a built copy of `model` with new weights, which is not compiled.

    `clone_model` would compile it, which allocates an optimizer's variables, and fails for a loss
    or a metric that is not registered.
    """
    has_layer_graph = isinstance(model, keras.Function | keras.Sequential)
    is_compiled = model.compiled
    model.compiled = False
    try:
        with prevent_tensorflow_import():
            model_copy = keras.models.clone_model(
                model, clone_function=_clone_layer if has_layer_graph else None, recursive=True
            )
    finally:
        model.compiled = is_compiled
    if not model_copy.built:
        model_copy.build_from_config(model.get_build_config())
    return model_copy


def _clone_layer(layer: Any) -> Any:
    """Return a new layer with the configuration of `layer`, which may be a `Lambda`.

    Keras refuses to deserialize a Python lambda, and would lose its global variables.
    """
    if type(layer) is not keras.layers.Lambda:
        return type(layer).from_config(layer.get_config())
    return keras.layers.Lambda(
        layer.function,
        layer._output_shape,
        layer.mask,
        layer.arguments,
        name=layer.name,
        dtype=layer.dtype_policy,
    )


def has_graph(model: Any) -> bool:
    """Return whether `model` is a functional or built sequential model, with symbolic outputs."""
    return isinstance(model, keras.Function | keras.Sequential) and hasattr(model, "outputs")


def get_producer(tensor: Any) -> tuple[Any, list[Any], int]:
    """Return the operation that computes a symbolic tensor, its inputs, and the output's index."""
    operation, node_index, output_index = tensor._keras_history
    return operation, operation._inbound_nodes[node_index].input_tensors, output_index


class CounterOwnerFinder:
    """Finds the optimizer that passed its batch counter to the caller, and caches the result.

    Under gradient accumulation, an optimizer calls its `LearningRateSchedule` with the number of
    batches, although `optimizer.iterations` is the number of steps. It passes neither itself nor
    `gradient_accumulation_steps`, and the counter has no reference to its owner. No hook runs when
    a schedule is passed to an optimizer or is deserialized. The call stack is the only way to find
    it.
    """

    def __init__(self) -> None:
        self._owner_reference: weakref.ref[Any] | None = None

    def find_optimizer(self, counter: Any) -> Any | None:
        """Return the optimizer whose batch counter is `counter`, or None for any other value."""
        if not isinstance(counter, keras.Variable):
            return None
        cached_owner = self._owner_reference() if self._owner_reference else None
        if _owns_counter(cached_owner, counter):
            return cached_owner
        frame = inspect.currentframe()
        while frame is not None:
            caller = frame.f_locals.get("self")
            if _owns_counter(caller, counter):
                self._owner_reference = weakref.ref(caller)
                return caller
            frame = frame.f_back
        return None


def _owns_counter(candidate_owner: object, counter: Any) -> bool:
    return (
        isinstance(candidate_owner, keras.optimizers.Optimizer)
        and candidate_owner.variables[0] is counter
    )
