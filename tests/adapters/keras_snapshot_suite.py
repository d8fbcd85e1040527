"""The tests of `KerasSnapshots`, on the backend that KERAS_BACKEND names."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, losses
from keras_models import BACKEND, compile_model, measure_lrs, torch_only
from pytest import approx

from lrkit import InputError, ScheduleError, ScheduleWarning
from lrkit.keras import LearningRate, ScheduleCallback
from lrkit.snapshots import KerasSnapshots

pytestmark = [
    pytest.mark.filterwarnings("error::lrkit.ScheduleWarning"),
    pytest.mark.usefixtures("no_tensorflow_import"),
]

TWO_CYCLES = "sgdr(1.0, period=4, cycles=2)"  # each cycle's learning rates sum to 2.5


def predict(model, inputs):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model(inputs))


def fit_snapshots(model, gradients, snapshots, *callbacks, **fit_arguments):
    inputs = np.array(gradients, "float32")[:, None]
    callbacks = [*callbacks, snapshots]
    model.fit(inputs, inputs, 1, verbose=0, shuffle=False, callbacks=callbacks, **fit_arguments)


def read_weight(snapshots, step):
    return float(snapshots.load(compile_model("sgd"), step).get_weights()[0])


@pytest.mark.skipif(BACKEND != "jax", reason="Keras itself imports it on the other backends")
def test_snapshots_do_not_import_tensorflow(tmp_path, monkeypatch):
    from keras.src.utils.module_utils import tensorflow

    monkeypatch.setattr(tensorflow, "_available", None)  # undoes `no_tensorflow_import`
    model = compile_model(keras.optimizers.SGD(LearningRate(TWO_CYCLES)))
    snapshots = KerasSnapshots(tmp_path)
    fit_snapshots(model, [1] * 8, snapshots)
    assert predict(snapshots.ensemble(model, output="values"), np.ones((1, 1))) == approx(-3.75)
    assert "tensorflow" not in sys.modules
    assert tensorflow._available is None, "Keras must still be able to import TensorFlow on demand"


def test_snapshots_reject_optimizer_without_schedule_before_first_step(tmp_path):
    model = compile_model(keras.optimizers.SGD(0.1))
    with pytest.raises(ScheduleError, match="no schedule"):
        measure_lrs(model, 2, KerasSnapshots(tmp_path))
    assert int(model.optimizer.iterations) == 0


def build_classifier(activation):
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, activation)])


def test_ensemble_averages_probabilities_at_cycle_ends(tmp_path):
    inputs = np.eye(4, 2, dtype="float32")
    labels = np.array([0, 1, 2, 2])
    model = build_classifier("softmax")
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    epoch_probabilities = []

    class ProbabilityRecorder(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            epoch_probabilities.append(keras.ops.convert_to_numpy(self.model(inputs)))

    schedule_callback = ScheduleCallback("sgdr(1.0, cycles=3)")
    callbacks = [KerasSnapshots(tmp_path), schedule_callback, ProbabilityRecorder()]
    model.fit(inputs, labels, batch_size=1, epochs=3, verbose=0, callbacks=callbacks)

    snapshots = KerasSnapshots(tmp_path)
    assert snapshots.steps == [2, 4, 6]
    expected_probabilities = approx(np.mean(epoch_probabilities[1:], axis=0), rel=1e-5)
    assert predict(snapshots.ensemble(model, last=2), inputs) == expected_probabilities
    logits_ensemble = snapshots.ensemble(build_classifier(None), last=2, output="logits")
    assert np.exp(predict(logits_ensemble, inputs)) == expected_probabilities
    assert keras.ops.convert_to_numpy(model(inputs)) == approx(epoch_probabilities[-1])


def save_identical_members(directory, model):
    snapshots = KerasSnapshots(directory, every=1)
    for step in (1, 2):
        snapshots.update(model, step)
    return snapshots


def build_sequence_model(*final_layers, loss=None):
    model = keras.Sequential([keras.Input((2, 3)), layers.Dense(3), *final_layers])
    if loss is not None:
        model.compile(loss=loss)
    return model


SEQUENCES = np.linspace(-9, 9, 12, dtype="float32").reshape(2, 2, 3)


@torch_only
@pytest.mark.parametrize(
    "create_layers, loss",
    [
        (lambda: [layers.Dense(3, "sigmoid")], None),
        (lambda: [layers.Dense(1, "sigmoid"), layers.Dropout(0.5)], None),
        (lambda: [layers.Softmax(axis=1), layers.Activation("linear")], None),
        (lambda: [keras.Sequential([layers.Activation("softmax")])], None),
        (lambda: [layers.TimeDistributed(layers.Dense(3, "softmax"))], None),
        (lambda: [layers.Dense(3, "log_softmax")], None),
        (lambda: [layers.Dense(3, "softmax"), layers.Flatten()], "categorical_crossentropy"),
        (lambda: [layers.Lambda(lambda values: keras.ops.tanh(2 * values))], "mae"),
        (list, "mse"),
        (list, losses.Huber()),
        (list, losses.BinaryCrossentropy(from_logits=True)),
    ],
)
def test_ensemble_of_identical_members_returns_their_prediction(tmp_path, create_layers, loss):
    model = build_sequence_model(*create_layers(), loss=loss)
    ensemble = save_identical_members(tmp_path, model).ensemble(model)
    assert predict(ensemble, SEQUENCES) == approx(predict(model, SEQUENCES), rel=1e-4, abs=1e-6)


@torch_only
@pytest.mark.parametrize(
    "loss, arguments, axis",
    [
        (losses.SparseCategoricalCrossentropy(from_logits=True), {}, -1),
        (losses.CategoricalCrossentropy(from_logits=True, axis=1), {}, 1),
        (None, {"output": "logits"}, -1),
        ("mse", {"output": "logits", "dim": 1}, 1),
    ],
)
def test_logits_are_normalized_along_stated_axis(tmp_path, loss, arguments, axis):
    model = build_sequence_model(loss=loss)
    ensemble = save_identical_members(tmp_path, model).ensemble(model, **arguments)
    expected = keras.ops.convert_to_numpy(keras.ops.log_softmax(model(SEQUENCES), axis))
    assert predict(ensemble, SEQUENCES) == approx(expected, abs=1e-5)


@torch_only
@pytest.mark.parametrize(
    "create_layers, loss, output, message",
    [
        (list, None, None, "requires `output`"),
        (list, lambda targets, outputs: outputs, None, "requires `output`"),
        (lambda: [layers.Softmax(), layers.Rescaling(9)], None, None, "requires `output`"),
        (lambda: [layers.Softmax()], None, "logits", "contradicts"),
        (lambda: [layers.ReLU()], None, "logits", "`dim`"),
    ],
)
def test_unstated_or_contradicted_output_is_rejected(
    tmp_path, create_layers, loss, output, message
):
    model = build_sequence_model(*create_layers(), loss=loss)
    with pytest.raises(InputError, match=message):
        save_identical_members(tmp_path, model).ensemble(model, output=output)


def build_functional_model(pack_outputs):
    inputs = keras.Input((2, 3))
    tags = layers.Dense(3, name="tags")(inputs)
    classes = keras.ops.softmax(tags)
    return keras.Model(inputs, pack_outputs(tags, classes, layers.Dense(2, name="box")(inputs)))


def assert_same_outputs(actual_model, expected_model):
    keras.tree.map_structure(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-4),
        predict(actual_model, SEQUENCES),
        predict(expected_model, SEQUENCES),
    )


@keras.saving.register_keras_serializable()
class TwoHeadModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3)

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, inputs):
        return {"tags": self.dense(inputs), "box": inputs}


@pytest.mark.parametrize("kind", ["list", "dictionary", "subclass"])
def test_ensemble_with_several_outputs_survives_saving(tmp_path, kind):
    if kind == "subclass":
        model = TwoHeadModel()
        model(SEQUENCES)
    elif kind == "list":
        model = build_functional_model(lambda *outputs: list(outputs))
    else:
        model = build_functional_model(lambda tags, _, box: {"tags": tags, "box": box})
    model.compile(loss={"tags": losses.BinaryCrossentropy(from_logits=True), "box": "mae"})
    snapshots = save_identical_members(tmp_path / "snapshots", model)
    snapshots.ensemble(model).save(tmp_path / "ensemble.keras")
    snapshots.folder.rename(tmp_path / "moved")
    assert_same_outputs(keras.saving.load_model(tmp_path / "ensemble.keras"), model)


def test_stored_sample_of_ensemble_opens():
    ensemble = keras.saving.load_model(Path(__file__).parents[1] / "formats/2/ensemble.keras")
    assert predict(ensemble, np.full((3, 1), 2.0)) == approx(3)  # the members multiply by 1 and 2


@torch_only
def test_saved_ensemble_refers_to_neither_optimizer_nor_lrkit(tmp_path):
    model = build_classifier("softmax")
    model.compile(keras.optimizers.Adam(LearningRate(TWO_CYCLES)), "mse")
    snapshots = save_identical_members(tmp_path, model)
    assert "lrkit" not in snapshots.ensemble(model).to_json()
    assert model.compiled
    assert snapshots.load(model, 2).compiled


@torch_only
def test_model_with_unregistered_loss_is_copied(tmp_path):
    def compute_loss(targets, outputs):
        return outputs

    model = build_sequence_model(loss=compute_loss)
    assert_same_outputs(save_identical_members(tmp_path, model).incumbent(model), model)


@torch_only
def test_each_output_may_be_named(tmp_path):
    model = build_functional_model(lambda *outputs: list(outputs))
    snapshots = save_identical_members(tmp_path, model)
    ensemble = snapshots.ensemble(model, output=["binary_logits", None, "values"])
    assert ensemble.output_names == model.output_names
    assert_same_outputs(ensemble, model)
    with pytest.raises(InputError, match="no single entry"):
        snapshots.ensemble(model, output=["values"])


@torch_only
def test_ensemble_of_model_without_input_accepts_other_shapes(tmp_path):
    model = keras.Sequential([layers.Dense(3, "sigmoid")])
    model(SEQUENCES[:1, :1])
    assert_same_outputs(save_identical_members(tmp_path, model).ensemble(model), model)


def test_snapshot_has_moving_average_with_which_fit_ends(tmp_path):
    optimizer = keras.optimizers.SGD(
        LearningRate("sgdr(1.0, period=2, cycles=2)"), use_ema=True, ema_momentum=0.5
    )
    model = compile_model(keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=2.0))
    snapshots = KerasSnapshots(tmp_path)
    fit_snapshots(model, [1] * 4, snapshots)
    assert read_weight(snapshots, 2) == approx(-1.25)  # the weights were -1 and -1.5
    assert read_weight(snapshots, 4) == float(model.get_weights()[0]) == approx(-2.4375)


@torch_only
def test_skipped_steps_cost_no_snapshot(tmp_path):
    optimizer = keras.optimizers.SGD(LearningRate(TWO_CYCLES))
    model = compile_model(keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=8.0))
    snapshots = KerasSnapshots(tmp_path)
    fit_snapshots(model, [1, np.inf, 1, 1, np.inf, 1, 1, 1], snapshots)
    assert snapshots.steps == [4, 8]
    assert read_weight(snapshots, 4) == approx(-2.5)
    assert read_weight(snapshots, 8) == float(model.get_weights()[0])


@torch_only
def test_multi_optimizer_with_unused_default_has_snapshots(tmp_path):
    default_optimizer = keras.optimizers.SGD(LearningRate("linear(1.0, total=2)"))
    group_optimizers = {".*group0": keras.optimizers.SGD(LearningRate(TWO_CYCLES))}
    optimizer_map = keras.optimizers.OptimizerMap(default_optimizer, group_optimizers)
    model = compile_model(keras.optimizers.MultiOptimizer(optimizer_map))
    snapshots = KerasSnapshots(tmp_path)
    fit_snapshots(model, [1] * 8, snapshots, ScheduleCallback())
    assert [read_weight(snapshots, step) for step in snapshots.steps] == approx([-2.5, -5])


@torch_only
def test_run_that_stops_inside_cycle_stores_final_weights(tmp_path):
    model = compile_model(keras.optimizers.SGD(LearningRate(TWO_CYCLES)))
    fit_snapshots(model, [1] * 5, KerasSnapshots(tmp_path))
    snapshots = KerasSnapshots(tmp_path)
    assert snapshots.steps == [4]
    assert read_weight(snapshots, snapshots.final_step) == approx(-3.5)


@torch_only
def test_non_finite_weights_do_not_replace_last_snapshot(tmp_path):
    model = compile_model(keras.optimizers.SGD(LearningRate(TWO_CYCLES)))
    snapshots = KerasSnapshots(tmp_path, keep=1)
    with pytest.warns(ScheduleWarning, match="non-finite"):
        fit_snapshots(model, [1] * 5 + [np.nan] * 3, snapshots)
    assert snapshots.steps == [4]


@torch_only
def test_shorter_rerun_does_not_mix_runs(tmp_path):
    for gradients in ([1] * 8, [2] * 4):
        model = compile_model(keras.optimizers.SGD(LearningRate(TWO_CYCLES)))
        fit_snapshots(model, gradients, KerasSnapshots(tmp_path))
    members = KerasSnapshots(tmp_path).members(model)
    assert [float(member.get_weights()[0]) for member in members] == approx([-5])


@torch_only
def test_corrupt_snapshot_is_rejected(tmp_path):
    model = build_classifier(None)
    path = save_identical_members(tmp_path, model).path(2)
    path.write_bytes(path.read_bytes()[:-4] + b"\x01" * 4)
    with pytest.raises(InputError, match="checksum"):
        KerasSnapshots(tmp_path).load(model, 2)


@torch_only
def test_periodic_lora_snapshots_store_base_once(tmp_path):
    model = keras.Sequential([keras.Input((200,)), layers.Dense(200)])
    model.layers[0].enable_lora(1)
    model.compile("sgd", "mse")
    inputs = np.ones((2, 200), "float32")
    snapshots = KerasSnapshots(tmp_path, every="1ep")
    model.fit(inputs, inputs, 1, epochs=3, verbose=0, callbacks=[snapshots])
    assert snapshots.steps == [2, 4, 6]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 1.1 * 4 * 200**2
    assert predict(snapshots.load(model, 6), inputs) == approx(predict(model, inputs))


def compile_with_executions(schedule_text, steps_per_execution):
    model = compile_model(keras.optimizers.SGD(LearningRate(schedule_text)))
    model.compile(model.optimizer, model.loss, steps_per_execution=steps_per_execution)
    return model


def test_cycles_that_end_with_executions_have_snapshots(tmp_path):
    snapshots = KerasSnapshots(tmp_path)
    fit_snapshots(compile_with_executions(TWO_CYCLES, 3), [1] * 4, snapshots, epochs=2)
    assert [read_weight(snapshots, step) for step in snapshots.steps] == approx([-2.5, -5])


@torch_only
def test_restart_inside_execution_is_rejected_before_first_step(tmp_path):
    model = compile_with_executions(TWO_CYCLES, 3)
    with pytest.raises(InputError, match=r"`steps_per_execution=3`.*step 4"):
        fit_snapshots(model, [1] * 8, KerasSnapshots(tmp_path))
    assert int(model.optimizer.iterations) == 0


@torch_only
def test_execution_that_passes_end_of_schedule_keeps_last_snapshot(tmp_path):
    model = compile_with_executions("cosine(1.0, total=4)", 3)
    snapshots = KerasSnapshots(tmp_path)
    with pytest.warns(ScheduleWarning, match="past the end"):
        fit_snapshots(model, [1] * 9, snapshots, steps_per_epoch=4)
    assert read_weight(snapshots, 4) == approx(-2.5)
