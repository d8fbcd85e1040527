"""The tests of the Keras adapter, on the backend that KERAS_BACKEND names."""

import pickle

import keras
import numpy as np
import pytest
from compiled_cases import SCHEDULE_TEXTS, assert_matches_core
from conformance import CASES, Case, assert_conformance, compute_expected_lrs
from keras_models import (
    BACKEND,
    compile_model,
    fit_gradients,
    interrupt_at_batch,
    measure_lrs,
    torch_only,
)
from pytest import approx

import lrkit
from lrkit import ScheduleError, ScheduleWarning
from lrkit.convert import conversion
from lrkit.keras import LearningRate, ScheduleCallback
from lrkit.keras._compat import CounterOwnerFinder
from lrkit.snapshots import KerasSnapshots

pytestmark = pytest.mark.usefixtures("no_tensorflow_import")

# Keras has no fused optimizer. Each `fit` compiles, so only JAX runs all of the other cases.
CASE_NAMES = [name for name in CASES if name != "overflow-fused"]
if BACKEND != "jax":
    CASE_NAMES = [
        "wsd",
        "steps",
        "resume-accumulating",
        "overflow-and-resume",
        "groups",
        "no-length",
        "overrun",
    ]


def build_optimizer(case):
    accumulation_steps = case.accumulation_steps if case.accumulation_steps > 1 else None

    def create_sgd(lr_scale):
        text = case.schedule_text if lr_scale == 1 else f"{case.schedule_text} * {lr_scale}"
        learning_rate = LearningRate(text, **case.run_length)
        return keras.optimizers.SGD(learning_rate, gradient_accumulation_steps=accumulation_steps)

    optimizer = create_sgd(1)
    if len(case.lr_scales) > 1:
        group_optimizers = {
            f".*group{index}": create_sgd(lr_scale) for index, lr_scale in enumerate(case.lr_scales)
        }
        optimizer_map = keras.optimizers.OptimizerMap(optimizer, group_optimizers)
        optimizer = keras.optimizers.MultiOptimizer(optimizer_map)
    if case.overflow_steps:
        return keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=1024.0)
    return optimizer


def train_case(case, directory):
    """Return the applied learning rates. Keras accumulates across epochs, so steps are complete."""
    model = compile_model(build_optimizer(case), len(case.lr_scales))
    step_gradients = [
        np.inf if step in case.overflow_steps else 1 for step in range(case.total_steps)
    ]
    gradients = np.repeat(step_gradients, case.accumulation_steps)
    stop_batch = (case.stop_step or case.total_steps) * case.accumulation_steps
    decreases = fit_gradients(model, gradients[:stop_batch], has_length=case.has_length)
    if case.stop_step:
        model.save(directory / "saved.keras")
        restored_model = keras.saving.load_model(directory / "saved.keras")
        decreases += fit_gradients(restored_model, gradients[stop_batch:])
    return decreases[case.accumulation_steps - 1 :: case.accumulation_steps]


@pytest.mark.parametrize("name", CASE_NAMES)
def test_conformance(name, tmp_path):
    assert_conformance(CASES[name], train_case, tmp_path, tolerance=1e-5)


@pytest.mark.skipif(BACKEND == "jax", reason="JAX supports float64 only with a flag")
def test_conformance_in_float64(tmp_path):
    keras.config.set_dtype_policy("float64")
    try:
        assert_conformance(Case(), train_case, tmp_path)
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.skipif(BACKEND != "tensorflow", reason="the Optax tests cover JAX; PyTorch is eager")
@pytest.mark.filterwarnings("ignore::lrkit.ScheduleWarning")
@pytest.mark.parametrize("text", SCHEDULE_TEXTS)
def test_lrs_match_core_in_tensorflow_graph(text):
    import tensorflow as tf

    def evaluate_lrs(schedule, steps):
        learning_rate = LearningRate(schedule)
        return tf.function(lambda: tf.map_fn(learning_rate, steps, "float32"), autograph=False)()

    assert_matches_core(text, evaluate_lrs)


def test_fit_applies_drops_and_restarts_at_exact_steps():
    text = "chain(multistep(1.0, factor=0.1, at=[3], total=4), sgdr(1.0, period=61, mult=2))"
    model = compile_model(keras.optimizers.SGD(LearningRate(text)))
    assert measure_lrs(model, 4) == approx([1, 1, 1, 0.1])
    for restart_step in (4 + 183, 4 + 61 * (2**25 - 1)):
        model.optimizer.iterations.assign(restart_step - 1)
        lr_before_restart, lr_at_restart = measure_lrs(model, 2)
        assert 0 < lr_before_restart < 1e-3
        assert lr_at_restart == 1


