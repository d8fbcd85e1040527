"""Checks of Lightning's sharded strategies.

Only `ModelParallelStrategy` accepts a CPU. The other two run here without their check for CUDA.
"""

import csv
from functools import partial
from pathlib import Path

import torch
from engines import (
    BATCH_SIZE,
    PROCESS_COUNT,
    STEPS_PER_EPOCH,
    Block,
    TiedModel,
    apply_fsdp2,
    create_deepspeed_config,
    create_examples,
)
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
)
from reference import (
    CONSTANT_SCHEDULE_TEXT,
    SCHEDULE_TEXT,
    STOP_STEP,
    TOTAL_STEPS,
    assert_exact_preview,
    assert_reference_snapshots,
    create_optimizer,
)
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, DistributedSampler

from lrkit.lightning import configure
from lrkit.snapshots import LightningSnapshots


class TiedModule(LightningModule):
    def __init__(self, schedule_text=SCHEDULE_TEXT):
        super().__init__()
        self.schedule_text = schedule_text
        self.network = TiedModel()

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            apply_fsdp2(self.network)

    def training_step(self, batch, batch_index):
        return self.network(**batch)["loss"]

    def validation_step(self, batch, batch_index):
        self.log("val_loss", self.network(**batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        return configure(self, create_optimizer(self), self.schedule_text)


class CpuFSDPStrategy(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            device_id=torch.device("cpu"),
            use_orig_params=True,
        )


class CpuDeepSpeedStrategy(DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)  # DeepSpeed requires an index
    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()


class StoppingCallback(Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.global_step == STOP_STEP:
            trainer.save_checkpoint(f"{trainer.default_root_dir}/stopped.ckpt")
            trainer.should_stop = True


def create_trainer(output_directory, strategy, callbacks, logger=False):
    return Trainer(
        default_root_dir=output_directory,
        accelerator="cpu",
        devices=PROCESS_COUNT,
        strategy=strategy,
        plugins=[TorchElasticEnvironment()],
        max_epochs=TOTAL_STEPS // STEPS_PER_EPOCH,
        callbacks=callbacks,
        logger=logger,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=False,
    )


def create_loader():
    examples = create_examples()
    sampler = DistributedSampler(examples, shuffle=False)
    return DataLoader(examples, BATCH_SIZE // PROCESS_COUNT, sampler=sampler)


def check_run(output_directory, create_strategy):
    for checkpoint_path in (None, output_directory / "stopped.ckpt"):
        callbacks = [LightningSnapshots(output_directory / "snapshots"), StoppingCallback()]
        trainer = create_trainer(output_directory, create_strategy(), callbacks)
        trainer.fit(TiedModule(), create_loader(), ckpt_path=checkpoint_path)
        trainer.strategy.barrier()
    assert_reference_snapshots(output_directory / "snapshots", create_model=TiedModule)


def train_with_preview(directory, preview, create_strategy):
    logger = CSVLogger(directory, version=0)
    callbacks = [LightningSnapshots(directory, every=2, preview=preview)]
    trainer = create_trainer(directory, create_strategy(), callbacks, logger)
    trainer.fit(TiedModule(CONSTANT_SCHEDULE_TEXT), create_loader(), create_loader())
    trainer.strategy.barrier()
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    cells = [row.get("preview_mean_val_loss") for row in rows]
    return [float(cell) for cell in cells if cell]


def create_deepspeed_strategy(stage):
    return CpuDeepSpeedStrategy(config=create_deepspeed_config(stage))


STRATEGY_FACTORIES = {
    "fsdp1": CpuFSDPStrategy,
    "fsdp2": partial(ModelParallelStrategy, PROCESS_COUNT, 1),
    "zero2": partial(create_deepspeed_strategy, 2),
    "zero3": partial(create_deepspeed_strategy, 3),
}
CHECKS = {
    f"lightning-{name}": partial(check_run, create_strategy=factory)
    for name, factory in STRATEGY_FACTORIES.items()
}
for name in ("fsdp1", "fsdp2", "zero2"):
    CHECKS[f"lightning-preview-{name}"] = partial(
        assert_exact_preview,
        train_model=partial(train_with_preview, create_strategy=STRATEGY_FACTORIES[name]),
        create_model=TiedModule,
    )
