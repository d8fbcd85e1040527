"""Checks of hand-written loops under FSDP1, FSDP2 and DeepSpeed. Every rank runs each of them."""

from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed.checkpoint as distributed_checkpoint
from engines import (
    TiedModel,
    apply_fsdp1,
    apply_fsdp2,
    create_deepspeed_config,
    create_local_batch,
)
from reference import (
    BIAS_SCALE,
    MOMENTUM,
    PEAK,
    PERIOD,
    SCHEDULE_TEXT,
    STOP_STEP,
    TOTAL_STEPS,
    assert_reference_snapshots,
    assert_same_on_all_ranks,
    compute_lr,
    create_optimizer,
    train_reference,
)
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import lrkit
from lrkit.checkpoints.background import PendingPath
from lrkit.errors import InputError
from lrkit.snapshots import Snapshots
from lrkit.torch import Scheduler
from lrkit.torch.sharding import gather_state_dict, scatter_state_dict


def initialize_zero3(model):
    config = create_deepspeed_config(3)
    return deepspeed.initialize(model=model, optimizer=create_optimizer(model), config=config)[0]


SHARDING_FUNCTIONS = {
    "fsdp1": partial(apply_fsdp1, use_orig_params=True),
    "fsdp1-flat": apply_fsdp1,
    "fsdp2": apply_fsdp2,
    "zero3": initialize_zero3,
}


def check_gather_and_scatter(output_directory, shard_model):
    expected_weights = TiedModel().state_dict()
    model = TiedModel()
    model.blocks[2] = checkpoint_wrapper(model.blocks[2])
    model = shard_model(model)
    weights = gather_state_dict(model)
    scatter_state_dict(model, {name: 2 * tensor for name, tensor in weights.items()})
    doubled_weights = gather_state_dict(model)
    with pytest.raises(KeyError):  # on rank 0, between two collectives
        scatter_state_dict(model, {})
    if distributed.get_rank() != 0:
        assert weights == {}
        return
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert all(torch.equal(doubled_weights[name], 2 * weights[name]) for name in weights)
    assert weights["head.weight"] is weights["embedding.weight"]
    assert weights["blocks.0.linear.weight"].requires_grad
    assert not weights["blocks.1.linear.weight"].requires_grad


def check_fsdp_run(output_directory, shard_model, bias_scale):
    """Train, stop, and resume from a distributed checkpoint."""
    checkpoint_directory = output_directory / "checkpoint"
    for start_step, stop_step in [(0, STOP_STEP), (STOP_STEP, TOTAL_STEPS)]:
        model = shard_model(TiedModel())
        optimizer = create_optimizer(model, bias_scale)
        scheduler = Scheduler(optimizer, SCHEDULE_TEXT)
        snapshots = Snapshots(output_directory / "snapshots", SCHEDULE_TEXT)
        if start_step:
            model_state, optimizer_state = get_state_dict(model, optimizer)
            state = {"model": model_state, "optimizer": optimizer_state, "scheduler": scheduler}
            distributed_checkpoint.load(state, checkpoint_id=checkpoint_directory)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        for step in range(start_step, stop_step):
            assert optimizer.param_groups[0]["lr"] == pytest.approx(compute_lr(step), rel=1e-14)
            optimizer.zero_grad()
            model(create_local_batch(step))["loss"].backward()
            optimizer.step()
            scheduler.step()
            assert_same_on_all_ranks(str(snapshots.update(model, step + 1)))
        if not start_step:
            model_state, optimizer_state = get_state_dict(model, optimizer)
            state = {"model": model_state, "optimizer": optimizer_state, "scheduler": scheduler}
            distributed_checkpoint.save(state, checkpoint_id=checkpoint_directory)
    assert_reference_snapshots(output_directory / "snapshots", bias_scale)


