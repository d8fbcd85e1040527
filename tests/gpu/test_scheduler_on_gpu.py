"""The learning rates that `Scheduler` applies on a CUDA device, read from the weights."""

import pytest
import torch

import lrkit
from lrkit.torch import Scheduler

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device"),
]


def create_weight():
    return torch.zeros(1, device="cuda", requires_grad=True)


@pytest.mark.parametrize("is_fused", [False, True])
def test_step_skipped_by_grad_scaler_does_not_advance_schedule(is_fused):
    weight = create_weight()
    optimizer = torch.optim.SGD([weight], fused=is_fused)
    scaler = torch.amp.GradScaler()
    scheduler = Scheduler(optimizer, lrkit.linear(4.0, total=4), scaler=scaler)
    applied_lrs = []
    for gradient in (1, float("inf"), 1, 1):
        previous_value = weight.item()
        scaler.scale(weight.sum() * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scheduler.step()
        applied_lrs.append(previous_value - weight.item())
    assert applied_lrs == [4, 0, 3, 2]


def test_device_tensor_lr_is_updated_in_place_without_synchronization():
    weight = create_weight()
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], lr=torch.tensor(4.0, device="cuda"), fused=True)
    scheduler = Scheduler(optimizer, lrkit.linear(total=4))
    lr = optimizer.param_groups[0]["lr"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            optimizer.step()
            scheduler.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.param_groups[0]["lr"] is lr
    assert weight.item() == -(4 + 3 + 2 + 1)


def test_fused_overflow_is_excluded_without_synchronization():
    weight = create_weight()
    optimizer = torch.optim.SGD([weight], fused=True)
    scaler = torch.amp.GradScaler()
    scheduler = Scheduler(optimizer, lrkit.linear(8.0, total=8))
    gradients = torch.tensor([torch.inf, 1, 1, torch.inf, torch.inf, 1, 1, 1, 1, 1, torch.inf, 1])
    gradients = gradients.cuda()
    positions = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for gradient in gradients:
            scaler.scale(weight.sum() * gradient).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
            positions.append(scheduler.last_epoch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert weight.item() == -sum(range(1, 9))
    assert positions[-2:] == [7, 8]  # the end of a cycle is never reported early


def test_replays_of_a_cuda_graph_are_counted():
    weight = create_weight()
    weight.grad = torch.ones_like(weight)
    lr = torch.tensor(1.0, device="cuda")
    optimizer = torch.optim.Adam([weight], lr=lr, eps=0.0, capturable=True)
    schedule = lrkit.linear(total=200)
    scheduler = Scheduler(optimizer, schedule)
    warmup_stream = torch.cuda.Stream()
    warmup_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warmup_stream):
        for _ in range(3):
            optimizer.step()
    torch.cuda.current_stream().wait_stream(warmup_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    weight.data.zero_()
    for _ in range(150):
        graph.replay()
        scheduler.step()
    assert -weight.item() == pytest.approx(scheduler.schedule(range(150)).sum(), rel=1e-3)
