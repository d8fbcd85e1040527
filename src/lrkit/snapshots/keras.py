"""Snapshots of a Keras model, saved by a callback of `fit`."""

from contextlib import suppress
from os import PathLike
from typing import Any, override

import keras
import numpy as np

from lrkit.checkpoints.host_tensor import HostTensor, TensorRole
from lrkit.errors import InputError
from lrkit.keras._compat import clone_architecture, get_moving_averages, prevent_tensorflow_import
from lrkit.keras.fit import FitPlan
from lrkit.keras.optimizers import get_step_count, list_inner_optimizers
from lrkit.keras.rate import find_learning_rates, get_schedule
from lrkit.schedule.arguments import validate_run_length
from lrkit.snapshots.arrays import ArraySnapshotStore
from lrkit.snapshots.keras_ensemble import build_ensemble
from lrkit.snapshots.keras_outputs import resolve_output_rules
from lrkit.snapshots.store import FixedScheduleSource
from lrkit.snapshots.writer import ModelWeights

#: The cycle ends that are checked against `steps_per_execution`. It bounds the delay of `fit`.
_MAX_CHECKED_CYCLES = 10_000


class KerasSnapshots(ArraySnapshotStore, keras.callbacks.Callback):  # type: ignore[misc]
    """A callback that saves each cycle's snapshot and the final weights, and their directory.

    If the optimizer has `use_ema=True`, it saves the moving averages, with which `fit` ends.

    Args:
        folder: The snapshot directory.
        every: A length at each multiple of which a snapshot is saved, besides the cycle ends. With
            it, the optimizer needs no schedule.
        keep: The number of latest snapshots to retain. By default, no snapshot is deleted.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        every: int | str | None = None,
        keep: int | None = None,
    ) -> None:
        ArraySnapshotStore.__init__(self, folder, every=every, keep=keep)
        keras.callbacks.Callback.__init__(self)
        self._fit_plan: FitPlan | None = None  # None until the first batch of each `fit`
        self._batches_until_next_check = 0

    def ensemble(
        self, model: Any, last: int | None = None, *, output: Any = None, dim: Any = None
    ) -> Any:
        """Build a self-contained ensemble of the latest snapshots.

        Args:
            model: A model with the architecture of the snapshots.
            last: The number of snapshots. By default three, or all if there are fewer.
            output: What `model` returns: "logits", "binary_logits", "probabilities" or "values".
                It is required unless the final activation or the compiled loss states it. For
                several outputs, pass one value, or a list or dictionary with one for each.
            dim: The class axis of logits, in the form of `output`. It is required only if they
                have more than two axes, and neither the loss nor the final layer states it.

        Returns:
            A Keras model with the inputs and the output structure of `model`. It returns the log
            of the mean softmax for "logits", the logit of the mean sigmoid for "binary_logits",
            and otherwise the mean.

        Raises:
            InputError: `output` is missing or contradicts `model`, there are too few snapshots, or
                one does not match `model`.
        """
        output, dim = resolve_output_rules(model, output, dim)
        members = [
            _clone_with_weights(model, self._load_arrays(model, step)) for step in self.latest(last)
        ]
        with prevent_tensorflow_import():
            return build_ensemble(members, output, dim)

    def on_train_begin(self, logs: object = None) -> None:
        self._fit_plan = None

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        # Other callbacks set the schedule and restore the step count before the first batch.
        if self._fit_plan is None:
            self._attach_to_fit()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        # On JAX, reading `self.model` reassigns every variable, so wait until a file may be due.
        self._batches_until_next_check -= self._batches_per_execution
        if self._batches_until_next_check >= 0:
            return
        assert self._fit_plan is not None
        step = self._advance_to_optimizer_step()
        if self._fit_plan.has_default_train_step:
            idle_steps = self._next_event_step - step - 1
            self._batches_until_next_check = idle_steps * self._fit_plan.accumulation_steps

    def on_train_end(self, logs: object = None) -> None:
        if self._fit_plan is None:
            return
        step = self._advance_to_optimizer_step()
        is_complete = (
            not self.model.stop_training
            and not self._fit_plan.has_ended_early(step)
            and self._fit_plan.can_reach_step(self._get_plan().last_step)
        )
        self.save_final(self.model, step, is_complete=is_complete)
        self.wait_for_write()

    def _attach_to_fit(self) -> None:
        model_optimizer = self.model.optimizer
        optimizers = [optimizer for optimizer, _ in find_learning_rates(model_optimizer)]
        schedule = get_schedule(model_optimizer) if optimizers or self._every is None else None
        self._optimizer = (optimizers or list_inner_optimizers(model_optimizer))[0]
        plan = FitPlan.from_callback(self, self._optimizer, self._epoch)
        self._batches_per_execution = self.model.steps_per_execution
        self._batches_until_next_check = 0
        run_length = validate_run_length(**plan.get_run_length(plan.final_step or None))
        self.follow(FixedScheduleSource(schedule), self.model, plan.completed_steps, run_length)
        if self._batches_per_execution > 1:
            self._check_executions(plan)
        self._fit_plan = plan

    def _check_executions(self, plan: FitPlan) -> None:
        """Reject a restart inside an execution, whose weights no callback can read."""
        snapshot_plan = self._get_plan()
        stop_step = min(snapshot_plan.last_step, plan.final_step or snapshot_plan.last_step)
        cycle_end = plan.completed_steps
        for _ in range(_MAX_CHECKED_CYCLES):
            cycle_end = snapshot_plan.find_cycle_end(cycle_end)
            if cycle_end >= stop_step:
                return
            if not plan.is_execution_end(cycle_end, self._batches_per_execution):
                raise InputError(
                    f"With `steps_per_execution={self._batches_per_execution}`, the cycle that "
                    f"ends at step {cycle_end} can end inside an execution, where it would have no "
                    "snapshot. Compile with `steps_per_execution=1`. A higher value requires "
                    "cycles that end with an execution or an epoch, a dataset with a length, and "
                    "no loss scaling."
                )

    def _advance_to_optimizer_step(self) -> int:
        model = self.model
        step = get_step_count(self._optimizer)
        last_step = self._get_plan().last_step
        # An execution may pass the schedule's end, after which the learning rate does not rise.
        if (self._current_step or 0) < last_step < step:
            self.advance_to_step(model, last_step)
        self.advance_to_step(model, step)
        return step

    @override
    def _get_named_shapes(self, model: Any) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in _name_weights(model).items()}

    @override
    def _read_arrays(self, model: Any) -> dict[str, Any]:
        averages: dict[int, Any] = {}
        if getattr(model, "optimizer", None) is not None:
            for optimizer in list_inner_optimizers(model.optimizer):
                averages |= get_moving_averages(optimizer)
        return {
            name: np.asarray(averages.get(id(weight), weight))
            for name, weight in _name_weights(model).items()
        }

    @override
    def _collect_weights(self, model: Any) -> ModelWeights:
        weights = _name_weights(model)
        return ModelWeights(
            HostTensor.from_array(name, array, _get_role(weights[name]))
            for name, array in self._read_arrays(model).items()
        )

    @override
    def _copy_with_weights(self, model: Any, arrays: list[Any]) -> Any:
        model_copy = _clone_with_weights(model, arrays)
        if model.compiled:
            # Keras cannot copy a loss or a metric that is not registered. The copy still predicts.
            with prevent_tensorflow_import(), suppress(TypeError, ValueError):
                model_copy.compile_from_config(model.get_compile_config())
        return model_copy


def _clone_with_weights(model: Any, arrays: list[Any]) -> Any:
    model_copy = clone_architecture(model)
    model_copy.set_weights(arrays)
    return model_copy


def _name_weights(model: Any) -> dict[str, Any]:
    # A weight's path contains a layer number that depends on the models built earlier.
    return {f"{index}/{weight.name}": weight for index, weight in enumerate(model.weights)}


def _get_role(weight: Any) -> TensorRole:
    if weight.trainable:
        return "trainable"
    return "buffer" if weight.name.startswith("moving_") else "frozen"
