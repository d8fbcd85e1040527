"""Finding the class axis of logits from the layer that computes them."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_CONVOLUTION_TYPES = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


class LogitLayout(NamedTuple):
    """`dim` is the class axis. It is None if it is unknown, or if each logit `is_binary`."""

    dim: int | None = None
    is_binary: bool = False


class _LayerCall(NamedTuple):
    """One call of a linear or convolutional layer.

    `output` does not keep the tensor alive. `input_feature_count` is 0 for a convolution.
    """

    output: Callable[[], Tensor | None]
    shape: torch.Size
    input_feature_count: int
    feature_axis: int
    is_convolution: bool

    @property
    def feature_count(self) -> int:
        return self.shape[self.feature_axis]


def find_logit_layout(model: nn.Module, compute_logits: Callable[[], Tensor]) -> LogitLayout:
    """Run a forward pass, and locate the output features of the final layer in the logits.

    The logits must be the output of a linear or convolutional layer. They may also be permuted or
    scaled, those of a convolution resized, and those of a layer with one feature squeezed.

    Args:
        model: The module whose layers are observed.
        compute_logits: Calls `model`, and returns the logits.
    """
    calls: list[_LayerCall] = []

    def record_call(layer: nn.Module, _: Any, output: Tensor) -> None:
        is_convolution = isinstance(layer, _CONVOLUTION_TYPES)
        trailing_axis_count = len(getattr(layer, "kernel_size", ()))
        feature_axis = output.ndim - 1 - trailing_axis_count
        input_count = getattr(layer, "in_features", 0)
        calls.append(
            _LayerCall(weakref.ref(output), output.shape, input_count, feature_axis, is_convolution)
        )

    with ExitStack() as hooks, torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, (nn.Linear, *_CONVOLUTION_TYPES)):
                hooks.enter_context(layer.register_forward_hook(record_call))
        logits = compute_logits()
    if not calls:
        return LogitLayout()
    final_call = next((call for call in calls if call.output() is logits), calls[-1])
    if logits.ndim <= 1 and final_call.feature_count == 1:
        return LogitLayout(is_binary=True)
    axis = _locate_features(final_call, logits)
    if axis is not None and not final_call.is_convolution and _may_mix_positions(final_call, calls):
        return LogitLayout()
    return LogitLayout(axis)


def _locate_features(call: _LayerCall, logits: Tensor) -> int | None:
    """Return the axis of `logits` that holds the features of `call`, if exactly one can."""
    if call.output() is logits:
        return call.feature_axis
    if logits.ndim != len(call.shape):
        return None
    first_axis = min(call.feature_axis, 1)  # an unbatched output has no batch axis to skip
    axes = [
        axis for axis in range(first_axis, logits.ndim) if logits.shape[axis] == call.feature_count
    ]
    if len(axes) != 1:
        return None
    is_resized = call.is_convolution and axes[0] == call.feature_axis
    is_permuted = sorted(logits.shape[first_axis:]) == sorted(call.shape[first_axis:])
    return axes[0] if is_resized or is_permuted else None


def _may_mix_positions(final_call: _LayerCall, calls: list[_LayerCall]) -> bool:
    """Return whether a final linear layer may act on positions, with other features as classes.

    That is so if a convolution's channels can be its second axis, or if the features of the
    preceding layer can be another axis than the one that it reads.
    """
    other_sizes = final_call.shape[1:-1]
    if any(call.is_convolution and call.feature_count in other_sizes[:1] for call in calls):
        return True
    earlier_calls = list(takewhile(lambda call: call is not final_call, calls))
    is_input_of_final = any(
        call.feature_count == final_call.input_feature_count for call in earlier_calls
    )
    return not is_input_of_final and any(
        call.feature_count in other_sizes for call in earlier_calls[-1:]
    )
