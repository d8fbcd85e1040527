"""Snapshots of JAX trees, and their ensembles."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pytest import approx

import lrkit
from lrkit import InputError, ScheduleWarning
from lrkit.snapshots import TreeSnapshots

pytestmark = pytest.mark.filterwarnings("error::lrkit.ScheduleWarning")

TWO_CYCLES = "sgdr(1.0, period=5, cycles=2)"


def create_tree(value):
    layer = {"w": jnp.array([[value, 0]], jnp.bfloat16), "count": jnp.array(value)}
    return {"layers": [layer]}


@pytest.fixture
def saved_snapshots(tmp_path):
    """A reopened directory with snapshots of `create_tree(step)` at steps 2, 4 and 6."""
    snapshots = TreeSnapshots(tmp_path, "sgdr(1.0, period=2)")
    for step in range(1, 8):
        snapshots.update(create_tree(step), step)
    return TreeSnapshots(tmp_path)


def test_tree_incumbent_is_current_tree_in_first_cycle(tmp_path):
    snapshots = TreeSnapshots(tmp_path, "sgdr(1.0, period=2)")
    assert snapshots.incumbent(create_tree(9))["layers"][0]["count"] == 9


def test_tree_incumbent_is_snapshot_of_last_finished_cycle(saved_snapshots):
    assert saved_snapshots.steps == [2, 4, 6]
    incumbent = saved_snapshots.incumbent(create_tree(0))
    assert jax.tree.all(jax.tree.map(jnp.array_equal, incumbent, create_tree(6)))


def test_tree_average_keeps_dtypes_and_last_integer(saved_snapshots):
    layer = saved_snapshots.average(create_tree(0), last=2)["layers"][0]
    assert layer["w"].tolist() == [[5, 0]]
    assert layer["w"].dtype == jnp.bfloat16
    assert layer["count"] == 6


def test_tree_ensemble_returns_log_of_mean_softmax(saved_snapshots):
    def compute_logits(params, inputs):
        return inputs @ params["layers"][0]["w"]

    ensemble = saved_snapshots.ensemble(compute_logits, create_tree(0), output="logits")
    probabilities = np.exp(jax.jit(ensemble)(np.ones((1, 1)))[0])
    first_probability = np.mean(1 / (1 + np.exp([-2, -4, -6])))
    assert probabilities == approx([first_probability, 1 - first_probability], rel=1e-5)


def test_tree_with_different_structure_is_rejected(saved_snapshots):
    with pytest.raises(InputError, match="architecture"):
        saved_snapshots.incumbent({"w": jnp.zeros(3)})


def test_object_that_is_not_a_tree_is_rejected_at_first_update(tmp_path):
    with pytest.raises(InputError, match="no arrays"):
        TreeSnapshots(tmp_path, TWO_CYCLES).update(object(), 1)


def test_update_under_jit_is_rejected(tmp_path):
    snapshots = TreeSnapshots(tmp_path, TWO_CYCLES)
    with pytest.raises(InputError, match="outside of `jit`"):
        jax.eval_shape(lambda tree: snapshots.update(tree, 1), jnp.ones(2))


@pytest.mark.parametrize(
    "output, prediction",
    [
        ("values", [[-21.5, -7.7, -22.7]]),
        ("probabilities", [[1.0, 0.0, 0.0]]),
        ("probabilities", [[0.48, 0.0, 1.0]]),
        ("binary_logits", [[3.0, -2.0, 40.0]]),
        ("logits", [[-3.0]]),
    ],
)
def test_ensemble_of_identical_members_returns_their_prediction(
    saved_snapshots, output, prediction
):
    ensemble = saved_snapshots.ensemble(lambda _, x: x, create_tree(0), output=output)
    assert np.array(ensemble(np.array(prediction))) == approx(np.array(prediction), rel=1e-5)


@pytest.mark.parametrize("output", [None, "logit", {"classes": "logits", "box": None}])
def test_ensemble_requires_valid_output(saved_snapshots, output):
    with pytest.raises(InputError, match="`output"):
        saved_snapshots.ensemble(lambda _, x: x, create_tree(0), output=output)


def test_ensemble_combines_each_output_by_its_own_rule(saved_snapshots):
    def apply_model(tree, logits):
        return {"classes": logits, "boxes": (tree["layers"][0]["w"], logits)}

    def build_ensemble(**arguments):
        return saved_snapshots.ensemble(apply_model, create_tree(0), **arguments)

    logits = np.arange(12, dtype="float32").reshape(1, 3, 4) ** 0.5
    output = {"classes": "logits", "boxes": "values"}
    result = build_ensemble(output=output, dim={"classes": 1})(logits)
    np.testing.assert_allclose(result["classes"], jax.nn.log_softmax(logits, 1), rtol=1e-5)
    assert result["boxes"][0].tolist() == [[4, 0]]
    with pytest.raises(InputError, match="`dim`"):
        build_ensemble(output=output)(logits)
    with pytest.raises(InputError, match=r"no single entry.*classes"):
        build_ensemble(output={"boxes": "values"})(logits)


def create_mixed_tree(value):
    return {
        "key": jax.random.key(value),
        "rbg_key": jax.random.key(value, impl="rbg"),
        "scalars": [value, value / 10, value > 1, np.float64(value / 3)],
        "arrays": [np.full(2, value, jnp.bfloat16), np.full((0, 2), value), np.array([2**40])],
        "narrow": [np.full(2, value, jnp.float8_e4m3fn), np.full(2, value, jnp.int4)],
        "complex": [value + 1j, np.array([value * 1j])],
        "transposed": np.arange(6, dtype="float32").reshape(2, 3).T * value,
        "mask": np.array([0, -np.inf], "float32"),
        "static": [jax.nn.relu, "name", None],
    }


def test_keys_scalars_and_static_leaves_are_restored(tmp_path):
    snapshots = TreeSnapshots(tmp_path, every=2)
    for step in range(1, 5):
        snapshots.update(create_mixed_tree(step), step)
    restored_tree = TreeSnapshots(tmp_path).load(create_mixed_tree(0), 4)
    for actual, expected in zip(
        jax.tree.leaves(restored_tree), jax.tree.leaves(create_mixed_tree(4)), strict=True
    ):
        assert getattr(actual, "dtype", type(actual)) == getattr(expected, "dtype", type(expected))
        assert np.all(actual == expected)
    average = snapshots.average(create_mixed_tree(0))
    assert average["key"] == jax.random.key(4)
    assert average["scalars"] == [4, approx(0.3), True, approx(1.0)]


def test_flax_state_with_dropout_key_is_restored(tmp_path):
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Dropout(0.5, rngs=nnx.Rngs(7))
    model.scale = nnx.Param(np.float32([2, 3]))
    TreeSnapshots(tmp_path, every=1).update(nnx.state(model), 1)
    template = jax.eval_shape(lambda: nnx.state(model))
    restored_model = nnx.merge(nnx.graphdef(model), TreeSnapshots(tmp_path).load(template, 1))
    assert restored_model.scale[...].tolist() == [2, 3]
    assert restored_model.rngs.key[...] == model.rngs.key[...]


def test_unchanged_leaves_are_stored_once(tmp_path):
    base = np.random.default_rng(0).random(100_000, "float32")
    snapshots = TreeSnapshots(tmp_path, every=2)
    for step in range(1, 9):
        snapshots.update({"base": base.copy(), "adapter": np.full(100, step, "float32")}, step)
    total_bytes = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert total_bytes < 1.05 * base.nbytes
    tree = snapshots.load({"base": base * 0, "adapter": np.zeros(100)}, 6)
    assert np.array_equal(tree["base"], base)
    assert np.array_equal(tree["adapter"], np.full(100, 6))


def test_change_that_fingerprint_misses_is_stored(tmp_path):
    embedding = np.zeros(100_000, "float32")
    snapshots = TreeSnapshots(tmp_path, every=2)
    for step in range(1, 5):
        embedding[1] = step
        snapshots.update(embedding, step)
    assert [np.array(member)[1] for member in snapshots.members(embedding)] == [2, 4]


@pytest.mark.parametrize("diverged_value", [np.nan, np.inf])
def test_non_finite_tree_does_not_replace_last_snapshot(tmp_path, diverged_value):
    snapshots = TreeSnapshots(tmp_path, "sgdr(1.0, period=1)", keep=1)
    snapshots.update(np.ones(2, "float32"), 1)
    for step in (2, 3):
        with pytest.warns(ScheduleWarning, match="non-finite"):
            snapshots.update(np.full(2, diverged_value, "float32"), step)
    assert snapshots.steps == [1]


def test_interrupted_rerun_does_not_mix_runs(saved_snapshots):
    rerun = TreeSnapshots(saved_snapshots.folder, "sgdr(1.0, period=2)")
    for step in (1, 2):
        rerun.update(create_tree(10 * step), step)
    members = TreeSnapshots(saved_snapshots.folder).members(create_tree(0))
    assert [member["layers"][0]["count"] for member in members] == [20]


def test_corrupt_tree_is_rejected(saved_snapshots):
    path = saved_snapshots.path(6)
    path.write_bytes(path.read_bytes()[:-4] + b"\x01" * 4)
    with pytest.raises(InputError, match="checksum"):
        saved_snapshots.load(create_tree(0), 6)


def compile_train_step(optimizer):
    """Return a step that lowers a scalar weight by the learning rate times the gradient."""

    @jax.jit
    def train_step(weight, state, gradient):
        update, state = optimizer.update(gradient, state, weight)
        return weight + update, state

    return train_step


def sum_lrs(schedule, step):
    return float(np.sum(schedule(np.arange(step))))


@pytest.mark.parametrize("counter_start", [0, 1])
def test_loop_counter_may_start_at_zero_or_one(tmp_path, counter_start):
    lr_schedule = lrkit.optax.schedule(TWO_CYCLES)
    optimizer = optax.sgd(lr_schedule)
    train_step = compile_train_step(optimizer)
    weight = np.float32(0)
    state = optimizer.init(weight)
    snapshots = TreeSnapshots(tmp_path, lr_schedule)
    if counter_start == 1:
        snapshots.update(weight, 0)
    for counter in range(counter_start, counter_start + 10):
        weight, state = train_step(weight, state, np.float32(1))
        snapshots.update(weight, counter)
    assert snapshots.steps == [5, 10]
    assert snapshots.members(weight) == approx([-3, -6])


def test_step_zero_without_evidence_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"`step=0`.*`optimizer_state`"):
        TreeSnapshots(tmp_path, TWO_CYCLES).update(np.zeros(1), 0)


def create_state(step_count):
    return (optax.EmptyState(), optax.ScaleByScheduleState(np.int32(step_count)))


def test_resume_without_optimizer_state_is_rejected(tmp_path):
    snapshots = TreeSnapshots(tmp_path, TWO_CYCLES)
    with pytest.raises(InputError, match=r"`step=7`.*restarted"):
        snapshots.update(np.zeros(1), 7, optimizer_state=create_state(1))


def test_optimizer_that_is_reset_during_run_is_rejected(tmp_path):
    snapshots = TreeSnapshots(tmp_path, TWO_CYCLES)
    snapshots.update({"params": np.zeros(1), "opt_state": create_state(4)}, 4)
    with pytest.raises(InputError, match="restarted"):
        snapshots.update({"params": np.zeros(1), "opt_state": create_state(1)}, 5)


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda lr: optax.chain(optax.apply_every(2), optax.sgd(lr)),
        optax.inject_hyperparams(lambda lr: optax.MultiSteps(optax.sgd(lr), 2)),
        optax.inject_hyperparams(lambda lr: optax.apply_if_finite(optax.sgd(lr), 2)),
    ],
)
def test_schedule_that_counts_batches_is_rejected(tmp_path, create_optimizer):
    lr_schedule = lrkit.optax.schedule(TWO_CYCLES)
    weight = np.float32(0)
    state = create_optimizer(lr_schedule).init(weight)
    with pytest.raises(InputError, match="every batch"):
        TreeSnapshots(tmp_path, lr_schedule).update(weight, 0, optimizer_state=state)


def test_schedule_free_snapshot_has_evaluated_parameters(tmp_path):
    lr_schedule = lrkit.optax.schedule("constant(0.5, total=3)")
    optimizer = optax.contrib.schedule_free(optax.sgd(lr_schedule), lr_schedule)
    train_step = compile_train_step(optimizer)
    weight = np.float32(0)
    state = optimizer.init(weight)
    snapshots = TreeSnapshots(tmp_path, lr_schedule)
    for step in (1, 2, 3):
        weight, state = train_step(weight, state, np.float32(1))
        snapshots.update(weight, step, optimizer_state=state)
    assert weight == approx(-1.05)
    assert snapshots.incumbent(weight) == approx(-1)  # the mean of -0.5, -1 and -1.5
    with pytest.raises(InputError, match=r"schedule-free.*`optimizer_state`"):
        TreeSnapshots(tmp_path).update({"params": weight, "opt_state": state}, 3)


def test_schedule_free_parameters_are_found_within_larger_tree(tmp_path):
    state = optax.contrib.ScheduleFreeState(0.5, 1.0, 1, 1.0, create_state(1), {"w": jnp.ones(())})
    tree = {"layer": {"w": jnp.zeros(()), "mean": 3.0}, "opt_state": state}
    snapshots = TreeSnapshots(tmp_path, every=1)
    snapshots.update(tree, 1, optimizer_state=state)
    restored_tree = snapshots.load(tree, 1)
    assert restored_tree["layer"] == {"w": -1, "mean": 3}


def test_final_tree_of_stopped_run_is_loadable(tmp_path):
    snapshots = TreeSnapshots(tmp_path, TWO_CYCLES)
    for step in range(1, 8):
        snapshots.update(np.float32(step), step)
    snapshots.save_final(np.float32(7), 7)
    reopened_snapshots = TreeSnapshots(tmp_path)
    assert reopened_snapshots.steps == [5]
    assert reopened_snapshots.load(np.float32(0), reopened_snapshots.final_step) == 7


def build_skipping_optimizer(nesting, lr_schedule):
    """Return an optimizer that skips non-finite batches, and its number of batches per step."""
    if nesting == "apply_if_finite":
        return optax.apply_if_finite(optax.sgd(lr_schedule), 100), 1
    if nesting == "should_skip":
        skip = optax.skip_not_finite
        return optax.MultiSteps(optax.sgd(lr_schedule), 2, should_skip_update_fn=skip), 2
    injected_optimizer = optax.inject_hyperparams(optax.sgd)(lr_schedule)
    return optax.apply_if_finite(optax.MultiSteps(injected_optimizer, 3), 100), 3


@pytest.mark.parametrize("nesting", ["apply_if_finite", "should_skip", "inject_hyperparams"])
def test_random_loops_apply_schedule_and_keep_every_snapshot(tmp_path, nesting, property_scale):
    lr_schedule = lrkit.optax.schedule("sgdr(1.0, period=3, mult=2, cycles=3, floor=0.125)")
    schedule = lr_schedule.schedule
    optimizer, accumulation_steps = build_skipping_optimizer(nesting, lr_schedule)
    train_step = compile_train_step(optimizer)
    for seed in range(8 * property_scale):
        generator = random.Random(seed)
        directory = tmp_path / str(seed)
        batch_count = schedule.total * accumulation_steps
        skipped_batches = generator.sample(range(batch_count), generator.randrange(4))
        batches_per_update = generator.choice([1, accumulation_steps])
        counter_start = generator.choice([0, 1])
        stop_batches = generator.sample(range(batch_count), generator.randrange(3))

        weight = np.float32(0)
        state = optimizer.init(weight)
        snapshots = TreeSnapshots(directory, lr_schedule)
        applied_batches = 0
        for batch in range(batch_count):
            if batch in stop_batches and batch > 4 * accumulation_steps:
                snapshots = TreeSnapshots(directory, lr_schedule)
            gradient = np.float32(np.inf if batch in skipped_batches else 1)
            weight, state = train_step(weight, state, gradient)
            applied_batches += batch not in skipped_batches
            step = applied_batches // accumulation_steps
            assert -float(weight) == approx(sum_lrs(schedule, step), rel=1e-5), seed
            if (batch + 1) % batches_per_update == 0:
                counter = batch // batches_per_update + counter_start
                snapshots.update(weight, counter, optimizer_state=state)

        reopened_snapshots = TreeSnapshots(directory)
        assert reopened_snapshots.steps == [3, 9, 21], seed
        expected_weights = [-sum_lrs(schedule, end) for end in (3, 9, step)]
        assert reopened_snapshots.members(weight) == approx(expected_weights, rel=1e-5), seed


@pytest.mark.parametrize("counter_start", [0, 1])
def test_skipped_steps_cost_no_snapshot(tmp_path, counter_start):
    snapshots = TreeSnapshots(tmp_path, TWO_CYCLES)
    for counter, step in enumerate([1, 1, 2, 2, 3, 4, 5, 5, 6, 7], start=counter_start):
        snapshots.update(np.float32(step), counter, optimizer_state=create_state(step))
    assert snapshots.steps == [5, 10]
    assert snapshots.members(np.float32(0)) == [5, 7]
