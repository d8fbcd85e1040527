"""The tests of schedules across calls of `fit`, on the backend that KERAS_BACKEND names."""

import random

import keras
import numpy as np
import pytest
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
from lrkit.keras import LearningRate, ScheduleCallback
from lrkit.snapshots import KerasSnapshots

pytestmark = [
    pytest.mark.filterwarnings("error::lrkit.ScheduleWarning"),
    pytest.mark.usefixtures("no_tensorflow_import"),
]


def compile_scheduled_model(text, **optimizer_arguments):
    return compile_model(keras.optimizers.SGD(LearningRate(text), **optimizer_arguments))


def test_second_fit_past_end_is_rejected_and_model_is_intact():
    model = compile_scheduled_model("linear(1.0, total=2)")
    assert measure_lrs(model, 2) == approx([1, 0.5])
    model.set_weights([np.array(7.0)])
    for fit_arguments in ({}, {"has_length": False}, {"initial_epoch": 1, "epochs": 2}):
        with pytest.raises(ScheduleError, match=r"from step 2.*learning rate of 0"):
            measure_lrs(model, 2, **fit_arguments)
    assert int(model.optimizer.iterations) == 2
    assert model.get_weights() == [7]


@pytest.mark.parametrize("binds_schedule", [False, True])
@pytest.mark.parametrize(
    "callback",
    [
        keras.callbacks.ReduceLROnPlateau("loss"),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1),
    ],
)
def test_callback_that_sets_lr_is_rejected_before_first_step(callback, binds_schedule):
    model = compile_model(
        keras.optimizers.SGD(1.0 if binds_schedule else LearningRate("constant(1)"))
    )
    callbacks = [callback, ScheduleCallback("linear()")] if binds_schedule else [callback]
    with pytest.raises(ScheduleError, match=type(callback).__name__):
        measure_lrs(model, 2, *callbacks)
    assert int(model.optimizer.iterations) == 0


@torch_only
def test_fit_without_schedule_is_unaffected():
    model = compile_model(keras.optimizers.SGD(1.0))
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=0)
    assert measure_lrs(model, 1, plateau, initial_epoch=1, epochs=4) == approx([1, 1, 0.5])


@torch_only
def test_custom_loop_may_omit_run_length():
    model = compile_scheduled_model("linear(1.0, total=2)")
    callback_list = keras.callbacks.CallbackList([], model=model)
    callback_list.on_train_begin()
    assert callback_list.callbacks == []


@torch_only
def test_custom_loop_may_omit_model_and_optimizer():
    for model in (None, keras.Sequential()):
        callback_list = keras.callbacks.CallbackList([], model=model)
        callback_list.on_train_begin()
        assert callback_list.callbacks == []


@torch_only
def test_epoch_length_in_batches_is_rejected_under_accumulation():
    text = "linear(1.0).bind(epochs=2, steps_per_epoch=4)"
    model = compile_scheduled_model(text, gradient_accumulation_steps=2)
    with pytest.raises(ScheduleError, match="`steps_per_epoch=2`"):
        measure_lrs(model, 4, epochs=2)


@torch_only
def test_schedule_may_span_several_fits_and_restart_with_new_optimizer():
    learning_rate = LearningRate("linear(1.0, total=4)")
    model = compile_model(keras.optimizers.SGD(learning_rate))
    assert [measure_lrs(model, 1)[0] for _ in range(2)] == approx([1, 0.75])
    model.compile(model.optimizer, model.loss)
    assert measure_lrs(model, 1, initial_epoch=2, epochs=4) == approx([0.5, 0.25])
    model.compile(keras.optimizers.SGD(learning_rate), model.loss)
    assert measure_lrs(model, 2, initial_epoch=2, epochs=4) == approx([1, 0.75, 0.5, 0.25])


@torch_only
def test_first_fit_that_is_longer_than_schedule_is_rejected():
    model = compile_scheduled_model("cosine(1.0, total=4)", gradient_accumulation_steps=2)
    with pytest.raises(ScheduleError, match=r"to step 5.*ends at step 4"):
        measure_lrs(model, 5, epochs=2)


@torch_only
def test_each_inner_optimizer_is_checked():
    optimizers = [keras.optimizers.SGD(LearningRate("linear(1.0)", steps=n)) for n in (4, 2)]
    optimizer_map = keras.optimizers.OptimizerMap(optimizers[0], {".*group1": optimizers[1]})
    model = compile_model(keras.optimizers.MultiOptimizer(optimizer_map), group_count=2)
    with pytest.raises(ScheduleError, match="ends at step 2"):
        measure_lrs(model, 4)


