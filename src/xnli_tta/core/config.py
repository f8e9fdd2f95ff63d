"""Locating, reading, merging and writing YAML configs."""

import dataclasses
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml

from xnli_tta.core.redaction import redact_values
from xnli_tta.errors import InputError

PACKAGED_CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
BOOLEAN_TAG = "tag:yaml.org,2002:bool"
BOOLEAN_PATTERN = re.compile("(?i)(true|false)$")


class ConfigLoader(yaml.SafeLoader):
    """A loader in which only true and false are booleans, because `no` is the language code of Norwegian."""


ConfigLoader.yaml_implicit_resolvers = {
    first_character: [(tag, BOOLEAN_PATTERN if tag == BOOLEAN_TAG else pattern) for tag, pattern in resolvers]
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def list_packaged_configs() -> list[str]:
    return sorted(path.stem for path in PACKAGED_CONFIG_DIRECTORY.glob("*.yaml"))


def find_config(name: str) -> Path:
    """Return the file `name`, or else the packaged config of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    short_name = name.removeprefix("configs/").removesuffix(".yaml")
    if short_name not in list_packaged_configs():
        raise InputError(
            f"--config: the file {name} does not exist. Pass a YAML file or a config name. "
            f"Shipped configs: {', '.join(list_packaged_configs())}."
        )
    return PACKAGED_CONFIG_DIRECTORY / f"{short_name}.yaml"


def read_config(path: Path, section_names: Collection[str] = ()) -> dict[str, Any]:
    """Read a YAML config. Empty sections in `section_names`, which YAML parses as null, are omitted."""
    try:
        config = yaml.load(path.read_bytes(), ConfigLoader) or {}
    except yaml.YAMLError as error:
        raise InputError(f"--config: {path} is not valid YAML. Correct this error: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"--config: {path} contains a {type(config).__name__}. Write a mapping, such as `seed: 1`.")
    return {key: value for key, value in config.items() if value is not None or key not in section_names}


def merge_configs(configs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merge `configs` recursively. Later values take precedence."""
    merged_config: dict[str, Any] = {}
    for config in configs:
        for key, value in config.items():
            if isinstance(value, dict) and isinstance(merged_config.get(key), dict):
                merged_config[key] = merge_configs([merged_config[key], value])
            else:
                merged_config[key] = value
    return merged_config


def convert_to_config(**arguments: Any) -> dict[str, Any]:
    """Return a command's arguments as JSON-compatible values."""
    return json.loads(json.dumps(arguments, default=_serialize_value))


def _serialize_value(value: Any) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)


def dump_config(config: dict[str, Any]) -> str:
    """Return `config` as YAML, with its secrets redacted."""
    return yaml.safe_dump(redact_values(config), sort_keys=False, allow_unicode=True)
