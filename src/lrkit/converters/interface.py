"""The types that a module in `lrkit.converters.sources` receives and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from lrkit.converters.samples import LrSamples
from lrkit.errors import ScheduleError, suggest_choice
from lrkit.schedule import Schedule
from lrkit.schedule.arguments import validate_run_length
from lrkit.schedule.units import RunLength, round_half_up

#: Bounds the time and the memory, since every step is sampled.
MAX_SAMPLED_STEPS = 10_000_000
#: An unbounded source is sampled for this multiple of its longest setting, and at least this long.
_UNBOUNDED_LENGTH_MULTIPLE = 10
_MIN_UNBOUNDED_SAMPLED_STEPS = 1000

_RUN_LENGTH_ARGUMENTS = ("steps", "epochs", "steps_per_epoch")
_TRAINER_ARGUMENTS = ("learning_rate", "warmup_steps")
_ALL_ARGUMENTS = (*_RUN_LENGTH_ARGUMENTS, "interval", *_TRAINER_ARGUMENTS)


@dataclass(frozen=True)
class ConversionOptions:
    """The validated keyword arguments of `convert`.

    Attributes:
        run_length: The length of the run, which may be partial or empty.
        interval: "epoch" if a scheduler is stepped once per epoch, otherwise "step" or None.
        trainer_overrides: The settings that take precedence over a trainer's configuration.
    """

    run_length: RunLength
    interval: str | None = None
    trainer_overrides: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate `arguments`, and raise a `ScheduleError` for an unknown or invalid one."""
        for name in arguments:
            if name not in _ALL_ARGUMENTS:
                hint = suggest_choice(name, _ALL_ARGUMENTS)
                raise ScheduleError(f"convert has no argument {name!r:.60}. {hint}")
        interval = arguments.get("interval")
        if interval not in (None, "step", "epoch"):
            raise ScheduleError(f'`interval` must be "step" or "epoch", got {interval!r:.60}.')
        lengths = {name: arguments.get(name) for name in _RUN_LENGTH_ARGUMENTS}
        overrides = {
            name: arguments[name] for name in _TRAINER_ARGUMENTS if arguments.get(name) is not None
        }
        return cls(validate_run_length(**lengths), interval, overrides)

    def check_length_in_steps(self) -> None:
        """Raise a `ScheduleError` if the length is in epochs that cannot be converted to steps."""
        if self.run_length.epochs and not self.run_length.steps:
            raise ScheduleError("`epochs` requires `steps_per_epoch`.")

    def get_total_steps(self) -> int | None:
        """Return the length of the run in steps, or None if no length was passed.

        Raises:
            ScheduleError: The length is in epochs, and the steps per epoch are unknown.
        """
        self.check_length_in_steps()
        return round_half_up(self.run_length.steps) if self.run_length.steps else None


class SampledSchedule(NamedTuple):
    """The schedule of another library.

    Attributes:
        name: The name of the source, for messages.
        samples: The learning rate of every step, or of the first steps if `is_unbounded`.
        is_unbounded: Whether the schedule has no end.
        candidate: The schedule that the source's settings describe. It is preferred to a search,
            which cannot recover the settings exactly from float32 samples.
        notes: Messages about what the conversion does not preserve.
        epoch_samples: The learning rate of every epoch, if the source is stepped once per epoch.
    """

    name: str
    samples: LrSamples
    is_unbounded: bool = False
    candidate: Schedule | None = None
    notes: Sequence[str] = ()
    epoch_samples: LrSamples | None = None


class SourceModule(Protocol):
    """The two functions that each module in `lrkit.converters.sources` defines."""

    def is_supported(self, source: Any, /) -> bool:
        """Return whether this module converts `source`, without importing its library."""

    def sample_schedule(self, source: Any, options: ConversionOptions, /) -> SampledSchedule:
        """Return the learning rates of `source`, without modifying it."""


def get_sample_count(
    source_name: str, total_steps: float | None, setting_lengths: Sequence[float] = ()
) -> int:
    """Return the number of steps to sample.

    Args:
        source_name: The name of the source, for error messages.
        total_steps: The length of the run, or None if it is unbounded or unknown.
        setting_lengths: The lengths among the source's settings, such as a period. They determine
            how long an unbounded source is sampled.

    Raises:
        ScheduleError: No length is known, or the run is too long.
    """
    if total_steps is None:
        if not setting_lengths:
            raise create_missing_length_error(source_name)
        sample_count = max(
            _MIN_UNBOUNDED_SAMPLED_STEPS, _UNBOUNDED_LENGTH_MULTIPLE * max(setting_lengths)
        )
        return int(min(sample_count, MAX_SAMPLED_STEPS))
    if not 1 <= total_steps <= MAX_SAMPLED_STEPS:
        raise ScheduleError(
            f"{source_name} has {total_steps:,.0f} steps, but only 1 to {MAX_SAMPLED_STEPS:,} can "
            "be compared."
        )
    return int(total_steps)


def create_missing_length_error(source_name: str) -> ScheduleError:
    return ScheduleError(
        f"{source_name} does not define the length of the run. Pass `steps`, or `epochs` and "
        "`steps_per_epoch`."
    )
