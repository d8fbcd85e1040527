"""A training loop with gradients of 1, in which a weight decreases by its applied learning rate."""

import io
from itertools import permutations

import torch

#: The orders in which a scheduler can be built and the two states loaded.
RESUME_ORDERS = [
    order
    for order in permutations(["build", "load-scheduler", "load-optimizer"])
    if order.index("build") < order.index("load-scheduler")
]


def create_group(**options):
    """Return a parameter group with one weight."""
    return {"params": [torch.zeros(1, dtype=torch.float64, requires_grad=True)], **options}


def create_sgd(*group_options, lr=1.0, **defaults):
    """Return an SGD optimizer with one parameter group for each dictionary in `group_options`."""
    groups = [create_group(**options) for options in group_options or [{}]]
    return torch.optim.SGD(groups, lr=lr, **defaults)


def measure_step(optimizer, step_function=None):
    """Run one optimizer step from weights of 0, and return each group's applied learning rate."""
    weights = [group["params"][0] for group in optimizer.param_groups]
    for weight in weights:
        weight.data.zero_()
        weight.grad = torch.ones_like(weight)
    (step_function or optimizer.step)()
    return [-weight.item() for weight in weights]


def run_backward(optimizer, slope=1.0, scaler=None):
    """Accumulate a gradient of `slope` in each weight, by a real backward pass."""
    loss = slope * sum(group["params"][0].sum() for group in optimizer.param_groups)
    (scaler.scale(loss) if scaler else loss).backward()


def consume_weight_change(optimizer):
    """Return how much the first weight has decreased from 0, and reset it to 0."""
    weight = optimizer.param_groups[0]["params"][0]
    change = -weight.item()
    weight.data.zero_()
    return change


def measure_group_lrs(scheduler, step_count):
    """Train for `step_count` steps, and return a row of the groups' learning rates per step."""
    rows = []
    for _ in range(step_count):
        optimizers = getattr(scheduler, "optimizers", [scheduler.optimizer])
        rows.append([lr for optimizer in optimizers for lr in measure_step(optimizer)])
        scheduler.step()
    return rows


def measure_lrs(scheduler, step_count):
    """Train for `step_count` steps, and return the first group's applied learning rates."""
    return [row[0] for row in measure_group_lrs(scheduler, step_count)]


def copy_state(component):
    """Return `component.state_dict()` after a round trip through a weights-only file."""
    file = io.BytesIO()
    torch.save(component.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resume_scheduler(saved_scheduler, optimizers, build_scheduler, order):
    """Load the states of `saved_scheduler` and its optimizers in `order`, into new objects."""
    for action in order:
        if action == "build":
            scheduler = build_scheduler()
        elif action == "load-scheduler":
            scheduler.load_state_dict(copy_state(saved_scheduler))
        else:
            for optimizer, saved_optimizer in zip(
                optimizers, saved_scheduler.optimizers, strict=True
            ):
                optimizer.load_state_dict(copy_state(saved_optimizer))
    return scheduler
