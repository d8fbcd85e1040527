"""Averages of the checkpoints that real engines write from two processes."""

from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed.checkpoint as dcp
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from engines import TiedModel, apply_fsdp1, apply_fsdp2, create_deepspeed_config, create_local_batch
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_model_state_dict
from torch.testing import assert_close

from lrkit import InputError
from lrkit.checkpoints import average_checkpoints
from lrkit.torch.sharding import gather_state_dict

STEPS = (1, 2)


def compute_mean(states):
    return {
        name: (sum(state[name].double() for state in states) / len(states)).to(tensor.dtype)
        for name, tensor in states[-1].items()
    }


def assert_equal_states(actual, expected):
    assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def create_engine(stage, has_bfloat16):
    model = TiedModel().to(torch.bfloat16 if has_bfloat16 else torch.float32)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [item for item in parameters if item.ndim == ndim]} for ndim in (1, 2)]
    config = create_deepspeed_config(stage, bf16={"enabled": has_bfloat16})
    optimizer = torch.optim.Adam(groups, lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def check_zero_average(output_directory, stage, has_bfloat16):
    run_directory = output_directory / "run"
    output = output_directory / "rank-0"
    engine = create_engine(stage, has_bfloat16)
    for step in STEPS:
        engine.backward(engine(create_local_batch(step))["loss"])
        engine.step()
        engine.save_checkpoint(run_directory)
    result = average_checkpoints(run_directory, output_directory / f"rank-{distributed.get_rank()}")
    assert [member.step for member in result.members] == list(STEPS)
    assert result.intervals[0].lr == 0.01
    distributed.barrier()

    tags = [f"global_step{step}" for step in STEPS]
    states = [get_fp32_state_dict_from_zero_checkpoint(run_directory, tag) for tag in tags]
    expected = compute_mean(states)
    assert_equal_states(get_fp32_state_dict_from_zero_checkpoint(output), expected)
    engine = create_engine(stage, has_bfloat16)
    engine.load_checkpoint(output, load_module_only=True)
    actual = gather_state_dict(engine) if stage == 3 else engine.module.state_dict()
    for name in actual.keys() & expected.keys():  # DeepSpeed omits frozen weights at stage 1
        assert torch.equal(actual[name], expected[name].to(actual[name].dtype)), name
    with pytest.raises(KeyError):  # there is no optimizer state to resume from
        create_engine(stage, has_bfloat16).load_checkpoint(output)

    distributed.barrier()
    if distributed.get_rank() == 0:
        next((run_directory / tags[0]).glob("*rank_1_*optim_states.pt")).unlink()
        with pytest.raises(InputError, match=r"rank_1_.*optim_states\.pt is missing"):
            average_checkpoints(run_directory, output_directory / "incomplete")


def check_fsdp_average(output_directory, shard_model):
    output = output_directory / "average"
    model = shard_model(TiedModel())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    states = []
    for step in STEPS:
        model(create_local_batch(step))["loss"].backward()
        optimizer.step()
        model_state, optimizer_state = get_state_dict(model, optimizer)
        contents = {"model": model_state, "optimizer": optimizer_state}
        dcp.save(contents, checkpoint_id=output_directory / f"step-{step}")
        states.append(gather_state_dict(model))
    if distributed.get_rank() == 0:
        average_checkpoints(output_directory, output)
    distributed.barrier()

    dcp.load({"model": model_state}, checkpoint_id=output)
    set_model_state_dict(model, model_state)
    assert_equal_states(gather_state_dict(model), compute_mean(states))


CHECKS = {
    "average-fsdp1": partial(
        check_fsdp_average, shard_model=partial(apply_fsdp1, use_orig_params=True)
    ),
    "average-fsdp2": partial(check_fsdp_average, shard_model=apply_fsdp2),
    "average-zero1": partial(check_zero_average, stage=1, has_bfloat16=False),
    "average-zero2": partial(check_zero_average, stage=2, has_bfloat16=True),
    "average-zero3": partial(check_zero_average, stage=3, has_bfloat16=True),
}
