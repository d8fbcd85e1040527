"""Task functions as a user writes them for `lrkit train --task`, both valid and invalid."""

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, TensorDataset

from lrkit.training import Task


class NoisyDataset(TensorDataset):
    """A dataset whose augmentation draws from the global random generator."""

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.01 * torch.randn(4), target


class StreamingDataset(IterableDataset):
    def __iter__(self):
        for _ in range(50):
            inputs = torch.randn(4)
            yield {"input": inputs, "labels": (inputs.sum() > 0).long()}


def generate_inputs(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def compute_mean_error(outputs, targets):
    return (outputs - targets).abs().mean()


def build_classification_task():
    inputs = generate_inputs(90, 4)
    labels = (inputs.sum(1) > 0).long()
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
    train_loader = DataLoader(NoisyDataset(inputs[:61], labels[:61]), batch_size=10, shuffle=True)
    test_loader = DataLoader(TensorDataset(inputs[61:], labels[61:]), batch_size=7)
    return Task(model, train_loader, test_loader)


def build_regression_task():
    inputs = generate_inputs(61, 4)
    loader = DataLoader(TensorDataset(inputs, inputs[:, :2] * 3), batch_size=10, shuffle=True)
    return {
        "model": nn.Linear(4, 2),
        "train": loader,
        "test": loader,
        "loss": nn.MSELoss(),
        "metric": compute_mean_error,
        "schedule": "sgdr(0.05, cycles=2)",
    }


def build_streaming_task():
    loader = DataLoader(StreamingDataset(), batch_size=10)
    return Task(
        nn.Sequential(nn.Linear(4, 2)),
        loader,
        loader,
        steps_per_epoch=7,
        optimizer=lambda model: torch.optim.RMSprop(model.parameters()),
    )


def build_padded_sequence_task():
    inputs = generate_inputs(40, 1, 9)
    labels = torch.where(torch.arange(9) < 5, (inputs[:, 0] > 0).long(), -100)
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=10)
    return Task(nn.Sequential(nn.BatchNorm1d(1), nn.Conv1d(1, 2, 1)).eval(), loader, loader)


def build_binary_task():
    inputs = generate_inputs(60, 4)
    loader = DataLoader(TensorDataset(inputs, (inputs[:, :1] > 0).float()), batch_size=10)
    return Task(nn.Linear(4, 1), loader, loader, nn.BCEWithLogitsLoss())


def build_task_with_two_learning_rates():
    task = build_classification_task()
    task.optimizer = torch.optim.SGD(
        [
            {"params": task.model[0].parameters(), "lr": 0.02},
            {"params": task.model[3].parameters(), "lr": 0.3},
        ]
    )
    return task


def build_task_with_overflowing_buffer():
    """The buffer `statistic` is infinite from the fourth step on, and `mask` from the start."""

    def update_statistic(model, _):
        if model.training:
            model.statistic *= 1e10

    task = build_classification_task()
    task.model.register_buffer("statistic", torch.tensor(1.0))
    task.model.register_buffer("mask", torch.tensor(-torch.inf))
    task.model.register_forward_pre_hook(update_statistic)
    return task


def build_task_with_shared_generator():
    """Its training loader draws from the test loader's generator throughout a pass."""
    task = build_classification_task()
    task.model.insert(1, nn.BatchNorm1d(16))
    generator = torch.Generator()
    sampler = RandomSampler(task.train.dataset, True, num_samples=120, generator=generator)
    task.train = DataLoader(task.train.dataset, 10, sampler=sampler, generator=generator)
    task.test = DataLoader(task.test.dataset, 10, shuffle=True, generator=generator)
    return task


def build_causal_language_task():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    train_tokens, test_tokens = torch.randint(8, (2, 30, 8))
    train_batches = [{"input_ids": train_tokens, "labels": train_tokens}]
    test_batches = [{"input_ids": test_tokens, "labels": test_tokens}]
    return Task(GPT2LMHeadModel(config), train_batches, test_batches)


def return_integer():
    return 3


def build_task_with_empty_loaders():
    return Task(nn.Linear(4, 2), [], [])


def build_task_without_targets():
    return Task(nn.Linear(4, 2), [torch.ones(2, 4)], [torch.ones(2, 4)])


def build_task_with_iterator():
    return Task(nn.Linear(4, 2), iter([1]), [1])
