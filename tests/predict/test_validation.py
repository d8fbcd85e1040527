"""Runs that `fit` rejects, and schedules outside a law's validity range."""

import numpy as np
import pytest

import lrkit
from lrkit import InputError
from lrkit.predict import UnsupportedError, best_decay, cooldowns, fit, forecast

COSINE = lrkit.cosine(1e-3, total=4000, warmup=100)
STEPS = np.arange(50, 4001, 50)


def parse_suggested_schedule(error):
    return lrkit.parse(str(error).partition("such as ")[2])


def build_short_cosine(total):
    return lrkit.cosine(1e-3, total=total, warmup=40)


@pytest.mark.parametrize(
    ("schedule_text", "message"),
    [
        ("cosine(2e-3, total=4000, warmup=100)", "peak=0.002.*cannot choose a peak"),
        ("cosine(5e-4, total=4000, warmup=100)", "peak=0.0005.*cannot choose a peak"),
        ("cosine(1e-3, total=4000)", "Set warmup=100"),
        ("cosine(1e-3, total=100000, warmup=100)", "over 20 times"),
    ],
)
def test_unsupported_error_suggests_run_that_covers_schedule(
    fitted_law, simulate_run, schedule_text, message
):
    with pytest.raises(UnsupportedError, match=message) as error_info:
        forecast(fitted_law, schedule_text)
    suggested_run = simulate_run(parse_suggested_schedule(error_info.value), log_interval=200)
    assert np.isfinite(forecast(fit([suggested_run]), schedule_text).final_loss)


def test_constant_run_predicts_longer_constant_run(constant_run, simulate_final_loss):
    schedule = lrkit.constant(1e-3, total=6000, warmup=100)
    expected_loss = simulate_final_loss(schedule)
    assert fit([constant_run])(schedule, 6000) == pytest.approx(expected_loss, abs=0.01)


def test_constant_run_does_not_support_decays(constant_run):
    law = fit([constant_run])
    message = r"No fitted run decays its learning rate.*such as wsd"
    with pytest.raises(UnsupportedError, match=message):
        law(COSINE, 4000)
    with pytest.raises(UnsupportedError, match=message):
        best_decay(law, 4000)


def test_decay_after_last_logged_step_is_unsupported(wsd_run):
    schedule, steps, losses = wsd_run
    law = fit([(schedule, steps[:67], losses[:67])])
    with pytest.raises(UnsupportedError, match="No fitted run decays below 81%"):
        law(schedule, 4000)


@pytest.fixture(scope="module")
def short_cosine_run(simulate_run):
    return simulate_run(build_short_cosine(400), log_interval=20)


@pytest.mark.parametrize("total", [800, 1600])
def test_single_short_cosine_extrapolates_to_four_times(
    short_cosine_run, simulate_final_loss, total
):
    schedule = build_short_cosine(total)
    low, high = forecast(fit([short_cosine_run]), schedule).interval
    assert low < simulate_final_loss(schedule) < high


def test_extrapolating_short_cosine_five_times_requires_second_run(
    short_cosine_run, simulate_run, simulate_final_loss
):
    schedule = build_short_cosine(2000)
    with pytest.raises(UnsupportedError, match="constant phase") as error_info:
        forecast(fit([short_cosine_run]), schedule)
    for second_schedule in (parse_suggested_schedule(error_info.value), build_short_cosine(200)):
        law = fit([short_cosine_run, simulate_run(second_schedule, log_interval=20)])
        low, high = forecast(law, schedule).interval
        assert low < simulate_final_loss(schedule) < high


def test_predicted_loss_near_zero_is_unsupported(fitted_runs):
    law = fit((schedule, steps, losses - 2.8) for schedule, steps, losses in fitted_runs)
    with pytest.raises(UnsupportedError, match="under half of the lowest logged loss"):
        forecast(law, "linear(1e-3, total=60000, warmup=100)")


EXPLODING_LOSSES = np.append(np.linspace(4, 3, 499), 2e3)


