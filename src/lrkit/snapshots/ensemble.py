"""Several snapshots as one PyTorch module."""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lrkit.errors import InputError
from lrkit.snapshots.class_axis import LogitLayout, find_logit_layout
from lrkit.snapshots.outputs import (
    ArrayFunctions,
    Output,
    OutputAccumulator,
    combine_arrays,
    resolve_output,
    validate_output,
)
from lrkit.snapshots.stated_outputs import read_model_output, read_run_output
from lrkit.snapshots.structures import (
    LeafPath,
    collect_leaves,
    describe_leaf,
    map_leaves,
    select_entry,
)
from lrkit.snapshots.weights import (
    check_weights_match,
    copy_with_snapshot,
    load_weights,
    read_weights,
)
from lrkit.torch.model_utils import call_model, get_base_model, get_output_field, widen_to_float32

#: Calls a member on one batch.
type _MemberCall = Callable[[nn.Module], Any]
type _Accumulators = dict[LeafPath, OutputAccumulator]

_TORCH_FUNCTIONS = ArrayFunctions(torch.log_softmax, F.logsigmoid, torch.logaddexp)


class _WithMemberSignature:
    """Decorates a method so that `inspect.signature` reports the parameters of the members.

    `torch.export` matches `dynamic_shapes` to those parameters, and names the inputs after them.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, ensemble: Any, owner: type | None = None) -> Any:
        method = self._method
        if ensemble is None:
            return method
        if torch.compiler.is_dynamo_compiling():  # it cannot trace the creation of a method
            return partial(method, ensemble)

        def call_method(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        member_method = type(get_base_model(ensemble.held[0])).forward
        call_method.__wrapped__ = member_method  # type: ignore[attr-defined]
        return MethodType(call_method, ensemble)


class Ensemble(nn.Module):
    """A module that combines the predictions of several snapshots, in float32 or wider.

    If the model's output has `logits`, the result is one tensor. Any other tuple or dictionary
    keeps its structure, and `output` and `dim` may then have the same structure.

    Args:
        model: A model with the architecture of the snapshots. It is not modified.
        paths: The snapshot files.
        output: What the model returns. For "logits" the result is the log of the mean softmax, for
            "binary_logits" the logit of the mean sigmoid, and for "probabilities" and "values"
            the mean. It is required unless the model or the run states it.
        dim: The class axis of "logits". It is required unless they are a matrix, or the model or
            its final layer determines it.
        select: A function that returns the part of the model's output to combine.
        resident: Whether the module holds the weights of all members. If false, every call loads
            them in turn into one copy of the model, which has no gradients and cannot be saved.

    Raises:
        InputError: `output` is required or invalid, `paths` is empty, or a snapshot is missing,
            corrupt or does not match `model`.
    """

    def __init__(
        self,
        model: nn.Module,
        paths: Sequence[Path],
        *,
        output: str | Sequence[Any] | Mapping[Any, Any] | None = None,
        dim: int | Sequence[Any] | Mapping[Any, Any] | None = None,
        select: Callable[[Any], Any] | None = None,
        resident: bool = True,
    ) -> None:
        super().__init__()
        if not paths:
            raise InputError("`paths` is empty, but an ensemble requires at least one snapshot.")
        self.paths = [Path(path).absolute() for path in paths]
        for path in self.paths:
            check_weights_match(model, path)
        output, dim = _resolve_output_and_dim(model, self.paths, output, dim, select)
        resident_paths = self.paths[:1] if resident is False else self.paths
        members = [copy_with_snapshot(model, path) for path in resident_paths]
        self._initialize(members, output, dim, select)

    @classmethod
    def from_members(
        cls,
        members: Sequence[nn.Module],
        *,
        output: str | Sequence[Any] | Mapping[Any, Any] | None = None,
        dim: int | Sequence[Any] | Mapping[Any, Any] | None = None,
        select: Callable[[Any], Any] | None = None,
    ) -> Self:
        """Build an ensemble of modules in memory, which are put in eval mode and not copied.

        The keyword arguments are those of the constructor.
        """
        if not members:
            raise InputError("`members` is empty, but an ensemble requires at least one module.")
        ensemble = cls.__new__(cls)
        nn.Module.__init__(ensemble)
        ensemble.paths = []
        ensemble._initialize(
            members, *_resolve_output_and_dim(members[0], [], output, dim, select), select
        )
        return ensemble

    def _initialize(
        self,
        members: Sequence[nn.Module],
        output: Any,
        dim: Any,
        select: Callable[[Any], Any] | None,
    ) -> None:
        self.output = output
        self.dim = dim
        self.select = select
        self._logit_layouts: dict[tuple[LeafPath, int], LogitLayout] = {}
        # The members in memory. The attribute's name is part of saved state dicts.
        self.held = nn.ModuleList(members)
        self.register_state_dict_pre_hook(_check_resident)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_check_resident)  # type: ignore[no-untyped-call]
        self.eval()

    @property
    def resident(self) -> bool:
        """Whether the module holds the weights of all members, and does not read the files."""
        return len(self.held) >= len(self.paths)

    def members(self) -> Iterator[nn.Module]:
        """Iterate over the members.

        Members that are not resident share one module, so use each before requesting the next.
        """
        if self.resident:
            return iter(self.held)
        return (load_weights(self.held[0], read_weights(path)) for path in self.paths)

    @_WithMemberSignature
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def call_member(member: nn.Module) -> Any:
            return member(*_clone_inputs(args), **_clone_inputs(kwargs))

        if self.resident:
            return self._combine_members(call_member)
        if torch.compiler.is_exporting():
            _check_resident(self)
        # Loading a member overwrites the weights that the previous member's gradients depend on.
        with torch.no_grad():
            return self._combine_members(call_member)

    @torch.no_grad()
    def predict(self, loader: Iterable[Any]) -> Any:
        """Compute the output for all batches of `loader`, loading each member only once.

        Args:
            loader: Batches of inputs, in the same order on every iteration.

        Returns:
            The concatenated outputs, on the CPU.

        Raises:
            InputError: `loader` shuffles or is empty.
        """
        if isinstance(getattr(loader, "sampler", None), torch.utils.data.RandomSampler):
            raise InputError(
                "`loader` shuffles, so the outputs would not be in the order of the examples. "
                "Create it with shuffle=False."
            )
        if self.resident:
            results = [
                _move_to_cpu(self._combine_members(partial(_call_on_batch, batch=batch)))
                for batch in loader
            ]
        else:
            results = self._predict_by_member(loader)
        if not results:
            raise InputError("`loader` is empty, but prediction requires at least one batch.")
        leaves_by_batch = [collect_leaves(result) for result in results]
        return map_leaves(
            lambda path, _: torch.cat(
                [torch.atleast_1d(leaves[path]) for leaves in leaves_by_batch]
            ),
            results[0],
        )

    def train(self, mode: bool = True) -> Self:
        """Remain in eval mode: the members' dropout and BatchNorm never return to training mode."""
        return super().train(False)

    def __getstate__(self) -> Any:
        _check_resident(self)
        return super().__getstate__()  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The default uses `__getstate__`, but a copy in memory may continue to read the files.
        duplicate = type(self).__new__(type(self))
        memo[id(self)] = duplicate
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def _combine_members(self, call_member: _MemberCall) -> Any:
        accumulators: _Accumulators = {}
        for member in self.members():
            structure = self._add_member(accumulators, member, call_member)
        return _compute_results(accumulators, structure)

    def _predict_by_member(self, loader: Iterable[Any]) -> list[Any]:
        """Return the result of each batch, with one pass over `loader` for each member."""
        batches = list(loader) if isinstance(loader, Iterator) else loader
        accumulators_by_batch: dict[int, _Accumulators] = {}
        checksums_by_pass: set[tuple[int, ...]] = set()
        for member in self.members():
            checksums = []
            for index, batch in enumerate(batches):
                checksums.append(_compute_checksum(batch))
                structure = self._add_member(
                    accumulators_by_batch.setdefault(index, {}),
                    member,
                    partial(_call_on_batch, batch=batch),
                    device="cpu",
                )
            checksums_by_pass.add(tuple(checksums))
            if len(checksums_by_pass) > 1:
                raise InputError(
                    "`loader` yields different batches in each pass, but `resident=False` makes "
                    "one pass for each member. Disable its shuffling and augmentation."
                )
        return [
            _compute_results(accumulators, structure)
            for accumulators in accumulators_by_batch.values()
        ]

    def _add_member(
        self,
        accumulators: _Accumulators,
        member: nn.Module,
        call_member: _MemberCall,
        device: str | None = None,
    ) -> Any:
        """Add each tensor of the member's prediction to its accumulator, and return them all."""
        prediction = self._select_prediction(call_member(member))
        for path, tensor in collect_leaves(prediction).items():
            _check_is_float_tensor(path, tensor)
            if path not in accumulators:
                accumulators[path] = self._create_accumulator(path, tensor, member, call_member)
            accumulators[path].add_member(widen_to_float32(tensor).to(device))
        return prediction

    def _select_prediction(self, model_output: Any) -> Any:
        if self.select:
            return self.select(model_output)
        logits = get_output_field(model_output, "logits")
        return (
            logits if isinstance(logits, Tensor) and isinstance(self.output, str) else model_output
        )

    def _create_accumulator(
        self, path: LeafPath, tensor: Tensor, member: nn.Module, call_member: _MemberCall
    ) -> OutputAccumulator:
        output = select_entry("output", self.output, path)
        dim = select_entry("dim", self.dim, path)
        if path and tensor.ndim == 0:  # a loss beside the prediction
            output = "values"
        elif output == "logits" and dim is None and tensor.ndim != 2:
            key = (path, tensor.ndim)
            if key not in self._logit_layouts or self._logit_layouts[key] == LogitLayout():
                self._logit_layouts[key] = find_logit_layout(
                    member,
                    lambda: collect_leaves(self._select_prediction(call_member(member)))[path],
                )
            dim, is_binary = self._logit_layouts[key]
            output = "binary_logits" if is_binary else output
        return OutputAccumulator(output, dim, _TORCH_FUNCTIONS)


