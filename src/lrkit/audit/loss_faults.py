"""Detection of a training loss that diverges, or that does not decrease."""

from typing import NamedTuple

import numpy as np

from lrkit.array_types import BoolArray, FloatArray
from lrkit.audit import faults
from lrkit.audit.faults import Fault
from lrkit.identification.features import find_rises
from lrkit.identification.samples import Samples
from lrkit.logs import Log, Series

#: Fewer finite losses than this do not separate a trend from noise.
_MIN_LOSS_COUNT = 5

#: The first and the last losses are averaged over one in this many rows.
_WINDOW_DIVISOR = 10
#: A decrease counts if it exceeds this fraction of the initial loss, plus this many times the
#: noise of the window's mean or of the single first loss.
_MIN_RELATIVE_DECREASE = 0.01
_MEAN_NOISE_MULTIPLE = 3
_SINGLE_NOISE_MULTIPLE = 4

#: Fewer final zeros than this may be batches that the model fits perfectly.
_MIN_ZERO_COUNT = 3
#: The drop to 0 is abrupt if this many preceding losses all exceed this fraction of the first.
_PRECEDING_LOSS_COUNT = 5
_MIN_PRECEDING_LOSS_FRACTION = 0.1
#: Over more epochs than this between two rows, the loss may have reached 0 by training.
_MAX_ZEROING_EPOCHS = 2

#: Losses are compared as medians of up to this many bins, so that a spike has no effect.
_MAX_BIN_COUNT = 20
#: The initial loss is at least the median of this many rows: the first bin may mask a fast decay.
_INITIAL_LOSS_COUNT = 3
#: An exploded loss exceeds this multiple of the initial loss, and this absolute value, which
#: excludes a loss that starts near 0.
_EXPLOSION_RATIO = 5
_MIN_EXPLODED_LOSS = 1
#: Its largest increase between bins is this many times that of steady growth, as an RL loss may
#: show. As a fraction of the total increase, that limit is clipped to this range.
_MIN_ABRUPTNESS = 2.5
_ABRUPT_FRACTION_RANGE = (0.2, 0.6)
#: A loss has regressed if it decreased by this ratio, then increased by this ratio, and lost this
#: fraction of its progress.
_MIN_PROGRESS_RATIO = 1.5
_MIN_REGRESSION_RATIO = 2
_MIN_LOST_PROGRESS = 0.6
#: Either increase exceeds this many times the noise.
_INCREASE_NOISE_MULTIPLE = 6
#: The divergence starts at half the increase, or at this multiple of the initial loss if lower.
#: Exponential growth reaches half of its increase only near its end.
_ONSET_RATIO = 3


class _Divergence(NamedTuple):
    """The position at which a loss diverges, and a phrase that completes "The loss ..."."""

    position: float
    description: str


def detect_divergence(log: Log, samples: Samples) -> list[Fault]:
    """Detect a loss that diverges and does not recover.

    Args:
        log: The source of the loss, and of the recorded status of an lrkit run.
        samples: The learning rates of `log`.

    Returns:
        One `loss-diverged` fault, or none.
    """
    divergence = None
    if log.loss:
        divergence = (
            _detect_nonfinite_loss(log.loss)
            or _detect_zeroed_loss(log.loss, log)
            or _detect_increased_loss(log.loss, samples)
        )
    if log.diverged and not divergence:
        divergence = _Divergence(float(log.positions[-1]), "diverges")
    return [faults.build_divergence_fault(log, *divergence)] if divergence else []


