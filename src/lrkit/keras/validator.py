"""The callback that checks each `LearningRate` against a call of `fit`."""

from dataclasses import replace
from typing import Any

import keras

from lrkit.errors import ScheduleError, emit_warning
from lrkit.keras._compat import get_batch_count, register_fit_hook
from lrkit.keras.fit import FitPlan
from lrkit.keras.optimizers import get_step_count, list_inner_optimizers
from lrkit.keras.rate import LearningRate, find_learning_rates

_LR_CALLBACK_TYPES = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


class FitValidator(keras.callbacks.Callback):  # type: ignore[misc]
    """Rejects a `fit` that disagrees with a schedule, and warns if it ends early or overruns.

    It has no batch hooks, so it does not synchronize with the device within an epoch.
    """

    def on_train_begin(self, logs: object = None) -> None:
        self._plans: list[tuple[Any, LearningRate, FitPlan]] = []
        self._is_first_epoch = True
        self._initial_batch_counts = self._get_batch_counts()

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        # Only now is `initial_epoch` known, and has every callback restored its state.
        if not self._is_first_epoch:
            return
        self._is_first_epoch = False
        self._prepare_optimizer(epoch)
        for optimizer, learning_rate in find_learning_rates(self.model.optimizer):
            plan = self._create_plan(optimizer, epoch)
            is_fitted = learning_rate.schedule.total in (plan.nominal_steps, plan.final_step)
            if not (plan.has_default_train_step or is_fitted):
                plan = replace(plan, batches_per_epoch=None)  # it may not step on every batch
            plan.check_schedule(learning_rate.schedule)
            self._plans.append((optimizer, learning_rate, plan))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        for optimizer, learning_rate, _ in self._plans:
            learning_rate.check_overrun(get_step_count(optimizer))

    def on_train_end(self, logs: object = None) -> None:
        if self.model.stop_training:
            return
        for optimizer, learning_rate, plan in self._plans:
            schedule = learning_rate.schedule
            step = get_step_count(optimizer)
            if optimizer.built and plan.has_ended_early(step) and step < (schedule.total or 0):
                emit_warning(
                    f"Training ended at step {step}, not at step {plan.final_step}, so {schedule} "
                    f"stopped at a learning rate of {schedule(step):g}. The dataset ran out, or an "
                    "epoch has fewer steps than `steps_per_epoch`. Repeat the dataset, or pass "
                    "its real length."
                )

    def _prepare_optimizer(self, initial_epoch: int) -> None:
        """Set the optimizer's `LearningRate` before it is checked. By default it has one."""

    def _create_plan(self, optimizer: Any, initial_epoch: int) -> FitPlan:
        plan = FitPlan.from_callback(self, optimizer, initial_epoch)
        return replace(plan, is_restored=self._get_batch_counts() != self._initial_batch_counts)

    def _get_batch_counts(self) -> list[int]:
        return list(map(get_batch_count, list_inner_optimizers(self.model.optimizer)))


def _prepare_fit(callback_list: Any) -> None:
    """Give a `fit` that uses a schedule a `FitValidator`, and reject a second scheduler."""
    model = getattr(callback_list, "model", None)
    optimizer = getattr(model, "optimizer", None)
    if not isinstance(optimizer, keras.optimizers.Optimizer):  # a custom loop may not compile
        return
    callbacks = callback_list.callbacks
    has_validator = any(isinstance(callback, FitValidator) for callback in callbacks)
    if not has_validator and not find_learning_rates(optimizer):
        return
    for callback in callbacks:
        if isinstance(callback, _LR_CALLBACK_TYPES):
            raise ScheduleError(
                f"`callbacks` has a {type(callback).__name__}, which cannot set the learning rate "
                "of an optimizer that follows a schedule. Remove it, or compile with a float "
                "`learning_rate` and no ScheduleCallback."
            )
    # A custom training loop may create a `CallbackList` without the length of the run.
    if not has_validator and {"epochs", "steps"} <= (callback_list.params or {}).keys():
        validator = FitValidator()
        validator.set_model(model)
        validator.set_params(callback_list.params)
        callbacks.insert(0, validator)


register_fit_hook(_prepare_fit)
