"""The checks that a schedule overrides nothing that the user has set in `TrainingArguments`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers import SchedulerType, get_scheduler

from lrkit.errors import ScheduleError, emit_warning
from lrkit.schedule import Schedule
from lrkit.schedule.group_scales import is_same_lr
from lrkit.transformers import _compat

#: The number of intervals into which the run is divided to compare two curves.
CURVE_INTERVAL_COUNT = 97  # a prime, so that the samples do not align with cycles
#: Two curves are equal within this fraction of the peak. `polynomial` ends at 1e-7, not at 0.
CURVE_TOLERANCE_FRACTION = 1e-3


def check_learning_rate(args: Any, schedule: Schedule, group_peaks: Sequence[float] | None) -> None:
    """Check that training applies `args.learning_rate`, if the user has set it.

    Args:
        args: The `TrainingArguments`.
        schedule: The bound schedule, with a peak.
        group_peaks: The peak of each parameter group, or None if the schedule states the peak.

    Raises:
        ScheduleError: `learning_rate` is set, and is not a peak.
    """
    learning_rate = args.learning_rate
    peaks = group_peaks or [schedule.peak]
    if _compat.is_default_untouched(args, "learning_rate"):
        return
    if any(is_same_lr(peak, learning_rate) for peak in peaks):
        return

    if group_peaks:
        conflict = (
            f"the optimizer has lr={', '.join(f'{peak:g}' for peak in dict.fromkeys(peaks))}, "
            "which is the schedule's peak. Set the same value in both, or omit `learning_rate`."
        )
    else:
        conflict = (
            f"the peak of {schedule} is {schedule.peak:g}. Omit the schedule's peak to train at "
            "`learning_rate`, or omit `learning_rate` to train at the peak."
        )
    message = f"{type(args).__name__} has `learning_rate={learning_rate:g}`, but {conflict}"
    if learning_rate != _compat.get_default(args, "learning_rate"):
        raise ScheduleError(message)
    emit_warning(f"{message} As `learning_rate` equals its default, the peak applies.")


def check_scheduler_arguments(args: Any, schedule: Schedule, total_steps: int) -> None:
    """Check that `schedule` has the warmup and the curve that the user has set in `args`.

    Args:
        args: The `TrainingArguments`.
        schedule: The bound schedule, with a peak.
        total_steps: The trainer's number of steps.

    Raises:
        ScheduleError: `warmup_steps`, `lr_scheduler_type` or `lr_scheduler_kwargs` is set, and
            the schedule differs from it.
    """
    warmup_steps = args.get_warmup_steps(total_steps)
    # Transformers rounds a fraction of the run up, and lrkit rounds it to the nearest step.
    tolerance = 1 if args.warmup_steps < 1 else 0
    has_other_warmup = not 0 <= warmup_steps - schedule.timeline.warmup <= tolerance
    if _is_changed(args, "warmup_steps") and warmup_steps and has_other_warmup:
        raise ScheduleError(
            f"{type(args).__name__} has `warmup_steps={args.warmup_steps:g}`, but {schedule} has a "
            f"warmup of {schedule.timeline.warmup} steps. Omit `warmup_steps`, and set the "
            "schedule's `warmup`."
        )

    changed_names = [
        name for name in ("lr_scheduler_type", "lr_scheduler_kwargs") if _is_changed(args, name)
    ]
    scheduler_type = SchedulerType(args.lr_scheduler_type)
    # "constant" is the usual way to turn the trainer's own scheduler off.
    if not changed_names or scheduler_type == SchedulerType.CONSTANT:
        return
    if not _has_builtin_curve(schedule, args, total_steps):
        settings = f"`lr_scheduler_type={scheduler_type.value!r}`"
        if args.lr_scheduler_kwargs:
            settings += f" and `lr_scheduler_kwargs={args.lr_scheduler_kwargs}`"
        raise ScheduleError(
            f"{type(args).__name__} has {settings}, but {schedule} is another curve. Omit "
            f"{' and '.join(f'`{name}`' for name in changed_names)}, or pass "
            "lrkit.convert(arguments) as the schedule."
        )


def _is_changed(args: Any, name: str) -> bool:
    return bool((getattr(args, name) or None) != (_compat.get_default(args, name) or None))


def _has_builtin_curve(schedule: Schedule, args: Any, total_steps: int) -> bool:
    """Return whether `schedule` follows the curve of `args` after the schedule's warmup."""
    warmup_steps = schedule.timeline.warmup
    builtin_scheduler = get_scheduler(
        args.lr_scheduler_type,
        torch.optim.SGD([torch.zeros(1)], lr=schedule.peak),
        warmup_steps,
        total_steps,
        args.lr_scheduler_kwargs,
    )
    compute_factor = builtin_scheduler.lr_lambdas[0]
    step_count = min(total_steps, schedule.timeline.stop) - warmup_steps
    steps = [
        warmup_steps + step_count * index // CURVE_INTERVAL_COUNT
        for index in range(CURVE_INTERVAL_COUNT)
    ]
    return all(
        math.isclose(
            schedule(step) / schedule.peak, compute_factor(step), abs_tol=CURVE_TOLERANCE_FRACTION
        )
        for step in steps
    )
