"""Merging a preset, a YAML file and overrides into validated settings."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError

from syn2real.config import (
    ANCHOR_NETWORK_DEFAULTS,
    DetectorSettings,
    ModelKind,
    Overrides,
    Preset,
    Settings,
    flatten_mapping,
)
from syn2real.errors import InputError, format_error
from syn2real.files import MANIFEST_PREFIX, PathLike, read_json
from syn2real.yaml_loading import read_yaml_mapping

# Keys of settings and study files whose values are names, even if they look like 2024 or 1.10.
TEXT_KEYS = ("*experiment", "*only_class", "*generator.name", "*detector.name", "data", "test", "classes")
ANCHOR_NETWORK_PRESET_DEFAULTS = {"gpu": {"synthetic": 4000}}  # in the preset's file, it would also apply to `dense`
PRESET_DIRECTORY = Path(__file__).parent / "presets"


def load_settings(
    preset: Preset | None = None,
    config: PathLike | None = None,
    overrides: Overrides | None = None,
    default_network: str = "dense",
    file_values: Overrides | None = None,
    **options: Any,
) -> Settings:
    """Merge and validate settings. Each argument takes precedence over those before it.

    Args:
        preset: Initial settings. By default they follow the hardware.
        config: A YAML file of settings.
        overrides: Settings by dotted name, or nested.
        default_network: The `detector.network` if no other argument sets it.
        file_values: Used instead of the content of `config`.
        options: A command's own options, such as `seed`. None means that the option was not given.
    """
    file_layers = [] if config is None else [(str(config), file_values or read_yaml(Path(config)))]
    given = flatten_mapping(overrides or {}) | {name: value for name, value in options.items() if value is not None}
    return merge_layers(
        resolve_preset(preset), [("defaults", {"detector.network": default_network}), *file_layers, ("options", given)]
    )


def get_stored_network(output_directory: Path) -> str:
    """Return the `detector.network` of the job in an output directory, so that repeating it keeps an earlier default.

    Args:
        output_directory: That of `run` or `train`. If it holds no job, the result is the current default.
    """
    for name in (f"{MANIFEST_PREFIX}run.json", f"detector/{MANIFEST_PREFIX}train.json"):
        if (output_directory / name).exists():
            return read_json(output_directory / name).get("detector.network", "small")
    return DetectorSettings.network


def merge_layers(preset: Preset, layers: Sequence[tuple[str, Overrides]]) -> Settings:
    """Apply layers of settings to a preset, validating each.

    Args:
        preset: Initial settings.
        layers: Pairs of an origin, for error messages, and values. Later layers take precedence.
    """
    values, hints = read_yaml(PRESET_DIRECTORY / f"{preset}.yaml"), get_setting_types()
    for origin, layer in layers:
        flat_layer = flatten_mapping(layer)
        if unknown := sorted(flat_layer.keys() - hints.keys()):
            raise InputError(f"{origin}: there is no setting called {unknown[0]}")
        valid_layer = {name: validate_value(origin, name, hints[name], value) for name, value in flat_layer.items()}
        values = apply_overrides(values, valid_layer)
    values = flatten_mapping(values)
    is_dense = values.get("detector.network", "dense") == "dense"
    anchor_defaults = ANCHOR_NETWORK_DEFAULTS | ANCHOR_NETWORK_PRESET_DEFAULTS.get(preset, {})
    return Settings.from_flat(values if is_dense else anchor_defaults | values)


def apply_overrides(values: Overrides, overrides: Overrides) -> dict[str, Any]:
    """Merge two sets of settings into one, by dotted name.

    Args:
        values: The earlier settings.
        overrides: The later settings. Setting `steps` resets an earlier `epochs`, which would take precedence.
    """
    overrides = flatten_mapping(overrides)
    reset_epochs = {f"{kind}.epochs": None for kind in get_args(ModelKind) if f"{kind}.steps" in overrides}
    return flatten_mapping(values) | reset_epochs | overrides


def resolve_preset(preset: Preset | None) -> Preset:
    """Return the preset to use.

    Args:
        preset: The user's choice, or None to choose by whether CUDA is available.
    """
    if preset:
        return preset
    import torch  # takes seconds, and is not needed when a preset is named

    return "gpu" if torch.cuda.is_available() else "cpu"


def validate_value(origin: str, name: str, annotation: Any, value: Any) -> Any:
    """Return `value` converted to its type, or raise InputError if it is invalid or outside the type's limits.

    Args:
        origin: The file or layer that the value came from.
        name: The name of the setting or option.
        annotation: Its type, including any `Annotated` limits.
        value: The value as given.
    """
    try:
        converted = _get_type_adapter(annotation).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        requirement = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if first["type"] in ("missing", "extra_forbidden"):
            requirement = f"{'needs' if first['type'] == 'missing' else 'has no field'} {first['loc'][-1]}"
        raise InputError(f"{origin}: {name} {requirement}; got {format_error(repr(value))}") from None
    if isinstance(value, bool) and not isinstance(converted, bool):  # pydantic converts true to 1
        raise InputError(f"{origin}: {name} must be a number; got {value}")
    return converted


@cache
def get_setting_types() -> dict[str, Any]:
    """Return the type of every setting, by dotted name."""
    hints = get_type_hints(Settings, include_extras=True)
    return flatten_mapping(
        {
            name: get_type_hints(hint, include_extras=True) if is_dataclass(hint) else hint
            for name, hint in hints.items()
        }
    )


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file whose top level is a mapping.

    Args:
        path: The file. An empty file gives an empty mapping.
    """
    return read_yaml_mapping(path, TEXT_KEYS)


@cache
def _get_type_adapter(annotation: Any) -> TypeAdapter:
    return TypeAdapter(annotation)
