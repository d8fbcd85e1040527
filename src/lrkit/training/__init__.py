"""One training run with a schedule, and the public entry points of `lrkit.experiments`.

`run.train` is the entry point. `config` resolves the `settings`, from which `setup` builds the
task and its batches. `training_loop` then runs a `Trainer`, whose `train_step` and `strategy`
decide how a step is executed and distributed. `trained.load` opens the result for prediction.
"""

from typing import TYPE_CHECKING

from lrkit.lazy_imports import create_lazy_getattr
from lrkit.training.settings import Machine, Settings

if TYPE_CHECKING:
    from lrkit.experiments.comparison import compare as compare
    from lrkit.experiments.ensembles import pool as pool
    from lrkit.experiments.export import export_run as export_run
    from lrkit.experiments.find import find as find
    from lrkit.experiments.find import find_for as find_for
    from lrkit.training.run import train as train
    from lrkit.training.task import Task as Task
    from lrkit.training.trained import load as load

__all__ = [
    "Machine",
    "Settings",
    "Task",
    "compare",
    "export_run",
    "find",
    "find_for",
    "load",
    "pool",
    "train",
]

# Imported on first use, so that the command line can read `Settings` without PyTorch.
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "Task": (".task", "train"),
        "load": (".trained", "train"),
        "train": (".run", "train"),
        "compare": ("lrkit.experiments.comparison", "train"),
        "export_run": ("lrkit.experiments.export", "train"),
        "find": ("lrkit.experiments.find", "train"),
        "find_for": ("lrkit.experiments.find", "train"),
        "pool": ("lrkit.experiments.ensembles", "train"),
    },
)
