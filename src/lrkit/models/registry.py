"""The built-in models by name.

To add a model, write a function that returns its `ModelPreset`, and list it in `MODEL_FAMILIES`.
The command line's help imports this module, so it must not import PyTorch or NumPy.
"""

import re
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from lrkit.errors import InputError, suggest_choice

if TYPE_CHECKING:
    from lrkit.data.dataset import Kind
    from lrkit.models.preset import ModelPreset


class ModelFamily(NamedTuple):
    """A built-in architecture, in one size or in several.

    Attributes:
        name: The name that the help and error messages show.
        factory: The function that returns the preset, as `module:function` within this package.
        size_pattern: A regular expression for the names of other sizes. Each named group that
            matches is a keyword argument of `factory`: an integer for digits, and otherwise True.
    """

    name: str
    factory: str
    size_pattern: str | None = None


MODEL_FAMILIES = (
    ModelFamily("cnn", "small:create_cnn_preset"),
    ModelFamily("mlp", "small:create_mlp_preset"),
    ModelFamily("quick", "quick:create_preset", r"quick-(?P<width>\d{1,9})"),
    ModelFamily(
        "wrn-28-10",
        "wrn:create_preset",
        r"wrn-(?P<depth>\d{1,9})-(?P<width>\d{1,9})(?P<use_he_initialization>-he)?",
    ),
    ModelFamily("eeg-shallow", "eeg:create_shallow_preset"),
    ModelFamily("eeg-deep", "eeg:create_deep_preset"),
    ModelFamily("transformer", "transformer:create_preset", r"transformer-(?P<width>\d{1,9})"),
)
MODEL_NAMES = tuple(family.name for family in MODEL_FAMILIES)
DEFAULT_MODELS: "dict[Kind, str]" = {
    "signal": "cnn",
    "table": "mlp",
    "image": "quick",
    "text": "transformer",
}


def get_preset(name: str) -> "ModelPreset":
    """Return the preset of a built-in model.

    Args:
        name: One of `MODEL_NAMES`, or another size of it, such as `"wrn-16-4"`.

    Raises:
        InputError: `name` is unknown, or its size is invalid.
    """
    for family in MODEL_FAMILIES:
        arguments = _parse_factory_arguments(family, name)
        if arguments is not None:
            preset: ModelPreset = resolve_name(f"{__package__}.{family.factory}")(**arguments)
            return preset
    raise InputError(f"`model={name!r}` is unknown. {suggest_choice(name, MODEL_NAMES)}")


def check_model_supports_data(name: str, kind: "Kind", shape: tuple[int, ...]) -> None:
    """Check that a built-in model accepts the examples of a dataset.

    Args:
        name: The model's name.
        kind: The dataset's kind.
        shape: The shape of one example.

    Raises:
        InputError: The model requires another kind of data, or larger examples.
    """
    preset = get_preset(name)
    if kind not in preset.data_kinds:
        raise InputError(
            f"`model={name!r}` takes {preset.data_kinds[0]} data, but the dataset has {kind} data "
            f"of shape {shape}. Use `model={DEFAULT_MODELS[kind]!r}`."
        )
    input_size = min(shape[:2]) if kind == "image" else shape[-1]
    if input_size < preset.min_input_size:
        raise InputError(
            f"`model={name!r}` requires examples of size {preset.min_input_size} or more, but the "
            f"dataset's examples have the shape {shape}. Use `model='mlp'`."
        )


def _parse_factory_arguments(family: ModelFamily, name: str) -> dict[str, int] | None:
    """Return the arguments that `name` specifies, or None if it is not a member of `family`."""
    if name == family.name:
        return {}
    match = re.fullmatch(family.size_pattern, name) if family.size_pattern else None
    if match is None:
        return None
    return {
        parameter: int(text) if text.isdecimal() else True
        for parameter, text in match.groupdict().items()
        if text is not None
    }
