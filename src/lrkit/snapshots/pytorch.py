"""Snapshots of a PyTorch model."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, override
from weakref import WeakValueDictionary

from torch import nn

from lrkit.errors import InputError
from lrkit.schedule import ScheduleLike
from lrkit.schedule.units import RunLength
from lrkit.snapshots.average import average_weights
from lrkit.snapshots.collecting import collect_weights
from lrkit.snapshots.collective_writer import CollectiveRunWriter
from lrkit.snapshots.ensemble import Ensemble
from lrkit.snapshots.loop_monitor import LoopMonitor
from lrkit.snapshots.schedule_free import select_schedule_free, use_evaluation_weights
from lrkit.snapshots.store import ScheduleSource, SnapshotStore
from lrkit.snapshots.weights import (
    check_weights_match,
    copy_model,
    copy_with_snapshot,
)
from lrkit.snapshots.writer import ModelWeights, SnapshotWriter, is_finite_tensor
from lrkit.torch.registry import find_schedulers
from lrkit.torch.sharding import is_rank_zero, requires_all_ranks, run_on_rank_zero

#: The object that most recently began to save in each directory. It replaces the earlier ones.
_latest_stores: "WeakValueDictionary[Path, Snapshots]" = WeakValueDictionary()


class Snapshots(SnapshotStore):
    """A directory with a snapshot of a model's weights at the end of each cycle.

    No method modifies `model`. Under `torch.distributed`, only rank 0 writes. Under FSDP or
    DeepSpeed, every rank calls `update`, and a snapshot has the whole model.

    Args:
        folder: The snapshot directory. It is created if `schedule` or `every` is passed.
        schedule: A bound schedule, as an object, text or mapping, or a `Scheduler`. It may omit the
            peak. Saving requires `schedule` or `every`.
        every: A length at each multiple of which a snapshot is saved, besides the cycle ends.
        keep: The number of latest snapshots to retain. That of the last completed cycle is always
            retained. By default, no snapshot is deleted.
        optimizer: The model's `ScheduleFreeWrapper`, if no `Scheduler` has it. Other optimizers are
            found automatically.

    Raises:
        InputError: `keep` is not a positive integer.
        ScheduleError: `schedule` or `every` is invalid or unbound.
    """

    #: Whether a trainer provides the steps, so that no loop has to be monitored.
    _is_callback = False

    def __init__(
        self,
        folder: str | PathLike[str],
        schedule: ScheduleLike | ScheduleSource | None = None,
        *,
        every: int | str | None = None,
        keep: int | None = None,
        optimizer: Any = None,
    ) -> None:
        super().__init__(folder, schedule, every=every, keep=keep)
        if not self._is_callback and schedule is None and every is not None:
            self._get_plan()  # no trainer will provide the units of `every`
        self._optimizer = optimizer
        self._schedule_free_optimizers = select_schedule_free([optimizer])
        self._monitor: LoopMonitor | None = None
        if not self._is_callback and (schedule is not None or every is not None):
            self._monitor = LoopMonitor(self._save_before_update)
        # The step at which an optimizer's hook has saved, until the loop reports it.
        self._unreported_step: int | None = None
        # The steps that the loop made before its first call.
        self._unobserved_steps: range | None = None

    @override
    def update(self, model: Any, step: int) -> Path | None:
        """Save `model` if a snapshot is due. Call this after every optimizer step.

        If a `Scheduler` with the same cycles trains `model`, its count of steps is used, and its
        modifications of the schedule are followed. Otherwise, the learning rates that the
        optimizer applies show how `step` counts.

        Args:
            model: The model to save.
            step: The number of completed steps, or the loop's counter.

        Returns:
            The path of the new file, or None if none was saved. A large file is written in the
            background, and is absent if its weights turn out to be non-finite.

        Raises:
            InputError: There is neither `schedule` nor `every`, or a cycle ended before the first
                call.
            OSError: This or the previous snapshot cannot be written.
        """
        if self._monitor is None:
            self._get_plan()
            self._monitor = LoopMonitor(self._save_before_update)
        monitor = self._monitor
        completed_steps = monitor.count_steps(model, int(step), self._schedule_source)
        if monitor.new_setup is not None:
            self._apply_setup(monitor, model, completed_steps)
        elif self._unobserved_steps is not None:
            self._check_unobserved_steps(self._unobserved_steps, completed_steps)
        path = self._complete_step(model, completed_steps)
        if monitor.skipped_step_count and not self._is_saved(completed_steps):
            remaining_steps = self._get_plan().last_step - completed_steps
            if 0 < remaining_steps <= monitor.skipped_step_count:  # the loop may end here
                return super().save_final(model, completed_steps, is_complete=True)
        return path

    @override
    def save_final(
        self, model: Any, step: int | None = None, *, is_complete: bool = False
    ) -> Path | None:
        """Store the weights with which training ended, if `update` has not stored them.

        A loop that runs to the end of its schedule does not need to call this. Any other should:
        it also raises the error of a background write, which cannot fail the process at exit.

        Args:
            model: The model to save.
            step: The number of completed steps. By default, that of the latest `update`.
            is_complete: Whether the run made all of its planned attempts at a step. If skipped
                steps kept it from the end of its last cycle, the weights are that cycle's snapshot.

        Returns:
            The path of the file with the weights, or None if they are non-finite.

        Raises:
            OSError: The file cannot be written.
        """
        if self._monitor is not None:
            step = self._monitor.translate_counter(step)
        step = self._current_step if step is None else int(step)
        if step is None:
            raise InputError("`step` is required, because update has not been called.")
        return super().save_final(model, step, is_complete=is_complete)

    @override
    def follow(
        self, source: ScheduleSource, model: Any, step: int, run_length: RunLength | None = None
    ) -> None:
        self._monitor = None  # the caller knows the steps
        if not self._is_callback:
            schedulers = find_schedulers(model.parameters())
            self._adopt_optimizers(member for other in schedulers for member in other.optimizers)
        super().follow(source, model, step, run_length)

    def load(self, model: nn.Module, step: int) -> nn.Module:
        """Load one snapshot.

        Args:
            model: A model with the architecture of the snapshot.
            step: One of `steps`.

        Returns:
            A copy of `model` with the weights of the snapshot.

        Raises:
            InputError: The snapshot is missing, is corrupt or does not match `model`.
        """
        path = self.saved(step)
        check_weights_match(model, path)
        return copy_with_snapshot(model, path)

    def incumbent(self, model: nn.Module) -> nn.Module:
        """Load the snapshot of the last completed cycle.

        Args:
            model: A model with the architecture of the snapshots.

        Returns:
            A copy of `model` with the weights of that snapshot or, during the first cycle, with
            its current weights.
        """
        step = self._select_incumbent_step()
        return copy_model(model) if step is None else self.load(model, step)

    def ensemble(self, model: nn.Module, last: int | None = None, **options: Any) -> Ensemble:
        """Build an ensemble of the latest snapshots.

        Args:
            model: A model with the architecture of the snapshots.
            last: The number of snapshots. By default three, or all if there are fewer.
            **options: The keyword arguments of `Ensemble`. `output` says what the model returns,
                and is required unless the model or the run states it.

        Returns:
            A self-contained module. For "logits" it returns the log of the members' mean softmax,
            and for "probabilities" and "values" their mean.

        Raises:
            InputError: `output` is required or invalid, there are too few snapshots, or one is
                corrupt or does not match `model`.
        """
        return Ensemble(model, self._list_latest_paths(last), **options)

    def average(
        self, model: nn.Module, last: int | None = None, loader: Iterable[Any] | None = None
    ) -> nn.Module:
        """Average the weights of the latest snapshots.

        Args:
            model: A model with the architecture of the snapshots.
            last: The number of snapshots. By default three, or all if there are fewer.
            loader: Batches of training inputs, on which BatchNorm statistics are recomputed. It is
                required if `model` has BatchNorm layers.

        Returns:
            A copy of `model` with the mean weights. A LoRA adapter has the mean of the members'
            updates, and the sum of their ranks.

        Raises:
            InputError: There are too few snapshots, one is corrupt or does not match `model`, or
                a required `loader` is missing or empty.
        """
        return average_weights(model, self._list_latest_paths(last), loader)

    def _list_latest_paths(self, last: int | None) -> list[Path]:
        return [self.path(step) for step in self.latest(last)]

    def _adopt_optimizers(self, optimizers: Iterable[Any]) -> None:
        self._schedule_free_optimizers = select_schedule_free([self._optimizer, *optimizers])

    def _apply_setup(self, monitor: LoopMonitor, model: nn.Module, step: int) -> None:
        """Follow the scheduler and the optimizers that `monitor` has found at `step`."""
        setup = monitor.new_setup
        if setup is None:
            return
        self._adopt_optimizers(setup.optimizers)
        monitor.new_setup = None
        self._schedule_source = setup.scheduler or self._schedule_source
        if setup.start_step is not None:
            self._start_run(model, setup.start_step)
            self._current_step = step - 1
            self._unobserved_steps = range(setup.start_step, step)
        _latest_stores[self.folder] = self

    def _check_unobserved_steps(self, unobserved_steps: range, step: int) -> None:
        """Raise if a cycle ended before the first `update`, unless the calls began late."""
        if step == unobserved_steps.stop:
            return
        self._unobserved_steps = None
        if 2 * (step - unobserved_steps.stop) > len(unobserved_steps):
            self._check_cycle_ends(unobserved_steps.start, unobserved_steps.stop)

    def _save_before_update(self, model: nn.Module, step: int) -> None:
        """Handle an optimizer step after which the loop may not call `update`."""
        if self._monitor is not None:
            if _latest_stores.get(self.folder) is not self:
                return
            self._apply_setup(self._monitor, model, step)
        if self._current_step is not None and step > self._current_step:
            self.advance_to_step(model, step)
            self._unreported_step = step if self._is_saved(step) else None

    def _complete_step(self, model: nn.Module, step: int) -> Path | None:
        """Advance to `step`, which the loop has finished."""
        if self._unreported_step is None:
            return self.advance_to_step(model, step)
        is_saved = self._unreported_step == step
        self._unreported_step = None
        # The loop may have changed the weights since the optimizer's step, as by clipping them.
        return self._repeat_save(model) if is_saved else self.advance_to_step(model, step)

    @override
    def _start_run(self, model: Any, step: int) -> None:
        self._is_collective = requires_all_ranks(model, is_called_on_all_ranks=self._is_callback)
        super()._start_run(model, step)

    @override
    def _collect_weights(self, model: Any) -> ModelWeights:
        with use_evaluation_weights(self._schedule_free_optimizers) as is_temporary:
            weights = collect_weights(model)
            if not is_temporary:
                return weights
            return replace(weights, tensors=[tensor.copy_if_shared() for tensor in weights.tensors])

    @override
    def _has_finite_weights(self, model: Any) -> bool:
        if not self._is_collective:
            return super()._has_finite_weights(model)
        tensors = self._collect_weights(model).tensors
        return run_on_rank_zero(lambda: all(map(is_finite_tensor, tensors)))

    @override
    def _create_writer(self, start_step: int) -> SnapshotWriter | None:
        if self._is_collective:
            return CollectiveRunWriter(self.folder, start_step, self.keep)
        return super()._create_writer(start_step)

    @override
    def _is_writer_process(self) -> bool:
        return is_rank_zero()
