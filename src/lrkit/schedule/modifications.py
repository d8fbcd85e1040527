"""Mid-run modifications of a schedule, in the form in which a checkpoint stores them."""

from collections.abc import Sequence
from typing import Any

from lrkit.errors import ScheduleError
from lrkit.schedule.schedule import Schedule

#: The name of a method of `Schedule`, then its arguments.
type Modification = list[Any]

MODIFICATION_METHODS = ("cooldown", "drop")


def apply_modifications(schedule: Schedule, modifications: Sequence[Modification]) -> Schedule:
    """Return `schedule` with each of `modifications` applied in order.

    Raises:
        ScheduleError: A modification names a method other than `cooldown` or `drop`.
    """
    for method_name, *method_arguments in modifications:
        if method_name not in MODIFICATION_METHODS:
            raise ScheduleError(
                f"Unknown schedule modification {method_name!r:.60}: expected one of "
                f"{MODIFICATION_METHODS}. Upgrade lrkit."
            )
        schedule = getattr(schedule, method_name)(*method_arguments)
    return schedule


def ends_with_cooldown(schedule: Schedule) -> bool:
    """Return whether a call of `Schedule.cooldown` determines the end of `schedule`."""
    return any(operation.name == "cooldown" for operation in schedule.spec.operations)
