"""What a model returns (`output`), and how an ensemble combines it, in any framework."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

from lrkit.errors import InputError, suggest_choice

type Output = Literal["logits", "binary_logits", "probabilities", "values"]

OUTPUTS: tuple[Output, ...] = get_args(Output.__value__)

_MATRIX_NDIM = 2  # (batch, classes)


class ArrayFunctions(NamedTuple):
    """The functions of a framework with which `OutputAccumulator` combines logits."""

    log_softmax: Callable[[Any, int], Any]
    log_sigmoid: Callable[[Any], Any]
    logaddexp: Callable[[Any, Any], Any]


def validate_output(output: object) -> Output:
    """Return `output`, or raise an `InputError` if it is not one of `OUTPUTS`."""
    if not isinstance(output, str) or output not in OUTPUTS:
        raise InputError(f"`output={output!r}` is invalid. {suggest_choice(str(output), OUTPUTS)}")
    return output


def resolve_output(output: object, stated_output: Output | None) -> Output:
    """Reconcile the caller's `output` with what the model or the run states.

    Args:
        output: The caller's argument, or None.
        stated_output: What the model's final activation, its configuration or the run's record
            says that the model returns. None if nothing does.

    Raises:
        InputError: Both are None, `output` is invalid, or it contradicts `stated_output`.
    """
    if output is None:
        if stated_output is None:
            raise InputError(
                "The model does not state what it returns, so an ensemble requires `output`: "
                '"logits" for class logits, "binary_logits" for multi-label logits, '
                '"probabilities" after a softmax or a sigmoid, or "values" for regression.'
            )
        return stated_output
    requested_output = validate_output(output)
    if stated_output is None or requested_output == "values":  # any output has a mean
        return requested_output
    if {requested_output, stated_output} == {"logits", "binary_logits"}:
        return "binary_logits"  # the more specific of the two
    if requested_output != stated_output:
        raise InputError(
            f"`output={requested_output!r}` contradicts the model, which returns "
            f"{stated_output!r}. Omit `output`."
        )
    return requested_output


def select_class_axis(shape: Sequence[Any], dim: int | None) -> int:
    """Return `dim` or, if it is None, the only axis of logits that can hold the classes.

    Args:
        shape: The shape of one member's logits.
        dim: The class axis that the caller or the model states, or None.

    Raises:
        InputError: `dim` is out of range, or is None although the logits are not a matrix.
    """
    ndim = len(shape)
    if dim is None and ndim == _MATRIX_NDIM:
        return -1
    if dim is None and ndim < _MATRIX_NDIM:
        raise InputError(
            f"Logits of shape {tuple(shape)} may be one example's classes or one logit per "
            'example. Pass `dim=-1` for the first, or `output="binary_logits"` for the second.'
        )
    if dim is None:
        raise InputError(
            f"Logits of shape {tuple(shape)} do not determine the class axis. Pass `dim`: 1 for "
            "(batch, classes, ...), or -1 for (batch, ..., classes)."
        )
    if isinstance(dim, bool) or not isinstance(dim, int) or not -ndim <= dim < ndim:
        raise InputError(f"`dim={dim!r}` is not an axis of logits of shape {tuple(shape)}.")
    return dim


class OutputAccumulator:
    """Combines one array of each member. Its memory does not grow with the number of members.

    The result of "logits" is the log of the mean softmax, that of "binary_logits" is the logit of
    the mean sigmoid, and that of "probabilities" and "values" is the mean. Logits with a class
    axis of size 1 are binary, as their softmax is constant.

    Args:
        output: What the members return.
        dim: For "logits", the class axis. A matrix does not require it.
        functions: The framework's array functions.
    """

    def __init__(self, output: Output, dim: int | None, functions: ArrayFunctions) -> None:
        self._output = output
        self._dim = dim
        self._functions = functions
        self._sums: list[Any] = []
        self._member_count = 0

    def add_member(self, array: Any) -> None:
        """Add one member's output, which is in float32 or wider.

        Raises:
            InputError: `dim` is required or invalid.
        """
        terms = self._compute_terms(array)
        if self._member_count == 0:
            self._sums = terms
        elif self._output in ("logits", "binary_logits"):
            self._sums = list(map(self._functions.logaddexp, self._sums, terms))
        else:
            self._sums = [self._sums[0] + terms[0]]
        self._member_count += 1

    def compute_result(self) -> Any:
        """Return the output of the ensemble, which has at least one member."""
        if self._output == "logits":
            return self._sums[0] - math.log(self._member_count)
        if self._output == "binary_logits":
            log_positive_sum, log_negative_sum = self._sums
            return log_positive_sum - log_negative_sum
        return self._sums[0] / self._member_count

    def _compute_terms(self, array: Any) -> list[Any]:
        """Return the arrays that are summed over the members, for logits in log space."""
        if self._output == "logits":
            class_axis = select_class_axis(array.shape, self._dim)
            if array.shape[class_axis] != 1:
                return [self._functions.log_softmax(array, class_axis)]
            self._output = "binary_logits"
        if self._output == "binary_logits":
            return [self._functions.log_sigmoid(array), self._functions.log_sigmoid(-array)]
        return [array]


def combine_arrays(
    arrays: Iterable[Any], output: Output, dim: int | None, functions: ArrayFunctions
) -> Any:
    """Combine the members' `arrays` with an `OutputAccumulator`, which defines the arguments."""
    accumulator = OutputAccumulator(output, dim, functions)
    for array in arrays:
        accumulator.add_member(array)
    return accumulator.compute_result()
