"""Measure the accuracy of `audit` on random runs, from the generators of its property tests."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from audit_logs import (
    ALL_FAULTS,
    FAULTS_DETECTED_WITHOUT_EXPECT,
    generate_faulty_log,
    generate_run,
    get_fault_codes,
    list_audit_errors,
)

from lrkit.audit import audit

FAULT_FREE_RUN_COUNT = 1000
RUNS_PER_FAULT = 50
SEED = 100


def report_identification_errors(rng: np.random.Generator) -> None:
    """Print how often each result is wrong for runs without a fault."""
    runs = (generate_run(rng) for _ in range(FAULT_FREE_RUN_COUNT))
    error_counts = Counter(name for run in runs for name in list_audit_errors(run))
    print(f"Errors in {FAULT_FREE_RUN_COUNT} fault-free runs: {dict(error_counts)}", flush=True)


def report_detection_counts(code: str, rng: np.random.Generator) -> None:
    """Print how often an injected fault is the only reported fault, for each form of `expect`."""
    detection_counts = Counter()
    for _ in range(RUNS_PER_FAULT):
        log, run = generate_faulty_log(code, rng)
        expected_schedules = {"with expect": run.schedule}
        if code in FAULTS_DETECTED_WITHOUT_EXPECT:
            expected_schedules["without expect"] = None
        for label, expected in expected_schedules.items():
            detection_counts[label] += get_fault_codes(audit(log, expected)) == [code]
    print(f"{code}, detected in {RUNS_PER_FAULT} runs: {dict(detection_counts)}", flush=True)


def main() -> None:
    rng = np.random.default_rng(SEED)
    report_identification_errors(rng)
    for code in ALL_FAULTS:
        report_detection_counts(code, rng)


if __name__ == "__main__":
    main()
