"""Short runs from the same weights on the same batches, which differ only in learning rate."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lrkit.data.dataset import Array
from lrkit.errors import InputError, NoLearningError
from lrkit.experiments.find.learning_checks import LearningEvidence, check_losses_finite
from lrkit.experiments.find.optimizers import clone_optimizer
from lrkit.experiments.find.suggestion import Trial
from lrkit.schedule import Schedule, constant, linear, points
from lrkit.training.batches import BatchSource
from lrkit.training.distributed import DistributedContext
from lrkit.training.setup import TrainingSetup
from lrkit.training.trainer import Trainer

#: Ten orders of magnitude, to cover any optimizer and any scale of the inputs.
SWEEP_LRS = [float(lr) for lr in np.geomspace(1e-7, 1e3, 24)]
#: A trial's loss is the mean over this last fraction of its batches, as a single batch is noisy.
EVALUATION_FRACTION = 0.3
#: About half as many steps as the run's warmup. With fewer, peaks that suit the run diverge.
TRIAL_WARMUP = "30%"
#: A learning rate that changes no weight. A schedule's peak cannot be 0.
NEGLIGIBLE_LR = 1e-30
#: A loss that exceeds the untrained loss by this multiple of its magnitude has diverged.
DIVERGENCE_LOSS_RATIO = 3
#: Divergence is tested on the median of this many steps, so that one spike does not stop a trial.
DIVERGENCE_CHECK_INTERVAL = 5


class TrialRunner:
    """Runs the sweep and the trials of one search.

    Call `evaluate_untrained_model` before `run_trial`.

    Args:
        setup: The task and its batches.
        optimizer: The optimizer that each trial clones.
        trial_steps: The number of steps in a trial.
        restore_state: Resets the model and the loader to their initial state.
        report_progress: Called with `completed_steps`, the learning rate and the loss.

    Attributes:
        completed_steps: The number of steps completed so far, over the sweep and all trials.
        evidence_by_peak: The measurements of each trial that did not diverge.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        optimizer: Optimizer,
        trial_steps: int,
        restore_state: Callable[[], None],
        report_progress: Callable[[int, float, float], None],
    ) -> None:
        self.trial_steps = trial_steps
        self.completed_steps = 0
        self.evidence_by_peak: dict[float, LearningEvidence] = {}
        self._setup = setup
        self._optimizer = optimizer
        self._restore_state = restore_state
        self._report_progress = report_progress
        self._first_evaluation_step = trial_steps - math.ceil(EVALUATION_FRACTION * trial_steps)
        self._untrained_losses: Array = np.empty(0)

    def run_sweep(self) -> list[Trial]:
        """Return the initial loss, and the loss after each step at an increasing learning rate.

        The sweep repeats one batch, so that it has no batch noise. It stops when it diverges.
        """
        trainer = self._create_trainer(
            points(list(enumerate(SWEEP_LRS))), _RepeatedBatch(self._setup), _TrialLoss(self._setup)
        )
        losses = self._train_until(trainer, 1)
        check_losses_finite(losses)
        max_loss = _compute_divergence_threshold(losses[0])
        while len(losses) < len(SWEEP_LRS) and losses[-1] <= max_loss:
            losses += self._train_until(trainer, trainer.step + 1)
        # A step's loss is computed before its update, so it reflects the previous learning rate.
        return [
            Trial(lr, loss if math.isfinite(loss) else math.inf)
            for lr, loss in zip([0.0, *SWEEP_LRS], losses, strict=False)
        ]

    def evaluate_untrained_model(self) -> float:
        """Return the initial model's mean loss on the batches that the trials are evaluated on."""
        schedule = constant(NEGLIGIBLE_LR, total=self.trial_steps)
        trainer = self._create_trainer(schedule, self._setup.batches, _TrialLoss(self._setup))
        trainer.seek(self._first_evaluation_step)
        self._untrained_losses = np.array(self._train_until(trainer, self.trial_steps))
        check_losses_finite(self._untrained_losses)
        return float(self._untrained_losses.mean())

    def run_trial(self, peak: float) -> Trial:
        """Warm up to `peak` and anneal to 0. A trial that diverges stops early."""
        schedule = linear(peak, total=self.trial_steps, warmup=TRIAL_WARMUP)
        trial_loss = _TrialLoss(self._setup)
        trainer = self._create_trainer(schedule, self._setup.batches, trial_loss)
        max_loss = _compute_divergence_threshold(self._untrained_losses.max())
        losses: list[float] = []
        for check_step in self._list_check_steps():
            trial_loss.measures_mismatch = check_step > self._first_evaluation_step
            losses += self._train_until(trainer, check_step)
            recent_loss = median(losses[-DIVERGENCE_CHECK_INTERVAL:])
            if not (math.isfinite(losses[-1]) and recent_loss <= max_loss):
                return Trial(peak, math.inf)
        evaluation_losses = np.array(losses[self._first_evaluation_step :])
        if not np.isfinite(evaluation_losses).all():
            return Trial(peak, math.inf)
        self.evidence_by_peak[peak] = LearningEvidence(
            loss_reductions=self._untrained_losses - evaluation_losses,
            mismatch_penalties=np.array(trial_loss.mismatch_penalties),
        )
        return Trial(peak, float(evaluation_losses.mean()))

    def _list_check_steps(self) -> list[int]:
        """Return the steps at which a trial pauses to test for divergence."""
        interval = DIVERGENCE_CHECK_INTERVAL
        periodic_steps = range(interval, self.trial_steps, interval)
        return sorted({*periodic_steps, self._first_evaluation_step, self.trial_steps})

    def _create_trainer(
        self, schedule: Schedule, batches: BatchSource, loss: "_TrialLoss"
    ) -> Trainer:
        """Reset the model, and return a trainer with a new clone of the optimizer."""
        self._restore_state()
        setup = self._setup
        if not setup.task.model.training:
            setup.task.model.train()
        task = replace(setup.task, loss=loss, optimizer=clone_optimizer(self._optimizer))
        settings = replace(setup.settings, schedule=str(schedule))
        return Trainer(replace(setup, task=task, settings=settings, batches=batches))

    def _train_until(self, trainer: Trainer, end_step: int) -> list[float]:
        """Train up to `end_step`, report progress, and return the loss of each step."""
        losses: list[float] = []
        while trainer.step < end_step:
            new_losses = trainer.train_until(end_step)
            losses += new_losses
            self.completed_steps += len(new_losses)
            lr = trainer.scheduler.schedule(trainer.step - 1)
            self._report_progress(self.completed_steps, lr, losses[-1])
        return losses


