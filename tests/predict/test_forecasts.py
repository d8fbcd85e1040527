"""`rank`, `best_decay` and `cooldowns`."""

import numpy as np
import pytest

import lrkit
from lrkit.predict import best_decay, cooldowns, rank

CONSTANT = lrkit.constant(1e-3, warmup=100)


@pytest.fixture(scope="module")
def decay_forecasts(fitted_law):
    return best_decay(fitted_law, 8000)


@pytest.fixture(scope="module")
def cooldown_forecasts(fitted_law):
    return cooldowns(fitted_law, CONSTANT, 4000)


def test_rank_matches_order_of_true_losses(fitted_law, simulate_final_loss):
    schedules = [
        lrkit.wsd(1e-3, total=6000, warmup=100, decay=decay) for decay in ("1%", "30%", "8%")
    ]
    ranked_schedules = [forecast.schedule for forecast in rank(fitted_law, map(str, schedules))]
    assert ranked_schedules == sorted(schedules, key=simulate_final_loss)


def test_best_decay_uses_fitted_warmup_for_every_shape(decay_forecasts):
    schedules = [lrkit.parse(str(forecast.schedule)) for forecast in decay_forecasts]
    assert [schedule.timeline.warmup for schedule in schedules] == [100] * 4


def test_best_decay_outperforms_common_schedules(decay_forecasts, simulate_final_loss):
    best_loss = simulate_final_loss(decay_forecasts[0].schedule)
    assert best_loss < simulate_final_loss(lrkit.cosine(1e-3, total=8000, warmup=100))
    assert best_loss < simulate_final_loss(lrkit.wsd(1e-3, total=8000, warmup=100, decay=400))


def test_best_decay_matches_exhaustive_search(fitted_law, decay_forecasts):
    lengths = [400, 800, 1200, 1600, 2400, 3200, 4000, 4800, 5600, 6400, 7200, 7900]
    min_losses = []
    for shape in ("linear", "sqrt", "cosine", "square"):
        schedules = [
            lrkit.wsd(1e-3, total=8000, warmup=100, decay=length, shape=shape) for length in lengths
        ]
        min_losses.append(min(fitted_law(schedule, 8000) for schedule in schedules))
    assert [forecast.final_loss for forecast in decay_forecasts] == sorted(min_losses)


def test_cooldown_lengths_default_to_percentages_of_completed_steps(cooldown_forecasts):
    assert [forecast.schedule.total for forecast in cooldown_forecasts] == [4080, 4200, 4400, 5000]


def test_cooldowns_accept_explicit_lengths(fitted_law):
    (forecast,) = cooldowns(fitted_law, CONSTANT, 3000, [7])
    assert forecast.schedule.total == 3007


def test_longer_cooldowns_predict_lower_losses(fitted_law, cooldown_forecasts):
    final_losses = [forecast.final_loss for forecast in cooldown_forecasts]
    assert np.all(np.diff([fitted_law(CONSTANT, 4000), *final_losses]) < 0)


def test_cooldowns_preserve_lrs_of_completed_steps(cooldown_forecasts):
    completed_steps = np.arange(4000)
    for forecast in cooldown_forecasts:
        assert np.array_equal(forecast.schedule(completed_steps), CONSTANT(completed_steps))


def test_cooldown_intervals_cover_true_losses(cooldown_forecasts, simulate_final_loss):
    for schedule, _, (low, high) in cooldown_forecasts:
        assert low < simulate_final_loss(schedule) < high
