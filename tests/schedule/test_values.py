"""The learning rates that each constructor and operation produces."""

import math

import numpy as np
import pytest
from pytest import approx

import lrkit
from lrkit import ScheduleError


def compute_scalar_lrs(schedule, step_count):
    return [schedule(step) for step in range(step_count)]


def test_warmup_is_linear_and_reaches_peak_exactly():
    schedule = lrkit.constant(0.001, warmup=1000)
    lrs = [schedule(step) for step in (0, 250, 500, 1000, 10**9)]
    assert lrs == [0, 0.00025, 0.0005, 0.001, 0.001]


def test_step_decay_rounds_interval_index_down():
    schedule = lrkit.step_decay(0.1, factor=0.1, every=1000)
    lrs = [schedule(step) for step in (500, 999, 1000, 1500, 2500)]
    assert lrs == approx([0.1, 0.1, 0.01, 0.01, 0.001])


@pytest.mark.parametrize("peak, floor", [(0.1, 0.0), (0.3, 0.1), (0.7, 0.1), (3e-4, 3e-5)])
def test_cosine_endpoints_are_exact(peak, floor):
    schedule = lrkit.cosine(peak, total=1000, floor=floor)
    assert (schedule(0), schedule(1000)) == (peak, floor)
    assert schedule([0, 1000]).tolist() == [peak, floor]
    assert schedule(500) == approx((peak + floor) / 2)


def test_linear_decay_starts_at_end_of_warmup():
    schedule = lrkit.linear(1.0, total=110, warmup=10, floor=0.2)
    assert [schedule(step) for step in (0, 5, 10, 60, 110)] == approx([0.2, 0.6, 1.0, 0.6, 0.2])


@pytest.mark.parametrize("step", [-1, -0.5, 110.5, 111, math.nan, [0, 111], np.array([-1.0, 2])])
def test_step_outside_schedule_is_rejected(step):
    with pytest.raises(ScheduleError, match=r"Step .* is outside"):
        lrkit.linear(1.0, total=110, warmup=10)(step)


def test_sgdr_restarts_at_period_in_epochs():
    schedule = lrkit.sgdr(0.05, period="10ep", mult=2).bind(epochs=150, steps_per_epoch=391)
    assert schedule(0) > schedule(1) > schedule(390)
    assert schedule(3909) < 1e-7
    assert schedule(3910) == 0.05
    assert schedule(150 * 391) == 0


def test_sgdr_accepts_peak_and_floor_per_cycle():
    schedule = lrkit.sgdr([1.0, 0.5, 0.25], floor=[0.5, "10%", 0], period=10)
    assert schedule.total == 30
    assert schedule([0, 5, 10, 15, 20, 30]) == approx([1, 0.75, 0.5, 0.275, 0.25, 0])


def test_peak_decay_is_clamped_to_floor():
    schedule = lrkit.sgdr(1.0, period=4, peak_decay=0.1, floor=0.1)
    assert compute_scalar_lrs(schedule, 12)[4:] == approx([0.1] * 8)


def test_rewarm_starts_at_previous_floor_and_does_not_shift_restart():
    schedule = lrkit.sgdr(1.0, floor=[0.2, 0.0], period=6, warmup=2, rewarm=2)
    assert schedule([0, 2, 4, 6, 7, 8, 10, 12]) == approx([0.2, 1, 0.6, 0.2, 0.6, 1, 0.5, 0])


def test_rewarm_can_exceed_first_period():
    schedule = lrkit.sgdr(1.0, period=2, mult=3, rewarm=4)
    expected_lrs = [1, 0.5, 0, 0.25, 0.5, 0.75, 1, 0.5, 0, 0.25, 0.5, 0.75, 1]
    assert schedule(np.arange(13)) == approx(expected_lrs)


def test_any_two_of_period_cycles_and_total_determine_third():
    expected_schedule = lrkit.sgdr(1, period=10, mult=2, total=150)
    assert lrkit.sgdr(1, period=10, mult=2, cycles=4) == expected_schedule
    assert lrkit.sgdr(1, cycles=4, mult=2).bind(steps=150) == expected_schedule


def test_floor_is_held_after_shrinking_cycles():
    schedule = lrkit.sgdr(1, period=10, mult=0.5, floor=0.1)
    assert schedule(21) == schedule(10**9) == 0.1


