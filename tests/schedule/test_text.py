"""Rendering and parsing of schedule text, and the errors for invalid arguments."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lrkit
from lrkit import ScheduleError
from lrkit.schedule.registry import CONSTRUCTORS


def test_text_omits_defaults_and_orders_arguments_by_signature():
    schedule = lrkit.sgdr(0.05, mult=2, period="10ep", warmup=0)
    schedule = schedule.bind(steps_per_epoch=391, epochs=150.0)
    expected_text = 'sgdr(0.05, period="10ep", mult=2).bind(epochs=150, steps_per_epoch=391)'
    assert str(schedule) == expected_text


def test_text_parenthesizes_product_before_method():
    assert str((lrkit.constant(1) * 0.5).cooldown(4, 2)) == "(constant(1) * 0.5).cooldown(4, 2)"


def test_numpy_arguments_are_rendered_as_builtins():
    schedule = np.float64(2) * lrkit.cosine(np.float64(0.1), total=np.int64(30))
    assert str(schedule) == "cosine(0.1, total=30) * 2.0"


def test_list_argument_is_copied():
    drop_steps = [10, 20]
    schedule = lrkit.multistep(0.1, factor=0.5, at=drop_steps)
    drop_steps.append(25)
    assert str(schedule.replace(total=30)) == "multistep(0.1, factor=0.5, at=[10, 20], total=30)"


@pytest.mark.parametrize("attribute", ["total", "spec"])
def test_schedule_is_immutable(attribute):
    with pytest.raises(AttributeError, match=attribute):
        setattr(lrkit.cosine(0.1), attribute, 5)


@pytest.mark.parametrize(
    "text", [" lrkit.cosine(1e-1,warmup='5%')\n", "cosine(peak=.1, warmup=“5%”)"]
)
def test_parse_accepts_non_canonical_text(text):
    assert lrkit.parse(text) == lrkit.cosine(0.1, warmup="5%")


@pytest.mark.parametrize(
    "text, message",
    [
        ("cosin(0.1)", "Did you mean 'cosine'"),
        ("cosine", r"cosine\(0.1\)"),
        ("cosine(0.1, warmpu=5)", "Did you mean 'warmup'"),
        ("cosine(0.1).bind(step=5)", "Did you mean 'steps'"),
        ("cosine(0.1, 100)", r"total=…"),
        ("cosine(0.1, warmup=10ep)", "in quotes"),
        ("cosine(0.1, floor=0.2)", "floor=0.2 is above the peak"),
        ("cosine(nan)", "peak=nan"),
        ("cosine(-1)", "peak=-1"),
        ("cosine(True)", "peak=True"),
        ("cosine(0.1, warmup=0.1)", 'warmup=0.1 is ambiguous.*"10%"'),
        ("cosine(0.1, warmup=1.0)", "ambiguous"),
        ("cosine(0.1, warmup=-5)", "warmup=-5 is negative"),
        ('cosine(0.1, warmup="3 epohcs")', "Did you mean 'epochs'"),
        ("cosine(0.1, total=0)", "total=0"),
        ("cosine(0.1, warmup=10, total=10)", "warmup=10 leaves no steps for the decay"),
        ('cosine(0.1, warmup="10ep", total="5ep")', "warmup='10ep'"),
        ("cosine(0.1, warmup=10).bind(steps=5)", "warmup=10"),
        ("cosine(1).bind(steps=100, epochs=3, steps_per_epoch=10)", "contradicts"),
        ("cosine(1).bind(steps=0)", "steps=0"),
        ("step_decay(1, factor=-0.1, every=5)", "factor=-0.1"),
        ("step_decay(1, factor=0.1, every=5, warmup=5)", "warmup=5.*drop"),
        ("step_decay(1, factor=0.1)", "every"),
        ("multistep(1, factor=0.1, at=[4, 2])", "ascending order"),
        ("multistep(1, factor=0.1, at=[2.5])", "at=2.5 is ambiguous"),
        ("multistep(1, factor=0.1, at=[200], total=100)", "at=200"),
        ("inverse_sqrt(1)", "needs a warmup"),
        ('wsd(1, warmup="60%", decay="50%")', "decay='50%'"),
        ('wsd(1, decay=5, shape="cosin")', "Did you mean 'cosine'"),
        ("sgdr(1)", "period"),
        ("sgdr(1, period=10, cycles=3, total=50)", "total=50 contradicts cycles=3"),
        ("sgdr(1, period=10, rewarm=10)", "rewarm=10"),
        ("sgdr(1, period=10, warmup=10)", "warmup=10"),
        ("sgdr(1, period=10, mult=0)", "mult=0"),
        ("sgdr(1, cycles=50, total=10)", "cycles=50"),
        ("sgdr(1, period=10, mult=2, cycles=1000000000000)", "limit"),
        ("sgdr(1, mult=0.5, cycles=1000000000000, total=100)", "cycles="),
        ("sgdr([1, 2], period=10, total=50)", "5 cycles"),
        ("sgdr([1, 2], floor=[0, 0, 0], period=10)", "peak and floor"),
        ("points([(5, 1), (9, 0)])", "position 0"),
        ("points([(0, 1), (9, 0), (4, 1)])", "out of order"),
        ("chain(constant(1), constant(2))", "needs a total"),
        ("chain(cosine(1), constant(2))", "needs a total"),
        ("cosine(1, total=10).cooldown(11, 5)", "at=11 is past"),
        ("cosine(1) * -1", "factor=-1"),
        ("cosine(1, total=" + "9" * 400 + ")", "limit"),
        ("chain(" * 150 + "constant(1)" + ")" * 150, "nested"),
        ("(" * 100_000, "nested"),
        ("constant(1)" + " * 1" * 100_000, "nested"),
        ("points([" + "(0, 1)," * 20_000 + "])", "10,000"),
        ("x" * 10**7, "characters"),
    ],
    ids=lambda value: value[:50],
)
def test_invalid_text_raises_error_naming_cause(text, message):
    with pytest.raises(ScheduleError, match=message):
        lrkit.parse(text)


@pytest.mark.parametrize(
    "template",
    [
        "open({path!r}, 'w')",
        "cosine(open({path!r}, 'w'))",
        "cosine(1).plot()",
        "cosine(**{{}})",
        "cosine(1).__class__",
        "cosine(1).bind.__call__()",
        "(lambda: 1)()",
        "cosine(9**9**9)",
    ],
)
def test_parse_does_not_execute_code(template, tmp_path):
    with pytest.raises(ScheduleError):
        lrkit.parse(template.format(path=str(tmp_path / "created_file")))
    assert not list(tmp_path.iterdir())


ARGUMENT_VALUES = st.sampled_from(
    ["0", "1", "3", "0.5", "1e308", "1e-320", "10**3", "-2", "None", "'2ep'", "'50%'", "'1e99'",
     "[]", "[1, 2]", "[(0, 1), (3, 2)]", "'x'", "True", "constant(1, total=4)", "999999999999999",
     "0.999"]
)  # fmt: skip
ARGUMENT_NAMES = st.sampled_from(
    ["total", "warmup", "floor", "warmup_from", "period", "mult", "cycles", "rewarm",
     "peak_decay", "factor", "every", "at", "decay", "power", "rise"]
)  # fmt: skip


@given(st.data())
def test_random_call_returns_finite_lrs_or_raises_schedule_error(data):
    for constructor_name in CONSTRUCTORS:
        keywords = data.draw(st.dictionaries(ARGUMENT_NAMES, ARGUMENT_VALUES, max_size=3))
        arguments = [data.draw(st.sampled_from(["1", "None"]) | ARGUMENT_VALUES)]
        arguments += [f"{name}={value}" for name, value in keywords.items()]
        text = f"{constructor_name}({', '.join(arguments)})"
        try:
            schedule = lrkit.parse(text).bind(steps=50, steps_per_epoch=5).fill_peak(2)
        except ScheduleError:
            continue
        assert np.isfinite(schedule(np.linspace(0, schedule.total, 7))).all()
        schedule.check()


def test_scalar_evaluation_imports_no_third_party_library():
    program = "import sys, lrkit; lrkit.cosine(1, total=9)(3); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"numpy", "torch", "matplotlib", "typer", "rich"}.isdisjoint(module_names)


@pytest.mark.parametrize("keyword", ["warmup_ratio", "warmup_steps"])
def test_keyword_with_unit_suffix_suggests_warmup(keyword):
    with pytest.raises(ScheduleError, match="Did you mean 'warmup'"):
        lrkit.parse({"name": "cosine", keyword: 0.1})
