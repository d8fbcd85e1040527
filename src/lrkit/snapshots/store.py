"""The framework-independent logic: when to save, and which snapshots belong to the run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lrkit.checkpoints.background import is_write_running, wait_for_write
from lrkit.checkpoints.formats.snapshot import SnapshotReader
from lrkit.checkpoints.formats.snapshot_directory import (
    SnapshotFile,
    SnapshotKind,
    get_snapshot_path,
    scan_directory,
    select_run_files,
)
from lrkit.errors import InputError
from lrkit.schedule import Schedule, ScheduleLike, parse
from lrkit.schedule.arguments import to_builtin
from lrkit.schedule.units import Length, RunLength
from lrkit.snapshots.plan import SnapshotPlan
from lrkit.snapshots.writer import (
    ModelWeights,
    RunWriter,
    SnapshotWriter,
    WriteRequest,
    is_finite_tensor,
)

DEFAULT_MEMBER_COUNT = 3


class ScheduleSource(Protocol):
    """An object whose `schedule` may be replaced during the run, such as a `Scheduler`."""

    @property
    def schedule(self) -> Schedule | None: ...


@dataclass(frozen=True)
class FixedScheduleSource:
    """A `ScheduleSource` whose schedule never changes."""

    schedule: Schedule | None


class _SavedWeights(NamedTuple):
    """The latest weights that a run has saved.

    Attributes:
        step: The number of completed steps.
        file_step: The step in the file's name. It is larger if skipped steps shortened the run.
        kind: The reason for saving.
    """

    step: int
    file_step: int
    kind: SnapshotKind


class SnapshotStore(ABC):
    """A directory of snapshots. A subclass collects and loads the weights of one framework.

    Args:
        folder: The snapshot directory. It is created if `schedule` or `every` is passed.
        schedule: A bound schedule, as an object, text or mapping, or a scheduler, whose
            modifications of the schedule are then followed. It may omit the peak. Saving requires
            `schedule` or `every`.
        every: A length at each multiple of which a snapshot is saved, besides the cycle ends.
        keep: The number of latest snapshots to retain. That of the last completed cycle is always
            retained. By default, no snapshot is deleted.

    Raises:
        InputError: `keep` is not a positive integer.
        ScheduleError: `schedule` or `every` is invalid or unbound.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        schedule: ScheduleLike | ScheduleSource | None = None,
        *,
        every: int | str | None = None,
        keep: int | None = None,
    ) -> None:
        _check_snapshot_count("keep", keep)
        self.folder = Path(folder).expanduser().absolute()
        self.keep = keep
        self._every = (
            None if every is None else Length.from_argument("every", to_builtin("every", every))
        )
        self._schedule_source = _create_schedule_source(schedule)
        self._run_length = RunLength()
        self._plan: SnapshotPlan | None = None
        self._writer: SnapshotWriter | None = None
        # Whether every rank makes the same calls, and must get the same results and errors.
        self._is_collective = False
        # The run's latest step, or None before the first.
        self._current_step: int | None = None
        self._saved_weights: _SavedWeights | None = None
        # Before this step, `advance_to_step` has no file to save or to archive.
        self._next_event_step = 0
        # The resolved directory while a background write may be unfinished or unreported.
        self._polled_directory: Path | None = None
        if self._schedule_source.schedule is not None:
            self._get_plan()  # rejects an unbound argument before training starts
        if self._schedule_source.schedule is not None or every is not None:
            self.folder.mkdir(parents=True, exist_ok=True)

    @property
    def schedule(self) -> Schedule | None:
        """The schedule that was passed or, without one, the schedule of the latest snapshot."""
        if self._schedule_source.schedule is not None:
            return self._schedule_source.schedule
        files = self._list_files()
        if not files:
            return None
        with SnapshotReader(files[-1].path) as reader:
            schedule_text = reader.get_metadata().get("schedule")
        return None if schedule_text is None else parse(schedule_text)

    @schedule.setter
    def schedule(self, schedule: ScheduleLike) -> None:
        self._schedule_source = FixedScheduleSource(parse(schedule))

    @property
    def steps(self) -> list[int]:
        """The steps of one run's snapshots, in ascending order."""
        return [file.step for file in self._list_files() if file.kind != "final"]

    @property
    def cycle_steps(self) -> list[int]:
        """Those of `steps` at which a cycle ended."""
        return [file.step for file in self._list_files() if file.kind == "cycle"]

    @property
    def final_step(self) -> int | None:
        """The step of the run's latest stored weights, or None if there are none.

        If the run ended inside a cycle, this step is not in `steps`, but `load` accepts it.
        """
        files = self._list_completed_files()
        return files[-1].step if files else None

    def path(self, step: int) -> Path:
        """Return the path of the snapshot at `step`, whether or not it exists."""
        self.wait_for_write()
        return get_snapshot_path(self.folder, step)

    def saved(self, step: int) -> Path:
        """Return the path of the existing snapshot or final weights at `step`.

        Raises:
            InputError: No weights are stored at `step`.
        """
        paths = {file.step: file.path for file in self._list_files()}
        if step not in paths:
            raise InputError(
                f"{self.folder} has no snapshot at step {step}. The saved steps are {list(paths)}."
            )
        return paths[step]

    def latest(self, last: int | None = None) -> list[int]:
        """Return the steps of the latest snapshots.

        Snapshots beyond the step of a resumed run belong to the run that it replaces, and are
        excluded.

        Args:
            last: The number of snapshots. By default three, or all if there are fewer.

        Returns:
            The steps, in ascending order.

        Raises:
            InputError: `last` is not a positive integer, or there are too few snapshots.
        """
        _check_snapshot_count("last", last)
        completed_steps = self._list_completed_steps()
        required_count = last or 1
        if len(completed_steps) < required_count:
            raise InputError(
                f"{self.folder} has {len(completed_steps)} snapshots, too few for "
                f"`last={required_count}`. A snapshot is saved at the end of each cycle, and at "
                "each multiple of `every`."
            )
        return completed_steps[-(last or DEFAULT_MEMBER_COUNT) :]

    def update(self, model: Any, step: int) -> Path | None:
        """Save `model` if a snapshot is due. Call this after every optimizer step.

        Args:
            model: The model to save.
            step: The number of completed steps.

        Returns:
            The path of the new file, or None if none was saved.

        Raises:
            InputError: There is neither `schedule` nor `every`, or a cycle ended between two calls.
            OSError: This or the previous snapshot cannot be written.
        """
        return self.advance_to_step(model, step)

    def advance_to_step(self, model: Any, step: int) -> Path | None:
        """Do what `update` does, for a caller that knows the exact number of completed steps."""
        if self._polled_directory and not is_write_running(self._polled_directory):
            self.wait_for_write()
        if (
            self._current_step is not None
            and self._plan is not None
            and self._current_step <= step < self._next_event_step
            and self._schedule_source.schedule is self._plan.schedule
        ):
            self._current_step = step
            return None
        return self._process_events(model, int(step))

    def follow(
        self, source: ScheduleSource, model: Any, step: int, run_length: RunLength | None = None
    ) -> None:
        """Attach to a new or resumed run.

        Args:
            source: The object that provides the run's `schedule`, such as its `Scheduler`.
            model: The model. It is saved if a snapshot is due at `step`, and does not exist yet.
            step: The number of steps that the run has completed.
            run_length: The units that convert `every`, where the schedule lacks them.
        """
        self._schedule_source = source
        self._run_length = run_length or RunLength()
        self._plan = None
        kind = self._get_plan().get_kind(step - 1, step)
        self._start_run(model, step)
        if kind is not None:
            self._save_weights(model, step, step, kind, should_replace=False)
        self._process_events(model, step)

    def save_final(self, model: Any, step: int, *, is_complete: bool = False) -> Path | None:
        """Store the weights with which training ended, if `update` has not stored them.

        Args:
            model: The model to save.
            step: The number of completed steps.
            is_complete: Whether the run made all of its planned attempts at a step. If skipped
                steps kept it from the end of its last cycle, the weights are that cycle's snapshot.

        Returns:
            The path of the file with the weights, or None if they are non-finite.

        Raises:
            OSError: The file cannot be written.
        """
        self.advance_to_step(model, step)
        plan = self._get_plan()
        last_snapshot = _SavedWeights(step, plan.last_step, "cycle")
        if is_complete and plan.is_in_last_cycle(step) and self._saved_weights != last_snapshot:
            return self._save_weights(model, *last_snapshot)
        if self._saved_weights is None or self._saved_weights.step != step:
            return self._save_weights(model, step, step, "final", should_replace=False)
        paths = {file.step: file.path for file in self._list_files()}
        return paths.get(self._saved_weights.file_step)

    def wait_for_write(self) -> None:
        """Block until the snapshot that is being written in the background is complete.

        Raises:
            OSError: The snapshot could not be written.
        """
        self._polled_directory = None
        wait_for_write(self.folder)

    @abstractmethod
    def _collect_weights(self, model: Any) -> ModelWeights:
        """Return the weights to save. Every rank calls this, and the writer's result is used."""

    def _is_writer_process(self) -> bool:
        """Return whether this process writes the files in a distributed run."""
        return True

    def _create_writer(self, start_step: int) -> SnapshotWriter | None:
        return RunWriter(self.folder, start_step, self.keep) if self._is_writer_process() else None

    def _has_finite_weights(self, model: Any) -> bool:
        """Return whether `model` has not diverged. Only a process with a writer calls this."""
        return all(map(is_finite_tensor, self._collect_weights(model).tensors))

    def _list_files(self) -> list[SnapshotFile]:
        """Return one run's files. Those ahead of a resumed run remain until it writes its own."""
        self.wait_for_write()
        files = scan_directory(self.folder)
        if self._writer is not None and self._current_step is not None:
            stale_files = self._writer.stale_files
            passed_paths = {file.path for file in stale_files if file.step <= self._current_step}
            files = [file for file in files if file.path not in passed_paths]
        return select_run_files(files)

    def _list_completed_files(self) -> list[SnapshotFile]:
        """Return the run's files that are not beyond the current step."""
        if self._current_step is None:
            return self._list_files()
        max_step = max(
            self._current_step, self._saved_weights.file_step if self._saved_weights else 0
        )
        return [file for file in self._list_files() if file.step <= max_step]

    def _list_completed_steps(self) -> list[int]:
        return [file.step for file in self._list_completed_files() if file.kind != "final"]

    def _select_incumbent_step(self) -> int | None:
        """Return the step of the last completed cycle, or None for the model's current weights."""
        files = self._list_completed_files()
        cycle_steps = [file.step for file in files if file.kind == "cycle"]
        if cycle_steps:
            return cycle_steps[-1]
        step = self._current_step
        if step is not None and step < self._get_plan().find_cycle_end(0):
            return None
        return files[-1].step if files else None

    def _get_plan(self) -> SnapshotPlan:
        """Return the plan for the current schedule, which the latest snapshot may provide."""
        if (
            self._schedule_source.schedule is None
            and self._every is None
            and self._current_step is None
        ):
            stored_schedule = self.schedule
            if stored_schedule is None:
                raise InputError(
                    "Saving snapshots requires `schedule` or `every`: Snapshots(folder, schedule)."
                )
            self.schedule = stored_schedule
        schedule = self._schedule_source.schedule
        if self._plan is None or self._plan.schedule is not schedule:
            self._plan = SnapshotPlan.create(schedule, self._every, self._run_length)
            self._next_event_step = 0
        return self._plan

    def _start_run(self, model: Any, step: int) -> None:
        """Continue from `step` completed steps, after which all stored files are stale."""
        self.wait_for_write()
        self._current_step = step
        self._saved_weights = None
        self._next_event_step = 0
        self._writer = self._create_writer(step)

    def _process_events(self, model: Any, step: int) -> Path | None:
        """Perform the file operations that are due at `step`, and compute when the next are due."""
        plan = self._get_plan()
        previous_step = self._current_step
        if previous_step is None or step < previous_step:
            previous_step = max(step - 1, 0)
            self._start_run(model, previous_step)
        self.wait_for_write()
        self._current_step = step
        self._check_cycle_ends(previous_step, step)
        stale_steps = [file.step for file in self._writer.stale_files] if self._writer else []
        self._next_event_step = min(
            [plan.find_saving_step(step), *(stale for stale in stale_steps if stale > step)]
        )
        kind = plan.get_kind(previous_step, step)
        if kind is not None:
            return self._save_weights(model, step, step, kind)
        has_passed_stale_file = any(stale_step <= step for stale_step in stale_steps)
        if self._writer and has_passed_stale_file and self._has_finite_weights(model):
            self._writer.archive_stale_files(step)
        return None

    def _check_cycle_ends(self, previous_step: int, step: int) -> None:
        """Raise if a cycle ends between two steps at which the model was available."""
        cycle_end = self._get_plan().find_cycle_end(previous_step)
        if cycle_end < step:
            raise InputError(
                f"A cycle ended at step {cycle_end}, but update was not called between steps "
                f"{previous_step} and {step}, so it has no snapshot. Call update after every "
                "optimizer step, with the number of completed steps as `step`."
            )

    def _is_saved(self, step: int) -> bool:
        """Return whether the weights after `step` completed steps have been saved."""
        return self._saved_weights is not None and self._saved_weights.step == step

    def _repeat_save(self, model: Any) -> Path | None:
        """Replace the latest file with the current weights of `model`."""
        return self._saved_weights and self._save_weights(model, *self._saved_weights)

    def _save_weights(
        self,
        model: Any,
        step: int,
        file_step: int,
        kind: SnapshotKind,
        *,
        should_replace: bool = True,
    ) -> Path | None:
        """Collect the weights on every rank, and write them on one.

        Args:
            model: The model to save.
            step: The number of completed steps.
            file_step: The step in the file's name.
            kind: The reason for saving.
            should_replace: Whether to write even if the run already has a file for `file_step`.
        """
        self.wait_for_write()
        plan = self._get_plan()
        metadata = {} if plan.schedule is None else {"schedule": str(plan.schedule)}
        if step != file_step:
            metadata["completed_steps"] = str(step)
        ends_run = file_step >= plan.last_step
        may_defer = should_replace and not ends_run and kind != "final"
        request = WriteRequest(file_step, kind, metadata, ends_run, may_defer)
        path = self._write_weights(self._collect_weights(model), request, should_replace)
        self._saved_weights = _SavedWeights(step, file_step, kind)
        # Polling would report a failed write at a different step on each rank.
        if may_defer and not self._is_collective:
            self._polled_directory = self.folder.resolve()
        return path

    def _write_weights(
        self, weights: ModelWeights, request: WriteRequest, should_replace: bool
    ) -> Path | None:
        if self._writer is None:
            return get_snapshot_path(self.folder, request.step, request.kind)
        if not should_replace:
            for file in self._writer.list_files():
                if file.step == request.step:
                    return file.path
        return self._writer.write_weights(weights, request)


def _create_schedule_source(schedule: Any) -> ScheduleSource:
    if schedule is None:
        return FixedScheduleSource(None)
    if hasattr(schedule, "schedule"):
        source: ScheduleSource = schedule
        return source
    return FixedScheduleSource(parse(schedule))


def _check_snapshot_count(parameter_name: str, count: object) -> None:
    if count is None:
        return
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise InputError(f"`{parameter_name}={count!r}` must be an integer of at least 1.")
