"""Selection of the models that translate from one language to another."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from xnli_tta.core.hub import UnavailableError
from xnli_tta.core.plugins import PLUGIN_REFERENCE
from xnli_tta.data.languages import get_base_language, parse_language_code
from xnli_tta.errors import InputError
from xnli_tta.translation.language_tables import MARIAN_TABLES, list_model_codes
from xnli_tta.translation.model_info import Prompt, TranslationModelInfo
from xnli_tta.translation.service import FunctionTranslator

DEFAULT_PIVOT = "en"
PIVOT_PREFIX = "via "


class NoRouteError(InputError):
    """No model or pair of models produces a view from a source language."""


@dataclass(frozen=True)
class Hop:
    model_name: str
    source: str
    target: str
    is_explicit: bool = True  # whether the routing table or --mt.routes selected this model for this pair
    source_tag: str = ""  # the source language with a non-default script, such as zh-Hant


class Router:
    """The routes of one translator (`marian`, a model or `module:function`), with `overrides` from --mt.routes."""

    def __init__(self, translator_name: str, overrides: Mapping[str, str] | None = None) -> None:
        self.translator_name = translator_name
        self.overrides = {_parse_language_pair(pair): route.strip() for pair, route in (overrides or {}).items()}
        self.model_cache: dict[str, TranslationModelInfo | FunctionTranslator | UnavailableError] = {}

    def get_model(self, name: str) -> TranslationModelInfo | FunctionTranslator:
        if name not in self.model_cache:
            self.model_cache[name] = _resolve_model(name)
        model = self.model_cache[name]
        if isinstance(model, UnavailableError):
            raise model
        return model

    def get_prompt(self, hop: Hop) -> Prompt:
        model = self.get_model(hop.model_name)
        if isinstance(model, FunctionTranslator):
            return Prompt()
        prompt = model.build_prompt(hop.source_tag or hop.source, hop.target, hop.is_explicit)
        if prompt is None:
            raise InputError(
                f"{hop.model_name} has no language token for {hop.source} to {hop.target}. Set another model with "
                f"--mt.routes.{hop.source}-{hop.target} MODEL."
            )
        return prompt

    def find_route(self, source: str, target: str) -> tuple[Hop, ...]:
        """Return one direct hop, or else two through a pivot. `source` may have a script, as in zh-Hant."""
        first_hop, *later_hops = self._find_hops(get_base_language(source), get_base_language(target))
        if source != first_hop.source:
            first_hop = replace(first_hop, source_tag=source)
        return first_hop, *later_hops

    def _find_hops(self, source: str, target: str) -> tuple[Hop, ...]:
        override = self.overrides.get((source, target), "")
        if override.startswith(PIVOT_PREFIX):
            pivot = parse_language_code(override.removeprefix(PIVOT_PREFIX), "--mt.routes")
        elif direct_hop := self._find_direct_hop(source, target):
            return (direct_hop,)
        else:
            pivot = DEFAULT_PIVOT
        if pivot not in (source, target):
            first_hop = self._find_direct_hop(source, pivot)
            second_hop = self._find_direct_hop(pivot, target)
            if first_hop and second_hop:
                return first_hop, second_hop
        raise NoRouteError(
            f"The translator {self.translator_name} has no route from {source} to {target}. Choose another "
            f"--translator, or set this pair's model with --mt.routes.{source}-{target} MODEL."
        )

    def _find_direct_hop(self, source: str, target: str) -> Hop | None:
        override = self.overrides.get((source, target))
        if override and not override.startswith(PIVOT_PREFIX):
            return Hop(override, source, target)
        if self.translator_name != "marian":
            hop = Hop(self.translator_name, source, target, is_explicit=False)
            return hop if self._supports_hop(hop) else None
        pair = f"{source}-{target}"
        if target in MARIAN_TABLES.direct_targets.get(source, []) or pair in MARIAN_TABLES.checkpoint_names:
            return Hop(MARIAN_TABLES.prefix + MARIAN_TABLES.checkpoint_names.get(pair, pair), source, target)
        if DEFAULT_PIVOT in (source, target):
            return self._find_unlisted_marian_hop(source, target)
        return None

    def _find_unlisted_marian_hop(self, source: str, target: str) -> Hop | None:
        """Return a hop with the first usable checkpoint: language-specific, language group, then multilingual."""
        language = target if source == DEFAULT_PIVOT else source
        groups = [group for group, members in MARIAN_TABLES.groups.items() if language in members]
        for code in (*list_model_codes(language), *groups, "mul"):
            pair = f"{DEFAULT_PIVOT}-{code}" if source == DEFAULT_PIVOT else f"{code}-{DEFAULT_PIVOT}"
            hop = Hop(MARIAN_TABLES.prefix + pair, source, target)
            try:
                if self._supports_hop(hop):
                    return hop
            except UnavailableError as error:
                if not error.is_not_found:  # a transient hub error must not select a less accurate model
                    raise
        return None

    def _supports_hop(self, hop: Hop) -> bool:
        model = self.get_model(hop.model_name)
        return (
            isinstance(model, FunctionTranslator)
            or model.build_prompt(hop.source, hop.target, hop.is_explicit) is not None
        )


def _resolve_model(name: str) -> TranslationModelInfo | FunctionTranslator | UnavailableError:
    """Return an UnavailableError instead of raising it, so that it is cached and the hub is queried once."""
    try:
        if PLUGIN_REFERENCE.fullmatch(name):
            return FunctionTranslator.from_reference(name)
        return TranslationModelInfo.from_name(name)
    except UnavailableError as error:
        return error


def _parse_language_pair(pair: str) -> tuple[str, str]:
    source, _, target = pair.partition("-")
    if not target:
        raise InputError(f"--mt.routes: {pair!r} is not a pair of languages. Use SOURCE-TARGET, such as fr-en.")
    return parse_language_code(source, "--mt.routes"), parse_language_code(target, "--mt.routes")
