"""The numerical helpers that `audit` and `convert` share."""

import math

import numpy as np
import pytest

from lrkit.identification.polyline import select_knots
from lrkit.identification.rounding import find_roundest_position, find_shortest_decimal


@pytest.mark.parametrize(
    ("value", "tolerance", "expected"),
    [(0.1 + 0.2, 1e-12, 0.3), (0.1 + 0.2, 0, 0.1 + 0.2), (1e-9, 1e-8, 0), (math.inf, 1, math.inf)],
)
def test_shortest_decimal_stays_within_tolerance(value, tolerance, expected):
    assert find_shortest_decimal(value, tolerance) == expected


@pytest.mark.parametrize(
    ("lower_bound", "upper_bound", "expected"),
    [(90, 130, 100), (100, 130, 130), (141, 157, 150), (0.2, 0.3, 0.3)],
)
def test_roundest_position_excludes_lower_bound(lower_bound, upper_bound, expected):
    assert find_roundest_position(lower_bound, upper_bound) == expected


@pytest.mark.parametrize("max_knots_per_round", [None, 1])
def test_polyline_is_within_tolerance_of_every_sample(max_knots_per_round):
    positions = np.linspace(0, 6, 500)
    values = np.sin(positions)
    tolerances = np.full(500, 0.01)
    knots = select_knots(positions, values, tolerances, 50, max_knots_per_round=max_knots_per_round)
    assert np.abs(np.interp(positions, positions[knots], values[knots]) - values).max() <= 0.01


def test_polyline_keeps_initial_knots_and_respects_max_knots():
    values = np.random.default_rng(0).random(200)
    knots = select_knots(np.arange(200), values, np.zeros(200), 10, initial_knots=np.array([77]))
    assert len(knots) == 10
    assert {0, 77, 199} <= set(knots.tolist())
