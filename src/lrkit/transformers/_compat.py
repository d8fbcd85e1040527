"""The operations for which Transformers has no public interface.

A callback receives the `Trainer`'s scheduler but not the `Trainer`, so it cannot assign another
scheduler, and `TrainingArguments` does not record which arguments were passed.
`test_transformers_adapter.py` and `test_transformers_arguments.py` check the assumptions made here.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from lrkit.torch._compat import remove_builtin_step_patch


def get_default(args: Any, name: str) -> Any:
    """Return the default of the field `name` in the class of `args`."""
    field = next(field for field in dataclasses.fields(args) if field.name == name)
    has_factory = field.default_factory is not dataclasses.MISSING
    return cast(Any, field.default_factory)() if has_factory else field.default


def is_default_untouched(args: Any, name: str) -> bool:
    """Return whether the float field `name` of `args` was left at a default.

    An omitted argument is the default object itself, also after TRL has copied `TrainingArguments`
    into a subclass with another default. Serialization replaces every float, including that of
    `adam_epsilon`, and leaves only the value to compare.
    """
    value = getattr(args, name)
    if any(value is vars(base_class).get(name) for base_class in type(args).__mro__):
        return True
    is_deserialized = args.adam_epsilon is not get_default(args, "adam_epsilon")
    return is_deserialized and bool(value == get_default(args, name))


def get_loaded_state(builtin_scheduler: LambdaLR) -> dict[str, Any]:
    """Return the state that the scheduler has loaded from a checkpoint, or else its initial state.

    `LambdaLR.load_state_dict` stores every entry as an attribute, including those of lrkit.
    """
    return dict(vars(builtin_scheduler))


@contextmanager
def convert_in_place[SchedulerT: LRScheduler](
    builtin_scheduler: LambdaLR, scheduler_class: type[SchedulerT]
) -> Iterator[SchedulerT]:
    """Turn `builtin_scheduler` into an uninitialized instance of `scheduler_class`.

    The block must call `__init__` on it. If the block raises, the `LambdaLR` is restored.
    """
    attributes = dict(vars(builtin_scheduler))
    remove_builtin_step_patch(builtin_scheduler.optimizer)
    instance: LRScheduler = builtin_scheduler
    vars(instance).clear()
    instance.__class__ = scheduler_class
    try:
        yield cast(SchedulerT, instance)
    except BaseException:
        instance.__class__ = LambdaLR
        instance.__dict__ = attributes
        raise
