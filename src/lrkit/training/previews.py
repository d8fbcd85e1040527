"""The snapshots at a regular interval, and the preview of a cooldown that averages them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

from lrkit.errors import InputError
from lrkit.runs.records import Preview
from lrkit.schedule.units import Length, RunLength
from lrkit.snapshots import Snapshots
from lrkit.snapshots.average import average_weights
from lrkit.snapshots.batch_norm import list_unfrozen_batch_norm_layers
from lrkit.snapshots.plan import SnapshotPlan
from lrkit.snapshots.preview import has_preview_steps, select_preview_steps
from lrkit.snapshots.weights import copy_model
from lrkit.training.evaluation import evaluate_model
from lrkit.training.schedules import MAX_SNAPSHOTS
from lrkit.training.settings import Machine
from lrkit.training.setup import TrainingSetup

#: A function of a preview that has just been evaluated.
type PreviewCallback = Callable[[Preview], None]

#: The number of the latest training batches on which BatchNorm statistics are recomputed.
_BATCH_NORM_BATCH_COUNT = 20


def list_saving_steps(setup: TrainingSetup, machine: Machine) -> list[int]:
    """Return the cycle ends, the multiples of `snapshot_every` and the run's end, in order.

    Raises:
        InputError: The interval is invalid or too short, or `preview` would never be due.
    """
    interval = None
    if machine.snapshot_every is not None:
        interval = Length.from_argument("`snapshot_every`", machine.snapshot_every)
    run_length = RunLength(steps_per_epoch=Fraction(setup.batches.steps_per_epoch))
    plan = SnapshotPlan.create(setup.schedule, interval, run_length)
    steps = [plan.find_saving_step(0)]
    while steps[-1] < setup.steps:
        if len(steps) > MAX_SNAPSHOTS:
            raise InputError(
                f"`snapshot_every={machine.snapshot_every}` yields more than {MAX_SNAPSHOTS:,} "
                f"snapshots in {setup.steps:,} steps. Use a longer interval."
            )
        steps.append(plan.find_saving_step(steps[-1]))
    if machine.preview and not has_preview_steps(plan):
        raise InputError(
            f"`preview=True` requires two snapshots within a constant phase, but {setup.schedule} "
            f"has none with `snapshot_every={machine.snapshot_every}`. Use a shorter interval, or "
            "a schedule such as wsd or constant."
        )
    return steps


def count_preview_batches(setup: TrainingSetup, machine: Machine) -> int:
    """Return the number of the latest training batches that a preview requires."""
    has_batch_norm = bool(list_unfrozen_batch_norm_layers(setup.task.model))
    return _BATCH_NORM_BATCH_COUNT if machine.preview and has_batch_norm else 0


def evaluate_preview(
    setup: TrainingSetup, snapshots: Snapshots, step: int, last: int, batches: Sequence[Any]
) -> Preview | None:
    """Evaluate the model and the mean of its latest snapshots, if a preview is due at `step`.

    Only copies of the model run, and the training loader is not read, so the run is unaffected.

    Args:
        setup: Its task has the model after `step` steps.
        snapshots: The snapshots of the run.
        step: The number of completed steps.
        last: The maximum number of snapshots to average.
        batches: The latest training batches, if the model has BatchNorm layers.
    """
    member_steps = select_preview_steps(setup.schedule, snapshots.steps, step, last)
    if not member_steps:
        return None
    model = setup.task.model
    with setup.device_config.autocast():
        paths = [snapshots.path(member_step) for member_step in member_steps]
        averaged_model = average_weights(model, paths, batches or None)
    with _preserve_loader_generator(setup.task.test):
        metrics = evaluate_model(setup, averaged_model)
        raw_metrics = evaluate_model(setup, copy_model(model))
    return {
        "step": step,
        "test_error": metrics.error,
        "test_loss": metrics.loss,
        "raw_error": raw_metrics.error,
        "raw_loss": raw_metrics.loss,
        "members": member_steps,
    }


@contextmanager
def _preserve_loader_generator(loader: Any) -> Iterator[None]:
    """Restore the generator that evaluation seeds, because the training loader may share it."""
    generator = getattr(loader, "generator", None)
    state = generator.get_state() if generator else None
    try:
        yield
    finally:
        if generator:
            generator.set_state(state)
