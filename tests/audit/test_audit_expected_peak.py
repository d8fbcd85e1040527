"""Expected schedules that omit their peak, or that are passed as a mapping."""

import numpy as np
import pytest
from audit_logs import build_log, generate_faulty_log, generate_run, get_fault_codes

import lrkit
from lrkit.audit import audit
from lrkit.errors import InputError

SCHEDULE = lrkit.cosine(0.0123, total=1000, warmup=170)


def build_step_log(schedule, start=0, stop=1000):
    steps = np.arange(start, stop, 10)
    return build_log(schedule(steps), steps, "step")


def test_expect_accepts_mapping():
    mapping = {"name": "cosine", "peak": "1.23e-2", "warmup": "17%", "total": 1000}
    result = audit(build_step_log(SCHEDULE), mapping)
    assert result.expected.schedule == SCHEDULE
    assert result.faults == ()
    assert result.notes == ()


def test_omitted_peak_is_taken_from_log_with_note():
    result = audit(build_step_log(SCHEDULE), 'cosine(warmup="17%")')
    assert result.expected.schedule == SCHEDULE
    assert result.faults == ()
    assert "only its shape is checked" in result.notes[-1]


def test_omitted_peak_still_detects_wrong_shape():
    result = audit(build_step_log(SCHEDULE), "linear(warmup=170)")
    assert get_fault_codes(result) == ["mismatch"]


def test_omitted_peak_accounts_for_scale_factor():
    result = audit(build_step_log(SCHEDULE), "cosine(warmup=170) * 0.5")
    assert result.expected.schedule.peak == pytest.approx(SCHEDULE.peak)
    assert result.faults == ()


@pytest.mark.parametrize(("start", "stop"), [(0, 100), (600, 1000)])
@pytest.mark.parametrize("constructor", [lrkit.cosine, lrkit.linear])
def test_omitted_peak_is_extrapolated_when_log_excludes_it(constructor, start, stop):
    expected = constructor(total=1000, warmup=170, floor=1e-4)
    log = build_step_log(expected.fill_peak(0.0123), start, stop)
    result = audit(log, expected, running=True)
    assert result.expected.schedule.peak == pytest.approx(0.0123)
    assert result.faults == ()


def test_omitted_peak_with_all_zero_log_reports_zero_lr():
    result = audit(build_log(np.zeros(50)), "cosine()")
    assert get_fault_codes(result) == ["zero-lr"]
    assert "not compared" in result.notes[-1]


def test_omitted_peak_with_floor_above_logged_peak_raises():
    with pytest.raises(InputError, match=r"`expect`.*floor"):
        audit(build_step_log(SCHEDULE), "cosine(floor=0.5)")


def test_omitted_peak_has_no_false_positive_on_random_runs():
    rng = np.random.default_rng(2)
    for _ in range(25):
        run = generate_run(rng)
        assert audit(run.build_log(), run.schedule.replace(peak=None)).faults == (), run


@pytest.mark.parametrize("code", ["rebound", "resume-reset", "never-stepped", "wrong-rate"])
def test_omitted_peak_detects_injected_fault(code):
    rng = np.random.default_rng(3)
    for _ in range(3):
        log, run = generate_faulty_log(code, rng)
        assert get_fault_codes(audit(log, run.schedule.replace(peak=None))) == [code], run
