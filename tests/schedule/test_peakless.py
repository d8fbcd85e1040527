"""Schedules that omit their peak."""

import copy
import pickle

import numpy as np
import pytest

import lrkit
from lrkit import ScheduleError

#: Schedule texts in which `{}` marks where the peak goes.
TEMPLATES = [
    "constant({}warmup=5)",
    "linear({}floor=0.001)",
    'cosine({}warmup="5%", floor="10%")',
    "polynomial({}power=2)",
    "step_decay({}factor=0.5, every=30, floor=0.01)",
    "multistep({}factor=0.5, at=[30, 60])",
    "exponential({}factor=0.5, every=30)",
    "inverse_sqrt({}warmup=10)",
    'wsd({}decay="20%", warmup="5%", warmup_from=0.002)',
    'one_cycle({}shape="linear")',
    'sgdr({}cycles=2, floor=["10%", 0.001])',
    "sgdr({}period=30, mult=2)",
    'cyclic({}cycles=2, floor="20%")',
    '(cosine({}floor="10%") * 0.5).drop(10, 0.5).cooldown(50, 50)',
    "chain(constant(0, total=5), constant({}total=20), cosine({}warmup=3) * 0.5)",
]


def parse_template(template, peak=None):
    return lrkit.parse(template.replace("{}", "" if peak is None else f"{peak}, "))


@pytest.mark.parametrize("template", TEMPLATES)
def test_fill_peak_equals_passing_peak_to_constructor(template):
    schedule = parse_template(template).bind(steps=100)
    expected_schedule = parse_template(template, 0.3).bind(steps=100)
    assert not schedule.has_peak
    for filled_schedule in (schedule.fill_peak(0.3), schedule.replace(peak=np.float64(0.3))):
        assert filled_schedule.has_peak
        assert str(filled_schedule) == str(expected_schedule)
        assert filled_schedule == expected_schedule


@pytest.mark.parametrize("steps", [None, 100])
@pytest.mark.parametrize("template", TEMPLATES)
def test_text_pickle_and_copy_round_trip(template, steps):
    schedule = parse_template(template).bind(steps=steps)
    copies = [lrkit.parse(str(schedule)), pickle.loads(pickle.dumps(schedule)), copy.copy(schedule)]
    assert {schedule, *copies} == {schedule}
    assert not any(schedule_copy.has_peak for schedule_copy in copies)


@pytest.mark.parametrize("template", TEMPLATES)
def test_total_cycles_and_findings_do_not_need_peak(template):
    schedule = parse_template(template).bind(steps=100)
    expected_schedule = parse_template(template, 0.3).bind(steps=100)
    assert schedule.total == expected_schedule.total
    assert [cycle.end for cycle in schedule.cycles] == [
        cycle.end for cycle in expected_schedule.cycles
    ]
    assert schedule.check() == expected_schedule.check()


@pytest.mark.parametrize("step", [0, 2.5, [0, 1]])
def test_evaluation_raises_error_naming_peak(step):
    with pytest.raises(ScheduleError, match="has no peak"):
        lrkit.cosine(total=10)(step)


def test_peak_property_raises_error_naming_peak():
    with pytest.raises(ScheduleError, match="has no peak"):
        _ = lrkit.cosine(total=10).peak


@pytest.mark.parametrize(
    "text, argument",
    [
        ("cosine(warmup=0.1)", "warmup"),
        ("cosine(floor=-1)", "floor"),
        ("cosine(floor=inf)", "floor"),
        ('cosine(floor="200%")', "floor"),
        ("cosine(warmup=10, total=10)", "warmup"),
        ("wsd()", "decay"),
    ],
)
def test_arguments_are_validated_at_construction(text, argument):
    with pytest.raises(ScheduleError, match=argument):
        lrkit.parse(text)


def test_percentage_floor_follows_peak():
    assert lrkit.cosine(total=10, floor="10%").fill_peak(0.5)(10) == 0.05


def test_absolute_floor_does_not_follow_peak():
    assert lrkit.cosine(total=10, floor=0.1).fill_peak(0.5)(10) == 0.1
    assert lrkit.cosine(total=10, floor=3).fill_peak(5)(10) == 3


def test_peak_below_absolute_floor_is_rejected():
    with pytest.raises(ScheduleError, match="floor"):
        lrkit.cosine(floor=0.1).fill_peak(0.01)


def test_factor_applies_on_top_of_filled_peak():
    assert (lrkit.constant() * 0.5).fill_peak(0.2)(0) == 0.1


def test_fill_peak_keeps_explicit_peak():
    schedule = lrkit.cosine(0.1)
    assert schedule.fill_peak(0.5) is schedule


def test_chain_rejects_absolute_part_above_peak():
    schedule = lrkit.chain(lrkit.ramp(0, 1, 10), lrkit.cosine())
    with pytest.raises(ScheduleError, match=r"ramp.*above peak=0\.001"):
        schedule.fill_peak(0.001)


def test_equality_compares_learning_rates_at_any_peak():
    schedule = lrkit.cosine(total=10, floor="10%")
    assert schedule == lrkit.cosine(floor="10%").bind(steps=10)
    assert schedule != lrkit.cosine(total=10, floor=0.1)
    assert schedule != lrkit.cosine(1, total=10, floor="10%")
