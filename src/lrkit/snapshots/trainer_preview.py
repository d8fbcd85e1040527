"""The preview of a cooldown in the snapshot callbacks of Transformers and Lightning."""

from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

from torch import nn

from lrkit.errors import InputError
from lrkit.snapshots.preview import (
    DEFAULT_PREVIEW_MEMBER_COUNT,
    MIN_MEMBER_COUNT,
    has_preview_steps,
    select_preview_steps,
)
from lrkit.snapshots.pytorch import Snapshots
from lrkit.snapshots.weight_swap import check_weights_can_be_swapped, use_mean_weights
from lrkit.torch import Scheduler
from lrkit.torch.random_state import preserve_random_state
from lrkit.torch.sharding import run_on_rank_zero

#: The prefixes of the logged metrics, for the mean of the snapshots and for the latest weights.
MEAN_PREFIX = "preview_mean_"
RAW_PREFIX = "preview_raw_"


class PreviewSnapshots(Snapshots):
    """The `Snapshots` of a callback, which can evaluate the mean of the latest ones."""

    _is_callback = True

    def __init__(
        self,
        folder: str | PathLike[str],
        *,
        every: int | str | None,
        keep: int | None,
        preview: bool,
        preview_last: int | None,
    ) -> None:
        super().__init__(folder, every=every, keep=keep)
        self._scheduler: Scheduler | None = None
        member_count = DEFAULT_PREVIEW_MEMBER_COUNT if preview_last is None else preview_last
        if not isinstance(member_count, int) or member_count < MIN_MEMBER_COUNT:
            raise InputError(
                f"`preview_last={preview_last!r}` must be an integer of at least "
                f"{MIN_MEMBER_COUNT}."
            )
        if preview_last is not None and not preview:
            raise InputError("`preview_last` requires `preview=True`.")
        if preview and self.keep is not None and self.keep < (preview_last or MIN_MEMBER_COUNT):
            raise InputError(
                f"`keep={self.keep}` deletes snapshots that `preview` averages. Keep at least "
                f"{preview_last or MIN_MEMBER_COUNT}."
            )
        self._preview_member_count = member_count if preview else 0
        self._last_preview_step: int | None = None

    def _check_preview(self, model: nn.Module, *, has_evaluation_data: bool) -> None:
        """Raise, when training starts, if the requested previews cannot be made."""
        if not self._preview_member_count:
            return
        self._last_preview_step = self._current_step  # a resumed run has logged that one
        if not has_evaluation_data:
            raise InputError("`preview=True` requires evaluation data, but the trainer has none.")
        if self._schedule_free_optimizers:
            raise InputError(
                "`preview=True` cannot be combined with a schedule-free optimizer, which evaluates "
                "an average already."
            )
        if not has_preview_steps(self._get_plan()):
            raise InputError(
                "`preview=True` requires two snapshots within a constant phase of an lrkit "
                f"schedule, but the schedule is {self._get_plan().schedule}. Pass a shorter "
                "`every`, or use a schedule such as wsd or constant."
            )
        check_weights_can_be_swapped(model)

    def _should_preview(self, step: int) -> bool:
        """Return whether the weights at `step` have just been saved, and a preview is requested."""
        is_new_snapshot = self._is_saved(step) and step != self._last_preview_step
        return bool(self._preview_member_count) and is_new_snapshot

    def _evaluate_preview(
        self, model: nn.Module, step: int, evaluate_model: Callable[[], Mapping[str, Any]]
    ) -> dict[str, Any]:
        """Return the metrics of the preview after the snapshot at `step`, or none if none is due.

        Every rank must call this. Both evaluations start from the same random state.
        """
        self._last_preview_step = step
        schedule = self._get_plan().schedule
        if schedule is None:
            return {}
        self.wait_for_write()
        saved_steps = run_on_rank_zero(lambda: self.steps)
        member_steps = select_preview_steps(schedule, saved_steps, step, self._preview_member_count)
        if not member_steps:
            return {}
        device = next(model.parameters()).device
        with preserve_random_state(device):
            raw_metrics = evaluate_model()
        paths = [self.path(member_step) for member_step in member_steps]
        with preserve_random_state(device), use_mean_weights(model, paths):
            mean_metrics = evaluate_model()
        return {
            f"{prefix}{name}": value
            for prefix, metrics in [(MEAN_PREFIX, mean_metrics), (RAW_PREFIX, raw_metrics)]
            for name, value in metrics.items()
        }
