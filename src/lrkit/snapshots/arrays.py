"""Snapshots for frameworks whose weights convert to NumPy arrays: JAX and Keras."""

from abc import abstractmethod
from typing import Any

from lrkit.checkpoints.formats.snapshot import SnapshotReader
from lrkit.snapshots.files import check_tensor_shapes
from lrkit.snapshots.store import SnapshotStore


class ArraySnapshotStore(SnapshotStore):
    """A `SnapshotStore` that reads and writes NumPy arrays. No method modifies `model`."""

    def load(self, model: Any, step: int) -> Any:
        """Return a copy of `model` with the weights of the snapshot at `step`.

        Raises:
            InputError: The snapshot is missing, is corrupt or has another architecture.
        """
        return self._copy_with_weights(model, self._load_arrays(model, step))

    def incumbent(self, model: Any) -> Any:
        """Return a copy of `model` with the weights of the last completed cycle.

        During the first cycle, the copy has the current weights of `model`.
        """
        step = self._select_incumbent_step()
        if step is None:
            return self._copy_with_weights(model, list(self._read_arrays(model).values()))
        return self.load(model, step)

    def members(self, model: Any, last: int | None = None) -> list[Any]:
        """Return a copy of `model` for each of the latest snapshots, oldest first.

        Args:
            model: A model with the architecture of the snapshots.
            last: The number of snapshots. By default three, or all if there are fewer.

        Raises:
            InputError: There are too few snapshots, or one cannot be loaded into `model`.
        """
        return [self.load(model, step) for step in self.latest(last)]

    def _load_arrays(self, model: Any, step: int) -> list[Any]:
        """Return the arrays of the snapshot at `step`, in the order of the weights of `model`."""
        shapes = self._get_named_shapes(model)
        with SnapshotReader(self.saved(step)) as reader:
            check_tensor_shapes(reader, shapes)
            return [reader.read_tensor(name) for name in shapes]

    @abstractmethod
    def _get_named_shapes(self, model: Any) -> dict[str, tuple[int, ...]]:
        """Return the weights' shapes, under names that are the same for every instance."""

    @abstractmethod
    def _read_arrays(self, model: Any) -> dict[str, Any]:
        """Return the weights that are evaluated, as NumPy arrays under the same names."""

    @abstractmethod
    def _copy_with_weights(self, model: Any, arrays: list[Any]) -> Any:
        """Return a copy of `model` with the weights `arrays`, ordered as `_get_named_shapes`."""
