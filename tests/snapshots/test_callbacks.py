"""The callbacks of Lightning and Transformers keep every snapshot and the final weights."""

import lightning
import pytest
import torch
import transformers
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

import lrkit
from lrkit.lightning import configure
from lrkit.snapshots import LightningSnapshots, Snapshots, TransformersSnapshots
from lrkit.transformers import ScheduleCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*LeafSpec")

SCHEDULE = lrkit.sgdr(0.5, period=4, cycles=3)
BATCH_COUNT = 6
CONSTANT_LR = 0.25


def sum_lrs(step_count):
    return sum(SCHEDULE(step) for step in range(step_count))


class SumModule(lightning.LightningModule):
    """Its weight is the sum of the applied learning rates."""

    def __init__(self, schedule=None, skipped_batch=None):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.schedule = schedule
        self.skipped_batch = skipped_batch

    def forward(self, labels):
        return {"loss": -self.weight if self.training else self.weight}

    def training_step(self, batch, batch_index):
        return None if (self.current_epoch, batch_index) == self.skipped_batch else -self.weight

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=CONSTANT_LR)
        return configure(self, optimizer, self.schedule) if self.schedule else optimizer


class ManualModule(SumModule):
    """It makes three steps in each batch."""

    def __init__(self, schedule):
        super().__init__(schedule)
        self.automatic_optimization = False

    def training_step(self, batch, batch_index):
        for _ in range(3):
            self.optimizers().zero_grad()
            self.manual_backward(-self.weight)
            self.optimizers().step()


def fit_module(module, callback, **options):
    trainer = lightning.Trainer(
        **{"max_epochs": 2, "callbacks": [callback], **options},
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(range(BATCH_COUNT)))


def train_model(model, directory, callbacks, optimizer=None, **options):
    arguments = transformers.TrainingArguments(
        directory / "output",
        **{"save_strategy": "no", **options},
        num_train_epochs=2,
        per_device_train_batch_size=1,
        max_grad_norm=0,
        disable_tqdm=True,
        use_cpu=True,
        report_to=[],
    )
    dataset = [{"labels": 0}] * BATCH_COUNT
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=CONSTANT_LR)
    has_schedule = any(isinstance(callback, ScheduleCallback) for callback in callbacks)
    scheduler = None if has_schedule else transformers.get_constant_schedule(optimizer)
    transformers.Trainer(
        model,
        arguments,
        train_dataset=dataset,
        eval_dataset=dataset,
        callbacks=callbacks,
        optimizers=(optimizer, scheduler),
    ).train()


def read_stored_weights(directory):
    """Return the weight of each snapshot by step, and the step and value of the final weight."""
    snapshots = Snapshots(directory)
    weights = {
        step: snapshots.load(SumModule(), step).weight.item()
        for step in [*snapshots.steps, snapshots.final_step]
    }
    final_weight = (snapshots.final_step, weights[snapshots.final_step])
    return {step: weights[step] for step in snapshots.steps}, final_weight


def test_lightning_step_that_returns_none_costs_no_snapshot(tmp_path):
    module = SumModule(SCHEDULE, skipped_batch=(0, 1))
    fit_module(module, LightningSnapshots(tmp_path))
    weights, _ = read_stored_weights(tmp_path)
    assert weights == approx({4: sum_lrs(4), 8: sum_lrs(8), 12: module.weight.item()})


def test_lightning_batch_of_several_steps_is_saved_at_the_minimum(tmp_path):
    fit_module(ManualModule(SCHEDULE), LightningSnapshots(tmp_path), limit_train_batches=2)
    weights, _ = read_stored_weights(tmp_path)
    assert weights == approx({step: sum_lrs(step) for step in (4, 8, 12)})


def test_lightning_snapshot_has_weights_of_weight_averaging(tmp_path):
    callbacks = [LightningSnapshots(tmp_path), lightning.pytorch.callbacks.WeightAveraging()]
    fit_module(SumModule(SCHEDULE), None, callbacks=callbacks)
    means = {end: sum(map(sum_lrs, range(1, end + 1))) / end for end in (4, 8, 12)}
    assert read_stored_weights(tmp_path)[0] == approx(means)


def test_lightning_run_that_stops_inside_cycle_stores_final_weights(tmp_path):
    with pytest.warns(lrkit.ScheduleWarning):
        fit_module(SumModule(SCHEDULE), LightningSnapshots(tmp_path), max_steps=11)
    weights, final_weight = read_stored_weights(tmp_path)
    assert (list(weights), final_weight) == ([4, 8], approx((11, sum_lrs(11))))


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
@pytest.mark.parametrize(("every", "steps"), [(5, [5, 10]), ("1ep", [6, 12]), ("40%", [5, 10])])
def test_every_requires_no_schedule(tmp_path, framework, every, steps):
    if framework == "lightning":
        fit_module(SumModule(), LightningSnapshots(tmp_path, every=every))
    else:
        train_model(SumModule(), tmp_path, [TransformersSnapshots(tmp_path, every=every)])
    weights, final_weight = read_stored_weights(tmp_path)
    assert weights == {step: step * CONSTANT_LR for step in steps}
    assert final_weight == (12, 12 * CONSTANT_LR)


def test_transformers_final_weights_are_not_the_reloaded_best_model(tmp_path):
    model = SumModule()
    callbacks = [TransformersSnapshots(tmp_path, every=5), transformers.EarlyStoppingCallback()]
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    train_model(model, tmp_path, callbacks, load_best_model_at_end=True, **options)
    assert model.weight.item() == 4 * CONSTANT_LR
    assert read_stored_weights(tmp_path)[1] == (8, 8 * CONSTANT_LR)


def test_transformers_snapshot_has_schedule_free_evaluation_weights(tmp_path):
    schedulefree = pytest.importorskip("schedulefree")
    model = SumModule()
    optimizer = schedulefree.SGDScheduleFree(model.parameters(), lr=CONSTANT_LR)
    train_model(model, tmp_path, [TransformersSnapshots(tmp_path, every=12)], optimizer)
    training_weight = model.weight.item()
    optimizer.eval()
    assert read_stored_weights(tmp_path)[0] == {12: model.weight.item()} != {12: training_weight}
