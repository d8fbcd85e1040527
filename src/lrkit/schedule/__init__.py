"""The schedule core. It imports no framework, and NumPy only to evaluate arrays.

Text and mappings are parsed into a `ScheduleSpec`. A constructor validates the arguments of the
spec and returns a `Schedule`. Once the lengths are known in steps, the schedule has a `Timeline`
of segments, whose phases each follow one formula from `curves`.
"""

from lrkit.errors import ScheduleWarning
from lrkit.schedule.checks import Finding
from lrkit.schedule.compose import chain, points, ramp
from lrkit.schedule.cycles import Cycle
from lrkit.schedule.decays import (
    constant,
    cosine,
    exponential,
    inverse_sqrt,
    linear,
    multistep,
    one_cycle,
    polynomial,
    step_decay,
    wsd,
)
from lrkit.schedule.parsing import parse
from lrkit.schedule.restarts import cyclic, sgdr
from lrkit.schedule.schedule import Schedule, ScheduleLike
from lrkit.schedule.spec import ScheduleSpec

__all__ = [
    "Cycle", "Finding", "Schedule", "ScheduleLike", "ScheduleSpec", "ScheduleWarning", "chain",
    "constant", "cosine", "cyclic", "exponential", "inverse_sqrt", "linear", "multistep",
    "one_cycle", "parse", "points", "polynomial", "ramp", "sgdr", "step_decay", "wsd",
]  # fmt: skip
