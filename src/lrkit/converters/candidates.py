"""The constructor calls that may reproduce a sequence of learning rates, the simplest first."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from lrkit import schedule as constructors
from lrkit.array_types import IndexArray
from lrkit.converters.estimation import (
    estimate_cosines,
    estimate_polynomials,
    estimate_ramp_ends,
    find_first_true,
)
from lrkit.converters.samples import FLOAT32_PRECISION, LrSamples
from lrkit.schedule import Schedule
from lrkit.schedule.curves import SHAPES

#: A deferred constructor call, which raises a `ScheduleError` if its arguments are invalid.
type Candidate = Callable[[], Schedule]

#: A longer list of milestones would not be readable.
_MAX_MILESTONES = 50
_COMMON_PERIOD_MULTIPLIERS = range(1, 11)
#: PyTorch's "triangular" and "triangular2" modes.
_COMMON_HEIGHT_DECAYS = (1, 0.5)


class CandidateGenerator:
    """Proposes a constructor call for each curve type, with arguments estimated from samples.

    Args:
        samples: The learning rates. The warmup is their initial, strictly increasing part.
        is_unbounded: Whether the candidates must have no total.
    """

    def __init__(self, samples: LrSamples, is_unbounded: bool) -> None:
        self._samples = samples
        self._total = None if is_unbounded else len(samples)
        self._warmup = find_first_true(np.diff(samples.values) <= 0)
        self._after_warmup = samples[self._warmup :]
        self._first_lr = samples.get_rounded_lr(0)
        self._peak = samples.get_rounded_lr(self._warmup)

    def generate_candidates(self) -> Iterator[Candidate]:
        """Yield the candidates lazily, since most searches end early."""
        if self._warmup == len(self._samples) - 1 > 0:
            yield from self._generate_increasing_ramps()
        yield self._create_candidate(constructors.constant)
        yield from self._generate_linear_and_cosine_decays()
        change_steps = self._warmup + 1 + np.flatnonzero(np.diff(self._after_warmup.values))
        if len(change_steps) == 0:
            return
        yield from self._generate_geometric_decays(change_steps)
        yield from self._generate_shaped_decays(decay_start=int(change_steps[0]) - 1)
        for floor, power in estimate_polynomials(self._after_warmup):
            yield self._create_candidate(constructors.polynomial, floor, power=power)
        yield from self._generate_restarts()
        yield from self._generate_triangular_cycles()

    def _create_candidate(
        self, constructor: Callable[..., Schedule], floor: float = 0.0, **arguments: Any
    ) -> Candidate:
        """Bind the peak, total and warmup of the samples. `arguments` take precedence."""
        needs_warmup_from = self._warmup > 0 and self._first_lr != floor
        common_arguments = {
            "total": self._total,
            "floor": floor,
            "warmup": self._warmup,
            "warmup_from": self._first_lr if needs_warmup_from else None,
        }
        return partial(constructor, self._peak, **(common_arguments | arguments))

    def _generate_increasing_ramps(self) -> Iterator[Candidate]:
        for shape in SHAPES:
            for end_lr in estimate_ramp_ends(self._samples, shape):
                yield partial(constructors.ramp, self._first_lr, end_lr, len(self._samples), shape)

    def _generate_linear_and_cosine_decays(self) -> Iterator[Candidate]:
        for floor in estimate_ramp_ends(self._after_warmup, "linear"):
            yield self._create_candidate(constructors.linear, floor)
        for floor in estimate_ramp_ends(self._after_warmup, "cosine"):
            yield self._create_candidate(constructors.cosine, floor)
            yield self._create_candidate(constructors.one_cycle, floor, warmup_from=self._first_lr)

    def _generate_geometric_decays(self, change_steps: IndexArray) -> Iterator[Candidate]:
        """Yield the decays that the first change of the learning rate determines."""
        samples = self._samples
        first_change = int(change_steps[0])
        last_lr = samples.get_rounded_lr(-1)
        ratio = samples.values[first_change] / samples.values[self._warmup]
        factor = samples.round_to_literal(ratio)
        if first_change == self._warmup + 1:
            for floor in (0, last_lr):
                yield self._create_candidate(
                    constructors.exponential, floor, factor=factor, every=1
                )
            yield self._create_candidate(constructors.inverse_sqrt)
        yield self._create_candidate(constructors.step_decay, factor=factor, every=first_change)
        # An unbounded source that still changes in its second half may have further milestones.
        has_all_milestones = self._total is not None or change_steps[-1] < len(samples) / 2
        if has_all_milestones and len(change_steps) <= _MAX_MILESTONES:
            milestones = change_steps.tolist()
            yield self._create_candidate(constructors.multistep, factor=factor, at=milestones)
        yield self._create_candidate(
            constructors.step_decay, last_lr, factor=factor, every=first_change
        )

    def _generate_shaped_decays(self, decay_start: int) -> Iterator[Candidate]:
        """Yield a `wsd` of each shape, or a `ramp` if no step precedes the decay."""
        decay_steps = len(self._samples) - decay_start
        for shape in SHAPES:
            for floor in estimate_ramp_ends(self._samples[decay_start:], shape):
                if decay_start == 0:
                    yield partial(constructors.ramp, self._peak, floor, decay_steps, shape)
                else:
                    yield self._create_candidate(
                        constructors.wsd, floor, decay=decay_steps, shape=shape
                    )

    def _generate_restarts(self) -> Iterator[Candidate]:
        """Yield the `sgdr` schedules that are consistent with the first two cosines."""
        for cosine_length, floor in estimate_cosines(self._after_warmup):
            period = self._warmup + cosine_length
            multipliers = self._estimate_period_multipliers(period)
            peak_decays = dict.fromkeys([1, self._estimate_peak_decay(period, floor)])
            for multiplier, peak_decay in product(multipliers, peak_decays):
                yield self._create_candidate(
                    constructors.sgdr, floor, period=period, mult=multiplier, peak_decay=peak_decay
                )

    def _estimate_period_multipliers(self, period: int) -> list[float]:
        """Return the second cycle's ratio to `period` if it is plausible, then common values."""
        second_periods = [length for length, _ in estimate_cosines(self._samples[period:])]
        ratios = [length / period for length in second_periods if 2 * length >= period]
        multipliers = dict.fromkeys([*ratios[:1], *_COMMON_PERIOD_MULTIPLIERS])
        return [int(value) if value == int(value) else value for value in multipliers]

    def _estimate_peak_decay(self, period: int, floor: float) -> float:
        """Return the ratio of the second peak to the first, or 1 if no restart is visible."""
        lrs = self._samples.values
        min_restart_lr = floor + FLOAT32_PRECISION.relative_tolerance * self._peak
        has_restart = period < len(lrs) and lrs[period] > min_restart_lr
        return self._samples.round_to_literal(lrs[period] / self._peak) if has_restart else 1

    def _generate_triangular_cycles(self) -> Iterator[Candidate]:
        period = self._warmup + find_first_true(np.diff(self._after_warmup.values) > 0)
        for height_decay in _COMMON_HEIGHT_DECAYS:
            yield self._create_candidate(
                constructors.cyclic,
                self._first_lr,
                period=period,
                rise=self._warmup,
                height_decay=height_decay,
                warmup=0,
            )
