"""The assumptions of `lrkit.torch._compat` about PyTorch."""

import torch
from torch.optim.lr_scheduler import StepLR
from torch_loop import create_sgd, measure_lrs

from lrkit.torch import Scheduler, _compat


class UninitializedWrapper(torch.optim.Optimizer):
    """A wrapper that, like Lookahead, does not call `Optimizer.__init__`."""

    def __init__(self, base_optimizer):
        self.param_groups = base_optimizer.param_groups
        self.defaults = base_optimizer.defaults
        self.step = base_optimizer.step


def test_supports_hooks_only_after_optimizer_init():
    assert _compat.supports_hooks(create_sgd())
    assert not _compat.supports_hooks(UninitializedWrapper(create_sgd()))


def test_optimizer_without_hooks_is_scheduled():
    scheduler = Scheduler(UninitializedWrapper(create_sgd()), "linear(total=4)")
    assert measure_lrs(scheduler, 4) == [1, 0.75, 0.5, 0.25]


def test_overflow_flag_is_visible_during_a_fused_step():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], fused=True)
    scaler = torch.amp.GradScaler("cpu")
    flags = []
    optimizer.register_step_pre_hook(
        lambda optimizer, args, kwargs: flags.append(bool(_compat.get_overflow_flag(optimizer)))
    )
    for slope in (1.0, torch.inf):
        scaler.scale(weight.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
    assert flags == [False, True]


def test_builtin_scheduler_is_detected_until_its_patch_is_removed():
    builtin_scheduler = StepLR(create_sgd(), 3)
    optimizer = builtin_scheduler.optimizer
    assert _compat.has_unstarted_builtin_scheduler(optimizer, has_stepped=False)
    _compat.remove_builtin_step_patch(optimizer)
    assert not _compat.has_unstarted_builtin_scheduler(optimizer, has_stepped=False)


def test_builtin_scheduler_marks_a_stepped_optimizer():
    builtin_scheduler = StepLR(create_sgd(), 3)
    assert not _compat.has_stepped_with_builtin_scheduler(builtin_scheduler.optimizer)
    measure_lrs(builtin_scheduler, 1)
    assert _compat.has_stepped_with_builtin_scheduler(builtin_scheduler.optimizer)


def test_scaler_has_no_scale_before_its_first_use():
    scaler = torch.amp.GradScaler("cpu")
    assert not _compat.has_scaled_loss(scaler)
    scaler.scale(torch.ones(1))
    assert _compat.has_scaled_loss(scaler)


def test_tensor_version_counts_in_place_changes():
    tensor = torch.zeros(1)
    version = _compat.get_tensor_version(tensor)
    assert _compat.get_tensor_version(tensor.add_(1)) > version


def test_each_backward_pass_has_an_identifier():
    weight = torch.zeros(1, requires_grad=True)
    backward_ids = {_compat.get_backward_id()}
    weight.register_hook(lambda gradient: backward_ids.add(_compat.get_backward_id()))
    for _ in range(2):
        weight.sum().backward()
    assert None in backward_ids
    assert len(backward_ids) == 3
