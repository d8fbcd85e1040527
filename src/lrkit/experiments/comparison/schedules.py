"""The schedules of a comparison: the default set, and binding all to one length."""

from collections.abc import Sequence

from lrkit.errors import InputError, emit_warning
from lrkit.schedule import Schedule, constant, cosine, linear, parse, sgdr, step_decay
from lrkit.training.schedules import bind_schedule, simplify_schedule
from lrkit.training.setup import TrainingSetup


def build_default_schedules(setup: TrainingSetup) -> list[Schedule]:
    """Return constant, step, linear, cosine and SGDR, with the model's tuned peak and warmup.

    For a user's task, the peak is that of its schedule, or else of its optimizer. If the model's
    default schedule is SGDR, it replaces the generic one.
    """
    preset = setup.preset
    if preset:
        peak = preset.peak
    elif setup.settings.schedule:
        peak = setup.schedule.peak
    else:
        peak = setup.resolve_peak(constant()).peak
    warmup = preset.warmup if preset and preset.warmup else 0
    restart_schedule = sgdr(peak, warmup=warmup, cycles=3)
    if preset and parse(preset.schedule).spec.constructor.name == "sgdr":
        restart_schedule = parse(preset.schedule)
    schedules = [
        constant(peak, warmup=warmup),
        step_decay(peak, warmup=warmup, factor=0.2, every="30%"),
        linear(peak, warmup=warmup),
        cosine(peak, warmup=warmup),
        restart_schedule,
    ]
    return [parse(simplify_schedule(schedule, setup.steps)) for schedule in schedules]


def bind_to_common_length(schedules: Sequence[Schedule], setup: TrainingSetup) -> list[Schedule]:
    """Bind the schedules to one length, and warn of their findings.

    The length is that of the settings, or else the first that a schedule states, or else the
    default of the model or the task.

    Raises:
        InputError: Two schedules state different lengths.
    """
    settings = setup.settings
    steps_per_epoch = setup.batches.steps_per_epoch
    stated_total = _find_stated_total(schedules, steps_per_epoch)
    if stated_total and not (settings.epochs or settings.steps):
        schedules = [
            schedule.bind(steps=stated_total, steps_per_epoch=steps_per_epoch)
            for schedule in schedules
        ]
    default_epochs = setup.task.epochs
    if setup.preset:
        default_epochs = setup.preset.get_default_epochs(steps_per_epoch)
    bound_schedules = [
        bind_schedule(schedule, settings, default_epochs, steps_per_epoch) for schedule in schedules
    ]
    first_schedule = bound_schedules[0]
    for schedule in bound_schedules:
        if schedule.total != first_schedule.total:
            raise InputError(
                f"All schedules must have the same length, but {first_schedule} has "
                f"{first_schedule.total} steps and {schedule} has {schedule.total}."
            )
        for finding in schedule.check():
            emit_warning(f"{schedule}: {finding.code}: {finding.message}")
    return bound_schedules


def _find_stated_total(schedules: Sequence[Schedule], steps_per_epoch: int) -> int | None:
    """Return the length in steps of the first schedule that has one."""
    totals = (schedule.bind(steps_per_epoch=steps_per_epoch).total for schedule in schedules)
    return next((total for total in totals if total), None)
