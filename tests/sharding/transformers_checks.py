"""Checks of Accelerate and of the Transformers `Trainer` under DeepSpeed."""

import os
from functools import partial

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from engines import (
    BATCH_SIZE,
    PROCESS_COUNT,
    VOCABULARY_SIZE,
    TiedModel,
    create_deepspeed_config,
    create_examples,
    create_local_batch,
)
from reference import (
    CONSTANT_SCHEDULE_TEXT,
    MOMENTUM,
    PEAK,
    PERIOD,
    SCHEDULE_TEXT,
    STOP_STEP,
    TOTAL_STEPS,
    assert_exact_preview,
    assert_reference_snapshots,
    compute_lr,
    create_optimizer,
)
from torch import distributed
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.distributed import DistributedConfig

import lrkit
from lrkit.snapshots import Snapshots, TransformersSnapshots
from lrkit.torch import Scheduler
from lrkit.torch.sharding import is_sharded
from lrkit.transformers import ScheduleCallback

MICRO_BATCH_OPTIONS = {"gradient_accumulation_steps": 2, "train_micro_batch_size_per_gpu": 1}


class StoppingCallback(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == STOP_STEP:
            control.should_save = True
            control.should_training_stop = True


class MomentumTrainer(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = self.optimizer or create_optimizer(self.model, bias_scale=None)
        return self.optimizer


def reset_accelerate():
    """Make Accelerate see both processes, which under DeepSpeed it does only on a GPU."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    PartialState(backend="gloo")


def create_callbacks(output_directory):
    snapshots = TransformersSnapshots(output_directory / "snapshots")
    return [ScheduleCallback(SCHEDULE_TEXT), snapshots, StoppingCallback()]


def create_arguments(output_directory, **overrides):
    return TrainingArguments(
        output_directory,
        max_steps=TOTAL_STEPS,
        learning_rate=PEAK,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        max_grad_norm=0,
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
        **overrides,
    )


def create_trainer(output_directory, config, callbacks, **argument_overrides):
    arguments = create_arguments(output_directory, deepspeed=config, **argument_overrides)
    reset_accelerate()
    examples = create_examples()
    return MomentumTrainer(
        TiedModel(), arguments, train_dataset=examples, eval_dataset=examples, callbacks=callbacks
    )


def check_trainer_run(output_directory, stage, has_configured_optimizer):
    for is_resuming in (False, True):
        config = create_deepspeed_config(stage, **MICRO_BATCH_OPTIONS)
        if has_configured_optimizer:
            config["optimizer"] = {"type": "SGD", "params": {"lr": "auto", "momentum": MOMENTUM}}
        trainer = create_trainer(output_directory, config, create_callbacks(output_directory))
        trainer.train(resume_from_checkpoint=is_resuming)
        trainer.accelerator.wait_for_everyone()
    assert_reference_snapshots(output_directory / "snapshots", bias_scale=None)
    logged_lrs = [row["learning_rate"] for row in trainer.state.log_history if "loss" in row]
    offset = int(has_configured_optimizer)  # the engine has stepped its scheduler before the log
    expected_lrs = [compute_lr(step + offset) for step in range(TOTAL_STEPS - 1)]
    assert logged_lrs[:-1] == pytest.approx(expected_lrs, rel=1e-14)


def train_with_preview(directory, preview):
    config = create_deepspeed_config(3, **MICRO_BATCH_OPTIONS)
    callbacks = [ScheduleCallback(CONSTANT_SCHEDULE_TEXT)]
    trainer = create_trainer(
        directory,
        config,
        callbacks,
        save_strategy="no",
        label_names=["tokens"],
        prediction_loss_only=True,
        per_device_eval_batch_size=2,
    )
    trainer.add_callback(
        TransformersSnapshots(directory, every=2, preview=preview, trainer=trainer)
    )
    trainer.train()
    rows = trainer.state.log_history
    return [row["preview_mean_loss"] for row in rows if "preview_mean_loss" in row]


def check_trainer_run_with_fsdp2(output_directory):
    """Train a model that `from_pretrained` shards, which unlike Accelerate's FSDP accepts a CPU."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY_SIZE, num_hidden_layers=2, **sizes)
    torch.manual_seed(0)
    reference_model = LlamaForCausalLM(config)
    reference_model.save_pretrained(output_directory / "initial")
    distributed.barrier()
    rows = torch.arange(BATCH_SIZE * 6).view(BATCH_SIZE, 6)
    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = create_arguments(output_directory, use_cpu=True, save_strategy="no")
    model = LlamaForCausalLM.from_pretrained(
        output_directory / "initial",
        distributed_config=DistributedConfig(fsdp_size=PROCESS_COUNT),
    )
    assert is_sharded(model)
    examples = [{"input_ids": row, "labels": row} for row in rows]
    callbacks = create_callbacks(output_directory)[:-1]  # such a model cannot be resumed
    trainer = MomentumTrainer(model, arguments, train_dataset=examples, callbacks=callbacks)
    trainer.train()

    optimizer = create_optimizer(reference_model, bias_scale=None)
    for step in range(TOTAL_STEPS):
        optimizer.param_groups[0]["lr"] = compute_lr(step)
        optimizer.zero_grad()
        reference_model(rows, labels=rows).loss.backward()
        optimizer.step()
    snapshots = Snapshots(output_directory / "snapshots")
    assert snapshots.steps == [PERIOD, TOTAL_STEPS]
    weights = snapshots.load(reference_model, TOTAL_STEPS).state_dict()
    torch.testing.assert_close(weights, reference_model.state_dict(), atol=1e-4, rtol=0)


def check_configured_scheduler_is_rejected(output_directory):
    scheduler_config = {"type": "WarmupLR", "params": {"warmup_num_steps": 1}}
    config = create_deepspeed_config(2, scheduler=scheduler_config, **MICRO_BATCH_OPTIONS)
    trainer = create_trainer(output_directory, config, [ScheduleCallback(SCHEDULE_TEXT)])
    with pytest.raises(lrkit.ScheduleError, match="DeepSpeed configuration"):
        trainer.train()
    assert trainer.state.global_step == 0


def check_accelerate_run(output_directory, stage):
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    for start_step, stop_step in [(0, STOP_STEP), (STOP_STEP, TOTAL_STEPS)]:
        reset_accelerate()
        config = create_deepspeed_config(stage, **MICRO_BATCH_OPTIONS)
        plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
        accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
        model = TiedModel()
        optimizer = create_optimizer(model)
        scheduler = Scheduler(optimizer, SCHEDULE_TEXT)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        snapshots = Snapshots(output_directory / "snapshots", SCHEDULE_TEXT)
        if start_step:
            accelerator.load_state(output_directory / "checkpoint")
        for step in range(start_step, stop_step):
            assert scheduler.get_last_lr()[0] == pytest.approx(compute_lr(step), rel=1e-14)
            for tokens in create_local_batch(step).chunk(2):
                with accelerator.accumulate(model):
                    accelerator.backward(model(tokens)["loss"])
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            snapshots.update(model, step + 1)
        accelerator.save_state(output_directory / "checkpoint")
        accelerator.wait_for_everyone()
    assert_reference_snapshots(output_directory / "snapshots")


CHECKS = {
    "trainer-fsdp2": check_trainer_run_with_fsdp2,
    "trainer-configured-scheduler": check_configured_scheduler_is_rejected,
}
CHECKS["trainer-preview"] = partial(assert_exact_preview, train_model=train_with_preview)
for zero_stage in (1, 2, 3):
    CHECKS[f"accelerate-zero{zero_stage}"] = partial(check_accelerate_run, stage=zero_stage)
    for suffix, is_configured in [("", False), ("-configured-optimizer", True)]:
        CHECKS[f"trainer-zero{zero_stage}{suffix}"] = partial(
            check_trainer_run, stage=zero_stage, has_configured_optimizer=is_configured
        )
