"""A Keras model that combines the outputs of its members."""

from typing import Any, Self

import keras
from keras import ops

from lrkit.keras._compat import has_graph
from lrkit.snapshots.outputs import ArrayFunctions, combine_arrays
from lrkit.snapshots.structures import select_entry

_ARRAY_FUNCTIONS = ArrayFunctions(ops.log_softmax, ops.log_sigmoid, ops.logaddexp)


def build_ensemble(members: list[Any], output: Any, dim: Any) -> Any:
    """Return a model that owns `members`, with the inputs and the output structure of each.

    Args:
        members: Models with the same architecture. They are renamed.
        output: What they return, as `resolve_output_rules` gives it.
        dim: The class axis of their logits, as `resolve_output_rules` gives it.

    Returns:
        If the members declare their inputs, a functional model of built-in operations, which loads
        without lrkit. Otherwise a `KerasEnsemble`.
    """
    for index, member in enumerate(members):
        member.name = f"member_{index}"
    model = members[0]
    # A `Sequential` without an `Input` records the shape of its first batch, but accepts others.
    if not has_graph(model) or any(tensor.shape[0] is not None for tensor in model.inputs):
        return KerasEnsemble(members, output, dim)
    is_sequential = isinstance(model, keras.Sequential)
    inputs = model.inputs[0] if is_sequential else model.input
    outputs = _compute_outputs(members, output, dim, inputs)
    if not is_sequential:  # `compile` and `fit` address the outputs by their names
        named_outputs = [
            keras.layers.Identity(name=name, dtype=tensor.dtype)(tensor)
            for name, tensor in zip(
                _get_unique_output_names(model), keras.tree.flatten(outputs), strict=True
            )
        ]
        outputs = keras.tree.pack_sequence_as(outputs, named_outputs)
    return keras.Model(inputs, outputs, name="ensemble")


@keras.saving.register_keras_serializable(package="lrkit")
class KerasEnsemble(keras.Model):  # type: ignore[misc]
    """An ensemble of models without declared inputs. The arguments are those of `build_ensemble`.

    Saved Keras models refer to this class by its registered name.
    """

    def __init__(self, members: list[Any], output: Any, dim: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.autocast = False  # each member casts the inputs to its own dtype
        self.members = members
        self._rules = {"output": output, "dim": dim}
        self.built = True

    def call(self, inputs: Any) -> Any:
        return _compute_outputs(self.members, self._rules["output"], self._rules["dim"], inputs)

    def get_config(self) -> dict[str, Any]:
        arguments = {"members": self.members, **self._rules}
        return {"name": self.name, **keras.saving.serialize_keras_object(arguments)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


def _compute_outputs(members: list[Any], output: Any, dim: Any, inputs: Any) -> Any:
    def combine_tensors(path: tuple[Any, ...], *tensors: Any) -> Any:
        is_float64 = keras.backend.standardize_dtype(tensors[0].dtype) == "float64"
        return combine_arrays(
            (ops.cast(tensor, "float64" if is_float64 else "float32") for tensor in tensors),
            select_entry("output", output, path),
            select_entry("dim", dim, path, is_required=False),
            _ARRAY_FUNCTIONS,
        )

    member_outputs = [member(inputs, training=False) for member in members]
    paths = [path for path, _ in keras.tree.flatten_with_path(member_outputs[0])]
    tensors = list(map(combine_tensors, paths, *map(keras.tree.flatten, member_outputs)))
    return keras.tree.pack_sequence_as(member_outputs[0], tensors)


def _get_unique_output_names(model: Any) -> list[str | None]:
    """Return the name of each output, or None if another output or an input has that name."""
    names = [*model.output_names, *(tensor.name for tensor in model.inputs)]
    return [name if names.count(name) == 1 else None for name in model.output_names]
