"""The search: a budget of steps is divided among trials, whose results yield a suggestion."""

import warnings

from torch.optim import Optimizer

from lrkit.errors import InputError, ScheduleWarning
from lrkit.experiments.find.learning_checks import check_model_learns
from lrkit.experiments.find.model_state import preserve_model_state
from lrkit.experiments.find.optimizers import compute_lr_scales
from lrkit.experiments.find.peak_selection import LOSS_TOLERANCE, TrialResults, select_initial_peak
from lrkit.experiments.find.suggestion import Suggestion, Trial
from lrkit.experiments.find.trials import EVALUATION_FRACTION, SWEEP_LRS, TrialRunner
from lrkit.schedule import linear
from lrkit.training.schedules import MAX_TRAINING_STEPS
from lrkit.training.setup import TrainingSetup
from lrkit.training.training_loop import ProgressCallback

SUGGESTED_WARMUP = "10%"
#: A smaller budget would leave the trials too short to rank their peaks.
MIN_BUDGET_STEPS = 80
#: A higher `cost` is more likely a step count passed by mistake than a fraction of the run.
MAX_COST = 100
TARGET_TRIAL_COUNT = 6
#: A budget up to this size is divided among one trial fewer, as shorter trials favor low peaks.
SMALL_BUDGET_STEPS = 200
#: Diverged trials stop early and leave steps for more. This ends a search in which all diverge.
MAX_TRIAL_COUNT = 12
#: A trial is no longer than the run, unless that would leave it no steps to warm up and anneal.
MIN_TRIAL_STEPS = 10
#: A low training loss indicates memorization only if the trial repeated its examples.
MIN_MEMORIZATION_EPOCHS = 2
#: The fraction of the untrained loss below which a trial counts as having fitted its examples.
MEMORIZATION_LOSS_FRACTION = 0.25


def search_schedule(
    setup: TrainingSetup,
    optimizer: Optimizer,
    total_steps: int,
    cost: float,
    progress: ProgressCallback | None,
) -> Suggestion:
    """Run the sweep and the trials, and suggest a schedule.

    Args:
        setup: The task and its batches. The model is trained in place, and restored.
        optimizer: The optimizer that each trial clones.
        total_steps: The length of the run to suggest a schedule for.
        cost: The budget of the search, as a fraction of `total_steps`.
        progress: Called with the completed steps, the budget, the learning rate and the loss.

    Raises:
        InputError: `cost` or `total_steps` is out of range.
        NoLearningError: No learning rate reduces the loss.
    """
    budget_steps = _compute_budget_steps(total_steps, cost)
    lr_scales = compute_lr_scales(optimizer)

    def report_progress(completed_steps: int, lr: float, loss: float) -> None:
        if progress:
            progress(completed_steps, budget_steps, lr, loss)

    with (
        preserve_model_state(setup.task, optimizer) as restore_state,
        warnings.catch_warnings(action="ignore", category=ScheduleWarning),  # short trial warmups
    ):
        trial_steps = _compute_trial_steps(budget_steps, total_steps)
        runner = TrialRunner(setup, optimizer, trial_steps, restore_state, report_progress)
        sweep = runner.run_sweep()
        results = _run_trials(runner, sweep, budget_steps)

    check_model_learns(
        runner.evidence_by_peak.get(results.best_trial.peak),
        results.untrained_loss,
        f"in trials of {trial_steps:,} steps at peaks from {results.trials[0].peak:.2g} to "
        f"{results.trials[-1].peak:.2g}",
    )
    trial_epochs = trial_steps / setup.batches.steps_per_epoch
    peak, peak_reason = results.select_final_peak(_has_memorized(results, trial_epochs))
    rounded_peak = float(f"{peak:.2g}")
    sentences = [
        *_explain_peak(results, trial_steps, peak_reason),
        *_explain_shape(lr_scales),
        *_explain_cost(runner.completed_steps, total_steps),
    ]
    return Suggestion(
        schedule=linear(rounded_peak, warmup=SUGGESTED_WARMUP).bind(steps=total_steps),
        reason=" ".join(sentences),
        sweep=tuple(sweep),
        trials=tuple(results.trials),
        good_peaks=results.good_peak_range,
        untrained_loss=results.untrained_loss,
        trial_updates=trial_steps,
        updates=runner.completed_steps,
        lr_scales=tuple(lr_scales),
        notes=tuple(setup.dataset_info.get("notes", ())),
        data=setup.dataset_info,
    )


