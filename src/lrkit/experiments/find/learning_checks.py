"""Detection of a model that does not learn at any learning rate."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from lrkit.data.dataset import Array
from lrkit.errors import NoLearningError

#: A smaller loss reduction, as a fraction of the untrained loss, may be rounding error.
MIN_RELATIVE_LOSS_REDUCTION = 1e-4
#: A mismatch penalty within this many standard errors of 0 may be batch noise.
MISMATCH_STANDARD_ERRORS = 3
#: With fewer batches, the standard error of the mismatch penalty is itself unreliable.
MIN_MISMATCH_BATCHES = 3
#: If the noise exceeds this fraction of the untrained loss, it may mask a real mismatch penalty,
#: and a model that learns would be rejected.
MAX_RELATIVE_MISMATCH_NOISE = 0.03
#: A larger loss reduction with no mismatch penalty suggests that the trials were spent on the
#: offset of unnormalized targets, and not that the labels are random.
TARGET_OFFSET_LOSS_REDUCTION = 0.5


class LearningEvidence(NamedTuple):
    """Measurements on each evaluation batch of a trial that did not diverge.

    Attributes:
        loss_reductions: The untrained loss minus the trial's loss.
        mismatch_penalties: The loss against the targets of other examples, minus the loss against
            the correct targets. Batches whose targets cannot be permuted are omitted.
    """

    loss_reductions: Array
    mismatch_penalties: Array


def check_losses_finite(untrained_losses: Iterable[float]) -> None:
    """Raise `NoLearningError` if a loss of the untrained model is NaN or infinite."""
    for loss in untrained_losses:
        if not math.isfinite(loss):
            raise NoLearningError(f"The loss is {loss} before training.")


def check_model_learns(
    evidence: LearningEvidence | None, untrained_loss: float, trials_description: str
) -> None:
    """Check that the best trial reduced the loss by using its inputs.

    Args:
        evidence: The measurements of the best trial, or None if every trial diverged.
        untrained_loss: The mean loss of the initial model on the evaluation batches.
        trials_description: A phrase for the message, such as "in trials of 50 steps".

    Raises:
        NoLearningError: The loss did not decrease, or only as it would with random labels.
    """
    if evidence is None:
        raise NoLearningError(
            f"No learning rate reduces the loss: it diverged {trials_description}."
        )
    mean_reduction = evidence.loss_reductions.mean()
    rounding_error = MIN_RELATIVE_LOSS_REDUCTION * abs(untrained_loss)
    if mean_reduction <= max(_compute_standard_error(evidence.loss_reductions), rounding_error):
        raise NoLearningError(
            f"No learning rate reduces the loss: it is {untrained_loss:.4g} before training, and "
            f"{untrained_loss - mean_reduction:.4g} at best {trials_description}."
        )
    # Learning the label frequencies reduces the loss too, even if the labels are random.
    if _is_independent_of_targets(evidence.mismatch_penalties, untrained_loss):
        advice = ""
        if mean_reduction > TARGET_OFFSET_LOSS_REDUCTION * abs(untrained_loss):
            advice = (
                " However, the trials mostly learned the mean of the targets: standardize the "
                "targets, or increase `cost` for longer trials, and search again."
            )
        raise NoLearningError(
            "No learning rate reduces the loss below that of a constant prediction: "
            f"{trials_description}, the outputs fit permuted labels as well as the correct ones.",
            advice,
        )


def _is_independent_of_targets(mismatch_penalties: Array, untrained_loss: float) -> bool:
    """Return whether the mismatch penalty is measured precisely and is not above the noise."""
    if len(mismatch_penalties) < MIN_MISMATCH_BATCHES:
        return False
    noise = MISMATCH_STANDARD_ERRORS * _compute_standard_error(mismatch_penalties)
    is_precise = noise <= MAX_RELATIVE_MISMATCH_NOISE * abs(untrained_loss)
    return is_precise and float(mismatch_penalties.mean()) <= noise


def _compute_standard_error(values: Array) -> float:
    """Return the standard error of the mean of `values`."""
    return float(values.std(ddof=1)) / math.sqrt(len(values))
