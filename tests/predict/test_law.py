"""Predictions and intervals, on simulated runs whose true losses are known."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import stdtrit

import lrkit
from lrkit.predict import UnsupportedError, fit, forecast

LINEAR = lrkit.linear(1e-3, total=5000, warmup=100)
COSINE = lrkit.cosine(1e-3, total=4000, warmup=100)
STEPS = [1000, 5000]


def get_interval_width(law, schedule, level=0.9):
    return np.ptp(forecast(law, schedule, level).interval)


@pytest.mark.parametrize(
    "schedule",
    [
        lrkit.linear(1e-3, total=8000, warmup=100),
        lrkit.wsd(1e-3, total=6000, warmup=100, decay="5%", shape="sqrt"),
        lrkit.multistep(1e-3, total=6000, warmup=100, factor=0.1, at=[2990, 5000]),
        lrkit.sgdr(1e-3, total=7000, warmup=100, cycles=3, mult=2),
    ],
    ids=str,
)
def test_predictions_match_reference_implementation(fitted_law, simulate_run, schedule):
    _, steps, losses = simulate_run(schedule, log_interval=250)
    assert np.abs(fitted_law(schedule, steps) - losses)[1:].mean() < 0.003


def test_fit_recovers_true_parameters(fitted_law):
    expected_parameters = {"L0": 2.5, "A": 30, "B": 0.3, "alpha": 0.48, "p": 0.8}
    actual_parameters = {name: fitted_law.parameters[name] for name in expected_parameters}
    assert actual_parameters == pytest.approx(expected_parameters, rel=0.12)


@pytest.mark.parametrize(
    "schedule",
    [
        str(LINEAR),
        {"name": "linear", "peak": "1e-3", "total": 5000, "warmup": 100},
        LINEAR.spec,
        LINEAR(np.arange(5000)).tolist(),
    ],
    ids=["text", "mapping", "spec", "array"],
)
def test_law_accepts_equivalent_schedule_forms(fitted_law, schedule):
    assert fitted_law(schedule, [1000.0, 5000.0]).tolist() == fitted_law(LINEAR, STEPS).tolist()


def test_fit_accepts_lr_arrays_and_unsorted_steps(fitted_runs, fitted_law):
    law = fit(
        (schedule(np.arange(4000)), steps[::-1], losses[::-1])
        for schedule, steps, losses in fitted_runs
    )
    assert law(LINEAR, STEPS).tolist() == fitted_law(LINEAR, STEPS).tolist()


def test_fit_and_forecast_accept_mappings(cosine_run):
    _, steps, losses = cosine_run
    mapping = {"name": "cosine", "peak": 1e-3, "total": 4000, "warmup": 100}
    assert forecast(fit([(mapping, steps, losses)]), mapping) == forecast(fit([cosine_run]), COSINE)


def test_pickle_round_trip_preserves_predictions(fitted_law):
    restored_law = pickle.loads(pickle.dumps(fitted_law))
    assert restored_law(LINEAR, STEPS).tolist() == fitted_law(LINEAR, STEPS).tolist()


@settings(max_examples=15)
@given(st.lists(st.integers(0, 5000), max_size=5))
def test_prediction_is_independent_of_other_requested_steps(fitted_law, steps):
    schedule = lrkit.sgdr(1e-3, total=5000, warmup=100, cycles=2)
    full_curve = fitted_law(schedule, np.arange(5001))
    assert np.isfinite(full_curve).all()
    assert fitted_law(schedule, steps) == pytest.approx(full_curve[steps], abs=1e-4)


def test_fit_ignores_transient_spikes_and_overflows(constant_run, cosine_run, wsd_run, fitted_law):
    schedule, steps, losses = cosine_run
    corrupted_losses = losses.copy()
    corrupted_losses[[40, 41, 60]] = [9, 5, np.nan]
    law = fit([constant_run, (schedule, steps, corrupted_losses), wsd_run])
    assert law(schedule, 4000) == pytest.approx(fitted_law(schedule, 4000), abs=0.002)


def test_interval_widens_with_extrapolation(fitted_law):
    widths = [
        get_interval_width(fitted_law, lrkit.linear(1e-3, total=4000 * ratio, warmup=100))
        for ratio in (1, 2, 4, 8, 16)
    ]
    assert np.all(np.diff(widths) > 0)


def test_interval_widens_with_level(fitted_law):
    assert get_interval_width(fitted_law, COSINE, 0.5) < get_interval_width(fitted_law, COSINE) / 2


def test_interval_widens_after_unobserved_restart(fitted_law):
    restart_schedule = lrkit.sgdr(1e-3, total=4000, warmup=100, cycles=2)
    assert get_interval_width(fitted_law, restart_schedule) > 2 * get_interval_width(
        fitted_law, COSINE
    )


@pytest.mark.parametrize("level", [0.5, 0.8, 0.99])
def test_interval_width_follows_student_t_quantiles(fitted_law, level):
    schedule = lrkit.linear(1e-3, total=8000, warmup=100)
    width = np.ptp(fitted_law.interval(schedule, 8000, level))
    expected_ratio = stdtrit(4, (1 + level) / 2) / stdtrit(4, 0.95)
    assert width / get_interval_width(fitted_law, schedule) == pytest.approx(expected_ratio, 0.01)


def test_intervals_from_noisy_losses_widen_to_nominal_coverage(
    fitted_runs, fitted_law, simulate_final_loss
):
    target_schedule = lrkit.linear(1e-3, total=6000, warmup=100)
    true_loss = simulate_final_loss(target_schedule)
    min_width = 2 * get_interval_width(fitted_law, target_schedule)
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(20):
        law = fit(
            (schedule, steps, losses + rng.normal(0, 0.05, len(steps)))
            for schedule, steps, losses in fitted_runs
        )
        low, high = law.interval(target_schedule, 6000, 0.8)
        covered_count += low < true_loss < high
    assert get_interval_width(law, target_schedule) > min_width
    assert 13 <= covered_count <= 19


def test_noise_correlated_between_runs_widens_interval(simulate_run):
    schedules = [lrkit.wsd(1e-3, total=3000, warmup=100, decay=decay) for decay in (300, 400, 500)]

    def compute_width(seeds):
        law = fit(
            simulate_run(schedule, log_interval=20, noise_std=0.1, seed=seed)
            for schedule, seed in zip(schedules, seeds, strict=True)
        )
        return np.ptp(law.interval(schedules[0], 2000))

    assert compute_width(seeds=[0, 0, 0]) > 1.3 * compute_width(seeds=[0, 1, 2])


def test_fit_extrapolates_from_short_noisy_runs_with_restarts(simulate_run, simulate_final_loss):
    schedules = [lrkit.sgdr(1e-3, total=600, cycles=2, warmup=30), lrkit.linear(1e-3, total=600)]
    law = fit(
        simulate_run(schedule, log_interval=2, noise_std=0.05, seed=seed)
        for seed, schedule in enumerate(schedules)
    )
    target_schedule = lrkit.cosine(1e-3, total=1200, warmup=30)
    true_loss = simulate_final_loss(target_schedule)
    _, final_loss, (low, high) = forecast(law, target_schedule)
    assert low < true_loss < high
    assert final_loss == pytest.approx(true_loss, abs=0.06)


def to_memorizing_loss(losses):
    """Map simulated losses, which converge to 2.5, to losses that converge steeply to 0."""
    return ((losses - 2.5) / 8) ** 3


@pytest.fixture(scope="module")
def memorizing_law(simulate_run):
    runs = [simulate_run(lrkit.linear(0.5, total=total, warmup=20), 10) for total in (400, 800)]
    return fit((schedule, steps, to_memorizing_loss(losses)) for schedule, steps, losses in runs)


def test_loss_converging_to_zero_is_fitted_on_log_scale(memorizing_law, simulate_final_loss):
    schedule = lrkit.linear(0.5, total=3200, warmup=20)
    true_loss = to_memorizing_loss(simulate_final_loss(schedule))
    _, final_loss, (low, high) = forecast(memorizing_law, schedule)
    assert memorizing_law.logarithmic
    assert 0 < low < true_loss < high
    assert final_loss == pytest.approx(true_loss, rel=0.5)


def test_loss_converging_to_zero_limits_extrapolation_to_four_times(memorizing_law):
    with pytest.raises(UnsupportedError, match=r"over 4 times.*total=1000"):
        forecast(memorizing_law, lrkit.linear(0.5, total=4000, warmup=20))


def test_epoch_count_does_not_affect_slowly_decreasing_loss(fitted_runs, fitted_law):
    law = fit(
        (schedule.bind(steps_per_epoch=100), steps, losses)
        for schedule, steps, losses in fitted_runs
    )
    assert law(COSINE, 4000) == fitted_law(COSINE, 4000)
