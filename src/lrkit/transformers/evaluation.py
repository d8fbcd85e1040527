"""An additional evaluation in the middle of training, of which the `Trainer` keeps no trace."""

import copy
from typing import Any

from transformers import Trainer

_METRIC_PREFIX = "eval"
#: The entries that `Trainer.evaluate` adds to the model's metrics.
_TIMING_SUFFIXES = ("_runtime", "_per_second", "_preparation_time")


def evaluate_without_callbacks(trainer: Any) -> dict[str, Any]:
    """Return the metrics of `trainer.evaluate()` without their prefix. No callback sees them."""
    handler = trainer.callback_handler
    callbacks = handler.callbacks
    control = trainer.control
    log_length = len(trainer.state.log_history)
    was_training = trainer.model.training
    handler.callbacks = []
    trainer.control = copy.copy(control)
    try:
        metrics = trainer.evaluate(metric_key_prefix=_METRIC_PREFIX)
    finally:
        handler.callbacks = callbacks
        trainer.control = control
        del trainer.state.log_history[log_length:]
        trainer.model.train(was_training)
    return {
        name.removeprefix(f"{_METRIC_PREFIX}_"): value
        for name, value in metrics.items()
        if name.startswith(_METRIC_PREFIX) and not name.endswith(_TIMING_SUFFIXES)
    }


def log_metrics(trainer: Any, metrics: dict[str, Any]) -> None:
    """Send `metrics` to the log and the trackers, without replacing the step's own record."""
    should_log = trainer.control.should_log
    Trainer.log(trainer, metrics)  # a subclass would add, and then forget, its running metrics
    trainer.control.should_log = should_log