def is_loss_stagnant(loss: Series) -> bool:
    """Return whether the loss ends no lower than it began, apart from noise."""
    _, values = _select_finite(loss)
    if len(values) < _MIN_LOSS_COUNT:
        return False
    window_size = max(len(values) // _WINDOW_DIVISOR, 2)
    noise = _estimate_noise(values)
    initial_loss = values[:window_size].mean()
    final_loss = values[-window_size:].mean()
    min_decrease = _MIN_RELATIVE_DECREASE * abs(initial_loss)
    mean_noise = _MEAN_NOISE_MULTIPLE * noise / window_size**0.5
    has_mean_loss_decreased = initial_loss - final_loss > min_decrease + mean_noise
    is_below_first_loss = values[0] - final_loss > min_decrease + _SINGLE_NOISE_MULTIPLE * noise
    return not (has_mean_loss_decreased or is_below_first_loss)


def _detect_nonfinite_loss(loss: Series) -> _Divergence | None:
    """Detect final NaN or infinite values. A single one is ignored if the loss recovered before."""
    is_finite = np.isfinite(loss.values)
    is_recurring_spike = len(is_finite) > 2 and is_finite[-2] and not is_finite[:-1].all()
    if is_finite[-1] or is_recurring_spike:
        return None
    return _Divergence(float(loss.positions[_find_suffix_start(~is_finite)]), "is NaN or infinite")


def _detect_zeroed_loss(loss: Series, log: Log) -> _Divergence | None:
    """Detect a loss that drops abruptly to exactly 0 and stays there."""
    positions, values = _select_finite(loss)
    if len(values) < _MIN_LOSS_COUNT or values.min() < 0:
        return None
    index = _find_suffix_start(values == 0)
    if not 0 < index <= len(values) - _MIN_ZERO_COUNT:
        return None
    preceding_losses = values[:index][-_PRECEDING_LOSS_COUNT:]
    if preceding_losses.min() <= _MIN_PRECEDING_LOSS_FRACTION * values[0]:
        return None
    if log.axis == "epoch" and positions[index] - positions[index - 1] > _MAX_ZEROING_EPOCHS:
        return None
    return _Divergence(float(positions[index]), "is exactly 0, which is how some trainers log NaN,")


def _detect_increased_loss(loss: Series, samples: Samples) -> _Divergence | None:
    """Detect a loss that explodes, or that regresses although the learning rate does not rise."""
    positions, values = _select_finite(loss)
    if len(values) < _MIN_LOSS_COUNT or values.min() < 0:
        return None
    bins = np.array_split(values, min(_MAX_BIN_COUNT, len(values) // 2))
    medians = np.array([np.median(bin_values) for bin_values in bins])
    initial_loss = max(medians[0], np.median(values[:_INITIAL_LOSS_COUNT]))
    best_loss = medians.min()
    final_loss = medians[-1]
    increase = final_loss - best_loss

    abrupt_fraction = np.clip(_MIN_ABRUPTNESS / len(medians), *_ABRUPT_FRACTION_RANGE)
    is_abrupt = np.diff(medians).max() > abrupt_fraction * increase
    explosion_threshold = max(_EXPLOSION_RATIO * initial_loss, _MIN_EXPLODED_LOSS)
    has_exploded = is_abrupt and final_loss > explosion_threshold
    has_regressed = (
        initial_loss > _MIN_PROGRESS_RATIO * best_loss
        and final_loss > _MIN_REGRESSION_RATIO * best_loss
        and increase > _MIN_LOST_PROGRESS * (initial_loss - best_loss)
        and not find_rises(samples)
    )
    if not (has_exploded or has_regressed):
        return None
    if increase <= _INCREASE_NOISE_MULTIPLE * _estimate_noise(values):
        return None
    onset_loss = min((best_loss + final_loss) / 2, _ONSET_RATIO * initial_loss)
    index = min(_find_suffix_start(values > onset_loss), len(values) - 1)
    description = f"increases from {best_loss:.3g} to {final_loss:.3g} and stays high"
    return _Divergence(float(positions[index]), description)


def _select_finite(loss: Series) -> tuple[FloatArray, FloatArray]:
    """Return the positions and the values of the finite losses."""
    is_finite = np.isfinite(loss.values)
    if is_finite.all():  # avoids a copy of a long log
        return loss.positions, loss.values
    return loss.positions[is_finite], loss.values[is_finite]


def _estimate_noise(values: FloatArray) -> float:
    """Return the median absolute difference between consecutive values."""
    return float(np.median(np.abs(np.diff(values))))


def _find_suffix_start(mask: BoolArray) -> int:
    """Return the index from which `mask` is true to the end."""
    return 0 if mask.all() else len(mask) - int(mask[::-1].argmin())
