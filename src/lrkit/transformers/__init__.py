"""Schedules in the `Trainer` of Transformers."""

from lrkit.errors import require_extra

with require_extra("transformers"):
    from lrkit.transformers.callback import ScheduleCallback

from lrkit.torch import Plateau

__all__ = ["Plateau", "ScheduleCallback"]
