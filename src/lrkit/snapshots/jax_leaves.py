"""Conversion of the leaves of a JAX tree to and from NumPy arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lrkit.checkpoints.checksum import compute_tensor_checksum
from lrkit.checkpoints.host_tensor import TensorRole
from lrkit.errors import InputError

_PYTHON_SCALAR_TYPES = (bool, int, float, complex)
_NARROW_DTYPE_PREFIXES = ("float4", "float6_", "float8", "int2", "int4", "uint2", "uint4")
#: A fingerprint decides only where an array is stored, so a sample of its elements suffices.
_FINGERPRINT_SIZE = 4096
#: Referring to an array in another file takes about as many bytes as this.
_MIN_FROZEN_BYTES = 256


def is_stored(leaf: Any) -> bool:
    """Return whether a leaf is numeric. Functions, strings and other objects are not stored."""
    if isinstance(leaf, np.ndarray | np.generic):
        return bool(jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool)
    return isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct, *_PYTHON_SCALAR_TYPES))


def get_stored_shape(leaf: Any) -> tuple[int, ...]:
    """Return the shape of `convert_to_array(leaf)`, also for an abstract leaf."""
    if _is_key(leaf):
        return tuple(jax.eval_shape(jax.random.key_data, leaf).shape)
    return (*np.shape(leaf), 2) if _is_complex128(leaf) else tuple(np.shape(leaf))


def convert_to_array(leaf: Any) -> Any:
    """Return a numeric leaf or a random key, without loss, in a dtype that a snapshot can hold.

    Raises:
        InputError: The leaf is traced or abstract.
    """
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise InputError(
            f"`model` has a leaf without a value, a {type(leaf).__name__}. Pass a tree of arrays, "
            "outside of `jit`."
        )
    array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
    if _is_complex128(leaf):
        return np.stack([array.real, array.imag], axis=-1)
    if _has_narrow_dtype(leaf):
        return array.astype("int8" if jnp.issubdtype(array.dtype, jnp.integer) else "float32")
    return array


def compute_fingerprint(array: Any) -> str:
    """Return a checksum of evenly spaced elements of `array`."""
    stride = array.size // _FINGERPRINT_SIZE | 1  # an odd stride samples all columns of most shapes
    return compute_tensor_checksum(array.reshape(-1)[::stride])


def infer_role(array: Any, initial_fingerprint: str | None) -> TensorRole:
    """Return whether an array is trained, given its fingerprint at the start of the run."""
    if compute_fingerprint(array) != initial_fingerprint:
        return "trainable"
    return "frozen" if array.nbytes >= _MIN_FROZEN_BYTES else "buffer"


def restore_leaf(template: Any, array: Any) -> Any:
    """Return a copy of the stored `array` as the kind of leaf that `template` is."""
    if _is_complex128(template):
        array = array[..., 0] + 1j * array[..., 1]
    if _has_narrow_dtype(template):
        array = array.astype(template.dtype)
    if type(template) in _PYTHON_SCALAR_TYPES:
        return array.item()
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return np.array(array)  # JAX would truncate it to 32 bits
    leaf = jnp.array(array)
    if _is_key(template):
        leaf = jax.random.wrap_key_data(leaf, dtype=template.dtype)
    sharding = getattr(template, "sharding", None)
    is_distributed = isinstance(sharding, jax.sharding.NamedSharding)
    return jax.device_put(leaf, sharding) if is_distributed else leaf


def average_leaves(*leaves: Any) -> Any:
    """Return the mean of floating-point leaves, in float32 or wider, and otherwise the last."""
    leaf = leaves[-1]
    if type(leaf) in (float, complex):
        return sum(leaves) / len(leaves)
    if not (is_stored(leaf) and hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)):
        return leaf
    sum_dtype = leaf.dtype if leaf.dtype.itemsize >= np.float32().itemsize else np.float32
    total: Any = sum(member.astype(sum_dtype) for member in leaves)
    return (total / len(leaves)).astype(leaf.dtype)


def _is_complex128(leaf: Any) -> bool:
    return isinstance(leaf, complex) or str(getattr(leaf, "dtype", "")) == "complex128"


def _has_narrow_dtype(leaf: Any) -> bool:
    """Return whether `leaf` has a dtype of at most 8 bits that NumPy does not define."""
    return str(getattr(leaf, "dtype", "")).startswith(_NARROW_DTYPE_PREFIXES)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))
