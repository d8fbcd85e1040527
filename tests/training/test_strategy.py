"""The contract between a run and its `Strategy`, and the sharding of batches."""

import weakref
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lrkit.training import Machine, Settings, train
from lrkit.training.distributed import DistributedContext
from lrkit.training.setup import build_training_setup
from lrkit.training.strategy import SingleProcessStrategy
from lrkit.training.trainer import Trainer


class ParameterReplacingStrategy(SingleProcessStrategy):
    """Replaces every parameter of the model, as sharding does."""

    def wrap_model(self, model):
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(parameter.detach().clone()))
        return model


class WrapperTrackingStrategy(SingleProcessStrategy):
    """Keeps a weak reference to the wrapper that it returns."""

    def wrap_model(self, model):
        wrapper = nn.Sequential(model)
        self.get_wrapper = weakref.ref(wrapper)
        return wrapper


def test_optimizer_trains_parameters_that_strategy_replaced(signals_path):
    setup = build_training_setup(Settings(signals_path, steps=4), Machine("cpu"))
    trainer = Trainer(setup, ParameterReplacingStrategy())
    initial_weights = next(trainer.model.parameters()).clone()
    trainer.train_until(1)
    assert not next(trainer.model.parameters()).equal(initial_weights)


def test_wrapped_model_is_freed_before_process_group(signals_path, tmp_path, monkeypatch):
    """In the opposite order, PyTorch's destructors can deadlock."""
    wrappers_at_exit = []

    @contextmanager
    def activate_tracking_strategy(device):
        strategy = WrapperTrackingStrategy()
        yield strategy
        wrappers_at_exit.append(strategy.get_wrapper())

    monkeypatch.setattr("lrkit.training.run.activate_strategy", activate_tracking_strategy)
    train(tmp_path, Settings(signals_path, steps=4))
    assert wrappers_at_exit == [None]


@given(batch_size=st.integers(1, 40), world_size=st.integers(1, 9))
def test_mean_of_weighted_shard_losses_equals_batch_loss(batch_size, world_size):
    losses = torch.arange(batch_size, dtype=torch.float64).square()
    weighted_losses = []
    for rank in range(world_size):
        shard, loss_weight = DistributedContext(rank, world_size).shard_batch({"loss": [losses]})
        weighted_losses.append(loss_weight * shard["loss"][0].mean().item())
    assert sum(weighted_losses) / world_size == pytest.approx(losses.mean().item())
