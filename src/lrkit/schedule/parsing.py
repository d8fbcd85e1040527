"""The entry point that turns any description of a schedule into a `Schedule`."""

import copyreg
from collections.abc import Callable

from lrkit.schedule.config import parse_config
from lrkit.schedule.schedule import Schedule, ScheduleLike, build_schedule


def parse(text: ScheduleLike) -> Schedule:
    """Build a schedule from its text or from a configuration mapping, without running any code.

    Args:
        text: The text that `str(schedule)` returns, or a mapping with the constructor under
            `"name"` and its arguments, as YAML, TOML and OmegaConf load it. In a mapping, a number
            may be a string, None selects the default, and a chain lists its parts under
            `"schedules"`. A `ScheduleSpec` is built, and a `Schedule` is returned unchanged.

    Returns:
        The schedule.

    Raises:
        ScheduleError: `text` does not describe a valid schedule.

    Examples:
        >>> lrkit.parse('cosine(0.1, warmup="5%")')
        cosine(0.1, warmup="5%")
        >>> lrkit.parse({"name": "wsd", "peak": "3e-4", "decay": "20%"})
        wsd(0.0003, decay="20%")
    """
    return text if isinstance(text, Schedule) else build_schedule(parse_config(text))


def _reduce_schedule(schedule: Schedule) -> tuple[Callable[..., Schedule], tuple[str]]:
    """Pickle a schedule as its text. Stored pickles refer to `parse` in this module."""
    return parse, (str(schedule),)


copyreg.pickle(Schedule, _reduce_schedule)
