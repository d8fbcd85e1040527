"""The number of steps that a `Trainer` will run."""

import math
from typing import Any

from transformers.trainer_utils import has_length


def compute_run_length(args: Any, trainer_state: Any, loader: Any) -> dict[str, int]:
    """Return the arguments of `Schedule.bind` for a trainer's run."""
    run_length = {"steps": trainer_state.max_steps}
    if has_length(loader):
        run_length["steps_per_epoch"] = math.ceil(len(loader) / args.gradient_accumulation_steps)
    return run_length


def count_reachable_steps(args: Any, trainer_state: Any, loader: Any) -> int:
    """Return the value up to which a callback can raise `max_steps`: the end of the last epoch.

    The trainer fixes the number of epochs before it calls a callback. It ends the epoch of a stream
    at `max_steps`, and would then repeat the stream.
    """
    run_length = compute_run_length(args, trainer_state, loader)
    if "steps_per_epoch" not in run_length:
        return run_length["steps"]
    return int(trainer_state.num_train_epochs * run_length["steps_per_epoch"])
