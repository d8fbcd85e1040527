"""Everything that depends on private attributes of Lightning.

`test_lightning_adapter.py` and `test_lightning_callbacks.py` check the assumptions against the
installed version.
"""

from typing import Any


def set_up_train_loader_early(trainer: Any) -> None:
    """Make `trainer.num_training_batches` available in `configure_optimizers`.

    Lightning restores a stateful loader's position only if the loader is set up after the loops are
    restored, which is later. On resume, the loader is therefore marked as not set up.
    """
    trainer.fit_loop.setup_data()
    if trainer.ckpt_path:
        trainer.fit_loop._combined_loader = None


def get_last_saved_step(checkpoint_callback: Any) -> int:
    """Return the `global_step` at which a `ModelCheckpoint` last wrote a file."""
    return int(checkpoint_callback._last_global_step_saved)


def validate_without_callbacks(trainer: Any) -> dict[str, float]:
    """Run the validation loop between two training batches, and return what the module logs.

    No callback or logger sees it, and the trainer's metrics and counters are restored.
    """
    loop = trainer.fit_loop.epoch_loop.val_loop
    connector = trainer._logger_connector
    callbacks = trainer.callbacks
    loggers = trainer.loggers
    stage = trainer.state.stage
    last_validation_time = trainer._last_val_time
    progress = loop.batch_progress.state_dict()
    connector_state = {
        name: dict(value) if isinstance(value, dict) else value
        for name, value in vars(connector).items()
    }
    trainer.callbacks = []
    trainer.loggers = []
    trainer.validating = True
    try:
        loader_outputs = loop.run()
    finally:
        trainer.callbacks = callbacks
        trainer.loggers = loggers
        trainer.state.stage = stage
        trainer._last_val_time = last_validation_time
        loop.batch_progress.load_state_dict(progress)
        vars(connector).update(connector_state)
    return {name: float(value) for outputs in loader_outputs for name, value in outputs.items()}


def get_logged_step(trainer: Any) -> int:
    """Return the step under which the loggers record the metrics of the current batch."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def get_averaged_module(averaging_callback: Any) -> Any:
    """Return the copy of the module that a `WeightAveraging` updates, or None before it has."""
    averaged_model = averaging_callback._average_model
    return averaged_model.module if averaged_model.n_averaged else None
