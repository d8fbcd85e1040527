"""What the state of an Optax optimizer says about a run: its steps, and the evaluated weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import optax

from lrkit.errors import InputError

#: The transformations with these states decide whether a batch results in a step.
_GATE_STATES = (optax.MultiStepsState, optax.ApplyIfFiniteState, optax.ApplyEvery)


def get_embedded_state(tree: Any) -> Any:
    """Return the `opt_state` of a tree such as Flax's `TrainState`, or None."""
    return tree.get("opt_state") if isinstance(tree, Mapping) else getattr(tree, "opt_state", None)


def read_step_count(state: Any) -> int | None:
    """Return the count at which the schedules in `state` are evaluated next, or None without any.

    Raises:
        InputError: A schedule counts batches instead of steps, or the counts differ.
    """
    counts = {_read_integer(node.count) for node in _find_schedule_states(state)}
    if not counts:
        return None
    for gate in _find_nodes(state, _GATE_STATES):
        if not _find_schedule_states(gate):
            raise InputError(
                f"The schedule in `optimizer_state` is outside of its {type(gate).__name__}, so it "
                "advances on every batch, not on every step. Nest the optimizer as "
                "optax.apply_if_finite(optax.MultiSteps(optimizer, …), …), with the schedule and "
                "any inject_hyperparams in `optimizer`."
            )
    if len(counts) > 1:
        raise InputError(
            f"The schedules in `optimizer_state` are at different steps, {sorted(counts)}. Pass "
            "the state of the optimizer that follows `schedule`."
        )
    return counts.pop()


def count_unapplied_batches(state: Any) -> int:
    """Return the batches that `apply_if_finite` has skipped or `MultiSteps` is accumulating."""
    counts = [node.total_notfinite for node in _find_nodes(state, optax.ApplyIfFiniteState)]
    counts += [node.mini_step for node in _find_nodes(state, optax.MultiStepsState)]
    return sum(map(_read_integer, counts))


def may_hide_skipped_batches(state: Any) -> bool:
    """Return whether `state` contains that of `MultiSteps`, which does not count what it skips."""
    return any(_find_nodes(state, optax.MultiStepsState))


def is_schedule_free(state: Any) -> bool:
    """Return whether `state` contains that of `optax.contrib.schedule_free`."""
    return any(_find_nodes(state, optax.contrib.ScheduleFreeState))


def compute_evaluated_tree(tree: Any, state: Any) -> Any:
    """Return `tree` with the parameters that are evaluated, which differ if it is schedule-free.

    Raises:
        InputError: The parameters of a schedule-free optimizer cannot be identified in `tree`.
    """
    for node in _find_nodes(state, optax.contrib.ScheduleFreeState):
        tree = _replace_training_parameters(tree, node)
    return tree


def _replace_training_parameters(tree: Any, state: Any) -> Any:
    # `z` has the paths of the parameters that this optimizer trains, within some subtree.
    z_leaves = dict(jax.tree.leaves_with_path(state.z))
    if not z_leaves:
        return tree
    embedded_state = get_embedded_state(tree)
    path_leaf_pairs, structure = jax.tree.flatten_with_path(
        tree, is_leaf=lambda node: node is embedded_state
    )
    leaves = dict(path_leaf_pairs)
    depth = len(next(iter(z_leaves)))
    prefixes = [
        prefix
        for prefix in {path[: len(path) - depth] for path in leaves}
        if all(prefix + z_path in leaves for z_path in z_leaves)
    ]
    if len(prefixes) != 1:
        raise InputError(
            f"`model` has {len(prefixes)} subtrees with the parameters of the schedule-free "
            "`optimizer_state`, but exactly one is required. Pass the parameters as `model`."
        )
    state = state._replace(b1=jax.tree.leaves(state.b1)[0])
    for z_path, z in z_leaves.items():
        parameter = leaves[prefixes[0] + z_path]
        evaluated = optax.contrib.schedule_free_eval_params(state._replace(z=z), parameter)
        leaves[prefixes[0] + z_path] = evaluated.astype(parameter.dtype)
    return structure.unflatten(leaves.values())


def _find_schedule_states(state: Any) -> list[Any]:
    injected_states = _find_nodes(state, optax.InjectStatefulHyperparamsState)
    return [
        *_find_nodes(state, optax.ScaleByScheduleState),
        *(node for node in injected_states if node.hyperparams_states),
    ]


def _find_nodes(state: Any, node_types: Any) -> Iterator[Any]:
    """Yield the named tuples of `node_types` in `state`, including those within one another."""
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, node_types)):
        if isinstance(node, node_types):
            yield node
            yield from _find_nodes(tuple(node), node_types)


def _read_integer(count: Any) -> int:
    """Return a count that Flax may wrap in a variable, and that `pmap` may replicate."""
    return int(jax.device_get(jax.tree.leaves(count)[0]).max())