@torch_only
@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_resume_without_optimizer_state_is_rejected(tmp_path):
    model = compile_scheduled_model("linear(1.0, total=4)", momentum=1e-9)
    measure_lrs(model, 2)
    model.save_weights(tmp_path / "model.weights.h5")
    model = compile_scheduled_model("linear(1.0, total=4)", momentum=1e-9)
    model.load_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ScheduleError, match=r"`initial_epoch=1`.*would restart"):
        measure_lrs(model, 2, initial_epoch=1, epochs=2)


@torch_only
def test_constant_schedule_resumes_without_optimizer_state():
    model = compile_scheduled_model("constant(0.5)")
    assert measure_lrs(model, 1, initial_epoch=1, epochs=2) == approx([0.5])


@torch_only
def test_checkpoint_of_earlier_epoch_is_rejected():
    model = compile_scheduled_model("linear(1.0, total=8)")
    measure_lrs(model, 2)
    with pytest.raises(ScheduleError, match=r"`initial_epoch=3` starts at step 6.* is 2"):
        measure_lrs(model, 2, initial_epoch=3, epochs=4)


@torch_only
@pytest.mark.parametrize("completed_batches", [2, 5, 6])
def test_backup_from_within_epoch_continues_schedule(tmp_path, completed_batches):
    def train_model(*callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=1)
        model = compile_model(keras.optimizers.SGD(1.0))
        reset = keras.callbacks.LambdaCallback(  # the backup has the last batch's decrease
            on_train_begin=lambda logs: model.set_weights([np.zeros(())])
        )
        callbacks = [ScheduleCallback("linear()"), backup, reset, *callbacks]
        return measure_lrs(model, 3, *callbacks, epochs=3)

    with pytest.raises(InterruptedError):
        train_model(interrupt_at_batch(completed_batches))
    with pytest.warns(ScheduleWarning, match="past the end"):  # Keras repeats the whole epoch
        lrs = train_model()
    assert lrs[lrs > 0] == approx(1 - np.arange(completed_batches, 9) / 9)


@torch_only
def test_dataset_that_runs_out_is_reported():
    model = compile_scheduled_model("linear(1.0, total=8)")
    with (
        pytest.warns(UserWarning, match="ran out of data"),
        pytest.warns(ScheduleWarning, match=r"ended at step 2, not at step 8.*0.75"),
    ):
        measure_lrs(model, 2, has_length=False, steps_per_epoch=8)


@torch_only
def test_custom_train_step_may_step_less_often_than_batches():
    class AlternatingModel(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data) if data[0].sum() else {}

    template = compile_scheduled_model("linear(1.0, total=2)")
    model = AlternatingModel([keras.Input((1,)), *template.layers])
    model.compile(template.optimizer, template.loss)
    assert np.ravel(fit_gradients(model, [1, 0, 1, 0])) == approx([1, 0, 0.5, 0])


@torch_only
def test_rebinding_that_changes_past_is_rejected():
    model = compile_model(keras.optimizers.SGD(1.0))
    with pytest.raises(InterruptedError):
        measure_lrs(model, 2, ScheduleCallback("linear()"), interrupt_at_batch(2), epochs=2)
    with pytest.raises(ScheduleError, match=r"other learning rates.*`steps=6`"):
        measure_lrs(model, 2, ScheduleCallback("linear()"), epochs=2)
    lrs = measure_lrs(model, 2, ScheduleCallback("linear()"), initial_epoch=1, epochs=2)
    assert lrs == approx([0.5, 0.25])


@torch_only
def test_extension_keeps_relative_warmup():
    model = compile_model(keras.optimizers.SGD(1.0))
    callback = ScheduleCallback('wsd(warmup="25%", decay=2)')
    for initial_epoch, epochs in [(0, 4), (1, 8)]:
        with pytest.raises(InterruptedError):
            measure_lrs(
                model,
                2,
                callback,
                interrupt_at_batch(2),
                initial_epoch=initial_epoch,
                epochs=epochs,
            )
    assert measure_lrs(model, 2, callback, initial_epoch=2, epochs=6) == approx([1] * 7 + [0.5])
    assert callback.schedule == lrkit.wsd(1.0, warmup=2, decay=2, total=12)