class _TrialLoss:
    """The task's loss, validated, with an optional second evaluation on permuted targets."""

    def __init__(self, setup: TrainingSetup) -> None:
        self.measures_mismatch = False
        self.mismatch_penalties: list[float] = []
        self._compute_loss = setup.task.compute_loss

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        loss = self._compute_loss(outputs, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            actual_output = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise InputError(
                f"`loss` must return a scalar tensor, the mean over the batch, got {actual_output}."
            )
        if not loss.requires_grad:
            raise NoLearningError("The loss has no gradient with respect to the weights.")
        if self.measures_mismatch and _can_permute_targets(outputs, targets):
            self._record_mismatch_penalty(outputs, targets, loss)
        return loss

    @torch.no_grad()
    def _record_mismatch_penalty(self, outputs: Tensor, targets: Tensor, loss: Tensor) -> None:
        penalty = float(self._compute_loss(outputs, targets.roll(1, 0)) - loss)
        # A penalty of exactly 0 with differing outputs means that the loss ignores its targets.
        if penalty != 0 or outputs.equal(outputs.roll(1, 0)):
            self.mismatch_penalties.append(penalty)


class _RepeatedBatch:
    """A batch source that yields one training batch indefinitely."""

    def __init__(self, setup: TrainingSetup) -> None:
        self._batches = setup.batches
        self.steps_per_epoch = setup.batches.steps_per_epoch

    def iterate_from(self, step: int, context: DistributedContext) -> Iterator[tuple[Any, float]]:
        return repeat(next(self._batches.iterate_from(step, context)))


def _can_permute_targets(outputs: Any, targets: Any) -> bool:
    """Return whether `targets` has one row for each of at least two rows of `outputs`."""
    if not all(isinstance(value, Tensor) and value.ndim for value in (outputs, targets)):
        return False
    return len(targets) == len(outputs) > 1


def _compute_divergence_threshold(untrained_loss: float) -> float:
    return untrained_loss + DIVERGENCE_LOSS_RATIO * abs(untrained_loss)
