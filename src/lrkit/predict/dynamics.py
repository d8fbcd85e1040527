"""The two regressors of the loss model, progress and noise, for any learning rate sequence.

With u the learning rate divided by the peak:

    w ← w + λ·u·(u − w), from w0                squared weight norm under weight decay
    e = u/√w                                    effective learning rate
    P = Σ e                                     progress
    N = Σₖ Δ(eₖ^p)·(1 − (1 + (P − Pₖ)/τ)^−β)    noise: e^p filtered by a power-law kernel

The kernel is approximated by a sum of exponentials, so that each term is a first-order linear
recurrence. The recurrences advance by cells, which are step ranges with a nearly linear learning
rate. A typical schedule has a few hundred cells, however many steps it has.
"""

import math
from typing import NamedTuple

import numpy as np

from lrkit.array_types import FloatArray, IndexArray
from lrkit.errors import InputError

#: The quadrature nodes of the kernel: decay constants that are evenly spaced in their logarithm.
_LOG_NODE_SPACING = 1.25
_KERNEL_DECAY_CONSTANTS = np.exp(np.arange(-16, 2, _LOG_NODE_SPACING))
#: Prevents a division by zero in a cell whose learning rate is 0.
_MIN_PROGRESS_INCREMENT = 1e-12

#: The number of cells per unit of log(1 + step / _EARLY_STEP_SCALE), and per unit change of √u.
_CELLS_PER_LOG_STEP = 20
_EARLY_STEP_SCALE = 100
_CELLS_PER_SQRT_LR_CHANGE = 30
#: A step that changes √u by more than this many cells is a discontinuity, and a separate cell.
_DISCONTINUITY_CELLS = 0.5
#: Bounds the memory: a cycle takes up to 60 cells, and a cell takes 5 kB.
_MAX_CELLS = 100_000


class NonlinearParameters[Value](NamedTuple):
    """The parameters on which the loss depends nonlinearly, as scalars or as a batch of arrays.

    Attributes:
        alpha: The exponent α of the progress.
        p: The exponent of the effective learning rate in the noise.
        tau: The scale τ of the kernel, in units of progress.
        beta: The exponent β of the kernel.
        lam: The relaxation constant λ of the squared weight norm.
        w0: The initial squared weight norm.
    """

    alpha: Value
    p: Value
    tau: Value
    beta: Value
    lam: Value
    w0: Value


class _StepRanges(NamedTuple):
    """The statistics of u in several step ranges, each as a column with one row per range."""

    lr_sum: FloatArray
    mean_lr: FloatArray
    last_lr: FloatArray


class EvaluationPoints(NamedTuple):
    """The steps at which the regressors are evaluated.

    Attributes:
        cell_indices: The cell that contains each step.
        partial_cells: The range from the start of that cell to the step.
        effective_times: Σ√u up to each step, a time scale that needs no fitted parameter.
    """

    cell_indices: IndexArray
    partial_cells: _StepRanges
    effective_times: FloatArray


class DiscretizedSchedule:
    """The learning rates of one run, divided into cells.

    Args:
        relative_lrs: The learning rates divided by the peak.
        stride: The number of steps that each element of `relative_lrs` represents.

    Raises:
        InputError: The schedule has too many cycles.
    """

    def __init__(self, relative_lrs: FloatArray, stride: float = 1) -> None:
        sqrt_lrs = np.sqrt(relative_lrs)
        self._stride = stride
        # The leading 0 makes index t refer to the state after t steps.
        self._lrs = np.append(0.0, relative_lrs)
        self._cumulative_lrs = np.cumsum(self._lrs)
        self._cumulative_sqrt_lrs = np.append(0.0, np.cumsum(sqrt_lrs))
        self._cell_edges = _compute_cell_edges(sqrt_lrs, stride)
        self._cells = self._summarize_ranges(self._cell_edges[:-1], self._cell_edges[1:])

    @property
    def cell_count(self) -> int:
        return len(self._cell_edges)

    def locate_steps(self, steps: IndexArray) -> EvaluationPoints:
        """Return the position of each of `steps` in the cells."""
        cell_indices = np.searchsorted(self._cell_edges, steps, "right") - 1
        partial_cells = self._summarize_ranges(self._cell_edges[cell_indices], steps)
        effective_times = self._stride * self._cumulative_sqrt_lrs[steps]
        return EvaluationPoints(cell_indices, partial_cells, effective_times)

    def compute_regressors(
        self, parameters: NonlinearParameters[FloatArray], points: EvaluationPoints
    ) -> tuple[FloatArray, FloatArray]:
        """Compute the progress P and the noise N.

        Args:
            parameters: A batch of parameter sets.
            points: The result of `locate_steps`.

        Returns:
            P and N, each with a row per point and a column per parameter set.
        """
        # The state at every cell edge. The noise target is e^p, which N follows with a lag.
        edge_norms = _solve_recurrence(*_get_norm_update(parameters, self._cells), parameters.w0)
        cell_progress, edge_targets = _compute_progress_and_noise_target(
            parameters, self._cells, edge_norms[:-1], edge_norms[1:]
        )
        edge_progress = np.cumsum(np.insert(cell_progress, 0, 0, axis=0), axis=0)
        edge_targets = np.insert(edge_targets, 0, 0, axis=0)
        lag_update = _get_lag_update(cell_progress, np.diff(edge_targets, axis=0))
        edge_lags = _solve_recurrence(*lag_update, 0.0)

        # One more update advances the state from the preceding edge to each point.
        indices = points.cell_indices
        multiplier, increment = _get_norm_update(parameters, points.partial_cells)
        norms = multiplier * edge_norms[indices] + increment
        partial_progress, targets = _compute_progress_and_noise_target(
            parameters, points.partial_cells, edge_norms[indices], norms
        )
        multiplier, increment = _get_lag_update(partial_progress, targets - edge_targets[indices])
        lags = multiplier * edge_lags[indices] + increment

        filtered_targets = targets[..., None] - lags
        noise = np.einsum("pbn,bn->pb", filtered_targets, _compute_kernel_weights(parameters))
        return edge_progress[indices] + partial_progress, noise

    def _summarize_ranges(self, starts: IndexArray, ends: IndexArray) -> _StepRanges:
        lr_sums = self._cumulative_lrs[ends] - self._cumulative_lrs[starts]
        mean_lrs = lr_sums / np.maximum(ends - starts, 1)
        return _StepRanges(
            lr_sum=self._stride * lr_sums[:, None],
            mean_lr=mean_lrs[:, None],
            last_lr=self._lrs[ends, None],
        )