def create_engine(stage, scheduler_source, **config_overrides):
    """Return an engine, and the `Scheduler` that the loop has to step and save, if any."""
    model = TiedModel()
    config = create_deepspeed_config(stage, **config_overrides)
    if scheduler_source == "configured-optimizer":
        config["optimizer"] = {"type": "SGD", "params": {"lr": PEAK, "momentum": MOMENTUM}}
        optimizer = None
    else:
        optimizer = create_optimizer(model)
    scheduler = None
    if scheduler_source in ("passed", "before-initialize"):
        scheduler = Scheduler(optimizer, SCHEDULE_TEXT)
    elif scheduler_source in ("callable", "configured-optimizer"):
        scheduler = partial(Scheduler, schedule=SCHEDULE_TEXT)
    engine, engine_optimizer, _, _ = deepspeed.initialize(
        model=model,
        model_parameters=[parameter for parameter in model.parameters() if parameter.requires_grad],
        optimizer=optimizer,
        lr_scheduler=None if scheduler_source == "before-initialize" else scheduler,
        config=config,
    )
    if scheduler_source == "after-initialize":
        return engine, Scheduler(engine_optimizer, SCHEDULE_TEXT)
    return engine, scheduler if scheduler_source == "before-initialize" else None


def check_deepspeed_run(output_directory, stage, scheduler_source):
    """Train with two micro-batches per step, stop, and resume from the engine's checkpoint."""
    for start_step, stop_step in [(0, STOP_STEP), (STOP_STEP, TOTAL_STEPS)]:
        engine, scheduler = create_engine(
            stage, scheduler_source, gradient_accumulation_steps=2, train_micro_batch_size_per_gpu=1
        )
        snapshots = Snapshots(output_directory / "snapshots", SCHEDULE_TEXT)
        if start_step:
            _, client_state = engine.load_checkpoint(output_directory)
            if scheduler:
                scheduler.load_state_dict(client_state["scheduler"])
        for step in range(start_step, stop_step):
            assert engine.get_lr()[0] == pytest.approx(compute_lr(step), rel=1e-14)
            for tokens in create_local_batch(step).chunk(2):
                engine.backward(engine(tokens)["loss"])
                engine.step()
            if scheduler:
                scheduler.step()
            assert_same_on_all_ranks(str(snapshots.update(engine, step + 1)))
        client_state = {"scheduler": scheduler.state_dict()} if scheduler else {}
        engine.save_checkpoint(output_directory, client_state=client_state)
    bias_scale = None if scheduler_source == "configured-optimizer" else BIAS_SCALE
    assert_reference_snapshots(output_directory / "snapshots", bias_scale)


def check_configured_scheduler_is_rejected(output_directory, scheduler_source):
    scheduler_config = {"type": "WarmupLR", "params": {"warmup_max_lr": 1, "warmup_num_steps": 9}}
    with pytest.raises(lrkit.ScheduleError, match="DeepSpeed configuration"):
        engine, scheduler = create_engine(2, scheduler_source, scheduler=scheduler_config)
        for step in range(2):
            engine.backward(engine(create_local_batch(step))["loss"])
            engine.step()
            assert scheduler.last_epoch == 0


def check_write_error_reaches_every_rank(output_directory, shard_model):
    model = shard_model(TiedModel())
    snapshots = Snapshots(output_directory / "snapshots", SCHEDULE_TEXT)
    distributed.barrier()
    if distributed.get_rank() == 0:
        snapshots.folder.rmdir()
        snapshots.folder.write_text("not a directory")
    distributed.barrier()
    with pytest.raises((OSError, InputError)) as error_info:
        for step in range(1, PERIOD + 1):
            snapshots.update(model, step)
    assert_same_on_all_ranks(repr(error_info.value))


def check_background_write(output_directory, shard_model):
    """Check that every rank sees a background write, and gets its failure at the same step."""
    model = shard_model(TiedModel())
    snapshots = Snapshots(output_directory, every=2)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("lrkit.snapshots.writer.MIN_BACKGROUND_BYTES", 0)
        snapshots.update(model, 1)
        assert isinstance(snapshots.update(model, 2), PendingPath)
        assert snapshots.steps == [2]
        distributed.barrier()
        if distributed.get_rank() == 0:
            snapshots.path(4).mkdir()
        for step in (3, 4, 5):
            snapshots.update(model, step)
        with pytest.raises((OSError, InputError)) as error_info:
            snapshots.update(model, 6)
    assert_same_on_all_ranks(repr(error_info.value))


