"""The routing and language tables in `language_tables.yaml`, whose comments describe each field."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml
lazy import langcodes


@dataclass(frozen=True)
class MarianTables:
    prefix: str
    licence: str
    direct_targets: dict[str, list[str]]
    checkpoint_names: dict[str, str]
    groups: dict[str, list[str]]
    families: dict[str, list[str]]


@dataclass(frozen=True)
class LanguageTables:
    marian: MarianTables
    t5_targets: dict[str, list[str]]
    flan_t5_targets: dict[str, list[str]]
    m2m100_languages: str
    alternative_codes: dict[str, list[str]]
    fallback_codes: list[str]
    relative_length: dict[str, float]
    relative_length_by_script: dict[str, float]
    unicode_scripts: dict[str, list[str]]
    optional_latin_languages: list[str]


def _load_tables() -> LanguageTables:
    tables = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    tables["marian"] = MarianTables(**tables["marian"])
    return LanguageTables(**tables)


LANGUAGE_TABLES = _load_tables()
MARIAN_TABLES = LANGUAGE_TABLES.marian


@cache
def get_default_script(language: str) -> str:
    return langcodes.Language.get(language).maximize().script or "Latn"


@cache
def get_relative_length(language: str) -> float:
    """Return the number of characters that `language` uses per character of English."""
    script_default = LANGUAGE_TABLES.relative_length_by_script.get(get_default_script(language), 1.0)
    return LANGUAGE_TABLES.relative_length.get(language, script_default)


def list_model_codes(language: str) -> list[str]:
    """Return the codes under which a model may list `language`, in order of preference."""
    return [language, *LANGUAGE_TABLES.alternative_codes.get(language, [])]


def list_group_languages(group: str) -> list[str]:
    """Return the languages of a Marian group or family, such as ROMANCE or ine, or [] for any other name."""
    members = (MARIAN_TABLES.groups | MARIAN_TABLES.families).get(group, [])
    return [language for member in members for language in list_group_languages(member) or [member]]
