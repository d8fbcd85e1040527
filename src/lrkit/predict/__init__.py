"""Fit a loss model to a few training runs, and predict the loss under other schedules.

`dynamics` and `model` define the model, `observations` and `posterior` estimate its parameters,
`law` evaluates the result, and `validity` limits how far it is extrapolated.
"""

from lrkit.predict.fitting import fit
from lrkit.predict.forecasts import Forecast, best_decay, cooldowns, forecast, rank
from lrkit.predict.law import Interval, Law
from lrkit.predict.logged_runs import from_logs
from lrkit.predict.validity import UnsupportedError

__all__ = [
    "Forecast",
    "Interval",
    "Law",
    "UnsupportedError",
    "best_decay",
    "cooldowns",
    "fit",
    "forecast",
    "from_logs",
    "rank",
]
