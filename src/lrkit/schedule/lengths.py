"""The lengths that occur among the arguments of a spec."""

from lrkit.schedule.spec import ScheduleSpec
from lrkit.schedule.units import Length

_LENGTH_ARGUMENTS = (
    "at",
    "decay",
    "every",
    "length",
    "period",
    "rewarm",
    "rise",
    "total",
    "warmup",
)


def get_length_units(spec: ScheduleSpec) -> set[str]:
    """Return the units of all lengths that a valid spec states."""
    lengths = []
    for call in spec.iterate_calls():
        lengths += [position for position, _ in call.arguments.get("points", ())]
        for name in _LENGTH_ARGUMENTS:
            argument = call.arguments.get(name, ())
            lengths += argument if isinstance(argument, tuple) else [argument]
    return {Length.from_argument("length", length, allow_zero=True).unit for length in lengths}
