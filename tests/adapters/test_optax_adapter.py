"""The Optax adapter."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from compiled_cases import MAX_INT32, SCHEDULE_TEXTS, assert_matches_core
from conformance import CASES, Case, assert_conformance, compute_expected_lrs
from pytest import approx

import lrkit
from lrkit import ScheduleError, ScheduleWarning


def build_optimizer(case):
    lr_schedule = lrkit.optax.schedule(case.schedule_text, **case.run_length)
    transforms = {
        index: optax.chain(optax.sgd(lr_schedule), optax.scale(scale))
        for index, scale in enumerate(case.lr_scales)
    }
    optimizer = optax.MultiSteps(
        optax.partition(transforms, list(transforms)), case.accumulation_steps
    )
    if case.overflow_steps:
        return optax.apply_if_finite(optimizer, max_consecutive_errors=10)
    return optimizer


def train_case(case):
    """Return the applied learning rates. Optax has no epochs, so no step has fewer batches."""
    dtype = jnp.result_type(float)
    group_count = len(case.lr_scales)
    trace_count = 0

    def compile_update(optimizer):
        def compute_updates(gradient, state):
            nonlocal trace_count
            trace_count += 1
            return optimizer.update([gradient] * group_count, state)

        return jax.jit(compute_updates)

    optimizer = build_optimizer(case)
    compute_updates = compile_update(optimizer)
    state = optimizer.init([np.array(0, dtype)] * group_count)
    applied_lrs = []
    for step in range(case.total_steps):
        if step == case.stop_step:
            compute_updates = compile_update(build_optimizer(case))
            state = pickle.loads(pickle.dumps(state))
        gradient = np.array(np.inf if step in case.overflow_steps else 1, dtype)
        for _ in range(case.accumulation_steps):
            updates, state = compute_updates(gradient, state)
        applied_lrs.append(-np.array(updates))
    assert trace_count == (2 if case.stop_step else 1)
    return applied_lrs


@pytest.mark.parametrize("name", [name for name in CASES if name != "overflow-fused"])
def test_conformance(name):
    assert_conformance(CASES[name], train_case, tolerance=1e-5, can_warn=False)


@pytest.mark.parametrize("name", ["warmup-cosine", "sgdr", "wsd", "steps"])
def test_conformance_in_float64(name):
    with jax.enable_x64():
        assert_conformance(CASES[name], train_case)


@pytest.mark.filterwarnings("ignore::lrkit.ScheduleWarning")
@pytest.mark.parametrize("text", SCHEDULE_TEXTS)
def test_lrs_match_core_under_jit_and_vmap(text):
    def evaluate_lrs(schedule, steps):
        return jax.jit(jax.vmap(lrkit.optax.schedule(schedule)))(steps)

    assert_matches_core(text, evaluate_lrs)


def list_restart_steps(period, mult):
    """Return up to 32 restart steps, including the last one that fits in int32."""
    if mult == 1:
        return [period * (MAX_INT32 // period - index) for index in range(32)]
    cycle_ends = (
        period * sum(mult**index for index in range(cycle_count)) for cycle_count in range(2, 34)
    )
    return [step for step in cycle_ends if step <= MAX_INT32]


@pytest.mark.parametrize("mult", [1, 2, 3, 10])
@pytest.mark.parametrize("period", [1, 41, 61])
def test_restart_steps_are_exact_up_to_max_int32(period, mult):
    schedule = lrkit.sgdr(1.0, period=period, mult=mult)
    steps = np.array(list_restart_steps(period, mult), np.int32)
    lrs_before_restart, lrs_at_restart = jax.jit(lrkit.optax.schedule(schedule))(
        np.stack([steps - 1, steps])
    )
    np.testing.assert_allclose(lrs_at_restart, 1, rtol=1e-6)
    np.testing.assert_allclose(lrs_before_restart, schedule(steps - 1), rtol=1e-5)


@pytest.mark.parametrize("drop_count", [1, 2, 40])
def test_drop_steps_are_exact_for_dense_and_sparse_drops(drop_count):
    intervals = np.exp(np.random.default_rng(drop_count).uniform(0, 17, drop_count))
    drop_steps = np.cumsum(intervals.astype(int))
    lr_schedule = lrkit.optax.schedule(lrkit.multistep(1.0, factor=0.9, at=drop_steps))
    steps = np.concatenate([[0, MAX_INT32], drop_steps - 1, drop_steps, drop_steps + 1])
    expected_lrs = 0.9 ** np.searchsorted(drop_steps, steps, "right")
    actual_lrs = jax.jit(lr_schedule)(steps.astype(np.int32))
    np.testing.assert_allclose(actual_lrs, expected_lrs, rtol=1e-5)


def test_total_above_max_int32_is_rejected():
    with pytest.raises(ScheduleError, match="int32"):
        lrkit.optax.schedule("cosine(1.0)", steps=3 * 10**9)


def test_missing_run_length_is_rejected():
    with pytest.raises(ScheduleError, match="`steps`"):
        lrkit.optax.schedule("cosine(1.0)")


def test_peak_argument_completes_mapping():
    config = {"name": "linear", "floor": "10%"}
    lr_schedule = lrkit.optax.schedule(config, peak=jnp.array(0.5), steps=2)
    assert jax.jit(lr_schedule)(jnp.arange(3)).tolist() == approx([0.5, 0.275, 0.05])


@pytest.mark.parametrize("text, peak", [("cosine()", None), ("cosine(0.1)", 0.2), ("cosine()", 0)])
def test_missing_conflicting_or_invalid_peak_is_rejected(text, peak):
    with pytest.raises(ScheduleError, match=r"`peak`|peak=\d"):
        lrkit.optax.schedule(text, peak=peak, steps=10)


def test_inject_hyperparams_logs_applied_lr_under_scan():
    case = Case()
    lr_schedule = lrkit.optax.schedule(case.schedule_text, **case.run_length)
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=lr_schedule)

    def run_step(state, _):
        update, state = optimizer.update(jnp.ones(()), state)
        return state, (-update, state.hyperparams["learning_rate"])

    initial_state = optimizer.init(jnp.zeros(()))
    _, (applied_lrs, logged_lrs) = jax.lax.scan(run_step, initial_state, length=case.total_steps)
    expected_lrs = compute_expected_lrs(case)[:, 0]
    np.testing.assert_allclose(applied_lrs, expected_lrs, rtol=1e-5)
    np.testing.assert_allclose(logged_lrs, expected_lrs, rtol=1e-5)


@pytest.mark.parametrize("text", ["sgdr(1.0, period=41)", "sgdr(1.0, period=7, mult=2, rewarm=3)"])
def test_fractional_steps_match_core_under_jit(text):
    steps = np.arange(0, 170, 0.5)
    lr_schedule = lrkit.optax.schedule(text)
    np.testing.assert_allclose(jax.jit(lr_schedule)(steps), lr_schedule.schedule(steps), rtol=1e-5)


def test_eager_overrun_holds_end_value_and_warns():
    lr_schedule = lrkit.optax.schedule("cosine(1.0, total=10, floor=0.25)")
    assert lr_schedule(jnp.array([0, 10, 20])).tolist() == [1, 0.25, 0.25]
    with pytest.warns(ScheduleWarning, match="past the end"):
        assert lr_schedule(jnp.array(15)) == 0.25
