"""Comparison with an independent 50-digit reference, and consistency of composed schedules."""

import math
import pickle
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lrkit

mpmath.mp.dps = 50
PEAKS = st.floats(1e-8, 100)
FLOOR_RATIOS = st.sampled_from([0, 0.01, 0.1, 1 / 3, 0.9])


def round_half_up(position):
    return math.floor(position + Fraction(1, 2))


def assert_lr_matches(schedule, step, reference_lr):
    expected_lr = pytest.approx(float(reference_lr), rel=1e-12, abs=1e-45)
    assert schedule(step) == expected_lr
    assert schedule(np.array([0, step, schedule.total]))[1] == expected_lr


@pytest.mark.parametrize("mult", range(2, 11))
def test_restart_steps_are_exact_up_to_1e12(mult):
    for period in range(1, 101):
        schedule = lrkit.sgdr(1, period=period, mult=mult)
        restart_steps = [period]
        while restart_steps[-1] * mult + period <= 10**12:
            restart_steps.append(restart_steps[-1] * mult + period)
        preceding_steps = [step - 1 for step in restart_steps if step > 1]

        assert (schedule(restart_steps) == 1).all()
        assert (schedule(preceding_steps) < 0.51).all()
        assert all(schedule(step) == 1 for step in restart_steps)
        assert [schedule.cycle_at(step).start for step in restart_steps] == restart_steps


@given(
    peak=PEAKS,
    floor_ratio=FLOOR_RATIOS,
    warmup=st.integers(0, 10**6),
    decay_length=st.integers(1, 10**12),
    power=st.floats(0.1, 5),
    data=st.data(),
)
def test_decays_match_reference(peak, floor_ratio, warmup, decay_length, power, data):
    floor = peak * floor_ratio
    total = warmup + decay_length
    step = data.draw(st.integers(0, total) | st.integers(max(total - 9, 0), total))
    progress = mpmath.mpf(step - warmup) / decay_length
    amplitude = mpmath.mpf(peak) - floor
    arguments = {"total": total, "warmup": warmup, "floor": floor}
    for schedule, decay_fraction in [
        (lrkit.linear(peak, **arguments), 1 - progress),
        (lrkit.cosine(peak, **arguments), (1 + mpmath.cos(mpmath.pi * progress)) / 2),
        (lrkit.polynomial(peak, power=power, **arguments), (1 - progress) ** power),
    ]:
        fraction = decay_fraction if step >= warmup else mpmath.mpf(step) / warmup
        assert_lr_matches(schedule, step, floor + amplitude * fraction)
        assert floor <= schedule(step) <= peak
        assert schedule(warmup) == peak


@given(
    peak=PEAKS,
    floor_ratio=FLOOR_RATIOS,
    period_epochs=st.integers(10, 300).map(lambda tenths: Fraction(tenths, 10)),
    steps_per_epoch=st.integers(7, 500),
    mult=st.sampled_from([1, 1.1, 1.5, 2, 3]),
    rewarm_epochs=st.sampled_from([Fraction(0), Fraction(3, 10)]),
    peak_decay=st.sampled_from([1, 0.8]),
    cycles=st.integers(1, 12),
    data=st.data(),
)
def test_sgdr_matches_reference(
    peak, floor_ratio, period_epochs, steps_per_epoch, mult, rewarm_epochs, peak_decay, cycles, data
):
    floor = peak * floor_ratio
    schedule = lrkit.sgdr(
        peak,
        floor=floor,
        period=f"{float(period_epochs)}ep",
        mult=mult,
        cycles=cycles,
        peak_decay=peak_decay,
        rewarm=f"{float(rewarm_epochs)}ep",
    ).bind(steps_per_epoch=steps_per_epoch)
    exact_starts = [Fraction(0)]
    for index in range(cycles):
        cycle_length = period_epochs * steps_per_epoch * Fraction(str(mult)) ** index
        exact_starts.append(exact_starts[-1] + cycle_length)
    assert [cycle.end for cycle in schedule.cycles] == list(map(round_half_up, exact_starts[1:]))

    index = data.draw(st.integers(0, cycles - 1))
    start = round_half_up(exact_starts[index])
    end = round_half_up(exact_starts[index + 1])
    rewarm_steps = rewarm_epochs * steps_per_epoch if index else 0
    decay_start = round_half_up(exact_starts[index] + rewarm_steps)
    amplitude = max(mpmath.mpf(peak) * mpmath.mpf(peak_decay) ** index - floor, 0)
    for step in {start, decay_start, end - 1, data.draw(st.integers(start, end - 1))}:
        if step < decay_start:
            fraction = mpmath.mpf(step - start) / (decay_start - start)
        else:
            fraction = (1 + mpmath.cos(mpmath.pi * (step - decay_start) / (end - decay_start))) / 2
        assert_lr_matches(schedule, step, floor + amplitude * fraction)


