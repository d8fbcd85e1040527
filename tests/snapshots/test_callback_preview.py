"""The preview of a cooldown in the callbacks of Transformers and Lightning."""

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import Logger
from peft import LoraConfig, inject_adapter_in_model
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader

from lrkit import InputError
from lrkit.lightning import configure
from lrkit.snapshots import LightningSnapshots, Snapshots, TransformersSnapshots
from lrkit.transformers import ScheduleCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")

SCHEDULE_TEXT = "wsd(0.3, warmup=2, decay=4)"
STEP_COUNT = 12
INPUTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
EXAMPLES = [{"inputs": row, "labels": row.sum().sin()} for row in INPUTS]


class RegressionModule(lightning.LightningModule):
    def __init__(self, schedule_text=SCHEDULE_TEXT, lora_options=None):
        super().__init__()
        torch.manual_seed(0)
        self.schedule_text = schedule_text
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))
        if lora_options is not None:
            config = LoraConfig(r=2, lora_alpha=2, target_modules=["0", "3"], **lora_options)
            inject_adapter_in_model(config, self.layers)

    def forward(self, inputs, labels):
        return {"loss": nn.functional.mse_loss(self.layers(inputs)[:, 0], labels)}

    def training_step(self, batch, batch_index):
        loss = self(**batch)["loss"]
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self(**batch)["loss"])

    def configure_optimizers(self):
        return configure(self, torch.optim.SGD(self.parameters()), self.schedule_text)


class ListLogger(Logger):
    name = "list"
    version = 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step + 1})

    def log_hyperparams(self, params):
        pass


def train_with_lightning(model, directory, evaluation_examples=EXAMPLES, **options):
    trainer = lightning.Trainer(
        max_steps=STEP_COUNT,
        accelerator="cpu",
        callbacks=[LightningSnapshots(directory, every=2, **options), EarlyStopping("val_loss")],
        logger=ListLogger(),
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    validation_loader = evaluation_examples and DataLoader(evaluation_examples, 4)
    trainer.fit(model, DataLoader(EXAMPLES, 2, shuffle=True), validation_loader)
    return trainer.logger.rows


def train_with_transformers(model, directory, evaluation_examples=EXAMPLES, **options):
    arguments = transformers.TrainingArguments(
        directory,
        max_steps=STEP_COUNT,
        per_device_train_batch_size=2,
        optim="sgd",
        eval_strategy="epoch" if evaluation_examples else "no",
        prediction_loss_only=True,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=EXAMPLES,
        eval_dataset=evaluation_examples,
        callbacks=[ScheduleCallback(model.schedule_text)],
    )
    trainer.add_callback(TransformersSnapshots(directory, every=2, trainer=trainer, **options))
    trainer.train()
    return trainer.state.log_history[:-1]


def select_losses(rows):
    return [
        {name: value for name, value in row.items() if "loss" in name or name == "step"}
        for row in rows
    ]


def compute_loss(model):
    return model.eval()(INPUTS, INPUTS.sum(1).sin())["loss"].item()


TRAINERS = [(train_with_lightning, "val_loss"), (train_with_transformers, "loss")]


@pytest.mark.parametrize("lora_options", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize(("train_model", "metric_name"), TRAINERS)
def test_preview_logs_loss_of_mean_and_does_not_change_run(
    tmp_path, train_model, metric_name, lora_options
):
    plain_model = RegressionModule(lora_options=lora_options)
    plain_rows = train_model(plain_model, tmp_path / "plain")
    model = RegressionModule(lora_options=lora_options)
    rows = train_model(model, tmp_path / "preview", preview=True, preview_last=3)

    torch.testing.assert_close(model.state_dict(), plain_model.state_dict(), rtol=0, atol=0)
    preview_rows = [row for row in rows if f"preview_mean_{metric_name}" in row]
    other_rows = [row for row in rows if row not in preview_rows]
    assert select_losses(other_rows) == select_losses(plain_rows)
    assert [row["step"] for row in preview_rows] == [4, 6, 8]

    snapshots = Snapshots(tmp_path / "preview")
    raw_loss = compute_loss(snapshots.load(model, 8))
    for step in (10, 12):
        snapshots.path(step).unlink()
    mean_loss = compute_loss(snapshots.average(model, last=3))
    assert mean_loss != approx(raw_loss, rel=1e-4)
    assert preview_rows[-1][f"preview_raw_{metric_name}"] == approx(raw_loss, rel=1e-5)
    assert preview_rows[-1][f"preview_mean_{metric_name}"] == approx(mean_loss, rel=1e-5)


@pytest.mark.parametrize("train_model", [train_with_lightning, train_with_transformers])
@pytest.mark.parametrize(
    ("model_options", "options", "message"),
    [
        ({"schedule_text": "cosine(0.3)"}, {}, "constant phase"),
        ({"lora_options": {"use_dora": True}}, {}, "plain LoRA"),
        ({}, {"evaluation_examples": None}, "evaluation data"),
        ({}, {"keep": 2, "preview_last": 3}, "`keep=2`"),
        ({}, {"preview_last": 1}, "`preview_last=1`"),
    ],
)
def test_impossible_preview_is_rejected_before_first_step(
    tmp_path, train_model, model_options, options, message
):
    model = RegressionModule(**model_options)
    initial_loss = compute_loss(model)
    with pytest.raises(InputError, match=message):
        train_model(model.train(), tmp_path, preview=True, **options)
    assert compute_loss(model) == initial_loss


def test_transformers_preview_requires_trainer(tmp_path):
    with pytest.raises(InputError, match="requires `trainer`"):
        TransformersSnapshots(tmp_path, every=2, preview=True)
