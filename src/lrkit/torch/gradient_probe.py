"""Detection of backward passes, which distinguishes a training loop from a fast-forward."""

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from lrkit.torch import _compat
from lrkit.torch.wrappers import list_parameters

#: The number of parameters that are watched per optimizer. Some may be unused by the loss.
PROBED_PARAMETER_COUNT = 8


class GradientProbe:
    """Watches a sample of the parameters for new gradients, without reading their values.

    Args:
        optimizers: The optimizers.
        on_backward: A method that is called during each backward pass. It is referenced weakly.
    """

    def __init__(self, optimizers: Sequence[Optimizer], on_backward: Callable[[], None]) -> None:
        self._parameters = [
            parameter for optimizer in optimizers for parameter in _sample_parameters(optimizer)
        ]
        self._gradient_versions: list[tuple[weakref.ref[Tensor], int]] = []
        self._has_seen_backward = False
        self._get_callback = weakref.WeakMethod(on_backward)
        self.consume_new_gradients()

        get_probe = weakref.ref(self)

        def handle_gradient(parameter: Tensor) -> None:
            probe = get_probe()
            if probe is not None:
                probe._record_backward()

        # The hook sees a gradient that is cleared again before `Scheduler.step()`.
        for parameter in self._parameters:
            handle = parameter.register_post_accumulate_grad_hook(handle_gradient)
            weakref.finalize(self, handle.remove)

    def consume_new_gradients(self) -> bool:
        """Return whether a gradient was computed or assigned since the previous call."""
        previous_versions = {
            id(get_gradient()): version for get_gradient, version in self._gradient_versions
        }
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        has_new_gradients = self._has_seen_backward or any(
            previous_versions.get(id(gradient)) != _compat.get_tensor_version(gradient)
            for gradient in gradients
        )
        self._has_seen_backward = False
        self._gradient_versions = [
            (weakref.ref(gradient), _compat.get_tensor_version(gradient)) for gradient in gradients
        ]
        return has_new_gradients

    def _record_backward(self) -> None:
        self._has_seen_backward = True
        callback = self._get_callback()
        if callback is not None:
            callback()


def find_parameter_with_gradient(optimizer: Optimizer) -> Tensor | None:
    """Return the first parameter of `optimizer` that has a gradient, or None."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return next((parameter for parameter in parameters if parameter.grad is not None), None)


def _sample_parameters(optimizer: Optimizer) -> list[Tensor]:
    parameters = [
        parameter
        for parameter in list_parameters(optimizer)
        if parameter.requires_grad and parameter.is_leaf
    ]
    stride = max(len(parameters) // PROBED_PARAMETER_COUNT, 1)
    return parameters[::-stride]