@given(PEAKS, st.floats(0.5, 1), st.integers(2, 10**6), st.integers(0, 100), st.data())
def test_step_and_exponential_decay_match_reference(peak, factor, every, drop_count, data):
    step = drop_count * every + data.draw(st.integers(0, every - 1))
    arguments = {"factor": factor, "every": every, "total": 101 * every}
    step_decay_lr = peak * mpmath.mpf(factor) ** drop_count
    exponential_lr = peak * factor ** (mpmath.mpf(step) / every)
    assert_lr_matches(lrkit.step_decay(peak, **arguments), step, step_decay_lr)
    assert_lr_matches(lrkit.exponential(peak, **arguments), step, exponential_lr)


BASE_SCHEDULES = st.sampled_from(
    [
        'cosine(0.3, warmup="1ep", floor=0.1, total=40)',
        'linear(1, total="3.5ep")',
        'sgdr(1, period="0.7ep", total=60)',
        "sgdr(1, period=6, mult=1.3, rewarm=2, warmup=1, total=70)",
        "sgdr([1, 2, 0.5], floor=[0.9, 0, 0.1], period=9, rewarm=3)",
        "sgdr(0.5, period=3, mult=3, rewarm=7, total=50)",
        "cyclic(1, period=7, total=30)",
        'step_decay(1, factor=0.9, every="0.5ep", total=50)',
        "multistep(1, factor=0.1, at=[3, 9], total=20)",
        "points([(0, 0), (5, 1), (5, 2), (9, 0.1), (20, 0.7)])",
        "inverse_sqrt(1, warmup=3, total=25)",
        'wsd(1, decay="30%", shape="sqrt", total=33)',
        "exponential(1, factor=0.5, every=7, total=21)",
    ]
).map(lambda text: lrkit.parse(text).bind(steps_per_epoch=7))


def compose_schedules(schedules):
    """Return a strategy that applies one operation to values of the strategy `schedules`."""
    positions = st.integers(0, 100).map("{}%".format)
    return st.one_of(
        st.lists(schedules, min_size=1, max_size=3).map(lambda parts: lrkit.chain(*parts)),
        schedules.map(lambda schedule: 0.5 * schedule),
        st.builds(lambda schedule, at: schedule.cooldown(at, 5, "cosine"), schedules, positions),
        st.builds(lambda schedule, at: schedule.drop(at, 0.1), schedules, positions),
    )


COMPOSED_SCHEDULES = st.recursive(BASE_SCHEDULES, compose_schedules, max_leaves=5)


@given(COMPOSED_SCHEDULES, st.integers(0, 2**32))
def test_composed_schedule_has_same_scalar_and_array_lrs(schedule, seed):
    steps = np.arange(2 * schedule.total + 1) / 2
    scalar_lrs = np.array([schedule(step) for step in steps.tolist()])
    permutation = np.random.default_rng(seed).permutation(len(steps))
    np.testing.assert_allclose(schedule(steps[permutation]), scalar_lrs[permutation], rtol=1e-13)
    np.testing.assert_allclose(schedule(np.arange(schedule.total + 1)), scalar_lrs[::2], rtol=1e-13)
    assert 0 <= scalar_lrs.min() <= scalar_lrs.max() <= schedule.peak


@given(COMPOSED_SCHEDULES)
def test_composed_schedule_round_trips_through_text_spec_and_pickle(schedule):
    for restored_schedule in (
        lrkit.parse(str(schedule)),
        lrkit.parse(schedule.spec),
        pickle.loads(pickle.dumps(schedule)),
        eval(str(schedule), vars(lrkit)),
    ):
        assert restored_schedule == schedule
        assert hash(restored_schedule) == hash(schedule)
        assert str(restored_schedule) == str(schedule)


@given(COMPOSED_SCHEDULES)
def test_cycles_partition_composed_schedule(schedule):
    cycles = list(schedule.cycles)
    assert [cycle.start for cycle in cycles] == [0] + [cycle.end for cycle in cycles[:-1]]
    assert all(schedule.cycle_at(cycle.start) == cycle for cycle in cycles)
    assert cycles[-1].start < schedule.total <= cycles[-1].end


@given(st.integers(3, 10**7), st.integers(1, 10**6), st.lists(st.integers(0, 10**12), min_size=1))
def test_sparse_array_matches_scalars_for_fractional_period(tokens_per_step, period, steps):
    schedule = lrkit.sgdr(1, period=f"{period * tokens_per_step + 1} tok")
    schedule = schedule.bind(tokens_per_step=tokens_per_step)
    np.testing.assert_allclose(schedule(steps), [schedule(step) for step in steps], rtol=1e-13)
