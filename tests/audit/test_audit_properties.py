"""Random schedules, logged at random intervals and precisions, with and without a fault."""

from collections import Counter

import numpy as np
import pytest
from audit_logs import (
    ALL_FAULTS,
    FAULTS_DETECTED_WITHOUT_EXPECT,
    build_log,
    generate_faulty_log,
    generate_irregular_log,
    generate_run,
    get_fault_codes,
    list_audit_errors,
)

from lrkit.audit import audit


def test_fault_free_runs_are_identified_with_under_one_percent_false_positives():
    rng = np.random.default_rng(0)
    runs = [generate_run(rng) for _ in range(120)]
    error_counts = Counter(name for run in runs for name in list_audit_errors(run))
    assert error_counts["false positive"] <= 1
    assert max(error_counts.values(), default=0) <= 3, error_counts


def test_polynomial_whose_power_rounds_to_one_is_linear():
    run = generate_run(np.random.default_rng([7, 1229]))
    assert audit(run.build_log()).shape == run.shape == "linear"


@pytest.mark.parametrize("code", ALL_FAULTS)
def test_injected_fault_is_the_only_fault_with_expected_schedule(code):
    rng = np.random.default_rng(1)
    for _ in range(6):
        log, run = generate_faulty_log(code, rng)
        assert get_fault_codes(audit(log, run.schedule)) == [code], run


@pytest.mark.parametrize("code", FAULTS_DETECTED_WITHOUT_EXPECT)
def test_injected_fault_is_the_only_fault_without_expected_schedule(code):
    rng = np.random.default_rng(1)
    for _ in range(6):
        log, run = generate_faulty_log(code, rng)
        assert get_fault_codes(audit(log)) == [code], run


def test_random_noise_has_unknown_shape_and_no_fault():
    for seed in range(10):
        result = audit(build_log(np.random.default_rng(seed).random(300)))
        assert (result.shape, result.faults) == ("other", ())


@pytest.mark.filterwarnings("error")
def test_irregular_logs_yield_valid_results_without_warnings():
    rng = np.random.default_rng(0)
    expected_schedules = [None, "cosine(0.1, total=50, warmup=5)", "constant(0.1)", "linear()"]
    for _ in range(120):
        result = audit(generate_irregular_log(rng), rng.choice(expected_schedules))
        assert result.schedule.is_bound
        assert result.warmup >= 0
        assert np.isfinite(result.error)
