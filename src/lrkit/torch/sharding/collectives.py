"""Work that one rank does for all, so that every rank gets the same result or the same error."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import distributed


def is_distributed() -> bool:
    """Return whether this process is in a process group. It may have no RANK variable."""
    return distributed.is_available() and distributed.is_initialized()


def is_rank_zero() -> bool:
    """Return whether this is the first process of its group, or the only one."""
    return not is_distributed() or distributed.get_rank() == 0


def get_background_group() -> Any:
    """Return a process group for a background thread. Every rank must call this.

    Its collectives would interleave with those of training in the default group.
    """
    return _create_cpu_group(distributed.group.WORLD)


@lru_cache(maxsize=1)
def _create_cpu_group(default_group: object) -> Any:
    """Create one group for each default group that the process initializes."""
    return distributed.new_group(backend="gloo")


def run_on_rank_zero[ResultT](function: Callable[[], ResultT], group: Any = None) -> ResultT:
    """Call `function` on rank 0. Every rank must call this, and returns or raises what it does.

    Args:
        function: A function whose result or error can be pickled.
        group: The process group, by default that of all ranks.
    """
    if not is_distributed():
        return function()
    outcome: list[Any] = [None, None]
    if is_rank_zero():
        try:
            outcome[0] = function()
        except Exception as function_error:
            outcome[1] = function_error
    if is_distributed():  # a program may shut down while a background thread runs `function`
        distributed.broadcast_object_list(outcome, src=0, group=group)
    result: ResultT
    result, error = outcome
    if error is not None:
        raise error
    return result
