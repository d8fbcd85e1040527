"""Which tensor of the average comes from which tensors of the members, and the checks on them."""

import re
from collections.abc import Mapping, Sequence

from lrkit.checkpoints.dtypes import FLOAT_DTYPES, INTEGER_DTYPES
from lrkit.checkpoints.lazy_tensors import LazyTensor
from lrkit.checkpoints.reader import CheckpointReader
from lrkit.checkpoints.weighted_sum import PARAMETER_NAME_PATTERN, Term, WeightedSum
from lrkit.errors import InputError

#: The factors of an adapter's update, as PEFT, loralib, torchtune, Kohya, Keras and Flax name them.
_FACTOR_NAME_PATTERN = re.compile(
    r"lora[._](?P<kind>(embeddings?_|kernel_|linear_layer\.)?([abe]|up|down)|magnitude_vector)\b"
    r"|\b(hada|lokr|b?oft|hra|vera|vblora|randlora|delora|gralora)_\w+",
    re.IGNORECASE,
)
_BYTE_DTYPES = ("int8", "uint8")


def combine_checkpoints(
    readers: Sequence[CheckpointReader], weights: Sequence[float]
) -> dict[str, LazyTensor]:
    """Return the tensors of the average, which are computed when they are read.

    Args:
        readers: The members, oldest first.
        weights: The weight of each member. They sum to 1.

    Raises:
        InputError: The members are of different formats or models, or cannot be averaged.
    """
    latest = readers[-1]
    for reader in readers:
        if type(reader) is not type(latest):
            raise InputError(
                f"The checkpoints have different formats: {reader.path} ({reader.format_name}) "
                f"and {latest.path} ({latest.format_name})."
            )
        latest.check_compatibility(reader)
    if not latest.list_tensor_names():
        raise InputError(f"The checkpoint {latest.path} has no model tensors.")

    used_indices = [index for index, weight in enumerate(weights) if weight]
    factors = latest.combine_factors(
        [readers[index] for index in used_indices], [weights[index] for index in used_indices]
    )
    name_maps = [_match_names(reader, latest) for reader in readers]
    terms_by_name = {
        name: [
            Term(reader.locate_tensor(names[name]), weight, reader.get_source_path(names[name]))
            for reader, names, weight in zip(readers, name_maps, weights, strict=True)
        ]
        for name in latest.list_tensor_names()
        if name not in factors
    }
    means = {name: _average_tensor(name, terms) for name, terms in terms_by_name.items()}
    _check_mean_is_linear(terms_by_name)
    _verify_tensors(readers)
    return means | factors


def _verify_tensors(readers: Sequence[CheckpointReader]) -> None:
    """Verify each stored tensor once, also if it is tied or the members share its file."""
    owners = {
        reader.locate_tensor(name): (reader, name)
        for reader in readers
        for name in reader.list_tensor_names()
    }
    for reader, name in owners.values():
        reader.verify_tensor(name)


def _match_names(reader: CheckpointReader, latest: CheckpointReader) -> dict[str, str]:
    """Return the name in `reader` of each tensor of `latest`. Either may omit a tied weight."""
    _map_to_stored_names(reader, latest)
    return _map_to_stored_names(latest, reader)


def _map_to_stored_names(source: CheckpointReader, target: CheckpointReader) -> dict[str, str]:
    target_names = set(target.list_tensor_names())
    tensors = {name: source.locate_tensor(name) for name in source.list_tensor_names()}
    shared_names = {tensor: name for name, tensor in tensors.items() if name in target_names}
    stored_names = {}
    for name, tensor in tensors.items():
        if name not in target_names and tensor not in shared_names:
            raise InputError(
                f"The checkpoints have different architectures: the tensor {name!r} is in "
                f"{source.get_source_path(name)}, but not in {target.path}."
            )
        stored_names[name] = name if name in target_names else shared_names[tensor]
    return stored_names


def _average_tensor(name: str, terms: Sequence[Term]) -> LazyTensor:
    latest = terms[-1].tensor
    for term in terms:
        if _is_quantized(name, term.tensor, latest):
            raise InputError(
                f"The tensor {name!r} of {term.path} is quantized ({term.tensor.dtype}). Average "
                "the unquantized checkpoints, then quantize the result."
            )
    for term in terms:
        if (term.tensor.shape, term.tensor.dtype) != (latest.shape, latest.dtype):
            difference = "dtypes" if term.tensor.shape == latest.shape else "architectures"
            raise InputError(
                f"The checkpoints have different {difference}: the tensor {name!r} is "
                f"{term.tensor.dtype} {term.tensor.shape} in {term.path} and "
                f"{latest.dtype} {latest.shape} in {terms[-1].path}."
            )
    if latest.dtype in INTEGER_DTYPES:  # a counter, an index or a mask
        return latest
    used_terms = tuple(term for term in terms if term.coefficient)
    if all(term.tensor == used_terms[0].tensor for term in used_terms):  # frozen, and stored once
        used_terms = (used_terms[0]._replace(coefficient=1.0),)
    return WeightedSum(latest.shape, latest.dtype, used_terms, name)


def _is_quantized(name: str, tensor: LazyTensor, latest: LazyTensor) -> bool:
    if tensor.dtype not in INTEGER_DTYPES:
        return tensor.dtype not in FLOAT_DTYPES
    if tensor.dtype != "bool" and PARAMETER_NAME_PATTERN.search(name):
        return True
    # Under any other name, a matrix of bytes that training changes is not a mask.
    is_byte_matrix = tensor.dtype in _BYTE_DTYPES and len(tensor.shape) > 1
    return is_byte_matrix and not name.endswith("mask") and not tensor.has_same_elements(latest)


def _check_mean_is_linear(terms_by_name: Mapping[str, Sequence[Term]]) -> None:
    """Raise `InputError` if the members differ in more than one factor of an adapter's layer.

    With one, as when A is frozen, the update is linear in it and the mean is exact.
    """
    changed_names: dict[str, str] = {}
    for name, terms in terms_by_name.items():
        match = _FACTOR_NAME_PATTERN.search(name)
        used_tensors = [term.tensor for term in terms if term.coefficient]
        if not match or all(tensor.has_same_elements(used_tensors[0]) for tensor in used_tensors):
            continue
        layer = re.sub(r"^\d+/", "", name[: match.start()])  # Keras numbers each weight
        is_plain_lora = match["kind"] and "magnitude" not in match["kind"]
        other_name = changed_names.setdefault(layer, name)
        if other_name != name or not is_plain_lora:
            raise InputError(
                f"The tensor {name!r} of {terms[-1].path} is a factor of an adapter, and the mean "
                "of the factors does not give the mean of the updates. Average the directories "
                "that PEFT's save_pretrained writes, or checkpoints with the adapter merged. For "
                "snapshots of a PEFT model, pass a directory as `output_path`."
            )