def test_learning_rate_evaluates_scalars_and_arrays_after_pickling():
    learning_rate = pickle.loads(pickle.dumps(LearningRate("linear(1.0)", steps=4)))
    assert float(learning_rate(1)) == float(learning_rate(keras.ops.array(1))) == 0.75
    lrs = keras.ops.convert_to_numpy(learning_rate(np.arange(6)))
    assert lrs.tolist() == [1, 0.75, 0.5, 0.25, 0, 0]


def test_total_above_max_int32_is_rejected():
    with pytest.raises(ScheduleError, match="int32"):
        LearningRate("cosine(1.0)", steps=3 * 10**9)


def test_batch_count_above_max_int32_is_rejected():
    with pytest.raises(ScheduleError, match="int32"):
        learning_rate = LearningRate("cosine(1.0)", steps=10**9)
        _ = keras.optimizers.SGD(learning_rate, gradient_accumulation_steps=3).learning_rate


def test_missing_run_length_is_rejected():
    with pytest.raises(ScheduleError, match="`steps`"):
        LearningRate("cosine(1.0)")


@pytest.mark.parametrize("text, peak", [("cosine()", None), ("cosine(0.1)", 0.2)])
def test_missing_or_conflicting_peak_is_rejected(text, peak):
    with pytest.raises(ScheduleError, match="`peak"):
        LearningRate(text, peak=peak, steps=10)


def test_peak_argument_completes_mapping():
    learning_rate = LearningRate({"name": "linear", "floor": "10%"}, peak=0.5, steps=2)
    assert [float(learning_rate(step)) for step in range(3)] == approx([0.5, 0.275, 0.05])


def test_callback_takes_omitted_peak_from_optimizer():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), initial_scale=2.0)
    callback = ScheduleCallback({"name": "linear", "floor": "20%"})
    assert measure_lrs(compile_model(optimizer), 2, callback) == approx([0.1, 0.06])
    assert callback.schedule == lrkit.linear(0.1, floor="20%", total=2)


@torch_only
@pytest.mark.filterwarnings("ignore:The optimizer had")
def test_omitted_peak_is_unchanged_by_second_fit_and_reload(tmp_path):
    model = compile_model(keras.optimizers.SGD(0.4))
    callback = ScheduleCallback("linear() * 0.5")
    assert measure_lrs(model, 2, callback) == approx([0.2, 0.1])
    assert measure_lrs(model, 2, callback) == approx([0.1, 0.05])
    model.save(tmp_path / "model.keras")
    restored_model = keras.saving.load_model(tmp_path / "model.keras")
    assert measure_lrs(restored_model, 4, callback) == approx([0.1, 0.075, 0.05, 0.025])


@torch_only
def test_reused_callback_takes_peak_from_each_optimizer():
    callback = ScheduleCallback("linear()")
    for lr in (0.1, 0.4):
        model = compile_model(keras.optimizers.SGD(lr))
        assert measure_lrs(model, 2, callback) == approx([lr, lr / 2])


def test_keras_passes_batch_count_to_schedules():
    """If this fails, Keras passes the step count, and `lrkit.keras._compat` can be removed."""
    builtin_schedule = keras.optimizers.schedules.PolynomialDecay(0.0, 100, end_learning_rate=100.0)
    optimizer = keras.optimizers.SGD(builtin_schedule, gradient_accumulation_steps=4)
    optimizer.variables[0].assign(8)
    assert int(optimizer.iterations) == 2
    assert float(optimizer.learning_rate) == approx(8)


def test_shared_learning_rate_uses_accumulation_steps_of_calling_optimizer():
    learning_rate = LearningRate("linear(1.0)", steps=10)
    optimizers = [
        keras.optimizers.SGD(learning_rate, gradient_accumulation_steps=accumulation_steps)
        for accumulation_steps in (None, 2, 4)
    ]
    for optimizer in optimizers:
        optimizer.variables[0].assign(8)
    lrs = [float(optimizer.learning_rate) for optimizer in optimizers * 2]
    assert lrs == approx([0.2, 0.6, 0.8] * 2)


def test_variable_of_no_calling_optimizer_has_no_owner():
    assert CounterOwnerFinder().find_optimizer(keras.Variable(3.0)) is None


def test_callback_binds_to_fit_recompiles_and_logs_lr():
    case = Case()
    model = compile_model(keras.optimizers.SGD(0.5, gradient_accumulation_steps=2))
    measure_lrs(model, 2)  # traces the training function with the constant learning rate
    model.optimizer.variables[0].assign(0)
    lrs = measure_lrs(model, 10, ScheduleCallback(case.schedule_text), epochs=3)
    expected_lrs = compute_expected_lrs(case)[:, 0]
    assert lrs[1::2] == approx(expected_lrs, rel=1e-5)
    assert model.history.history["learning_rate"] == approx(expected_lrs[4::5])