def _compute_budget_steps(total_steps: int, cost: float) -> int:
    if not 0 < cost <= MAX_COST:
        raise InputError(
            f"`cost` is a fraction of one run, and must be above 0 and at most {MAX_COST}, got "
            f"{cost}."
        )
    if total_steps > MAX_TRAINING_STEPS:
        raise InputError(f"`steps` must be at most {MAX_TRAINING_STEPS:,}, got {total_steps:,}.")
    return max(int(cost * total_steps), MIN_BUDGET_STEPS)


def _compute_trial_steps(budget_steps: int, total_steps: int) -> int:
    """Divide the steps left by the sweep among the trials and the untrained model's evaluation."""
    trial_count = TARGET_TRIAL_COUNT
    if budget_steps <= SMALL_BUDGET_STEPS:
        trial_count -= 1
    # One step is reserved for rounding up the number of evaluation batches.
    available_steps = budget_steps - len(SWEEP_LRS) - 1
    max_trial_steps = int(available_steps / (trial_count + EVALUATION_FRACTION))
    return min(max_trial_steps, max(total_steps, MIN_TRIAL_STEPS))


def _run_trials(runner: TrialRunner, sweep: list[Trial], budget_steps: int) -> TrialResults:
    """Run trials until the next one would exceed `budget_steps`."""
    untrained_loss = runner.evaluate_untrained_model()
    results = TrialResults([runner.run_trial(select_initial_peak(sweep))], untrained_loss)
    while (
        runner.completed_steps + runner.trial_steps <= budget_steps
        and len(results.trials) < MAX_TRIAL_COUNT
    ):
        results = results.add_trial(runner.run_trial(results.select_next_peak()))
    return results


def _has_memorized(results: TrialResults, trial_epochs: float) -> bool:
    """Return whether the best trial nearly memorized the training set."""
    max_loss = MEMORIZATION_LOSS_FRACTION * results.untrained_loss
    return trial_epochs >= MIN_MEMORIZATION_EPOCHS and 0 <= results.best_trial.loss < max_loss


def _explain_peak(results: TrialResults, trial_steps: int, peak_reason: str) -> list[str]:
    best_trial = results.best_trial
    lower_bound, upper_bound = results.good_peak_range
    sentences = [
        f"Of {len(results.trials)} annealed trials of {trial_steps:,} steps, the one with peak "
        f"{best_trial.peak:.2g} reduced the loss most, from {results.untrained_loss:.3g} to "
        f"{best_trial.loss:.3g}.",
        f"Peaks from {lower_bound:.2g} to {upper_bound:.2g} achieve at least "
        f"{1 - LOSS_TOLERANCE:.0%} of that reduction.",
        peak_reason,
    ]
    if best_trial in (results.trials[0], results.trials[-1]):
        sentences.append(
            "The best trial is at the edge of the searched range, so a better peak may lie outside."
        )
    return sentences


def _explain_shape(lr_scales: list[float]) -> list[str]:
    sentences = [f"The {SUGGESTED_WARMUP} warmup and the linear decay to 0 are fixed defaults."]
    if set(lr_scales) != {1}:
        scale_list = ", ".join(f"{scale:.3g}" for scale in lr_scales)
        sentences.append(
            f"The parameter groups kept their ratios: set an lr_scale of {scale_list}."
        )
    return sentences


def _explain_cost(search_steps: int, total_steps: int) -> list[str]:
    sentences = [
        f"The search took {search_steps:,} steps, {search_steps / total_steps:.0%} of the run."
    ]
    if total_steps < MIN_BUDGET_STEPS:
        sentences.append(
            f"A run of fewer than {MIN_BUDGET_STEPS} steps is too short to divide among trials."
        )
    return sentences
