"""`ScheduleSpec`, and `Schedule.replace`, which edits it."""

import pickle

import pytest

import lrkit
from lrkit import ScheduleError, ScheduleSpec

NESTED_TEXT = '(wsd(0.1, decay="2ep") * 0.5).cooldown(50, 10).bind(steps=100, steps_per_epoch=10)'


def test_spec_contains_name_and_non_default_arguments():
    spec = lrkit.multistep(0.1, factor=0.5, at=[10, "2ep"], warmup=0).spec
    assert spec == ScheduleSpec("multistep", {"peak": 0.1, "factor": 0.5, "at": [10, "2ep"]})


def test_spec_nests_operations_around_constructor():
    spec = lrkit.parse(NESTED_TEXT).spec
    assert [call.name for call in spec.iterate_calls()] == ["bind", "cooldown", "scale", "wsd"]
    assert spec.constructor.name == "wsd"
    assert spec.has_call("cooldown")
    assert not spec.has_call("drop")


def test_spec_renders_and_rebuilds_schedule():
    schedule = lrkit.parse(NESTED_TEXT)
    assert str(schedule.spec) == NESTED_TEXT
    assert lrkit.parse(pickle.loads(pickle.dumps(schedule.spec))) == schedule


def test_spec_arguments_are_immutable():
    with pytest.raises(TypeError):
        lrkit.cosine(0.1).spec.arguments["peak"] = 1


def test_strip_binding_removes_only_trailing_binds():
    schedule = lrkit.cosine(1).bind(steps=9).drop(3, 0.5).bind(steps_per_epoch=3)
    assert str(schedule.spec.strip_binding()) == "cosine(1).bind(steps=9).drop(3, 0.5)"


@pytest.mark.parametrize(
    "text, uses_epochs",
    [
        (NESTED_TEXT, True),
        ('multistep(1, factor=0.5, at=[5, "3 Epochs"])', True),
        ('chain(constant(1, total=3), points([(0, 1), ("2ep", 0)]))', True),
        ('cosine(1, warmup="5%").bind(epochs=3)', False),
        ('cosine(1, warmup="5 step")', False),
    ],
)
def test_uses_unit_finds_lengths_in_epochs(text, uses_epochs):
    assert lrkit.parse(text).uses_unit("ep") is uses_epochs


@pytest.mark.parametrize(
    "text, arguments, expected_text",
    [
        ("cosine(0.1)", {"warmup": "5%", "peak": 0.2}, 'cosine(0.2, warmup="5%")'),
        ("cosine(0.1, warmup=5, total=9)", {"warmup": None, "total": None}, "cosine(0.1)"),
        ("cosine(0.1)", {"peak": None}, "cosine()"),
        ("cosine(0.1, floor=0.05)", {"peak": 0.01, "floor": 0.001}, "cosine(0.01, floor=0.001)"),
        ("sgdr(1, period=5)", {"period": None, "cycles": 3}, "sgdr(1, cycles=3)"),
        ("ramp(0, 1, 10)", {"end": 2}, "ramp(0, 2, 10)"),
        (NESTED_TEXT, {"peak": 0.3}, NESTED_TEXT.replace("0.1", "0.3")),
        (
            "step_decay(1, factor=0.1, every=5).drop(3, 0.5) * 2.0",
            {"factor": 0.2},
            "step_decay(1, factor=0.2, every=5).drop(3, 0.5) * 2.0",
        ),
        (
            "chain(constant(1, total=9), cosine(1) * 0.5)",
            {"peak": 2},
            "chain(constant(2, total=9), cosine(2) * 0.5)",
        ),
        (
            "chain(constant(1, total=9, warmup=2), wsd(1, decay=5))",
            {"warmup": 3, "shape": "sqrt"},
            'chain(constant(1, total=9, warmup=3), wsd(1, decay=5, shape="sqrt"))',
        ),
    ],
)
def test_replace_changes_constructor_arguments(text, arguments, expected_text):
    assert str(lrkit.parse(text).replace(**arguments)) == expected_text


@pytest.mark.parametrize(
    "text, arguments, message",
    [
        ("cosine(0.1)", {"warmpu": 5}, "Did you mean 'warmup'"),
        ("cosine(0.1)", {"decay": None}, "no argument 'decay'"),
        ("cosine(0.1).bind(steps=9)", {"steps": 5}, "no argument 'steps'"),
        ("cosine(0.1).bind(steps=9)", {"warmup": 9}, "warmup=9"),
        ("cosine(0.1)", {"peak": -1}, "peak=-1"),
        ("ramp(0, 1, 10)", {"peak": 2}, "no argument 'peak'"),
        ("chain(ramp(0, 1, 10), cosine(1))", {"peak": 2}, "peak is ambiguous"),
        ("chain(constant(1, total=9), cosine(2))", {"peak": 3}, "peak is ambiguous"),
        ("chain(constant(1, total=9), cosine(1))", {"warmup": 3}, "warmup is ambiguous"),
        ("chain(constant(1, total=9), cosine(1))", {"total": 30}, "total is ambiguous"),
    ],
)
def test_replace_error_names_argument(text, arguments, message):
    with pytest.raises(ScheduleError, match=message):
        lrkit.parse(text).replace(**arguments)