@pytest.mark.filterwarnings("ignore:The run has")
def test_callback_warns_on_overrun():
    model = compile_model(keras.optimizers.SGD())
    with pytest.warns(ScheduleWarning, match="past the end"):
        measure_lrs(model, 4, ScheduleCallback("linear(1.0, total=2, floor=0.1)"))


@pytest.mark.skipif(BACKEND == "tensorflow", reason="slow, and traced in the same way as on JAX")
def test_later_fit_extends_run(tmp_path):
    model = compile_model(keras.optimizers.SGD(0.5))
    measure_lrs(model, 2)
    lrs = measure_lrs(model, 2, KerasSnapshots(tmp_path), ScheduleCallback("linear(1.0)"))
    assert lrs == approx([0.5, 0.25])
    callbacks = [KerasSnapshots(tmp_path), ScheduleCallback("sgdr(1.0, period=2)")]
    with pytest.warns(ScheduleWarning, match="From step 4"):
        lrs = measure_lrs(model, 2, *callbacks, epochs=2)
    assert lrs == approx([1, 0.5] * 2)
    assert KerasSnapshots(tmp_path).steps == [4, 6, 8]


def compile_momentum_model(learning_rate=1.0):
    """Return a model whose optimizer has variables to build, but a negligible momentum."""
    return compile_model(keras.optimizers.SGD(learning_rate, momentum=1e-9))


@torch_only
@pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")
@pytest.mark.parametrize("text", ["linear(1.0)", "linear()"])
@pytest.mark.parametrize("method", ["backup", "weights", "initial_epoch", "remaining_epochs"])
def test_resumed_run_continues_schedule(method, text, tmp_path):
    model = compile_momentum_model()
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    with pytest.raises(InterruptedError):
        measure_lrs(model, 2, ScheduleCallback(text), backup, interrupt_at_batch(2), epochs=2)

    callbacks = [ScheduleCallback(text)]
    fit_arguments = {"epochs": 2, "initial_epoch": 1}
    if method == "backup":
        model = compile_momentum_model()
        callbacks.append(backup)
        fit_arguments = {"epochs": 2}
    elif method == "weights":
        model.save_weights(tmp_path / "model.weights.h5")
        model = compile_momentum_model(LearningRate("linear(1.0)", steps=4))
        model.optimizer.build(model.trainable_variables)
        model.load_weights(tmp_path / "model.weights.h5")
    else:
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras")
    if method == "remaining_epochs":
        fit_arguments = {"epochs": 1}
    assert measure_lrs(model, 2, *callbacks, **fit_arguments) == approx([0.5, 0.25])


@pytest.mark.parametrize(
    "learning_rate, fit_arguments, message",
    [
        (0.1, {"initial_epoch": 3, "epochs": 5}, "initial_epoch=3.*load_model"),
        (0.1, {"has_length": False}, "`steps`"),
        (keras.optimizers.schedules.CosineDecay(1.0, 10), {}, "second scheduler"),
    ],
)
def test_callback_rejects_invalid_setup_before_first_step(learning_rate, fit_arguments, message):
    model = compile_model(keras.optimizers.SGD(learning_rate))
    with pytest.raises(ScheduleError, match=message):
        measure_lrs(model, 2, ScheduleCallback("cosine(1.0)"), **fit_arguments)
    assert int(model.optimizer.iterations) == 0


BUILTIN_SCHEDULES = {
    "cosine(0.1, total=14, warmup=4, floor=0.01, warmup_from=0)": (
        keras.optimizers.schedules.CosineDecay(0.0, 10, 0.1, warmup_target=0.1, warmup_steps=4)
    ),
    "sgdr(0.1, period=61, mult=2)": keras.optimizers.schedules.CosineDecayRestarts(0.1, 61),
    "step_decay(0.1, factor=0.5, every=64)": (
        keras.optimizers.schedules.ExponentialDecay(0.1, 64, 0.5, staircase=True)
    ),
    "multistep(0.1, factor=0.1, at=[4, 9])": (
        keras.optimizers.schedules.PiecewiseConstantDecay([3, 8], [0.1, 0.01, 0.001])
    ),
    "polynomial(0.1, power=2, total=50, floor=1e-4)": (
        keras.optimizers.schedules.PolynomialDecay(0.1, 50, power=2)
    ),
}


@pytest.mark.parametrize("text", list(BUILTIN_SCHEDULES)[: None if BACKEND == "jax" else 1])
def test_builtin_schedule_converts_to_constructor(text):
    assert conversion(BUILTIN_SCHEDULES[text]).schedule == lrkit.parse(text)


def test_builtin_schedule_without_constructor_converts_to_same_lrs():
    schedule = lrkit.convert(keras.optimizers.schedules.InverseTimeDecay(0.1, 10, 0.5), steps=300)
    assert schedule(range(300)) == approx(0.1 / (1 + np.arange(300) / 20), rel=2e-5)
