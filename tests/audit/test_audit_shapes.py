"""Identification of schedules as other libraries and hand-written loops produce them."""

from math import exp, log

import numpy as np
import pytest
from audit_logs import build_log, compute_cosine_lr, compute_multistep_lr, get_fault_codes

import lrkit
from lrkit.audit import audit
from lrkit.logs import Series


def compute_keras_printed_lr(epoch):
    """Return an exponential decay after a hold, in the two number formats that Keras prints."""
    lr = 0.003 * exp(-max(epoch - 9, 0) / 10)
    return float(format(lr, ".4f" if lr > 1e-3 else ".4e"))


def compute_short_one_cycle_lr(epoch):
    if epoch < 4:
        return 0.1 - compute_cosine_lr(epoch, 4, 0.096)
    return compute_cosine_lr(epoch - 4, 101)


def compute_unfinished_cosine_lr(epoch):
    if epoch < 11:
        return 0.02 * epoch / 11
    return float(f"{0.002 + compute_cosine_lr(epoch - 11, 207, 0.018):.6g}")


#: The learning rate at epoch t, and the expected shape, warmup and fault codes over 100 epochs.
SHAPE_CASES = {
    "cosine from step 0 under a warmup": (
        lambda t: t / 100 if t < 10 else compute_cosine_lr(t, 100), "cosine", 10, [],
    ),
    "short multiplicative warmup": (
        lambda t: min((t + 1) / 3, 1) * (1 - t / 101) / 100, "linear", 3, [],
    ),
    "multiplicative warmup": (lambda t: min((t + 1) / 30, 1) * (1 - t / 101), "linear", 30, []),
    "multiplicative warmup past the peak": (
        lambda t: min(t / 70, 1) * (1 - t / 101), "linear", 70, [],
    ),
    "logarithmic warmup": (lambda t: min(log(t + 1) / log(21), 1) / 100, "constant", 20, []),
    "short one-cycle rise": (compute_short_one_cycle_lr, "one-cycle", 4, []),
    "three-phase one-cycle": (
        lambda t: np.interp(t, [0, 45, 90, 99], [1, 10, 1, 0.01]), "one-cycle", 45, [],
    ),
    "Keras number formats": (compute_keras_printed_lr, "exponential", 0, []),
    "exponential after a hold": (lambda t: 0.1 * exp(-max(t - 9, 0) / 10), "exponential", 0, []),
    "exponential above a floor": (lambda t: 1e-5 + 1e-3 * 0.9**t, "exponential", 0, []),
    "cosine with five levels": (lambda t: compute_cosine_lr(t // 20, 5), "cosine", 0, []),
    "cosine with one digit": (lambda t: round(compute_cosine_lr(t, 100, 1e-3), 4), "cosine", 0, []),
    "unfinished cosine with a floor": (compute_unfinished_cosine_lr, "cosine", 11, ["cut-short"]),
    "inverse time": (lambda t: 0.01 * (1 + t / 100) ** -0.75, "other", 0, []),
    "Gaussian decay": (lambda t: 0.01 * exp(-((t / 150) ** 2)), "other", 0, []),
    "drops at fractions of the run": (lambda t: compute_multistep_lr(t, 33, 66, 91), "step", 0, []),
    "round milestones": (lambda t: compute_multistep_lr(t, 30, 60, 80), "step", 0, []),
    "two irregular drops": (lambda t: compute_multistep_lr(t, 23, 57), "plateau", 0, []),
    "five irregular drops": (
        lambda t: compute_multistep_lr(t, 22, 31, 37, 38, 49), "plateau", 0, [],
    ),
    "short restarts": (lambda t: compute_cosine_lr(t % 3, 3), "sgdr", 0, []),
    "interrupted cycle": (
        lambda t: compute_cosine_lr(t % 30 if t < 45 else (t - 45) % 30, 30),
        "sgdr", 0, ["resume-reset"],
    ),
    "periodic cosine": (lambda t: compute_cosine_lr(t, 10), "cosine", 0, ["rebound"]),
    "reset step decay": (
        lambda t: compute_multistep_lr(t % 55, 20, 40), "step", 0, ["resume-reset"],
    ),
    "total increased at resume": (
        lambda t: compute_cosine_lr(t, 50 if t < 50 else 100), "cosine", 0, ["resume-jump"],
    ),
    "total decreased at resume": (
        lambda t: compute_cosine_lr(t, 200 if t < 60 else 100), "cosine", 0, ["resume-jump"],
    ),
    "zeros inside a decay": (
        lambda t: 0 if 40 < t < 60 else compute_cosine_lr(t, 100), "cosine", 0, ["zero-lr"],
    ),
}  # fmt: skip

#: The learning rates and the logged total of logs that only resemble a fault.
AMBIGUOUS_LOGS = {
    "exponential that rounds to a line": ([round(0.98**t / 1e3, 5) for t in range(8)], None),
    "line to a floor": ([min(t / 3, 1 - (t - 3) / 30) / 100 for t in range(1, 30)], 29),
    "three consecutive drops": ([compute_multistep_lr(t, 10, 11, 12) for t in range(40)], 40),
    "restarts with two rows per cycle": ([0.05, 0.1] * 5, None),
}


@pytest.mark.parametrize("case_name", SHAPE_CASES)
def test_audit_identifies_shape_warmup_and_faults(case_name):
    lr_function, shape, warmup, fault_codes = SHAPE_CASES[case_name]
    result = audit(build_log([lr_function(epoch) for epoch in range(100)]))
    assert result.shape == shape
    assert get_fault_codes(result) == fault_codes
    assert result.warmup == pytest.approx(warmup, abs=1)
    assert result.error <= 0.025


@pytest.mark.parametrize("case_name", AMBIGUOUS_LOGS)
def test_ambiguous_log_has_no_fault(case_name):
    lrs, total = AMBIGUOUS_LOGS[case_name]
    assert audit(build_log(lrs, total=total)).faults == ()


@pytest.mark.parametrize("expect", [None, 'cosine(0.1, total="30ep")'])
def test_cosine_stepped_per_epoch_and_logged_by_step_has_no_fault(expect):
    steps = np.arange(49, 11_700, 50)
    lrs = [compute_cosine_lr(step // 390, 30) for step in steps]
    result = audit(build_log(lrs, steps, "step", epoch_length=390), expect)
    assert (result.shape, result.faults) == ("cosine", ())


def test_warmup_before_first_row_is_inferred_with_note():
    steps = np.arange(500, 10_001, 500)
    result = audit(build_log(5e-5 * (10_000 - steps) / 9877, steps, "step"))
    assert str(result.schedule) == "linear(5e-05, total=10000, warmup=123)"
    assert "inferred" in " ".join(result.notes)


def test_decay_delayed_by_one_row_is_linear():
    decay_epochs = [0, 1, 2, 3, 3, 4, 5, 6, 7, 8]
    lrs = [
        min((epoch + 1) / 3, 1) * (1 - decay_epoch / 10)
        for epoch, decay_epoch in enumerate(decay_epochs)
    ]
    assert audit(build_log(lrs)).shape == "linear"


def test_initial_steps_skipped_on_overflow_are_not_a_fault():
    result = audit(build_log(np.interp(range(60), [4, 14, 60], [0, 0.1, 0]), axis="step"))
    assert (result.shape, result.warmup, result.faults) == ("linear", 10, ())


def test_logged_total_selects_among_curves_with_equal_printed_values():
    lrs = [round(compute_cosine_lr(epoch, 500), 3) for epoch in range(60)]
    result = audit(build_log(lrs, total=500))
    assert (result.shape, result.fit.total) == ("cosine", 500)
    assert get_fault_codes(result) == ["cut-short"]


def test_one_cycle_is_identified_from_eight_rows():
    rise_lrs = [0.1 - compute_cosine_lr(epoch, 2.4, 0.096) for epoch in (1, 2)]
    fall_lrs = [compute_cosine_lr(epoch - 2.4, 5.6) for epoch in range(3, 9)]
    assert audit(build_log(np.round(rise_lrs + fall_lrs, 4))).shape == "one-cycle"


def test_short_cosine_rise_is_one_cycle():
    rise_lrs = [0.1 - compute_cosine_lr(epoch, 2.5, 0.09) for epoch in (1, 2)]
    fall_lrs = [compute_cosine_lr(epoch - 2.5, 22.5) for epoch in range(3, 26)]
    assert audit(build_log(rise_lrs + fall_lrs)).shape == "one-cycle"


def test_short_linear_rise_is_not_one_cycle():
    fall_lrs = [compute_cosine_lr(epoch, 23) for epoch in range(23)]
    assert audit(build_log([0.01, 0.055, *fall_lrs])).shape == "cosine"


@pytest.mark.parametrize(
    ("plateau_epochs", "shape"), [([23, 24, 25, 26, 35, 36, 37, 38], "plateau"), ([], "step")]
)
def test_validation_loss_distinguishes_plateau_from_step_decay(plateau_epochs, shape):
    epochs = np.arange(1.0, 41)
    # The drops are also at 2/3 and 11/12 of the run, as milestones often are.
    lrs = [compute_multistep_lr(epoch, 26, 38) for epoch in epochs]
    val_loss = Series("val_loss", epochs, 1 / epochs + np.isin(epochs, plateau_epochs))
    assert audit(build_log(lrs, epochs, val_loss=val_loss)).shape == shape


def test_loss_increase_at_scheduled_restart_is_not_divergence():
    epochs = np.arange(110.0)
    lrs = np.array([compute_cosine_lr(epoch % 50, 50) for epoch in epochs])
    result = audit(build_log(lrs, loss=Series("loss", epochs, 0.01 + 6 * lrs)))
    assert (result.shape, result.faults) == ("sgdr", ())


@pytest.mark.parametrize(
    "losses", [np.linspace(0.05, 5.05, 11), [4.5] + [0.0] * 10], ids=["steady growth", "zero"]
)
def test_gradual_loss_change_is_not_divergence(losses):
    epochs = np.arange(0.0, 501, 50)
    loss = Series("loss", epochs, np.array(losses))
    assert audit(build_log([0.1] * 11, epochs, loss=loss)).faults == ()


def record_pytorch_lrs(step_count, class_name, *arguments):
    """Return the first `step_count` learning rates of a scheduler in `torch.optim.lr_scheduler`."""
    pytest.importorskip("torch.optim")  # without PyTorch, "torch" resolves to tests/torch
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = getattr(torch.optim.lr_scheduler, class_name)(optimizer, *arguments)
    lrs = []
    for _ in range(step_count):
        lrs.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return lrs


@pytest.mark.parametrize(
    ("step_counts", "scheduler_arguments", "shape", "fault_codes"),
    [
        ([199], ("OneCycleLR", 0.1, 200), "one-cycle", []),
        ([70], ("CosineAnnealingWarmRestarts", 10, 2), "sgdr", []),
        ([200], ("CyclicLR", 0.01, 0.1, 20, None, "triangular2"), "cyclic", []),
        ([100], ("PolynomialLR", 100, 0.9), "polynomial", []),
        ([100], ("CosineAnnealingLR", 60), "cosine", ["rebound"]),
        ([40, 60], ("CosineAnnealingLR", 100), "cosine", ["resume-reset"]),
        ([100], ("ExponentialLR", 0.1), "exponential", ["zero-lr"]),
    ],
)
def test_pytorch_scheduler_is_identified(step_counts, scheduler_arguments, shape, fault_codes):
    # Each step count uses a new scheduler, as a resume does that restores no state.
    lrs = [
        lr
        for step_count in step_counts
        for lr in record_pytorch_lrs(step_count, *scheduler_arguments)
    ]
    result = audit(build_log(lrs, axis="step"))
    assert result.shape == shape
    assert get_fault_codes(result) == fault_codes
    assert result.error < 0.005


@pytest.mark.parametrize(("interval", "epoch_length"), [(5, 32), (1, 50), (10, 391), (50, 625)])
def test_warmup_stepped_per_epoch_is_reported(tmp_path, interval, epoch_length):
    expected = lrkit.cosine(1e-3, total=12 * epoch_length, warmup=40, floor=1e-5)
    lines = []
    for step in range(interval, expected.total + 1, interval):
        epoch = (step - 1) // epoch_length
        lines.append(f"epoch {epoch + 1} step {step} lr={expected(epoch):.3e}\n")
    path = tmp_path / "train.log"
    path.write_text("".join(lines))
    assert get_fault_codes(audit(path)) == ["warmup-unfinished"]
    [fault] = audit(path, expected).faults
    assert fault.code == "wrong-rate"
    assert "once per epoch" in fault.message


def test_warmup_restarted_from_saved_lr_is_resume_reset():
    schedule = lrkit.cosine(1e-3, total=384, warmup=40)
    steps = np.arange(5, 384, 5)
    lrs = schedule(np.where(steps > 160, steps - 160, steps))
    is_second_warmup = (steps > 160) & (steps < 200)
    lrs = np.where(is_second_warmup, schedule(160) * (1 + 2.5 * (steps - 160)), lrs)
    result = audit(build_log(lrs, steps, "step", resumes=(165.0,)))
    assert [(fault.code, fault.at) for fault in result.faults] == [("resume-reset", 165)]
    assert result.as_dict()["warmup"] == 40
