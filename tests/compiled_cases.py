"""Schedules and steps at which a compiled float32 evaluation is prone to error."""

import numpy as np

import lrkit

MAX_INT32 = 2**31 - 1

#: First the restarts that a float32 logarithm or remainder shifts, then every type of segment.
SCHEDULE_TEXTS = [
    "sgdr(1.0, period=1, mult=3)",
    "sgdr(1.0, period=61, mult=2)",
    "sgdr(1.0, cycles=22, total=220)",
    "sgdr(1.0, period=41)",
    "sgdr(1.0, period=1000)",
    "cosine(1.0, total=1000000, warmup=100, warmup_from=1e-8)",
    f"linear(0.1, total={MAX_INT32}, floor=1e-5)",
    "constant(0.1)",
    "polynomial(0.1, power=2.5, total=5000, warmup=7)",
    "multistep(0.1, factor=0.1, at=[3, 90, 20000001], floor=2e-4)",
    "step_decay(0.1, factor=0.99999, every=7, total=9000000)",
    "exponential(0.1, factor=0.9999999, every=1, total=90000000)",
    "inverse_sqrt(0.1, warmup=4000)",
    'wsd(0.1, total=900, decay=200, shape="exponential", floor=1e-6)',
    'chain(ramp(0, 0.1, 10, "square"), one_cycle(0.1, total=90), ramp(0.1, 0, 9, "sqrt"))',
    "sgdr(0.1, cycles=1000, total=1000003, peak_decay=0.99, rewarm=30, warmup=100, floor=1e-7)",
    "sgdr(0.1, period=50, mult=1.5, rewarm=5).cooldown(777, 100) * 0.5",
    "sgdr([0.1, 0.05, 0.2], floor=[0, 0.01, 0], period=33, rewarm=4).drop(50, 0.1)",
    "sgdr(0.1, period=10, mult=0.5)",
    "cyclic(0.1, period=20, height_decay=0.5, cycles=30)",
    "points([(0, 0), (5, 0.1), (5, 0.3), (400, 0.01), (900, 0.2)])",
]
#: Steps at which a naive float32 formula is wrong for one of those schedules.
ERROR_PRONE_STEPS = [121, 150, 183, 999_950, 20_000_999]


def select_test_steps(schedule):
    """Return steps of every magnitude, and those on both sides of their phases' boundaries."""
    last_step = min(schedule.total or MAX_INT32, MAX_INT32)
    random_steps = np.exp(np.random.default_rng(0).uniform(0, np.log(last_step), 60)).astype(int)
    steps = [0, last_step, MAX_INT32, *ERROR_PRONE_STEPS, *random_steps.tolist()]
    phases = [schedule.timeline.resolve_phase(step) for step in steps]
    for phase in phases:
        for boundary in (phase.start, phase.stop):
            steps += [boundary - 1, boundary, boundary + 1]
    return np.array([step for step in steps if 0 <= step <= MAX_INT32], np.int32)


def assert_matches_core(text, evaluate_lrs, tolerance=1e-5):
    """Compare `evaluate_lrs(schedule, steps)` with the float64 evaluation of the core."""
    schedule = lrkit.parse(text)
    steps = select_test_steps(schedule)
    expected_lrs = schedule(np.minimum(steps, schedule.total or MAX_INT32))
    np.testing.assert_allclose(evaluate_lrs(schedule, steps), expected_lrs, rtol=tolerance, atol=0)
