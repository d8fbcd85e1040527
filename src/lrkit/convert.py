"""Conversion of another library's schedule to the lrkit schedule with the same learning rates.

The other library's code computes the learning rate of every step, and the result is checked against
all of them. The implementation is in `lrkit.converters`, which loads NumPy and so is imported on
first use.
"""

from typing import TYPE_CHECKING, Any

from lrkit.errors import emit_warning
from lrkit.schedule import Schedule

if TYPE_CHECKING:
    from lrkit.converters.comparison import Conversion


def convert(source: Any, **run: Any) -> Schedule:
    """Return the schedule with the same learning rates as `source`, without modifying `source`.

    A `ScheduleWarning` reports any steps at which the two differ, and anything else that the
    conversion does not preserve.

    Args:
        source: The object to convert. See `conversion`.
        **run: What `source` does not define, such as `steps`. See `conversion`.

    Returns:
        The converted schedule.

    Raises:
        InputError: `source` cannot be converted, or needs an argument that is missing.
    """
    conversion_result = conversion(source, **run)
    for message in conversion_result.messages:
        emit_warning(message)
    return conversion_result.schedule


def conversion(source: Any, **run: Any) -> "Conversion":
    """Convert `source` as `lrkit.convert` does, and return the comparison instead of warning.

    Args:
        source: A PyTorch or timm scheduler; a Keras or Optax schedule, or any function of the
            step; `TrainingArguments`; or a Transformers or DeepSpeed configuration, as a file or a
            dictionary.
        **run: What `source` does not define: `steps`, or `epochs` and `steps_per_epoch`;
            `interval="epoch"` for a scheduler that is stepped once per epoch; `learning_rate` and
            `warmup_steps` for the values that a configuration sets to "auto".

    Returns:
        The converted schedule and its differences from `source`.

    Raises:
        InputError: `source` cannot be converted, or needs an argument that is missing.
    """
    from lrkit.converters.comparison import Conversion, build_conversion
    from lrkit.converters.interface import ConversionOptions
    from lrkit.converters.sources import read_source

    schedule = read_source(source, ConversionOptions.from_arguments(run))
    if isinstance(schedule, Schedule):
        return Conversion(schedule, source="lrkit")
    return build_conversion(schedule)
