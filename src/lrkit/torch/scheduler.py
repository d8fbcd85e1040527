"""The PyTorch scheduler: a step count, and the schedule's value for it in every group."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.compiler import disable, is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lrkit.errors import ScheduleError, emit_warning
from lrkit.schedule import Schedule, ScheduleLike, parse
from lrkit.schedule.arguments import to_builtin, validate_number
from lrkit.schedule.modifications import ends_with_cooldown
from lrkit.schedule.plan import SchedulePlan
from lrkit.schedule.text import MAX_DEPTH
from lrkit.torch.builtin import infer_completed_steps
from lrkit.torch.checked_counter import CheckedStepCounter
from lrkit.torch.driver import STATE_FORMAT, PositionSource, ScheduleDriver
from lrkit.torch.groups import ParamGroupWriter
from lrkit.torch.hooks import OptimizerHooks
from lrkit.torch.hyperparameter import Hyperparameter, get_adam_beta2
from lrkit.torch.optimizer_stack import resolve_optimizer_stacks
from lrkit.torch.peakless import PeaklessGroupWriter, get_reference_peak, reconcile_initial_values
from lrkit.torch.plateau import Plateau, validate_plateau
from lrkit.torch.registry import register_scheduler
from lrkit.torch.resume import ResumingDriver
from lrkit.torch.saved_position import read_saved_position
from lrkit.torch.step_counter import StepCounter


class Scheduler(LRScheduler):
    """Applies a schedule to an optimizer. Call `step()` after each `optimizer.step()`.

    The scheduler counts the steps that the optimizer applied. A loop that misplaces `step()` gets
    the schedule's values, or a `ScheduleError` within its first 100 steps.

    Args:
        optimizer: An optimizer, a wrapper of one, or a list of those that step together. Each
            parameter group gets the schedule's value times the group's `lr_scale`.
        schedule: A schedule, its text or a mapping. If it omits its peak, each parameter group's
            initial learning rate is that group's peak.
        key: The hyperparameter to schedule: "lr", or another number in the parameter groups, such
            as "momentum", "weight_decay" or "beta1".
        scaler: The loop's `GradScaler`, if `count_calls` is True or `step()` is called after each
            micro-batch. The steps that a scaler skips are otherwise excluded without it.
        count_calls: Whether each call of `step()` advances the schedule, however many optimizer
            steps precede it. The schedule's lengths then count calls.
        plateau: The rule by which `observe` drops the learning rate.
        cooldown: The length of a cooldown that starts at the step from which the run resumes. A
            run that resumes from within that cooldown continues it.
        cooldown_shape: The shape of that cooldown, as in `Schedule.cooldown`.
        last_epoch: As in PyTorch, one less than the number of completed steps.
        **run_length: The arguments of `Schedule.bind`: `steps`, `epochs`, `steps_per_epoch` and
            `tokens_per_step`.

    Attributes:
        optimizers: The list of optimizers. `optimizer` is the first.

    Raises:
        ScheduleError: The schedule cannot be bound, the groups' scales are ambiguous, or the
            optimizer has another scheduler.
    """

    _driver_class: type[ScheduleDriver] = ResumingDriver

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        schedule: ScheduleLike,
        *,
        key: str = "lr",
        scaler: GradScaler | None = None,
        count_calls: bool = False,
        plateau: Plateau | None = None,
        cooldown: int | str | None = None,
        cooldown_shape: str = "linear",
        last_epoch: int = -1,
        **run_length: Any,
    ) -> None:
        # `LRScheduler.__init__` is not called: it would patch `optimizer.step`, and step once.
        stacks = resolve_optimizer_stacks(optimizer)
        group_owners = [stack.owner for stack in stacks]
        self.optimizers = [stack.argument for stack in stacks]
        self.optimizer = self.optimizers[0]
        self.scaler = scaler
        validate_plateau(plateau)
        self.plateau = plateau
        self._hyperparameter = Hyperparameter(key)
        self._step_count = 0  # Accelerate increments it
        for member_optimizer in group_owners:
            for group in member_optimizer.param_groups:
                self._hyperparameter.validate_group(group)

        unbound_schedule = parse(schedule)
        default_peak = None
        if not unbound_schedule.has_peak:
            for member_optimizer in group_owners:
                reconcile_initial_values(member_optimizer, self._hyperparameter)
            default_peak = get_reference_peak(group_owners, self._hyperparameter)
        self._unbound_schedule = unbound_schedule
        self._run_length = run_length
        self._plan = SchedulePlan(
            unbound_schedule,
            run_length,
            self._get_framework_run_length(),
            default_peak=default_peak,
            cooldown=cooldown,
            cooldown_shape=cooldown_shape,
        )
        self._check_new_schedule()

        # Every check comes before the first change to the optimizers.
        self._hooks = [
            OptimizerHooks(stack, index, self._hyperparameter, self.schedule)
            for index, stack in enumerate(stacks)
        ]
        saved_positions = [
            read_saved_position(owner, self._hyperparameter) for owner in group_owners
        ]
        self._writer = self._create_writer(group_owners)
        counter = (
            StepCounter(stacks, scaler) if count_calls else CheckedStepCounter(stacks, scaler, key)
        )
        self._driver = self._driver_class(self._plan, self._writer, counter)
        if last_epoch != -1:
            self.seek(last_epoch + 1)
        for index, hooks in enumerate(self._hooks):
            hooks.register_hooks(self._driver, stacks[index])
            # Without a scheduler in this process, a group has "initial_lr" from a loaded state.
            is_loaded = saved_positions[index].had_scheduler and not hooks.had_scheduler
            self._driver.resume_from_optimizer(index, saved_positions[index], is_loaded=is_loaded)
        if key == "lr":
            register_scheduler(self)

    def step(self, epoch: int | None = None) -> None:
        """Count one optimizer step, and set the learning rates of the next.

        Raises:
            ScheduleError: The first steps show that the loop misplaces this call, or `epoch` is
                passed. That exists only for `LRScheduler`'s signature.
        """
        if is_dynamo_compiling():  # a traced step count would recompile whenever it changes
            self._step_eagerly(epoch)
            return
        if epoch is not None:
            raise ScheduleError(
                "Scheduler.step() takes no `epoch` or metric: call it once after each optimizer "
                "step. To jump to a step, call seek(…). To report a metric, call observe(…)."
            )
        driver = self._driver
        counter = driver.counter
        if counter.unchecked_call_count:
            counter.unchecked_call_count -= 1
        elif not driver.count_call():
            return
        step = driver.step + 1
        driver.step = step
        if step >= driver.phase_stop:
            self._enter_phase(step)
        formula = driver.formula  # CPython is slower to call an attribute that is not a method
        value = formula(step - driver.formula_origin, driver.formula_end - step)
        if not driver.writer.try_write_lrs(value):
            driver.writer.write_values(value, step)

    def seek(self, updates: int) -> None:
        """Continue as if `updates` steps had been completed.

        This takes precedence over the position in a loaded optimizer state. So `seek(0)` starts
        the schedule anew with an optimizer from an earlier run.

        Raises:
            ScheduleError: `updates` is negative or not an integer.
        """
        self._driver.restart_at(_validate_step(updates), PositionSource.SEEK)

    def cooldown(self, length: int | str, shape: str = "linear") -> Schedule:
        """Decay from the current learning rate to the floor, and end the schedule there.

        Args:
            length: The length of the decay, in steps or with a unit.
            shape: The shape of the decay, as in `Schedule.cooldown`.

        Returns:
            The modified schedule.
        """
        return self._modify_schedule("cooldown", length, shape)

    def drop(self, factor: float) -> Schedule:
        """Multiply the current learning rate and all later ones by `factor`.

        Returns:
            The modified schedule.
        """
        return self._modify_schedule("drop", factor)

    def observe(self, metric: float | Tensor) -> bool:
        """Report a validation metric, and drop the learning rate if it has reached a plateau.

        Returns:
            Whether the learning rate was dropped.

        Raises:
            ScheduleError: The scheduler has no `plateau`.
        """
        if self.plateau is None:
            raise ScheduleError("observe(…) needs `plateau`. Pass lrkit.torch.Plateau(…).")
        metric_value = metric.item() if isinstance(metric, Tensor) else float(metric)
        driver = self._driver
        driver.plateau_state, is_plateau = self.plateau.judge(driver.plateau_state, metric_value)
        factor = self.plateau.factor_at(self._writer.value) if is_plateau else None
        if factor is None or self.completed_steps >= self.schedule.timeline.stop:
            return False
        if self.schedule.depth >= MAX_DEPTH - 1:  # the last level is reserved for a cooldown
            emit_warning(
                f"The schedule has been modified {len(self._plan.modifications)} times, which is "
                "the limit. `plateau` causes no further drops."
            )
            return False
        self.drop(factor)
        return True

    @property
    def schedule(self) -> Schedule:
        """The bound schedule, including any mid-run modifications.

        An omitted peak is filled with the first group's learning rate that is not 0.
        """
        return self._plan.schedule

    @property
    def base_schedule(self) -> Schedule:
        """`schedule` without its mid-run modifications."""
        return self._plan.fill_peak(self._plan.base_schedule)

    @property
    def last_epoch(self) -> int:
        """The number of completed steps. Assigning it is the same as `seek`."""
        return self._driver.step

    @last_epoch.setter
    def last_epoch(self, step: int) -> None:
        self.seek(max(step, 0))
        self._driver.step = step  # as in PyTorch, -1 precedes a call that leads to step 0

    @property
    def completed_steps(self) -> int:
        """`last_epoch`, plus an optimizer step whose call of `step()` is still to come."""
        return self._driver.count_completed_steps()

    @property
    def is_cooled_down(self) -> bool:
        """Whether a cooldown has ended, so that training should stop."""
        return self.last_epoch >= self.schedule.timeline.stop and ends_with_cooldown(self.schedule)

    @property
    def is_active(self) -> bool:
        """Whether this scheduler controls its optimizers. A later scheduler supersedes it."""
        return all(hooks.is_active for hooks in self._hooks)

    def get_last_lr(self) -> list[Any]:
        """Return the learning rate of each parameter group for the next step."""
        return self._writer.get_current_values(self.last_epoch)

    get_lr = get_last_lr  # no learning rate depends on an earlier one

    @property
    def base_lrs(self) -> list[Any]:  # type: ignore[override]
        """The peak learning rate of each parameter group."""
        return self._writer.compute_peaks(self.last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the step count, the schedule's text and its modifications, as JSON values."""
        return self._driver.get_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a checkpoint, before or after the optimizer's state is loaded.

        If the saved schedule differs from `schedule`, `schedule` is kept, with a warning.

        Args:
            state_dict: The state of a `Scheduler`, or of a built-in scheduler whose learning rates
                agree with the schedule.

        Raises:
            ScheduleError: The state has a newer format, or is from a built-in scheduler that does
                not agree.
        """
        if "lrkit" not in state_dict:
            step = infer_completed_steps(state_dict, self.schedule, self._writer)
            self.seek(step)
            return
        if state_dict["lrkit"] not in range(1, STATE_FORMAT + 1):
            raise ScheduleError(
                f"`state_dict` has format {state_dict['lrkit']!r:.20}, expected at most "
                f"{STATE_FORMAT}. Upgrade lrkit."
            )
        change_message = self._plan.load_state(state_dict, _validate_step(state_dict["last_epoch"]))
        if change_message:
            emit_warning(change_message)
        self._driver.adopt_state(state_dict, PositionSource.SCHEDULER_STATE)

    def __reduce__(self) -> tuple[Any, ...]:
        options = {
            "key": self._hyperparameter.key,
            "scaler": self.scaler,
            "count_calls": not self._driver.counter.checks_loop,
            "plateau": self.plateau,
        }
        return _restored, (
            self.optimizers,
            self._plan.base_schedule,
            options,
            self.state_dict(),
        )

    @disable  # type: ignore[untyped-decorator]
    def _step_eagerly(self, epoch: int | None) -> None:
        Scheduler.step(self, epoch)

    def _get_framework_run_length(self) -> Mapping[str, Any]:
        """Return the arguments of `Schedule.bind` that a trainer reports."""
        return {}

    def _check_new_schedule(self) -> None:
        self._check_schedule()

    def _check_schedule(self) -> None:
        self._plan.check_schedule(
            beta2=get_adam_beta2(self.optimizers), is_lr=self._hyperparameter.key == "lr"
        )

    def _create_writer(self, optimizers: Sequence[Optimizer]) -> ParamGroupWriter:
        plan = self._plan
        if plan.default_peak is None:
            return ParamGroupWriter(
                optimizers, self._hyperparameter, plan.base_schedule, self.schedule.peak
            )
        return PeaklessGroupWriter(
            optimizers, self._hyperparameter, plan.base_schedule, plan.default_peak
        )

    def _enter_phase(self, step: int) -> None:
        self._driver.enter_phase(step)

    def _modify_schedule(self, method_name: str, *method_arguments: Any) -> Schedule:
        self._driver.modify_schedule(method_name, *method_arguments)
        return self.schedule


def _validate_step(updates: Any) -> int:
    step = validate_number("updates", to_builtin("updates", updates), allow_zero=True)
    if not step.is_integer():
        raise ScheduleError(f"`updates` must be an integer, got {updates}.")
    return int(updates)


def _restored(
    optimizer: Optimizer | Sequence[Optimizer],
    base_schedule: Schedule,
    options: dict[str, Any],
    state_dict: dict[str, Any],
) -> Scheduler:
    """Rebuild a pickled scheduler. The name is part of the format: stored pickles refer to it."""
    scheduler = Scheduler(optimizer, base_schedule, **options)
    scheduler.load_state_dict(state_dict)
    return scheduler
