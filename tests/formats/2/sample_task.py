"""The task of the sample `task-run`, whose record has a digest of this code."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lrkit.training import Task


def build_task():
    inputs = torch.arange(24.0).view(12, 2).sin()
    labels = (inputs[:, 0] > 0).long()
    train_loader = DataLoader(TensorDataset(inputs[:8], labels[:8]), batch_size=4, shuffle=True)
    test_loader = DataLoader(TensorDataset(inputs[8:], labels[8:]), batch_size=4)
    return Task(nn.Linear(2, 2), train_loader, test_loader)
