"""The unsharded run, without an lrkit adapter, that every sharded run must reproduce."""

import copy
import math
from functools import cache

import torch
from engines import TiedModel, create_batch, create_examples
from torch import distributed

from lrkit.snapshots import Snapshots

PEAK = 0.2
PERIOD = 4
TOTAL_STEPS = 8
STOP_STEP = 6
SCHEDULE_TEXT = f"sgdr({PEAK}, period={PERIOD}, total={TOTAL_STEPS})"
CONSTANT_SCHEDULE_TEXT = f"constant({PEAK})"
MOMENTUM = 0.9
BIAS_SCALE = 0.5


def compute_lr(step):
    return PEAK * (1 + math.cos(math.pi * (step % PERIOD) / PERIOD)) / 2


def create_optimizer(model, bias_scale=BIAS_SCALE):
    """Return SGD with the biases in a second group, unless `bias_scale` is None."""
    parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
    if bias_scale is None:
        return torch.optim.SGD(parameters.values(), lr=PEAK, momentum=MOMENTUM)
    biases = [value for name, value in parameters.items() if name.endswith("bias")]
    weights = [value for name, value in parameters.items() if not name.endswith("bias")]
    groups = [{"params": weights}, {"params": biases, "lr": PEAK * bias_scale}]
    return torch.optim.SGD(groups, lr=PEAK, momentum=MOMENTUM)


@cache
def train_reference(bias_scale=BIAS_SCALE, skipped_steps=()):
    """Return the state dict after each number of steps. A skipped step's batch is not used."""
    model = TiedModel()
    optimizer = create_optimizer(model, bias_scale)
    state_dicts = {}
    batch_indices = [index for index in range(TOTAL_STEPS) if index not in skipped_steps]
    for step, batch_index in enumerate(batch_indices):
        for group, scale in zip(optimizer.param_groups, [1, bias_scale], strict=False):
            group["lr"] = compute_lr(step) * scale
        optimizer.zero_grad()
        model(create_batch(batch_index))["loss"].backward()
        optimizer.step()
        state_dicts[step + 1] = copy.deepcopy(model.state_dict())
    return state_dicts


def assert_reference_snapshots(directory, bias_scale=BIAS_SCALE, create_model=TiedModel):
    """Check, on this rank, that the snapshots hold the whole weights of the reference run."""
    snapshots = Snapshots(directory)
    assert snapshots.steps == [PERIOD, TOTAL_STEPS]
    for step in snapshots.steps:
        loaded_model = snapshots.load(create_model(), step)
        weights = getattr(loaded_model, "network", loaded_model).state_dict()
        torch.testing.assert_close(weights, train_reference(bias_scale)[step], atol=2e-6, rtol=0)
    assert not list(directory.glob("set-aside/step-*"))


def assert_same_on_all_ranks(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    assert values[0] == values[1]


def assert_exact_preview(output_directory, train_model, create_model=TiedModel):
    """Check the previews of `train_model(directory, preview)`, which returns their mean losses."""
    train_model(output_directory / "plain", False)
    preview_losses = train_model(output_directory / "preview", True)
    snapshots = Snapshots(output_directory / "preview")
    models = [
        Snapshots(output_directory / name).load(create_model(), TOTAL_STEPS)
        for name in ("plain", "preview")
    ]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    average = snapshots.average(create_model(), last=len(snapshots.steps))
    tokens = torch.stack([example["tokens"] for example in create_examples()])
    expected_loss = getattr(average, "network", average)(tokens)["loss"].item()
    if distributed.get_rank() == 0:
        assert len(preview_losses) == len(snapshots.steps) - 1
        assert math.isclose(preview_losses[-1], expected_loss, rel_tol=1e-5)
