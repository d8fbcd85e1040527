"""Snapshots of a JAX tree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, override

import jax
import jax.numpy as jnp

from lrkit.checkpoints.host_tensor import HostTensor
from lrkit.errors import InputError
from lrkit.schedule import ScheduleLike
from lrkit.snapshots import jax_leaves, optax_state
from lrkit.snapshots.arrays import ArraySnapshotStore
from lrkit.snapshots.optax_steps import StepResolver
from lrkit.snapshots.outputs import ArrayFunctions, combine_arrays, resolve_output
from lrkit.snapshots.store import ScheduleSource
from lrkit.snapshots.structures import select_entry
from lrkit.snapshots.writer import ModelWeights

_ARRAY_FUNCTIONS = ArrayFunctions(jax.nn.log_softmax, jax.nn.log_sigmoid, jnp.logaddexp)


class TreeSnapshots(ArraySnapshotStore):
    """A directory with a snapshot of a tree at the end of each cycle, and the final tree.

    Arrays, random keys and Python numbers are stored, and arrays that training does not change are
    stored once. Where a method takes `model`, pass any tree with the structure of the saved trees.
    It provides the other leaves, such as functions and strings.

    Args:
        folder: The snapshot directory.
        schedule: The result of `lrkit.optax.schedule`, or a bound schedule. Saving requires
            `schedule` or `every`.
        every: A length at each multiple of which a snapshot is saved, besides the cycle ends.
        keep: The number of latest snapshots to retain. By default, no snapshot is deleted.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        schedule: ScheduleLike | ScheduleSource | None = None,
        *,
        every: int | str | None = None,
        keep: int | None = None,
    ) -> None:
        super().__init__(folder, schedule, every=every, keep=keep)
        self._step_resolver = StepResolver(schedule)
        # Those of the first `update`. A tree does not say which of its leaves are trained.
        self._initial_fingerprints: dict[str, str] | None = None
        # The argument of the running call. Holding it longer would keep its device memory.
        self._optimizer_state: Any = None

    @override
    def update(self, model: Any, step: int, *, optimizer_state: Any = None) -> Path | None:
        """Save `model` if a snapshot is due. Call this outside `jit`, after every step.

        Args:
            model: The tree to save.
            step: The loop's counter. Without an optimizer state, it must be the number of steps
                that were applied.
            optimizer_state: The Optax state after the step. By default, the `opt_state` of
                `model`, if it has one. Its count then takes precedence over `step`, which may
                start at 0 and include skipped steps and micro-batches. With a schedule-free
                optimizer, the snapshot has the parameters for evaluation.

        Returns:
            The path of the new file, or None if none was saved.

        Raises:
            InputError: `step` is ambiguous or contradicts `optimizer_state`, or a cycle ended
                between two calls.
            OSError: This or the previous snapshot cannot be written.
        """
        step = int(step)
        state = _select_state(model, optimizer_state)
        last_step = self._get_plan().last_step
        resolver = self._step_resolver
        is_first_call = self._initial_fingerprints is None
        if is_first_call and optimizer_state is None and optax_state.is_schedule_free(state):
            raise InputError(
                "`model` has the state of a schedule-free optimizer, which evaluates other "
                "parameters than it trains. Pass that state as `optimizer_state` to save those."
            )
        completed_steps = resolver.resolve_step(step, state, self._next_event_step, last_step)
        with self._use_optimizer_state(optimizer_state):
            path = self.advance_to_step(model, completed_steps)
            if resolver.has_ended_short(completed_steps, last_step):
                path = super().save_final(model, completed_steps, is_complete=True)
            if is_first_call:
                self._initial_fingerprints = {
                    name: jax_leaves.compute_fingerprint(array)
                    for name, array in self._read_arrays(model).items()
                }
        return path

    @override
    def save_final(
        self, model: Any, step: int, *, is_complete: bool = False, optimizer_state: Any = None
    ) -> Path | None:
        """Store the tree with which a run stops early. `update` does so at the schedule's end.

        Args:
            model: The tree to save.
            step: The loop's counter, as in the last call of `update`.
            is_complete: Whether only skipped steps kept the run from the end of its last cycle.
                The tree is then that cycle's snapshot.
            optimizer_state: The Optax state, as for `update`.

        Returns:
            The path of the file with the tree, or None if it is non-finite.

        Raises:
            OSError: The file cannot be written.
        """
        state = _select_state(model, optimizer_state)
        completed_steps = self._step_resolver.resolve_step(int(step), state)
        with self._use_optimizer_state(optimizer_state):
            return super().save_final(model, completed_steps, is_complete=is_complete)

    def ensemble(
        self,
        apply: Callable[..., Any],
        model: Any,
        last: int | None = None,
        *,
        output: Any = None,
        dim: Any = None,
    ) -> Callable[..., Any]:
        """Build a self-contained ensemble of the latest snapshots.

        Args:
            apply: The forward function, which is called as `apply(tree, *inputs)`.
            model: A tree with the structure of the snapshots.
            last: The number of snapshots. By default three, or all if there are fewer.
            output: What `apply` returns: "logits", "binary_logits", "probabilities" or "values".
                It is required. For several outputs, pass one value, or a tuple or dictionary with
                one for each.
            dim: The class axis of logits, in the form of `output`. A matrix does not require it.

        Returns:
            A function of the inputs, with the output structure of `apply`. It returns the log of
            the mean softmax for "logits", the logit of the mean sigmoid for "binary_logits", and
            otherwise the mean.

        Raises:
            InputError: `output` is missing or invalid, there are too few snapshots, or one does
                not match `model`.
        """
        for entry in jax.tree.leaves(output, is_leaf=lambda entry: entry is None):
            resolve_output(entry, stated_output=None)
        members = self.members(model, last)

        def combine_leaves(key_path: Any, *leaves: Any) -> Any:
            path = tuple(map(_get_key_value, key_path))
            dtype = jnp.promote_types(jnp.result_type(leaves[0]), jnp.float32)
            return combine_arrays(
                (jnp.asarray(leaf, dtype) for leaf in leaves),
                select_entry("output", output, path),
                select_entry("dim", dim, path, is_required=False),
                _ARRAY_FUNCTIONS,
            )

        def apply_ensemble(*inputs: Any, **kwargs: Any) -> Any:
            member_outputs = [apply(member, *inputs, **kwargs) for member in members]
            return jax.tree.map_with_path(combine_leaves, *member_outputs)

        return apply_ensemble

    def average(self, model: Any, last: int | None = None) -> Any:
        """Average the latest snapshots in float32 or wider.

        Args:
            model: A tree with the structure of the snapshots.
            last: The number of snapshots. By default three, or all if there are fewer.

        Returns:
            The tree of the means. Leaves that are not floats are those of the latest snapshot.

        Raises:
            InputError: There are too few snapshots, or one does not match `model`.
        """
        return jax.tree.map(jax_leaves.average_leaves, *self.members(model, last))

    @contextmanager
    def _use_optimizer_state(self, optimizer_state: Any) -> Iterator[None]:
        self._optimizer_state = optimizer_state
        try:
            yield
        finally:
            self._optimizer_state = None

    @override
    def _get_named_shapes(self, model: Any) -> dict[str, tuple[int, ...]]:
        leaves = _name_leaves(model)
        return {name: jax_leaves.get_stored_shape(leaf) for name, leaf in leaves.items()}

    @override
    def _read_arrays(self, model: Any) -> dict[str, Any]:
        leaves = _name_leaves(optax_state.compute_evaluated_tree(model, self._optimizer_state))
        return {name: jax_leaves.convert_to_array(leaf) for name, leaf in leaves.items()}

    @override
    def _collect_weights(self, model: Any) -> ModelWeights:
        fingerprints = self._initial_fingerprints or {}
        return ModelWeights(
            HostTensor.from_array(name, array, jax_leaves.infer_role(array, fingerprints.get(name)))
            for name, array in self._read_arrays(model).items()
        )

    @override
    def _copy_with_weights(self, model: Any, arrays: list[Any]) -> Any:
        remaining_arrays = iter(arrays)

        def copy_leaf(leaf: Any) -> Any:
            if not jax_leaves.is_stored(leaf):
                return leaf
            return jax_leaves.restore_leaf(leaf, next(remaining_arrays))

        return jax.tree.map(copy_leaf, model)

    @override
    def _is_writer_process(self) -> bool:
        return bool(jax.process_index() == 0)


def _select_state(model: Any, optimizer_state: Any) -> Any:
    return optax_state.get_embedded_state(model) if optimizer_state is None else optimizer_state


def _name_leaves(tree: Any) -> dict[str, Any]:
    """Return the leaves that a snapshot stores, by their paths."""
    leaves = {
        jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
        if jax_leaves.is_stored(leaf)
    }
    if not leaves:
        raise InputError(
            f"`model` is a {type(tree).__name__} in which JAX finds no arrays. Pass a tree of "
            "arrays, such as the parameters."
        )
    return leaves


def _get_key_value(key: Any) -> Any:
    """Return the index, dictionary key or attribute name in one element of a key path."""
    match key:
        case jax.tree_util.SequenceKey():
            return key.idx
        case jax.tree_util.GetAttrKey():
            return key.name
        case _:
            return key.key
