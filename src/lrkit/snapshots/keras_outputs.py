"""What a Keras model states about its outputs, through its final layers and its compiled loss."""

from typing import Any, NamedTuple

import keras

from lrkit.keras._compat import get_producer, has_graph
from lrkit.snapshots.outputs import Output, resolve_output
from lrkit.snapshots.structures import LeafPath, select_entry

#: By the name of an activation or of an operation's class, in lower case and without underscores.
_ACTIVATION_OUTPUTS: dict[str, Output] = {
    "softmax": "probabilities",
    "sparsemax": "probabilities",
    "sigmoid": "probabilities",
    "hardsigmoid": "probabilities",
    "logsoftmax": "logits",
}
#: The logits that each loss takes with `from_logits=True`. Without it, it takes probabilities.
_CROSS_ENTROPY_LOGITS: dict[str, Output] = {
    "categoricalcrossentropy": "logits",
    "categoricalfocalcrossentropy": "logits",
    "sparsecategoricalcrossentropy": "logits",
    "binarycrossentropy": "binary_logits",
    "binaryfocalcrossentropy": "binary_logits",
}
_REGRESSION_LOSSES = frozenset(
    {
        "huber",
        "logcosh",
        "meanabsoluteerror",
        "meanabsolutepercentageerror",
        "meansquarederror",
        "meansquaredlogarithmicerror",
        "poisson",
    }
)


class OutputRule(NamedTuple):
    """How an ensemble combines one output: the arguments `output` and `dim`."""

    output: Output
    dim: int | None


def resolve_output_rules(model: Any, output: Any, dim: Any) -> tuple[Any, Any]:
    """Complete the arguments `output` and `dim` of an ensemble with what `model` states.

    Returns:
        `output` and `dim`. Each is one value, or has the structure of the model's outputs.

    Raises:
        InputError: `output` is required, is invalid or contradicts the model.
    """
    loss = getattr(model, "loss", None)
    if has_graph(model):
        structure = model.outputs[0] if isinstance(model, keras.Sequential) else model.output
    else:  # the outputs of a subclassed model are unknown until it is called
        structure = next((value for value in (output, loss) if keras.tree.is_nested(value)), None)

    rules = []
    for index, (path, leaf) in enumerate(keras.tree.flatten_with_path(structure)):
        operation = _find_final_operation(leaf) if has_graph(model) else None
        # Keras also matches a flat dictionary to the outputs by the names of their layers.
        aliases = [(index,), (model.output_names[index],)] if _has_output_names(model) else []
        rules.append(
            _resolve_rule(
                select_entry("output", output, _choose_path(output, path, aliases)),
                select_entry("dim", dim, _choose_path(dim, path, aliases), is_required=False),
                operation,
                select_entry("loss", loss, _choose_path(loss, path, aliases), is_required=False),
            )
        )
    return (
        keras.tree.pack_sequence_as(structure, [rule.output for rule in rules]),
        keras.tree.pack_sequence_as(structure, [rule.dim for rule in rules]),
    )


def _has_output_names(model: Any) -> bool:
    return bool(getattr(model, "output_names", None))


def _choose_path(argument: Any, path: LeafPath, aliases: list[LeafPath]) -> LeafPath:
    """Return the first of `path` and its `aliases` that `argument` has, or else `path`."""
    argument_paths = [entry_path for entry_path, _ in keras.tree.flatten_with_path(argument)]
    return next((alias for alias in [path, *aliases] if alias in argument_paths), path)


def _resolve_rule(output: Any, dim: int | None, operation: Any, loss: Any) -> OutputRule:
    """Return the rule of the output that `operation` computes and `loss` takes."""
    loss_function = keras.losses.get(loss)
    loss_name = _get_builtin_name(loss_function)
    loss_config = loss_function.get_config() if hasattr(loss_function, "get_config") else {}
    activation = getattr(operation, "activation", operation)
    stated_output = None
    if _get_builtin_name(operation):
        stated_output = _ACTIVATION_OUTPUTS.get(_get_builtin_name(activation))

    if stated_output == "logits":
        stated_dim = getattr(operation, "axis", -1)
    elif loss_name in _CROSS_ENTROPY_LOGITS:
        stated_dim = loss_config.get("axis", -1)
    else:
        stated_dim = _get_channel_axis(operation)

    if stated_output is None and loss_config.get("from_logits"):
        stated_output = _CROSS_ENTROPY_LOGITS.get(loss_name)
    # These losses also train other outputs, as in distillation, so `output` overrides them.
    if stated_output is None and output is None:
        if loss_name in _CROSS_ENTROPY_LOGITS:
            stated_output = "probabilities"
        elif loss_name in _REGRESSION_LOSSES:
            stated_output = "values"
    return OutputRule(resolve_output(output, stated_output), stated_dim if dim is None else dim)


def _find_final_operation(tensor: Any) -> Any:
    """Return the last operation that changes the values of the symbolic `tensor` in inference."""
    operation, inputs, output_index = get_producer(tensor)
    if has_graph(operation):
        return _find_final_operation(operation.outputs[output_index])
    if isinstance(operation, keras.layers.TimeDistributed):
        return operation.layer
    is_linear_activation = (
        isinstance(operation, keras.layers.Activation)
        and operation.activation is keras.activations.linear
    )
    if is_linear_activation or isinstance(operation, keras.layers.Dropout | keras.layers.Identity):
        return _find_final_operation(inputs[output_index])
    return operation


def _get_channel_axis(operation: Any) -> int | None:
    """Return the axis of the units of a dense layer, or of the filters of a convolution."""
    if isinstance(operation, keras.layers.Dense):
        return -1
    if _get_builtin_name(operation) and hasattr(operation, "filters"):
        return 1 if operation.data_format == "channels_first" else -1
    return None


def _get_builtin_name(value: Any) -> str:
    """Return the normalized name of a function or object that Keras defines, and otherwise ""."""
    definition = value if hasattr(value, "__name__") else type(value)
    if not definition.__module__.startswith("keras."):
        return ""
    return str(definition.__name__).replace("_", "").lower()
