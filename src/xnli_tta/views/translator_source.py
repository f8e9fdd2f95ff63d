"""The view source that translates on request."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xnli_tta.data.batches import ExampleBatch, build_text_table, list_texts
from xnli_tta.data.text import Text
from xnli_tta.translation.translator import Recipe, Translator
from xnli_tta.views.protocol import ViewBatch, replace_rows


class TranslatedText(NamedTuple):
    text: Text
    faults: str  # the rejected sentences as JSON, or empty
    is_shortened: bool
    is_rejected: bool  # more than half of the characters are in rejected sentences


@dataclass(frozen=True)
class TranslatorSource:
    translator: Translator
    recipes: Mapping[str, Recipe]  # by example language
    is_deferred = True

    @property
    def languages(self) -> Collection[str]:
        return self.recipes.keys()

    def describe_origins(self, language: str) -> list[str]:
        return [self.translator.describe_recipe(self.recipes[language])]

    def get_fingerprint(self, examples: ExampleBatch) -> str:
        recipe = self.recipes.get(examples.language)
        return self.translator.get_recipe_fingerprint(recipe) if recipe else ""

    def generate_views(self, examples: ExampleBatch, requested_mask: np.ndarray) -> ViewBatch:
        if examples.language not in self.recipes:
            return ViewBatch.create_unavailable(examples)
        available_mask = np.ones(len(examples), bool)
        indices = np.flatnonzero(requested_mask)
        if not len(indices):
            return ViewBatch.from_texts(examples.texts, available_mask, requested_mask)
        source_texts = list_texts(examples.texts.take(indices))
        translations = translate_texts(self.translator, self.recipes[examples.language], source_texts)
        translated_texts, fault_records, shortened_flags, rejected_flags = zip(*translations, strict=True)
        texts = replace_rows(examples.texts, indices, build_text_table(translated_texts))
        rejected_mask = np.zeros(len(examples), bool)
        rejected_mask[indices] = rejected_flags
        shortened_mask = np.zeros(len(examples), bool)
        shortened_mask[indices] = shortened_flags
        faults = {index: record for index, record in zip(indices.tolist(), fault_records, strict=True) if record}
        return ViewBatch(texts, requested_mask & ~rejected_mask, available_mask, rejected_mask, shortened_mask, faults)


def translate_texts(translator: Translator, recipe: Recipe, texts: Sequence[Text]) -> list[TranslatedText]:
    """Translate `texts` with `recipe`. The premise and the hypothesis of a pair are translated separately."""
    translated_fields = iter(translator.translate_texts([field for text in texts for field in text], recipe))
    translations = []
    for text in texts:
        fields = [next(translated_fields) for _ in text]
        faults = [fault for field in fields for fault in field.faults]
        translations.append(
            TranslatedText(
                tuple(field.text for field in fields),
                json.dumps(faults) if faults else "",
                is_shortened=any(field.is_truncated for field in fields),
                is_rejected=2 * sum(field.rejected_length for field in fields)
                > sum(field.source_length for field in fields),
            )
        )
    return translations