@torch_only
def test_initial_epoch_behind_optimizer_lengthens_schedule():
    model = compile_model(keras.optimizers.SGD(1.0))
    measure_lrs(model, 2, epochs=2)
    lrs = measure_lrs(model, 2, ScheduleCallback("linear()"), initial_epoch=1, epochs=3)
    assert lrs == approx([0.5, 0.375, 0.25, 0.125])


class WeightRecorder(keras.callbacks.Callback):
    """Records the weight after each batch."""

    def __init__(self):
        super().__init__()
        self.weights = []

    def on_train_batch_end(self, batch, logs=None):
        self.weights.append(float(self.model.get_weights()[0]))


def check_random_run(seed, directory):
    """Interrupt and resume a run with skipped batches, and check its weights and snapshots."""
    generator = random.Random(seed)
    accumulation_steps = generator.choice([1, 2, 3])
    batch_count = 4 * accumulation_steps
    epochs = 3
    schedule = lrkit.sgdr(1.0, period=4, mult=2, total=12)
    gradients = np.ones((batch_count, 1), "float32")
    skips_batch = generator.random() < 0.5
    if skips_batch:
        gradients[generator.randrange(batch_count)] = np.inf
    binds_schedule = generator.random() < 0.5
    method = generator.choice(["backup", "model", "weights", "same_objects", "no_optimizer"])
    stop_epochs = sorted(generator.sample([1, 2], generator.randrange(3)))
    recorder = WeightRecorder()

    def build_model(learning_rate):
        optimizer = keras.optimizers.SGD(
            learning_rate,
            gradient_accumulation_steps=accumulation_steps if accumulation_steps > 1 else None,
        )
        if skips_batch:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)
        return compile_model(optimizer)

    def resume_model(model):
        if method == "same_objects":
            return model
        if method == "backup":
            return build_model(1.0 if binds_schedule else LearningRate(schedule))
        if method == "model":
            model.save(directory / "model.keras")
            return keras.saving.load_model(directory / "model.keras")
        new_model = build_model(LearningRate(schedule))
        new_model.set_weights(model.get_weights())
        if method == "weights":
            model.save_weights(directory / "model.weights.h5")
            new_model.optimizer.build(new_model.trainable_variables)
            new_model.load_weights(directory / "model.weights.h5")
        return new_model

    def fit_model(model, start_epoch, *callbacks):
        callbacks = [KerasSnapshots(directory / "snapshots"), recorder, *callbacks]
        if method == "backup":
            callbacks.insert(0, keras.callbacks.BackupAndRestore(directory / "backup"))
        if binds_schedule:
            callbacks.insert(0, ScheduleCallback('sgdr(1.0, period="1ep", mult=2)'))
        arguments = {"epochs": epochs, "initial_epoch": 0 if method == "backup" else start_epoch}
        model.fit(
            gradients, gradients, 1, verbose=0, shuffle=False, callbacks=callbacks, **arguments
        )

    model = build_model(1.0 if binds_schedule else LearningRate(schedule))
    start_epoch = 0
    for stop_epoch in stop_epochs:
        interruption = interrupt_at_batch((stop_epoch - start_epoch) * batch_count)
        with pytest.raises(InterruptedError):
            fit_model(model, start_epoch, interruption)
        model = resume_model(model)
        start_epoch = stop_epoch
        if method == "no_optimizer":
            with pytest.raises(ScheduleError, match="would restart"):
                fit_model(model, start_epoch)
            assert len(recorder.weights) == start_epoch * batch_count
            return
    fit_model(model, start_epoch)

    steps = np.cumsum(np.isfinite(np.tile(gradients[:, 0], epochs))) // accumulation_steps
    step_weights = -np.cumsum([0, *schedule(np.arange(12))])
    assert recorder.weights == approx(step_weights[steps], rel=1e-5)
    snapshots = KerasSnapshots(directory / "snapshots")
    assert snapshots.steps == [4, 12]
    saved_weights = [float(member.get_weights()[0]) for member in snapshots.members(model)]
    assert saved_weights == approx(step_weights[[4, steps[-1]]], rel=1e-5)


def test_random_runs_apply_schedule_and_keep_every_snapshot(tmp_path, property_scale):
    # The other backends compile in each `fit`, so they run only at a larger scale.
    example_count = 10 * property_scale if BACKEND == "torch" else property_scale - 1
    if example_count == 0:
        pytest.skip("requires LRKIT_PROPERTY_SCALE above 1")
    for seed in range(example_count):
        (tmp_path / str(seed)).mkdir()
        check_random_run(seed, tmp_path / str(seed))