def combine_outputs(outputs: Iterable[Tensor], output: Output, dim: int | None = None) -> Tensor:
    """Combine one tensor of each member of an ensemble, in float32 or wider.

    Args:
        outputs: At least one tensor. They are consumed one at a time.
        output: What they contain, as for `Ensemble`.
        dim: The class axis of "logits" that are not a matrix.
    """
    result: Tensor = combine_arrays(map(widen_to_float32, outputs), output, dim, _TORCH_FUNCTIONS)
    return result


def _resolve_output_and_dim(
    model: nn.Module, paths: Sequence[Path], output: Any, dim: Any, select: object
) -> tuple[Any, Any]:
    """Complete the caller's arguments with what the model, or else its run, states."""
    if isinstance(output, tuple | list | Mapping):
        return map_leaves(lambda _, entry: validate_output(entry), output), dim
    if select:  # what the model states may not apply to the selected part
        return resolve_output(output, None), dim
    stated = read_model_output(model)
    if paths and output is None and (stated.output is None or stated.is_default):
        run_output = read_run_output(paths[0].parent)
        stated = run_output if run_output.output else stated
    stated_output = None if stated.is_default and output is not None else stated.output
    return resolve_output(output, stated_output), stated.dim if dim is None else dim


def _clone_inputs(inputs: Any) -> Any:
    """Copy the tensors in plain containers, because a member may modify its inputs in place."""
    if isinstance(inputs, Tensor):
        return inputs.clone()
    if type(inputs) is dict:
        return {key: _clone_inputs(value) for key, value in inputs.items()}
    if type(inputs) in (tuple, list):
        return type(inputs)(map(_clone_inputs, inputs))
    return inputs


