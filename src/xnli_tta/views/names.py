"""Parsing of `--views` and `--experts`, and the language path of each view."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import yaml

from xnli_tta.aggregate.names import (
    ADAPTIVE_METHOD,
    BEST_VIEW,
    CALIBRATED_METHOD,
    MEAN_METHOD,
    NELDER_MEAD,
    SELECTED_METHOD,
)
from xnli_tta.aggregate.scores import ORACLE, ORIGINAL
from xnli_tta.aggregate.view_names import ROUND_TRIP_PREFIX, ViewName, parse_view_entry
from xnli_tta.core.plugins import PLUGIN_REFERENCE, Plugin, load_plugin
from xnli_tta.data.languages import UNKNOWN_LANGUAGE, find_language, get_base_language, parse_language_code
from xnli_tta.errors import InputError
from xnli_tta.options import MAX_BEAMS, CommaList, split_list
from xnli_tta.translation.routes import NoRouteError

NEIGHBOURS = yaml.safe_load(Path(__file__).with_name("neighbours.yaml").read_bytes())
BEAMS_PREFIX = "beams:"
FUNCTION_VIEW_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")
BUILT_IN_VIEW_NAMES = (ORIGINAL, ORACLE, "none", "back", "beams", *NEIGHBOURS)
OUTPUT_COLUMN_NAMES = ("language", "rows", "label", "seen")  # in addition to one column per view
BUILT_IN_METHOD_NAMES = (MEAN_METHOD, NELDER_MEAD, BEST_VIEW, CALIBRATED_METHOD, SELECTED_METHOD, ADAPTIVE_METHOD)


@dataclass(frozen=True)
class ViewRequest:
    name: str
    language: str = ""  # empty for close, far and a user's function
    round_trip: bool = False
    hypotheses: int = 1
    rank: int = 0
    plugin: Plugin | None = field(default=None, hash=False)  # a user's function

    @property
    def variant(self) -> str:
        """Return the `view` value in a translations file: `name` for a round trip or a hypothesis, else empty."""
        return self.name if self.round_trip or self.hypotheses > 1 else ""

    def get_language_path(self, source_language: str) -> tuple[str, ...]:
        """Return the languages from `source_language` to the view language, or an empty tuple if they are equal."""
        source_code = get_base_language(source_language)
        target_code = self.language or NEIGHBOURS[self.name].get(source_code)
        if not target_code:
            raise NoRouteError(
                f"--views {self.name} is defined for XNLI's 15 languages, and not for {source_language}. "
                "List language codes instead, as in --views en,de."
            )
        if target_code == source_code:
            return ()
        if self.round_trip:
            return (source_language, target_code, source_code)
        return (source_language, target_code)


class Expert(NamedTuple):
    name: str  # of the view that it adds
    language: str
    checkpoint: str


def parse_experts(value: CommaList | None) -> list[Expert]:
    experts: list[Expert] = []
    for entry in split_list(value):
        if entry == "none":
            continue
        language_name, _, checkpoint = entry.partition("=")
        if not checkpoint.strip():
            raise InputError(f"--experts: {entry!r} is not LANGUAGE=CHECKPOINT, such as en=facebook/bart-large-mnli.")
        language = parse_language_code(language_name.strip(), "--experts")
        expert_count = 1 + sum(expert.language == language for expert in experts)
        qualifier = f"expert-{expert_count}" if expert_count > 1 else "expert"
        experts.append(Expert(str(ViewName(language, qualifier=qualifier)), language, checkpoint.strip()))
    return experts


def parse_views(value: CommaList) -> list[ViewRequest]:
    """Return the distinct views to add to the original. This imports the module of a user's function."""
    entries = split_list(value)
    if "none" in map(str.lower, entries):
        if len(entries) > 1:
            raise InputError(f"--views {','.join(entries)}: none cannot be listed with other views. Remove it.")
        return []
    requests: dict[str, ViewRequest] = {}  # by lowercase name
    for entry in entries:
        for request in _parse_entry(entry):
            if requests.setdefault(request.name.lower(), request) != request:
                raise InputError(f"--views {entry}: another view is already named {request.name}. Choose another name.")
    return list(requests.values())


def _parse_entry(entry: str) -> list[ViewRequest]:
    name, reference = parse_view_entry(entry)
    if reference is not None:
        return [_parse_function_view(name, reference)]
    name = name.lower()
    kind, _, argument = name.partition(":")
    if name in NEIGHBOURS:
        return [ViewRequest(name)]
    if name == ORACLE:
        return [ViewRequest(name, "en")]
    if kind == "back":
        pivot_language = parse_language_code(argument, "--views back:")
        return [ViewRequest(ROUND_TRIP_PREFIX + pivot_language, pivot_language, round_trip=True)]
    if kind == "beams":
        return _parse_beam_views(argument)
    if PLUGIN_REFERENCE.fullmatch(name):
        raise InputError(f"--views {entry}: a function's view needs a name, as in --views paraphrase={entry}.")
    language = parse_language_code(name, "--views")
    if language == UNKNOWN_LANGUAGE:
        raise InputError(f"--views {entry}: {UNKNOWN_LANGUAGE} is not a target language. Use a code such as en.")
    return [ViewRequest(language, language)]


def _parse_beam_views(argument: str) -> list[ViewRequest]:
    if not re.fullmatch("[0-9]{1,2}", argument) or not 2 <= int(argument) <= MAX_BEAMS:
        raise InputError(
            f"--views beams:{argument}: the number of hypotheses must be from 2 to {MAX_BEAMS}, as in beams:3."
        )
    hypothesis_count = int(argument)
    family = f"{BEAMS_PREFIX}{hypothesis_count}"
    return [
        ViewRequest(str(ViewName(family, str(rank + 1))), "en", hypotheses=hypothesis_count, rank=rank)
        for rank in range(hypothesis_count)
    ]


def _parse_function_view(name: str, reference: str) -> ViewRequest:
    flag = f"--views {name}={reference}"
    if not FUNCTION_VIEW_NAME.fullmatch(name) or not PLUGIN_REFERENCE.fullmatch(reference) or ".py:" in reference:
        raise InputError(
            f"{flag} is not NAME=module:function, such as paraphrase=my_views:paraphrase. NAME is a letter and up to "
            "39 letters, digits, hyphens or underscores, and the module has no directory and no .py."
        )
    if conflict := _describe_name_conflict(name.lower()):
        raise InputError(f"{flag}: {name} is the name of {conflict}. Choose another name, such as custom-{name}.")
    return ViewRequest(name, plugin=load_plugin(reference, "view"))


def _describe_name_conflict(name: str) -> str | None:
    if name in BUILT_IN_VIEW_NAMES:
        return "a built-in view"
    if name in BUILT_IN_METHOD_NAMES:
        return "an aggregation method"
    if name in OUTPUT_COLUMN_NAMES:
        return "an output column"
    if name == UNKNOWN_LANGUAGE or find_language(name):
        return "a language"
    return None
