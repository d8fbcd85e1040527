"""Loading of a trainer's configuration file, and access to its numeric settings."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lrkit.errors import InputError, ScheduleError, require_extra
from lrkit.schedule.units import MAX_STEP
from lrkit.tabular.encoding import decode_text

_MAX_FILE_BYTES = 2_000_000

type Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Configuration:
    """A trainer's settings, and the directory against which the paths in them are resolved."""

    settings: Settings
    directory: Path = field(default_factory=Path)


def load_settings(path: Path) -> Settings:
    """Load a JSON or YAML file.

    Args:
        path: The file. Its suffix selects the format.

    Returns:
        The mapping at the top level of the file.

    Raises:
        InputError: The file has an unknown suffix, is too large, or is not a valid mapping.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory, expected a .json or .yaml configuration file.")
    parse_text = _PARSERS_BY_SUFFIX.get(path.suffix.lower())
    if parse_text is None:
        raise InputError(
            f"{path} is not a .json or .yaml file. A training_args.bin can run code and is not "
            "read: save args.to_json_string() as a .json file."
        )
    with path.open("rb") as file:
        file_bytes = file.read(_MAX_FILE_BYTES + 1)
    if len(file_bytes) > _MAX_FILE_BYTES:
        raise InputError(
            f"{path} exceeds the limit of {_MAX_FILE_BYTES:,} bytes for a configuration."
        )
    text = decode_text(file_bytes, str(path))
    try:
        settings = parse_text(text)
    except RecursionError:
        raise InputError(f"{path} cannot be parsed: it is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{path} cannot be parsed: {error}") from None
    if not isinstance(settings, Mapping):
        raise InputError(
            f"{path} must contain a mapping of settings, got {type(settings).__name__}."
        )
    return settings


def get_number(settings: Settings, name: str, default: float | None = None) -> float:
    """Return a numeric setting.

    Args:
        settings: The settings by name.
        name: The name of the setting.
        default: The value if the setting is missing or null. Without it, the setting is required.

    Raises:
        ScheduleError: The setting is missing, or is not a finite number.
    """
    value = default if settings.get(name) is None else settings[name]
    if value is None:
        raise ScheduleError(f"The configuration has no {name}. Add it.")
    number = convert_numeric_string(value)
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise ScheduleError(f"{name} must be a number, got {reprlib.repr(value)}.")
    if not abs(number) < MAX_STEP:
        raise ScheduleError(
            f"{name} must be a finite number below {MAX_STEP:.0e}, got {reprlib.repr(value)}."
        )
    return number


def convert_numeric_string(value: Any) -> Any:
    """Convert a numeric string to a float, since YAML loads 1e-4 as one. Keep other values."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _parse_json(text: str) -> Any:
    """Parse JSON, or else DeepSpeed's Hjson, which allows comments and trailing commas."""
    if not text.strip():
        raise ValueError("it is empty.")
    try:
        return json.loads(text)
    except ValueError:
        return _parse_hjson(text)


def _parse_hjson(text: str) -> Any:
    import hjson

    try:
        return hjson.loads(text)
    except IndexError:
        raise ValueError("it ends inside a comment or a string.") from None


def _parse_yaml(text: str) -> Any:
    with require_extra("transformers"):
        import yaml
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(error) from None


_PARSERS_BY_SUFFIX = {
    ".json": _parse_json,
    ".jsonc": _parse_json,
    ".hjson": _parse_json,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}
