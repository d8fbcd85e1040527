"""Lengths with units, and the run length that converts them to steps."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, Self

from lrkit.errors import ScheduleError, suggest_choice

MAX_LENGTH = 10**15
MAX_STEP = 10**18
#: The end position of an unbounded phase or schedule.
UNBOUNDED_STEP = 2**62

_LENGTH_PATTERN = re.compile(
    r"(?P<number>(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d\d?)?)\s*"
    r"(?P<magnitude>[kmbt](?![a-z])|[kmbt](?=tok))?\s*"
    r"(?P<unit>\S*)"
)
_MAX_LENGTH_CHARACTERS = 100
_MAGNITUDES = {None: 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_UNITS_BY_SPELLING = {
    **dict.fromkeys(["", "step", "steps", "update", "updates"], "steps"),
    **dict.fromkeys(["ep", "epoch", "epochs"], "ep"),
    **dict.fromkeys(["tok", "token", "tokens"], "tok"),
    "%": "%",
}
_LENGTH_HINT = 'Pass an integer number of steps, or a string such as "10ep", "2B tok" or "5%".'


class UnboundError(ScheduleError):
    """A length cannot be converted to steps until `bind` receives another argument.

    Attributes:
        parameter: The name of the missing argument of `bind`.
        reason: The message without its suggested fix.
    """

    def __init__(self, cause: str, parameter: str = "steps") -> None:
        super().__init__(cause, parameter)
        self.parameter = parameter

        missing_value = "the total" if parameter == "steps" else parameter
        self.reason = f"{cause}, and {missing_value} is missing."

    def __str__(self) -> str:
        if self.parameter == "steps":
            return (
                f"{self.reason} Pass `steps` or `epochs` to bind or the adapter, "
                "or `total` to the schedule's constructor."
            )
        return f"{self.reason} Pass `{self.parameter}` to bind or the adapter."


def round_half_up(position: Fraction) -> int:
    """Round an exact position to the nearest step, and a tie upward."""
    return (2 * position.numerator + position.denominator) // (2 * position.denominator)


class Length(NamedTuple):
    """A duration, or a position measured from the start of a schedule.

    Attributes:
        amount: The exact number of units.
        unit: `"steps"`, `"ep"`, `"tok"` or `"%"`. A length of 0 is always in steps.
        label: The argument as it was written, such as `warmup='5%'`, for error messages.
    """

    amount: Fraction
    unit: str
    label: str

    def __str__(self) -> str:
        return self.label

    @classmethod
    def from_argument(cls, name: str, value: object, *, allow_zero: bool = False) -> Self:
        """Parse an argument that contains a length.

        Args:
            name: The name of the argument, for error messages.
            value: A number of steps, or a string with a unit.
            allow_zero: Whether a length of 0 is valid.

        Raises:
            ScheduleError: `value` is not a length, is ambiguous, or is out of range.
        """
        label = f"{name}={value!r:.60}"
        text = str(value)[:_MAX_LENGTH_CHARACTERS].strip().lower()
        if text.startswith("-"):
            raise ScheduleError(f"{label} is negative. {_LENGTH_HINT}")
        match = _LENGTH_PATTERN.fullmatch(text) if type(value) in (int, float, str) else None
        if not match:
            raise ScheduleError(f"{label} is not a length. {_LENGTH_HINT}")
        if match["unit"] not in _UNITS_BY_SPELLING:
            hint = suggest_choice(match["unit"], ["ep", "epochs", "tok", "tokens", "steps", "%"])
            raise ScheduleError(f"{label} has an unknown unit. {hint}")
        amount = Fraction(match["number"].replace("_", "")) * _MAGNITUDES[match["magnitude"]]
        unit = _UNITS_BY_SPELLING[match["unit"]]

        if unit == "steps" and (amount.denominator > 1 or text == "1.0"):
            raise ScheduleError(f"{label} is ambiguous. {_suggest_units(amount)}")
        if amount == 0 and not allow_zero:
            raise ScheduleError(f"{label} must be greater than 0.")
        if unit == "%" and amount > 100:
            raise ScheduleError(f"{label} must be at most 100%.")
        if amount > MAX_LENGTH:
            raise ScheduleError(f"{label} exceeds the limit of {MAX_LENGTH:.0e}.")
        return cls(amount, unit if amount else "steps", label)


def _suggest_units(amount: Fraction) -> str:
    alternatives = f'"{float(amount):g}ep" for epochs, or an integer number of steps'
    if amount > 1:
        return f"Write {alternatives}."
    return f'Write "{float(amount * 100):g}%" for a fraction of the run, {alternatives}.'


def create_too_short_error(length: Length | None) -> ScheduleError:
    """Return the error for a length that rounds to no step."""
    return ScheduleError(f"{length} is shorter than one step. Pass a longer length.")


@dataclass(frozen=True)
class RunLength:
    """The known arguments of `bind`, and the location of the current schedule in the run.

    Attributes:
        steps: The position at which the run ends.
        epochs: The number of epochs in the run.
        steps_per_epoch: The number of steps in one epoch.
        tokens_per_step: The number of tokens in one step.
        origin: The exact position at which the current schedule starts. It is 0 outside a chain.
        percentage_base: The length that percentages refer to, if it is not `steps`.
        is_last: Whether a schedule without a total extends to the end of the run.
    """

    steps: Fraction | None = None
    epochs: Fraction | None = None
    steps_per_epoch: Fraction | None = None
    tokens_per_step: Fraction | None = None
    origin: Fraction = Fraction(0)
    percentage_base: Fraction | None = None
    is_last: bool = True

    def derive_missing_fields(self) -> Self:
        """Derive `steps` or `steps_per_epoch` from the other one and `epochs`."""
        if self.epochs and self.steps_per_epoch:
            return replace(self, steps=self.steps or self.epochs * self.steps_per_epoch)
        if self.epochs and self.steps:
            return replace(self, steps_per_epoch=self.steps / self.epochs)
        return self

    def merge_outer(self, outer_length: "RunLength") -> "RunLength":
        """Fill the unknown fields from `outer_length`, which is from a later `bind` or a chain."""
        merged_length = replace(
            self,
            steps_per_epoch=self.steps_per_epoch or outer_length.steps_per_epoch,
            tokens_per_step=self.tokens_per_step or outer_length.tokens_per_step,
            origin=Fraction(round_half_up(outer_length.origin)),
        ).derive_missing_fields()
        if merged_length.steps:
            return replace(
                merged_length,
                steps=merged_length.origin + merged_length.steps,
                percentage_base=merged_length.steps,
            )
        epochs = merged_length.epochs or outer_length.epochs
        merged_length = replace(
            merged_length, steps=outer_length.steps, epochs=epochs, is_last=outer_length.is_last
        )
        return merged_length.derive_missing_fields()

    def get_remaining_steps(self) -> Fraction | None:
        """Return the length of a schedule without a total, or None if it is still unbounded."""
        if self.epochs and not self.steps:
            raise UnboundError("The run's length is in epochs", "steps_per_epoch")
        if not self.steps or not self.is_last:
            return None
        if round_half_up(self.steps) <= round_half_up(self.origin):
            raise ScheduleError(
                f"The run's {round_half_up(self.steps):,} steps leave no steps for the last "
                "schedule of the chain. Shorten the others, or lengthen the run."
            )
        return self.steps - self.origin

    def convert_to_steps(self, length: Length) -> Fraction:
        """Return the exact number of steps in `length`.

        Raises:
            UnboundError: The field that converts the unit of `length` is unknown.
            ScheduleError: The result exceeds `MAX_LENGTH`.
        """
        steps = length.amount * self._get_steps_per_unit(length)
        if steps > MAX_LENGTH:
            raise ScheduleError(f"{length} exceeds the limit of {MAX_LENGTH:.0e} steps.")
        return steps

    def get_position(self, length: Length) -> int:
        """Return the step that lies `length` after the origin."""
        return round_half_up(self.origin + self.convert_to_steps(length))

    def _get_steps_per_unit(self, length: Length) -> Fraction:
        if length.unit == "ep":
            if not self.steps_per_epoch:
                raise UnboundError(f"{length} is in epochs", "steps_per_epoch")
            return self.steps_per_epoch
        if length.unit == "tok":
            if not self.tokens_per_step:
                raise UnboundError(f"{length} is in tokens", "tokens_per_step")
            return 1 / self.tokens_per_step
        if length.unit == "%":
            base_steps = self.percentage_base or self.steps
            if not base_steps:
                self.get_remaining_steps()  # names steps_per_epoch if only that is missing
                raise UnboundError(f"{length} is a percentage of the total")
            return base_steps / 100
        return Fraction(1)