@pytest.mark.parametrize(
    ("build_run", "message"),
    [
        (lambda losses: (COSINE, STEPS[:2], losses[:2]), "too few points.*got 2"),
        (lambda losses: (COSINE, [], []), "no finite loss"),
        (lambda losses: (COSINE, STEPS, losses * np.nan), "no finite loss"),
        (lambda losses: (COSINE, STEPS, np.where(STEPS > 3000, np.nan, losses)), "diverged.*3,050"),
        (lambda losses: (COSINE, STEPS, np.where(STEPS > 3000, 9.0, losses)), "diverged"),
        (lambda losses: (COSINE, np.arange(500), EXPLODING_LOSSES), "diverged"),
        (lambda losses: (COSINE, STEPS, losses[1:]), "80 steps and 79 losses"),
        (lambda losses: (COSINE, STEPS + 0.5, losses), "steps must be .*integers, got 50.5"),
        (lambda losses: (COSINE, STEPS - 100, losses), "steps must be non-negative.*got -50"),
        (lambda losses: (COSINE, STEPS * 10**6, losses), "exceeds the limit"),
        (lambda losses: (COSINE, STEPS, ["high"] * 80), "losses must be an array of numbers"),
        (lambda losses: (COSINE(STEPS), STEPS, losses), "learning rate of every step"),
        (lambda losses: (np.zeros(4000), STEPS, losses), "0 at every step"),
        (lambda losses: (-np.ones(4000), STEPS, losses), "learning rates must be.*non-negative"),
        (lambda losses: (1e-3, STEPS, losses), "1-D array"),
        (lambda losses: ("cosin(1e-3)", STEPS, losses), "cosine"),
        (lambda losses: ("cosine(total=4000)", STEPS, losses), "has no peak"),
        (lambda losses: (STEPS, losses), r"`runs`.*\(schedule, steps, losses\)"),
        (lambda losses: (COSINE * 0.5, STEPS, losses), "single peak"),
        (lambda losses: (COSINE, STEPS, losses - 0.3), "more than the schedules explain"),
    ],
)
def test_fit_error_names_invalid_run(constant_run, cosine_run, build_run, message):
    _, _, losses = cosine_run
    with pytest.raises(InputError, match=f"second.*{message}"):
        fit({"first": constant_run, "second": build_run(losses)})


STATIONARY_LOSSES = 3 + np.random.default_rng(0).normal(0, 0.02, len(STEPS))


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([], "`runs` must contain between 1 and"),
        ([(COSINE, STEPS[:5], np.linspace(4, 3, 5))], "Run 1: Too few points.*got 5"),
        ([(COSINE, STEPS, STATIONARY_LOSSES)], "does not decrease significantly"),
        ([(COSINE, STEPS, np.exp(-STEPS / 300))], "residuals are too large"),
        ([(np.tile([1e-3, 0], 60_000), STEPS * 30, 3 + STEPS**-0.2)], "oscillates too often"),
    ],
)
def test_fit_rejects_runs_that_law_cannot_describe(runs, message):
    with pytest.raises(InputError, match=message):
        fit(runs)


@pytest.mark.parametrize(
    ("query_law", "message"),
    [
        (lambda law: law(COSINE, 4001), "past the schedule's end"),
        (lambda law: law.interval(COSINE, 4000, 90), "`level` must be between 0 and 1"),
        (lambda law: forecast(law, "constant(1e-3, warmup=100)"), "has no end.*`steps`"),
        (lambda law: forecast(law, "cosine(total=4000, warmup=100)"), "has no peak"),
        (lambda law: cooldowns(law, "constant(warmup=100)", 4000), "has no peak"),
        (lambda law: best_decay(law, 100), "`steps=100` leaves no steps"),
    ],
)
def test_invalid_query_raises_input_error(fitted_law, query_law, message):
    with pytest.raises(InputError, match=message):
        query_law(fitted_law)
