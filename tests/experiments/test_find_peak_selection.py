"""Peak selection on synthetic loss curves."""

import math

from hypothesis import given
from hypothesis import strategies as st

from lrkit.experiments.find import Trial
from lrkit.experiments.find.peak_selection import TrialResults

TRIAL_COUNT = 6
UNTRAINED_LOSS = 3.0


def search_peak(compute_loss, initial_peak, has_memorized=False):
    results = TrialResults([Trial(initial_peak, compute_loss(initial_peak))], UNTRAINED_LOSS)
    for _ in range(TRIAL_COUNT - 1):
        peak = results.select_next_peak()
        results = results.add_trial(Trial(peak, compute_loss(peak)))
    final_peak, _ = results.select_final_peak(has_memorized)
    return final_peak


@given(log_optimum=st.floats(-14, 3), log_offset=st.floats(-3, 3), width=st.floats(1, 3))
def test_search_locates_minimum_from_twentyfold_offset(log_optimum, log_offset, width):
    def compute_loss(peak):
        distance = (math.log(peak) - log_optimum) / width
        return UNTRAINED_LOSS - math.exp(-(distance**2) / 2)

    peak = search_peak(compute_loss, math.exp(log_optimum + log_offset))
    assert abs(math.log(peak) - log_optimum) < 0.7


@given(log_initial_peak=st.floats(-5, 5), has_memorized=st.booleans())
def test_selected_peak_is_below_divergence(log_initial_peak, has_memorized):
    def compute_loss(peak):
        return UNTRAINED_LOSS - peak**0.2 if peak < 1 else math.inf

    assert 0.05 < search_peak(compute_loss, math.exp(log_initial_peak), has_memorized) < 1
