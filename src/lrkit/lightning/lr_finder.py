"""The results of `LearningRateFinder` and `Tuner.lr_find`, which write into the optimizer."""

import weakref
from typing import Any, NamedTuple

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateFinder

from lrkit.errors import ScheduleError
from lrkit.lightning.scheduler import LightningScheduler, get_schedulers
from lrkit.schedule import Schedule
from lrkit.schedule.group_scales import is_same_lr


class TunerResult(NamedTuple):
    """The learning rate that `Tuner.lr_find` suggested, and the peaks that it is to replace."""

    found_lr: float
    previous_peaks: list[float]


#: The last result of `Tuner.lr_find` for each module. Another trainer may fit the module.
_tuner_results: "weakref.WeakKeyDictionary[Any, TunerResult]" = weakref.WeakKeyDictionary()


class FoundPeakCallback(Callback):  # type: ignore[misc]
    """Runs after a `LearningRateFinder`, and makes the value that it has set the peak."""

    def __init__(self) -> None:
        self._handled_results: list[Any] = []

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._adopt_found_lrs(trainer)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._adopt_found_lrs(trainer)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        # `Tuner` ends the `fit` after its finder. The next one calls `configure_optimizers` again.
        for found_lr in self._pop_found_lrs(trainer):
            for scheduler in get_schedulers(trainer):
                _tuner_results[module] = TunerResult(found_lr, _get_code_peaks(scheduler))

    def _adopt_found_lrs(self, trainer: Any) -> None:
        for found_lr in self._pop_found_lrs(trainer):
            for scheduler in get_schedulers(trainer):
                if scheduler.optimizer.param_groups[0]["lr"] == found_lr:  # with `update_attr`
                    _replace_peak(scheduler, found_lr)

    def _pop_found_lrs(self, trainer: Any) -> list[float]:
        """Return the suggestion of each search that has ended since the last call."""
        results = [
            callback.optimal_lr
            for callback in trainer.callbacks
            if isinstance(callback, LearningRateFinder)
            and callback.optimal_lr not in (None, *self._handled_results)
        ]
        self._handled_results += results
        suggestions = [result.suggestion() for result in results]
        return [found_lr for found_lr in suggestions if found_lr is not None]


def check_tuner_result(module: Any, scheduler: LightningScheduler) -> None:
    """Check that the learning rate that `Tuner.lr_find` has stored in `module` takes effect.

    Raises:
        ScheduleError: `module` has the value, and the peak is the same as before the search.
    """
    result = _tuner_results.get(module)
    if result is None or _get_code_peaks(scheduler) != result.previous_peaks:
        return
    peak = max(result.previous_peaks)
    for name, value in (*vars(module).items(), *module.hparams.items()):
        if isinstance(value, float) and value == result.found_lr and not is_same_lr(value, peak):
            raise ScheduleError(
                f"Tuner.lr_find has set `{name}={value:g}`, but the peak of {scheduler.schedule} "
                f"is still {peak:g}. Pass `{name}` to the schedule as its peak, or call lr_find "
                "with `update_attr=False`."
            )


def _get_code_peaks(scheduler: LightningScheduler) -> list[float]:
    if scheduler.code_schedule.has_peak:
        return [scheduler.schedule.peak]
    return [group["initial_lr"] for group in scheduler.optimizer.param_groups]


def _replace_peak(scheduler: LightningScheduler, found_lr: float) -> None:
    """Make `found_lr` the peak. Groups with their own peaks keep their ratios to the highest."""
    schedule = scheduler.code_schedule
    if schedule.has_peak:
        schedule = _derive_schedule(scheduler, found_lr)
    else:
        max_peak = max(_get_code_peaks(scheduler))
        for group in scheduler.optimizer.param_groups:
            group["initial_lr"] = group["initial_lr"] / max_peak * found_lr
    scheduler.replace_schedule(schedule)


def _derive_schedule(scheduler: LightningScheduler, found_lr: float) -> Schedule:
    """Return the unbound schedule with the peak `found_lr`.

    Raises:
        ScheduleError: The schedule has no single `peak` argument, or `found_lr` is invalid for it.
    """
    schedule = scheduler.code_schedule
    peak = scheduler.schedule.peak
    peak_arguments = [call.arguments.get("peak") for call in schedule.spec.iterate_calls()]
    message = (
        f"LearningRateFinder has found {found_lr:g}, which cannot replace the peak {peak:g} of "
        f"{schedule}. Omit the schedule's peak and write its floor as a percentage, or pass "
        "`update_attr=False` to the finder."
    )
    if peak not in peak_arguments:
        raise ScheduleError(message)
    try:
        return schedule.replace(peak=found_lr)
    except ScheduleError as error:
        raise ScheduleError(message) from error
