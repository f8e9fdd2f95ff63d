"""The routes, models and uncached sentences of a translation job, computed without loading a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from xnli_tta.core.hub import UnavailableError
from xnli_tta.translation.checks import TranslationOutput
from xnli_tta.translation.language_tables import MARIAN_TABLES
from xnli_tta.translation.model_info import TranslationModelInfo
from xnli_tta.translation.routes import Hop
from xnli_tta.translation.translator import Recipe, TranslationStep, Translator


@dataclass
class Workload:
    """The sentences of one step. Only hashes and lengths are stored, to limit memory use."""

    blocks: list[np.ndarray] = field(default_factory=list)  # each [sentence, (hash, uncached length)]

    @cached_property
    def uncached_lengths(self) -> np.ndarray:
        """Return the length of each distinct sentence, or zero if it is cached."""
        hashes, lengths = np.concatenate(self.blocks).T
        self.blocks.clear()
        _, first_indices = np.unique(hashes, return_index=True)
        return lengths[first_indices].astype(np.int32)

    @property
    def uncached_count(self) -> int:
        return int(np.count_nonzero(self.uncached_lengths))

    @property
    def cached_count(self) -> int:
        return len(self.uncached_lengths) - self.uncached_count


class TranslationPlan:
    """The workloads of a job. Counts are cached on first access, so all `add_texts` calls must precede it."""

    def __init__(self, translator: Translator) -> None:
        self.translator = translator
        self.routes: dict[str, Recipe] = {}  # by title
        self.workloads: dict[tuple[Hop, int], Workload] = {}  # by hop and beam count
        self.model_errors: dict[str, UnavailableError] = {}  # by model name

    @property
    def uncached_sentence_count(self) -> int:
        """Return the number of sentences that are not cached."""
        return sum(workload.uncached_count for workload in self.workloads.values())

    def add_texts(self, title: str, texts: Sequence[str], recipe: Recipe) -> None:
        self.routes[title] = recipe
        self.translator.translate_texts(texts, recipe, self._record_sentences)

    def list_errors(self) -> list[UnavailableError]:
        hint = "Choose another --translator, or pass --translations or --views none."
        return [UnavailableError(f"{error} {hint}", error.is_not_found) for error in self.model_errors.values()]

    def list_hub_models(self, include_cached: bool = False) -> list[str]:
        """Return the hub models that have uncached sentences or, if `include_cached`, any sentences."""
        model_names = []
        for (hop, _), workload in self.workloads.items():
            if hop.model_name in self.model_errors or not (workload.uncached_count or include_cached):
                continue
            model = self.translator.router.get_model(hop.model_name)
            if isinstance(model, TranslationModelInfo) and model.is_on_hub:
                model_names.append(model.name)
        return model_names

    def format_summary(self) -> str:
        lines = ["Routes"]
        for title, recipe in self.routes.items():
            languages = [recipe[0].hop.source, *(step.hop.target for step in recipe)]
            lines.append(f"  {title}: {' > '.join(languages)}")
        lines.append("Models")
        for (hop, _), workload in self.workloads.items():
            lines.append(
                f"  {hop.source} > {hop.target}: {hop.model_name} (licence: {self._get_licence(hop.model_name)}), "
                f"{workload.uncached_count:,} sentences ({workload.uncached_lengths.sum():,} characters) to "
                f"translate, {workload.cached_count:,} cached"
            )
        if self.uncached_sentence_count and any(len(recipe) > 1 for recipe in self.routes.values()):
            lines.append("Counts for a step whose input is not translated yet are estimated from the source text.")
        lines.extend(f"Unavailable: {error}" for error in self.model_errors.values())
        return "\n".join(lines)

    def _record_sentences(self, step: TranslationStep, sentences: list[str]) -> dict[str, TranslationOutput]:
        """Add `sentences` to the workload of `step`, and return their cached outputs."""
        try:
            cached_outputs = self.translator.get_cache(step).get_outputs(sentences)
        except UnavailableError as error:
            self.model_errors[step.hop.model_name] = error
            cached_outputs = {}
        rows = [(hash(sentence), 0 if sentence in cached_outputs else len(sentence)) for sentence in sentences]
        workload = self.workloads.setdefault((step.hop, step.beam_count), Workload())
        workload.blocks.append(np.array(rows, dtype=np.int64).reshape(-1, 2))
        return cached_outputs

    def _get_licence(self, model_name: str) -> str:
        if model_name not in self.model_errors:
            return self.translator.router.get_model(model_name).licence
        if model_name.startswith(MARIAN_TABLES.prefix):
            return MARIAN_TABLES.licence
        return "unknown"
