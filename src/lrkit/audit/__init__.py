"""Identify the schedule that a training log followed, and report its faults.

`auditing` is the entry point. `lr_faults`, `zero_lr` and `loss_faults` detect faults from the log
alone. `comparison` and `causes` compare it with the schedule that `expected_schedule` and
`expected_peak` complete. `faults` holds the code and the message of each fault.
"""

from lrkit.audit.auditing import audit
from lrkit.audit.faults import Fault
from lrkit.audit.result import Audit

__all__ = ["Audit", "Fault", "audit"]
