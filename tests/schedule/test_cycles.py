"""`Schedule.cycles` and `Schedule.cycle_at`."""

import pytest

import lrkit
from lrkit import ScheduleError


@pytest.mark.parametrize(
    "text, expected_ends",
    [
        (
            'sgdr(1, period="10ep", mult=2).bind(epochs=150, steps_per_epoch=391)',
            [10 * 391, 30 * 391, 70 * 391, 150 * 391],
        ),
        ("sgdr(1, cycles=3).bind(steps=100)", [33, 67, 100]),
        ("sgdr(1, period=10, mult=0.5)", [10, 15, 18, 19]),
        ('sgdr(1, period=20, total=80).cooldown(28, "25%")', [20, 48]),
        ("cosine(1, total=10).cooldown(10, 5)", [10, 15]),
        ("points([(0, 0), (2, 1), (4, 0.2), (6, 0.2), (7, 1), (9, 0)])", [6, 9]),
    ],
)
def test_cycle_ends_match_table(text, expected_ends):
    assert [cycle.end for cycle in lrkit.parse(text).cycles] == expected_ends


def test_restart_step_belongs_to_new_cycle():
    schedule = lrkit.sgdr(0.05, period=3910, mult=2, cycles=4)
    assert schedule.cycle_at(3909).index == 0
    assert schedule.cycle_at(3910).index == 1


def test_total_belongs_to_last_cycle():
    schedule = lrkit.sgdr(0.05, period=3910, mult=2, cycles=4)
    assert schedule.cycle_at(schedule.total) == schedule.cycles[-1]


def test_chain_starts_new_cycle_only_at_restart():
    schedule = lrkit.chain(
        lrkit.ramp(0, 1, 5), "cosine(1, total=10)", lrkit.sgdr(1, period=10, cycles=2)
    )
    assert [(cycle.index, cycle.end) for cycle in schedule.cycles] == [(0, 15), (1, 25), (2, 35)]


def test_unbounded_cycles_support_indexing_and_iteration():
    cycles = lrkit.sgdr(1, period=3).cycles
    assert cycles[10**12].end == 3 * 10**12 + 3
    assert next(iter(cycles)).end == 3


def test_unbounded_cycles_have_no_length():
    with pytest.raises(ScheduleError, match="unbounded"):
        len(lrkit.sgdr(1, period=3).cycles)