def _compute_cell_edges(sqrt_lrs: FloatArray, stride: float) -> IndexArray:
    """Return cell edges that are dense early in the run and wherever √u changes."""
    cells_for_lr_change = _CELLS_PER_SQRT_LR_CHANGE * np.abs(np.diff(sqrt_lrs, prepend=0))
    log_steps = np.log1p(np.arange(len(sqrt_lrs)) / (_EARLY_STEP_SCALE / stride))
    cell_coordinates = np.cumsum(cells_for_lr_change) + _CELLS_PER_LOG_STEP * log_steps
    is_cell_end = np.diff(np.floor(cell_coordinates), prepend=0) > 0
    is_cell_end[:-1] |= cells_for_lr_change[1:] > _DISCONTINUITY_CELLS
    edges = np.append(0, np.flatnonzero(is_cell_end) + 1)
    if len(edges) > _MAX_CELLS:
        raise InputError(
            f"The learning rate oscillates too often: it needs {len(edges):,} cells, and the limit "
            f"is {_MAX_CELLS:,}. The law supports about 1,500 cycles per run."
        )
    return edges


def _get_norm_update(
    parameters: NonlinearParameters[FloatArray], ranges: _StepRanges
) -> tuple[FloatArray, FloatArray]:
    """Return the multiplier and the increment that advance w across each range."""
    multiplier = np.exp(-parameters.lam * ranges.lr_sum)
    return multiplier, (1 - multiplier) * ranges.mean_lr


def _compute_progress_and_noise_target(
    parameters: NonlinearParameters[FloatArray],
    ranges: _StepRanges,
    start_norms: FloatArray,
    end_norms: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the increment of P across each range, and e^p at the end of the range."""
    progress_increments = ranges.lr_sum / np.sqrt((start_norms + end_norms) / 2)
    effective_lrs = ranges.last_lr / np.sqrt(end_norms)
    return progress_increments, effective_lrs**parameters.p


def _get_lag_update(
    progress_increments: FloatArray, target_increments: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the multiplier and the increment that advance the lags across each range.

    A lag is the noise target minus its exponentially filtered value. The last axis indexes the
    kernel's nodes. The update is exact for a target that is linear in P within the range.
    """
    progress_increments = np.maximum(progress_increments, _MIN_PROGRESS_INCREMENT)
    exponents = progress_increments[..., None] * -_KERNEL_DECAY_CONSTANTS
    relative_change = np.expm1(exponents)
    return 1 + relative_change, target_increments[..., None] * (relative_change / exponents)


def _compute_kernel_weights(parameters: NonlinearParameters[FloatArray]) -> FloatArray:
    """Return the quadrature weights, with a row per parameter set and a column per node.

    (1 + c/τ)^−β is the expectation of exp(−ρc) for ρ ~ Gamma(shape β, scale 1/τ).
    """
    scaled_nodes = np.outer(parameters.tau, _KERNEL_DECAY_CONSTANTS)
    normalizers = np.array([[_LOG_NODE_SPACING / math.gamma(beta)] for beta in parameters.beta])
    exponents = parameters.beta[:, None]
    weights: FloatArray = normalizers * scaled_nodes**exponents * np.exp(-scaled_nodes)
    return weights


def _solve_recurrence(
    multipliers: FloatArray, increments: FloatArray, initial_value: FloatArray | float
) -> FloatArray:
    """Return x[0] = `initial_value` and every x[i + 1] = multipliers[i]·x[i] + increments[i].

    This is a parallel prefix scan: composing the updates in pairs gives a recurrence of half the
    length for the even elements, and the odd elements follow from those.
    """
    values = np.empty((len(multipliers) + 1, *multipliers.shape[1:]))
    if len(multipliers) < 2:
        values[0] = initial_value
    else:
        pair_multipliers = multipliers[1::2] * multipliers[:-1:2]
        pair_increments = multipliers[1::2] * increments[:-1:2] + increments[1::2]
        values[::2] = _solve_recurrence(pair_multipliers, pair_increments, initial_value)
    values[1::2] = multipliers[::2] * values[:-1:2] + increments[::2]
    return values
