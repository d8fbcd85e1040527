"""The results of a run that has ended."""

from pathlib import Path

from lrkit.runs import Evaluation, RunResults
from lrkit.snapshots import Ensemble
from lrkit.snapshots.store import DEFAULT_MEMBER_COUNT
from lrkit.training.checkpointing import CheckpointManager
from lrkit.training.evaluation import Metrics, evaluate_model, get_metric_name
from lrkit.training.trainer import Trainer

_NO_METRICS = Metrics(error=None, loss=None)


def compute_results(
    trainer: Trainer, checkpoint_manager: CheckpointManager, diverged_step: int | None
) -> RunResults:
    """Evaluate the ensemble and the final weights, and summarize the run, on every rank.

    Args:
        trainer: The trainer after its last step.
        checkpoint_manager: The history and the snapshots of the run.
        diverged_step: The index of the step that diverged, or None.
    """
    history = checkpoint_manager.history
    if diverged_step is None:
        step_count = trainer.step
        last_evaluation = history.evaluations[-1]
        incumbent_metrics = Metrics(last_evaluation["test_error"], last_evaluation["test_loss"])
        ensemble_metrics = _evaluate_ensemble(
            trainer, checkpoint_manager.get_snapshot_paths(), incumbent_metrics
        )
        final = (
            last_evaluation if last_evaluation["step"] == step_count else _evaluate_final(trainer)
        )
        final_path = checkpoint_manager.get_final_path().as_posix()
    else:
        final = None
        final_path = None
        step_count = diverged_step + 1
        incumbent_metrics = _NO_METRICS
        ensemble_metrics = _NO_METRICS
    return {
        "schedule": str(trainer.setup.schedule),
        "steps": step_count,
        "test_error": incumbent_metrics.error,
        "test_loss": incumbent_metrics.loss,
        "snapshots": [
            evaluation
            for evaluation in history.evaluations
            if evaluation["step"] in history.snapshot_steps
        ],
        "ensemble_error": ensemble_metrics.error,
        "ensemble_loss": ensemble_metrics.loss,
        "seconds": round(history.seconds, 3),
        "metric": get_metric_name(trainer.setup),
        "incumbent": history.evaluations,
        "diverged_at": diverged_step,
        "final": final,
        "final_path": final_path,
        "interval_snapshots": checkpoint_manager.list_interval_steps(),
        "previews": history.previews,
    }


def _evaluate_final(trainer: Trainer) -> Evaluation:
    metrics = trainer.strategy.run_with_full_model(
        lambda: evaluate_model(trainer.setup, trainer.model)
    )
    return {"step": trainer.step, "test_error": metrics.error, "test_loss": metrics.loss}


def _evaluate_ensemble(
    trainer: Trainer, snapshot_paths: list[Path], incumbent_metrics: Metrics
) -> Metrics:
    if not snapshot_paths:
        return _NO_METRICS
    if len(snapshot_paths) == 1:
        return incumbent_metrics

    def evaluate_last_snapshots() -> Metrics:
        options = trainer.setup.task.outputs.ensemble_options
        ensemble = Ensemble(trainer.model, snapshot_paths[-DEFAULT_MEMBER_COUNT:], **options)
        return evaluate_model(trainer.setup, ensemble)

    return trainer.strategy.run_with_full_model(evaluate_last_snapshots)
