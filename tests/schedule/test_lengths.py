"""Lengths with units, and their resolution to steps by `bind`."""

import pytest

import lrkit
from lrkit import ScheduleError


@pytest.mark.parametrize(
    "length, expected_steps",
    [
        (7, 7),
        (1e4, 10_000),
        ("10k", 10_000),
        ("1.5M", 1_500_000),
        ("2.5ep", 8),
        ("10 Epochs", 30),
        ("2B tok", 500_000),
        ("2Btok", 500_000),
        ("5%", 100_000),
        ("1_000 steps", 1000),
    ],
)
def test_length_converts_to_steps(length, expected_steps):
    schedule = lrkit.constant(1, warmup=length)
    schedule = schedule.bind(steps="2M", steps_per_epoch=3, tokens_per_step=4000)
    assert schedule(expected_steps - 1) < 1
    assert schedule(expected_steps) == 1


def test_rounding_errors_do_not_accumulate_over_cycles():
    cycles = lrkit.sgdr(1, period="0.5ep").bind(steps_per_epoch=5).cycles
    assert [cycle.end for cycle in cycles[:4]] == [3, 5, 8, 10]
    assert cycles[10**9].start == 2_500_000_000


def test_rounding_errors_do_not_accumulate_in_chain():
    schedule = lrkit.chain(*[lrkit.linear(1, total="0.5ep")] * 4).bind(steps_per_epoch=5)
    assert [cycle.end for cycle in schedule.cycles] == [3, 5, 8, 10]


def test_bind_keeps_explicit_total():
    assert lrkit.cosine(1, total=100).bind(steps=500).total == 100


def test_second_bind_keeps_lengths_resolved_by_first():
    schedule = lrkit.sgdr(1, period="2ep").bind(steps_per_epoch=5)
    schedule = schedule.bind(epochs=4, steps_per_epoch=10)
    assert schedule.cycles[0].end == 10
    assert schedule.total == 40


def test_bind_derives_steps_per_epoch():
    assert lrkit.cosine(1, warmup="1ep").bind(steps=100, epochs=4)(25) == 1


def test_bind_combines_arguments_of_separate_calls():
    assert lrkit.cosine(1).bind(epochs=3).bind(steps_per_epoch=7).total == 21


def test_bind_rejects_unknown_argument():
    with pytest.raises(ScheduleError, match="Did you mean 'steps'"):
        lrkit.cosine(1).bind(step=5)


@pytest.mark.parametrize(
    "text, missing_parameter",
    [
        ("cosine(1)", "total"),
        ('sgdr(1, period="2ep")', "steps_per_epoch"),
        ('constant(1, warmup="1B tok")', "tokens_per_step"),
        ('constant(1, warmup="5%")', "total"),
    ],
)
def test_unbound_schedule_names_missing_parameter(text, missing_parameter):
    schedule = lrkit.parse(text)
    with pytest.raises(ScheduleError, match=f"{missing_parameter} is missing"):
        schedule(0)