def test_end_value_is_limit_from_left():
    assert lrkit.step_decay(1, factor=0.1, every=10, total=20)(20) == 0.1
    assert lrkit.multistep(1, factor=0.1, at=[10, 20], total=20)([20]) == [0.1]
    assert lrkit.sgdr(1, period=10, total=20)(20) == 0


@pytest.mark.parametrize(
    "text, expected_lrs",
    [
        ("polynomial(1, power=2, total=4)", [1, 9 / 16, 1 / 4, 1 / 16, 0]),
        ("multistep(1, factor=0.5, at=[3, 4], warmup=2)", [0, 0.5, 1, 0.5, 0.25, 0.25]),
        ("exponential(1, factor=0.25, every=2, warmup=1, floor=0.2)", [0.2, 1, 0.5, 0.25, 0.2]),
        ("inverse_sqrt(1, warmup=1)", [0, 1, 0.5**0.5, 3**-0.5, 0.5]),
        ("wsd(1, decay=2, total=5, warmup=1)", [0, 1, 1, 1, 0.5, 0]),
        ('wsd(1, decay=4, total=4, shape="sqrt")', [1, 0.5, 1 - 0.5**0.5, 1 - 0.75**0.5, 0]),
        ('wsd(1, decay=2, total=2, shape="square")', [1, 0.75, 0]),
        ('ramp(0.01, 1, 2, shape="exponential")', [0.01, 0.1, 1]),
        ("one_cycle(1, total=10)", [0.04, 0.28, 0.76, 1]),
        ('one_cycle(1, total=10, warmup="10%")', [0.04, 1]),
        ("cyclic(1, period=4, floor=0.2, height_decay=0.5)", [0.2, 0.6, 1, 0.6, 0.2, 0.4, 0.6]),
        ("points([(0, 0), (2, 1), (2, 0.5), (4, 0)])", [0, 0.5, 0.5, 0.25, 0]),
        ("chain(ramp(0, 1, 2), linear(1)).bind(steps=6)", [0, 0.5, 1, 0.75, 0.5, 0.25, 0]),
        ("linear(1, total=2) * 0.1", [0.1, 0.05, 0]),
        ("constant(1, floor=0.2).cooldown(2, 2)", [1, 1, 1, 0.6, 0.2]),
        ("linear(1, total=4).drop(2, 0.1)", [1, 0.75, 0.05, 0.025, 0]),
        ("chain(constant(0, total=1), constant(1))", [0, 1, 1]),
    ],
)
def test_scalar_and_array_lrs_match_table(text, expected_lrs):
    schedule = lrkit.parse(text)
    assert compute_scalar_lrs(schedule, len(expected_lrs)) == approx(expected_lrs)
    assert schedule(np.arange(len(expected_lrs))) == approx(expected_lrs)


@pytest.mark.parametrize("step", [0, 200, 2.5, np.int32(3), np.float32(3)])
def test_scalar_step_returns_python_float(step):
    assert type(lrkit.cosine(1, total=200)(step)) is float


def test_array_of_steps_returns_float64_of_same_shape():
    schedule = lrkit.cosine(1, total=200)
    lrs = schedule(np.arange(6, dtype=np.uint8).reshape(2, 3))
    assert lrs.dtype == np.float64
    assert lrs.shape == (2, 3)
    assert schedule([]).shape == (0,)


def test_fractional_step_lies_on_same_curve():
    schedule = lrkit.cosine(1, total=200)
    expected_lr = approx((1 + math.cos(math.pi * 2.5 / 200)) / 2)
    assert schedule(2.5) == expected_lr
    assert schedule([2.5])[0] == expected_lr


def test_cooldown_keeps_earlier_lrs_and_decays_to_floor():
    schedule = lrkit.sgdr(1, period="10ep", floor=0.1).bind(epochs=40, steps_per_epoch=2)
    cooldown_schedule = schedule.cooldown("14ep", "25%")
    assert compute_scalar_lrs(cooldown_schedule, 29) == compute_scalar_lrs(schedule, 29)
    assert cooldown_schedule.total == 48
    assert cooldown_schedule(48) == 0.1
