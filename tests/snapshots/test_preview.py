"""Which snapshots the preview of a cooldown averages."""

import pytest

import lrkit
from lrkit.snapshots.preview import select_preview_steps

SAVED_STEPS = range(10, 101, 10)


@pytest.mark.parametrize(
    ("schedule", "step", "expected_steps"),
    [
        ("wsd(warmup=15, decay=25)", 20, []),
        ("wsd(warmup=15, decay=25)", 30, [20, 30]),
        ("wsd(warmup=15, decay=25)", 35, []),
        ("wsd(warmup=15, decay=25)", 70, [40, 50, 60, 70]),
        ("wsd(warmup=15, decay=25)", 80, []),
        ("multistep(0.1, factor=0.1, at=[50])", 50, [20, 30, 40, 50]),
        ("multistep(0.1, factor=0.1, at=[50])", 70, [50, 60, 70]),
        ("sgdr(0.1, period=10)", 50, []),
    ],
)
def test_members_are_the_last_snapshots_of_a_constant_phase(schedule, step, expected_steps):
    bound_schedule = lrkit.parse(schedule).bind(steps=100)
    assert select_preview_steps(bound_schedule, SAVED_STEPS, step, last=4) == expected_steps