def check_sharded_model_is_not_copied(output_directory, shard_model):
    model = shard_model(TiedModel())
    snapshots = Snapshots(output_directory, every=1)
    snapshots.update(model, 1)
    for method in (snapshots.incumbent, snapshots.average, snapshots.ensemble):
        with pytest.raises(InputError, match="`model` is sharded"):
            method(model)
    torch.testing.assert_close(
        snapshots.average(TiedModel()).state_dict(), TiedModel().state_dict()
    )


def check_overflow_is_not_counted(output_directory, stage):
    """Under ZeRO's float16 loss scaler, with a loop counter that includes the skipped step."""
    float16_config = {"enabled": True, "initial_scale_power": 4}
    engine, _ = create_engine(stage, "passed", fp16=float16_config)
    snapshots = Snapshots(output_directory, SCHEDULE_TEXT)
    for attempt in range(TOTAL_STEPS):
        loss = engine(create_local_batch(attempt))["loss"]
        engine.backward(loss * (torch.inf if attempt == 2 else 1))
        engine.step()
        snapshots.update(engine, attempt + 1)
    assert engine.lr_scheduler.last_epoch == TOTAL_STEPS - 1
    assert snapshots.steps == [PERIOD, TOTAL_STEPS]
    expected_states = train_reference(skipped_steps=(2,))
    for step, expected_step in [(PERIOD, PERIOD), (TOTAL_STEPS, TOTAL_STEPS - 1)]:
        weights = snapshots.load(TiedModel(), step).state_dict()
        torch.testing.assert_close(weights, expected_states[expected_step], atol=4e-3, rtol=0)


def check_rank_zero_saves_zero2_module_alone(output_directory):
    engine, _ = create_engine(2, "passed")
    snapshots = Snapshots(output_directory, SCHEDULE_TEXT)
    for step in range(TOTAL_STEPS):
        engine.backward(engine(create_local_batch(step))["loss"])
        engine.step()
        if distributed.get_rank() == 0:
            snapshots.update(engine.module, step + 1)
    distributed.barrier()
    assert_reference_snapshots(output_directory)


def check_inner_module_of_fsdp1_is_rejected(output_directory):
    inner_model = TiedModel()
    wrapper = apply_fsdp1(inner_model)
    with pytest.raises(InputError, match="FullyShardedDataParallel"):
        Snapshots(output_directory, SCHEDULE_TEXT).update(inner_model, 1)
    assert wrapper.module is inner_model


CHECKS = {
    "fsdp1-run": partial(
        check_fsdp_run, shard_model=SHARDING_FUNCTIONS["fsdp1"], bias_scale=BIAS_SCALE
    ),
    "fsdp1-flat-run": partial(check_fsdp_run, shard_model=apply_fsdp1, bias_scale=None),
    "fsdp2-run": partial(check_fsdp_run, shard_model=apply_fsdp2, bias_scale=BIAS_SCALE),
    "zero2-rank-zero": check_rank_zero_saves_zero2_module_alone,
    "fsdp1-inner-module": check_inner_module_of_fsdp1_is_rejected,
}
for name, function in SHARDING_FUNCTIONS.items():
    CHECKS[f"{name}-gather"] = partial(check_gather_and_scatter, shard_model=function)
    CHECKS[f"{name}-write-error"] = partial(
        check_write_error_reaches_every_rank, shard_model=function
    )
    CHECKS[f"{name}-background-write"] = partial(check_background_write, shard_model=function)
    CHECKS[f"{name}-copy"] = partial(check_sharded_model_is_not_copied, shard_model=function)
for zero_stage in (2, 3):
    CHECKS[f"zero{zero_stage}-overflow"] = partial(check_overflow_is_not_counted, stage=zero_stage)
SOURCES = ["passed", "callable", "configured-optimizer", "before-initialize", "after-initialize"]
for source in SOURCES:
    for zero_stage in (1, 2, 3):
        CHECKS[f"zero{zero_stage}-run-{source}"] = partial(
            check_deepspeed_run, stage=zero_stage, scheduler_source=source
        )
for source in ("before-initialize", "after-initialize"):
    CHECKS[f"zero2-configured-scheduler-{source}"] = partial(
        check_configured_scheduler_is_rejected, scheduler_source=source
    )
