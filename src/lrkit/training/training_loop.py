"""The training loop, which is the same for every device and any number of processes."""

import math
import signal
import time
from collections.abc import Callable, Collection

from lrkit.errors import StoppedError
from lrkit.training.checkpointing import CheckpointManager
from lrkit.training.evaluation import evaluate_model
from lrkit.training.metrics_logging import MetricsLogger
from lrkit.training.previews import evaluate_preview
from lrkit.training.signals import capture_stop_signals
from lrkit.training.trainer import Trainer

#: A function of the completed steps, the total steps, the last learning rate and the recent loss.
ProgressCallback = Callable[[int, int, float, float], None]

#: The cross-entropy that indicates divergence. That of a uniform 50,000-class prediction is 11.
_DIVERGED_CROSS_ENTROPY = 1000.0


class TrainingLoop:
    """Alternates training steps with logging, evaluation and checkpoints, equally on all ranks.

    `preview_last` is the maximum number of snapshots in a preview, or None for no previews.
    """

    def __init__(
        self,
        trainer: Trainer,
        checkpoint_manager: CheckpointManager,
        logger: MetricsLogger,
        progress: ProgressCallback | None,
        preview_last: int | None = None,
    ) -> None:
        self._trainer = trainer
        self._setup = trainer.setup
        self._checkpoint_manager = checkpoint_manager
        self._logger = logger
        self._progress = progress
        self._preview_last = preview_last
        uses_cross_entropy = self._setup.task.loss is None or self._setup.preset is not None
        self._divergence_threshold = _DIVERGED_CROSS_ENTROPY if uses_cross_entropy else math.inf

    def train_to_end(
        self, evaluation_steps: Collection[int], saving_steps: Collection[int]
    ) -> int | None:
        """Train until the schedule ends or the run diverges.

        Args:
            evaluation_steps: The step counts at which the incumbent is evaluated.
            saving_steps: Those at which weights are saved. Both include the end of every cycle
                and of the run.

        Returns:
            The index of the step that diverged, or None.

        Raises:
            StoppedError: A process received SIGINT or SIGTERM, and a checkpoint was saved.
        """
        trainer = self._trainer
        with capture_stop_signals() as signals:
            self._evaluate_preview_if_due()  # a checkpoint precedes the preview of its step
            for stop_step in sorted({*evaluation_steps, *saving_steps}):
                while trainer.step < stop_step:
                    diverged_step = self._train_and_log_steps(stop_step)
                    if diverged_step is not None:
                        return diverged_step
                    is_stopping = trainer.strategy.is_true_on_any_rank(bool(signals))
                    if trainer.step in evaluation_steps:
                        if not trainer.has_finite_weights():
                            return trainer.step - 1
                        self._evaluate_incumbent()
                    self._save_if_due(trainer.step in saving_steps, is_stopping)
                    if is_stopping and trainer.step < self._setup.steps:
                        raise StoppedError(
                            f"Stopped and saved at step {trainer.step}. The same command resumes.",
                            signals[0] if signals else signal.SIGTERM,
                        )
        return None

    def _train_and_log_steps(self, stop_step: int) -> int | None:
        """Call `train_until` once, and return the index of a step that diverged, if any."""
        first_step = self._trainer.step
        start_time = time.perf_counter()
        losses = self._trainer.train_until(stop_step)
        self._checkpoint_manager.history.seconds += time.perf_counter() - start_time

        diverged_step = None
        for index, loss in enumerate(losses):
            if math.isnan(loss) or abs(loss) >= self._divergence_threshold:
                diverged_step = first_step + index
                losses = losses[: index + 1]
                break
        self._logger.log_losses(first_step, losses)
        if self._progress:
            last_lr = self._setup.schedule(self._trainer.step - 1)
            mean_loss = sum(losses) / len(losses)
            self._progress(self._trainer.step, self._setup.steps, last_lr, mean_loss)
        return diverged_step

    def _evaluate_incumbent(self) -> None:
        """Evaluate the weights, unless an earlier snapshot remains the incumbent."""
        trainer = self._trainer
        history = self._checkpoint_manager.history
        if history.snapshot_steps and trainer.step not in self._setup.cycle_ends:
            return
        metrics = trainer.strategy.run_with_full_model(
            lambda: evaluate_model(self._setup, trainer.model)
        )
        history.evaluations.append(
            {"step": trainer.step, "test_error": metrics.error, "test_loss": metrics.loss}
        )
        if metrics.error is not None:
            self._logger.log_test_error(trainer.step, metrics.error)

    def _save_if_due(self, is_saving_step: bool, is_stopping: bool) -> None:
        is_due = is_saving_step or is_stopping or self._checkpoint_manager.is_checkpoint_due()
        if not (is_due and self._trainer.has_finite_weights()):
            return
        if is_saving_step:
            self._checkpoint_manager.save_weights()
            self._evaluate_preview_if_due()
        else:
            self._checkpoint_manager.save_checkpoint()

    def _evaluate_preview_if_due(self) -> None:
        trainer = self._trainer
        manager = self._checkpoint_manager
        last = self._preview_last
        previews = manager.history.previews
        if last is None or (previews and previews[-1]["step"] == trainer.step):
            return
        batches = trainer.get_recent_batches()
        preview = trainer.strategy.run_with_full_model(
            lambda: evaluate_preview(self._setup, manager.snapshots, trainer.step, last, batches)
        )
        if preview:
            previews.append(preview)
            self._logger.log_preview(preview)
            if trainer.step == self._setup.steps:  # an extension inherits the checkpoint's previews
                manager.save_checkpoint()