def _call_on_batch(member: nn.Module, batch: Any) -> Any:
    return call_model(member, _clone_inputs(batch))


def _check_resident(ensemble: Any, *_: object) -> None:
    if not ensemble.resident:
        raise InputError(
            f"This ensemble has `resident=False`, so it holds 1 of its {len(ensemble.paths)} "
            "members. To save, load or export its weights, build it with `resident=True`."
        )


def _check_is_float_tensor(path: LeafPath, leaf: object) -> None:
    if not (isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())):
        actual_type = leaf.dtype if isinstance(leaf, Tensor) else type(leaf).__name__
        raise InputError(
            f"An ensemble combines floating-point tensors, but {describe_leaf(path)} is of type "
            f"{actual_type}. Pass a function that returns the part to combine as `select`."
        )


def _compute_results(accumulators: _Accumulators, structure: Any) -> Any:
    return map_leaves(lambda path, _: accumulators[path].compute_result(), structure)


def _compute_checksum(batch: Any) -> int:
    checksum = 0
    for leaf in collect_leaves(batch).values():
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            leaf_bytes = leaf.detach().cpu().contiguous().flatten().view(torch.uint8)
            checksum = zlib.crc32(leaf_bytes.numpy().data, checksum)
    return checksum


def _move_to_cpu(structure: Any) -> Any:
    return map_leaves(lambda _, tensor: tensor.cpu(), structure)
