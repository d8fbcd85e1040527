"""The true position of a hand-written PyTorch training loop in its schedule."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from lrkit.schedule import Schedule
from lrkit.snapshots.counters import CounterInterpreter, PositionTracker, SkippedStepEstimator
from lrkit.snapshots.optimizer_observer import OptimizerObserver, OptimizerRecord
from lrkit.snapshots.schedule_free import may_be_wrapped
from lrkit.torch import Scheduler
from lrkit.torch.model_utils import unwrap_model
from lrkit.torch.registry import find_schedulers
from lrkit.torch.wrappers import list_parameters

#: Two schedules whose first cycles end at the same steps count in the same unit.
_COMPARED_CYCLE_COUNT = 100
#: After this many calls that each followed one step, a loop is trusted to report every step.
_MIN_SINGLE_STEP_COUNT = 2


class LoopSetup(NamedTuple):
    """What the monitor has learned about a loop that starts, resumes or changes its optimizer.

    Attributes:
        scheduler: The scheduler whose count is used, if there is one.
        optimizers: The known optimizers of the model, including wrappers.
        start_step: The step at which the loop has just started or resumed, if that is known.
    """

    scheduler: Scheduler | None
    optimizers: list[Any]
    start_step: int | None = None


class LoopMonitor:
    """Derives the number of completed steps from the scheduler, the optimizer and the counter.

    Args:
        on_step: A bound method that receives the model and the step after an optimizer step that
            the loop may not report.

    Attributes:
        new_setup: The latest findings, until the owner applies them and resets this to None.
        skipped_step_count: The number of attempted steps that did not advance the schedule.
    """

    def __init__(self, on_step: Callable[[nn.Module, int], None]) -> None:
        self.new_setup: LoopSetup | None = None
        self.skipped_step_count = 0
        self._on_step = weakref.WeakMethod(on_step)
        self._observer = OptimizerObserver(self._handle_optimizer_step)
        self._known_optimizer_count = -1
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._source: Any = None
        self._setup = LoopSetup(None, [])
        self._record = OptimizerRecord()  # of the optimizer that steps last in an iteration
        self._can_report_steps = False
        self._is_scheduler_moving = False
        self._scheduler_step: int | None = None
        # The steps at which the loop may have started, as seen before its first call.
        self._start_steps = {0}
        self._interpreter: CounterInterpreter | None = None
        self._tracker = PositionTracker()
        self._estimator: SkippedStepEstimator | None = None
        self._single_step_count = 0  # of the latest calls that each followed exactly one step
        # Whether the loop may call before each step, so that no call follows the last one.
        self._may_call_before_steps = False
        # The counter, the step and the optimizer's count in the latest call.
        self._counter = 0
        self._step = 0
        self._optimizer_steps = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Start afresh in a copy: the observed optimizers are those of this process."""
        return type(self), (self._on_step(),)

    def count_steps(self, model: nn.Module, counter: int, source: Any) -> int:
        """Return the number of completed steps.

        Args:
            model: The model that the loop saves.
            counter: The loop's counter.
            source: The scheduler or the other object that provides the `schedule`.
        """
        self._source = source
        scheduler = self._setup.scheduler
        if self._known_optimizer_count != self._observer.optimizer_count or (
            scheduler is not None and not scheduler.is_active
        ):
            self._find_optimizers(model)
            self._known_optimizer_count = self._observer.optimizer_count
        if self._model() is not model:
            self._model = weakref.ref(model)
        scheduler = self._get_moving_scheduler(model)
        if scheduler is None:
            step = self._interpret_counter(model, counter)
            self._tracker.offset = step - self._record.step_count
        else:
            step = scheduler.completed_steps
            if step == self._step - 1:  # the device has reported a skipped step late
                step = self._step
            self._detect_resume(step)
        if self._estimator is None or step < self._step:
            self._restart(counter, step)
        else:
            self.skipped_step_count = self._estimator.count_skipped_steps(counter, step)
            if step != self._step:
                self._single_step_count = (self._single_step_count + 1) * (step == self._step + 1)
        if scheduler is None and self._interpreter is not None:
            self.skipped_step_count = max(
                self.skipped_step_count, self._interpreter.skipped_step_count
            )
        self._counter = counter
        self._step = step
        self._optimizer_steps = self._record.step_count
        return step

    def translate_counter(self, counter: int | None) -> int | None:
        """Return the number of completed steps after the loop, given a last value of `counter`."""
        if self._source is None:
            return counter
        if self._setup.scheduler is not None and self._is_scheduler_moving:
            return self._setup.scheduler.completed_steps
        if counter not in (None, self._counter):
            return counter
        return self._step + self._record.step_count - self._optimizer_steps

    def _restart(self, counter: int, step: int) -> None:
        """Begin to track a loop whose first call is at `step`."""
        start_step = step - self._record.step_count
        if start_step < step and start_step in self._start_steps:
            self.new_setup = self._setup._replace(start_step=start_step)
        else:
            start_step = max(step - 1, 0)
        self._start_steps = set()
        self._may_call_before_steps = self._record.step_count == 0
        self._estimator = SkippedStepEstimator(counter, start_step, self._source.schedule)
        self.skipped_step_count = self._estimator.count_skipped_steps(counter, step)
        self._single_step_count = 0

    def _detect_resume(self, step: int) -> None:
        """Report a scheduler that is further ahead than its optimizer, as after a load."""
        start_step = step - (self._record.step_count - self._optimizer_steps)
        if self._estimator is not None and self._record.step_count and start_step > self._step:
            self.new_setup = self._setup._replace(start_step=start_step)
            self._step = start_step
            self._estimator = SkippedStepEstimator(self._counter, start_step, self._source.schedule)

    def _find_optimizers(self, model: nn.Module) -> None:
        parameters = list(unwrap_model(model).parameters())
        parameter_ids = set(map(id, parameters))
        records = dict(self._observer.records)
        model_optimizers = [
            optimizer
            for optimizer in records
            if not parameter_ids.isdisjoint(map(id, list_parameters(optimizer)))
        ]
        # A moving average has no optimizer, and follows the model that has one.
        candidates = model_optimizers or list(records)
        schedulers = find_schedulers(
            itertools.chain(parameters, *map(list_parameters, candidates)), candidates
        )
        scheduler = _select_scheduler(schedulers, self._source)
        optimizers = [member for other in schedulers for member in other.optimizers]
        self._setup = self.new_setup = LoopSetup(scheduler, [*optimizers, *model_optimizers])
        self._observer.reads_overflow_flags = (
            scheduler is None and self._source.schedule is not None
        )
        if scheduler is not None:
            candidates = [
                optimizer
                for optimizer in records
                if scheduler in find_schedulers(list_parameters(optimizer), [optimizer])
            ]
        if not candidates:
            return
        optimizer = max(candidates, key=lambda candidate: records[candidate].sequence_number)
        if records[optimizer] is not self._record:
            self._record = records[optimizer]
            self._optimizer_steps = 0
        # Inside the step of a wrapper or of ZeRO, the model's weights are not yet updated.
        self._can_report_steps = optimizer in model_optimizers and not may_be_wrapped(optimizer)

    def _get_moving_scheduler(self, model: nn.Module) -> Scheduler | None:
        """Return the scheduler, unless it only provides the schedule and trains nothing."""
        scheduler = self._setup.scheduler
        if scheduler is None or self._is_scheduler_moving:
            return scheduler
        step = scheduler.completed_steps
        has_moved = step > 0 if self._scheduler_step is None else step == self._scheduler_step + 1
        self._scheduler_step = step
        self._is_scheduler_moving = (
            has_moved or self._record.step_count > 0 or _has_gradients(model)
        )
        return scheduler if self._is_scheduler_moving else None

    def _interpret_counter(self, model: nn.Module, counter: int) -> int:
        record = self._record
        if self._interpreter is None:
            self._interpreter = CounterInterpreter(
                counter, record.step_count, has_gradients=_has_gradients(model)
            )
        schedule = self._source.schedule
        convention = self._interpreter.convention
        step = self._interpreter.count_steps(counter, record.step_count, record.lrs, schedule)
        if self._interpreter.convention != convention and 0 < step == self._step:
            # The previous call was taken for this step, but followed a skipped one.
            self.new_setup = self._setup._replace(start_step=step - 1)
        return step

    def _handle_optimizer_step(self, optimizer: Optimizer, record: OptimizerRecord) -> None:
        """Report the step if the loop may make another one before its next call."""
        if self._single_step_count >= _MIN_SINGLE_STEP_COUNT and not self._may_miss_last_step():
            return
        model = self._model()
        if record.step_count == 1 and model is None:
            schedulers = find_schedulers(list_parameters(optimizer), [optimizer])
            self._start_steps.update(other.completed_steps - 1 for other in schedulers)
        on_step = self._on_step()
        if model is None or on_step is None:
            return
        if record.step_count == 1:
            self._find_optimizers(model)
        if record is not self._record or not self._can_report_steps:
            return
        scheduler = self._get_moving_scheduler(model)
        if scheduler is None:
            on_step(model, self._locate_step())
        elif scheduler.is_active:
            self._detect_resume(scheduler.completed_steps)
            on_step(model, scheduler.completed_steps)

    def _may_miss_last_step(self) -> bool:
        """Return whether the next step ends the schedule, and the loop may not report it."""
        if not self._may_call_before_steps:
            return False
        schedule = self._source.schedule
        return schedule is not None and self._step + 1 == schedule.total

    def _locate_step(self) -> int:
        """Return the current step of a loop without a scheduler, between two calls."""
        record = self._record
        return self._tracker.locate_step(record.step_count, record.lrs, self._source.schedule)


def _select_scheduler(schedulers: list[Scheduler], source: Any) -> Scheduler | None:
    """Return `source` if it is a scheduler, or else the one of `schedulers` with its cycles."""
    if isinstance(source, Scheduler) and source.is_active:
        return source
    matching_schedulers = [
        scheduler
        for scheduler in schedulers
        if source.schedule is not None and _has_same_cycles(scheduler, source.schedule)
    ]
    return max(matching_schedulers, key=lambda scheduler: scheduler.completed_steps, default=None)


def _has_gradients(model: nn.Module) -> bool:
    return any(parameter.grad is not None for parameter in model.parameters())


def _has_same_cycles(scheduler: Scheduler, schedule: Schedule) -> bool:
    """Return whether `scheduler` has the cycles of `schedule`, or had them before a cooldown."""
    own_schedules = (scheduler.schedule, scheduler.base_schedule)
    return _list_cycle_ends(schedule) in map(_list_cycle_ends, own_schedules)


def _list_cycle_ends(schedule: Schedule) -> list[int | None]:
    cycles = itertools.islice(schedule.cycles, _COMPARED_CYCLE_COUNT)
    return [cycle.end for cycle in cycles]
