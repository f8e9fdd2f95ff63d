"""Passes over an example table before scoring: planning translations, caching them, and sampling stored texts."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from xnli_tta.data.batches import ExampleBatch, list_texts
from xnli_tta.data.stored import release_mapped_pages
from xnli_tta.data.text import Text
from xnli_tta.translation.plan import TranslationPlan
from xnli_tta.views.spec import ViewSpec
from xnli_tta.views.translator_source import TranslatorSource

PLANNING_BATCH_SIZE = 5000  # run.json's content fingerprints depend on it


def iterate_blocks(examples: pd.DataFrame) -> Iterator[pd.DataFrame]:
    for start in range(0, len(examples), PLANNING_BATCH_SIZE):
        yield examples.iloc[start : start + PLANNING_BATCH_SIZE]
        release_mapped_pages()


def iterate_language_batches(examples: pd.DataFrame, view: ViewSpec) -> Iterator[tuple[np.ndarray, ExampleBatch]]:
    """Yield the row indices and the batch of the examples in each language for which `view` has texts."""
    for language in view.source.languages:
        indices = np.flatnonzero(examples["language"] == language)
        if len(indices):
            yield indices, ExampleBatch.from_table(examples, indices, language)


def plan_views(examples: pd.DataFrame, views: Mapping[str, ViewSpec]) -> TranslationPlan | None:
    """Return the translation plan for `views`, or None if no view needs a translator."""
    plan = None
    for view in {view.text_name: view for view in views.values()}.values():
        source = view.find_source(TranslatorSource)
        if source is None or not source.recipes:
            continue
        for block in iterate_blocks(examples):
            batches = {batch.language: batch for _, batch in iterate_language_batches(block, view)}
            for language, recipe in source.recipes.items():
                if language in batches and (segments := _list_untranslated_segments(view, batches[language])):
                    plan = plan or TranslationPlan(source.translator)
                    plan.add_texts(f"{view.text_name} of {recipe[0].hop.source}", segments, recipe)
    return plan


def fill_translation_cache(examples: pd.DataFrame, views: Mapping[str, ViewSpec]) -> int:
    """Generate every view of `examples`, which caches the translations. Return the number of texts."""
    text_count = 0
    for view in views.values():
        for _, batch in iterate_language_batches(examples, view):
            view.source.generate_views(batch, np.ones(len(batch), bool))
            text_count += len(batch)
    return text_count


def collect_stored_texts(view: ViewSpec, examples: pd.DataFrame) -> dict[int, Text]:
    """Return the texts that exist without calling a translator or a user's function, by index label of `examples`."""
    texts: dict[int, Text] = {}
    for _, batch in iterate_language_batches(examples, view):
        stored_batch = view.read_stored_views(batch)
        row_indices = batch.row_indices[stored_batch.present_mask].tolist()
        texts.update(zip(row_indices, list_texts(stored_batch.texts.filter(stored_batch.present_mask)), strict=True))
    return texts


def _list_untranslated_segments(view: ViewSpec, examples: ExampleBatch) -> list[str]:
    untranslated_mask = ~view.read_stored_views(examples).present_mask
    return [segment for text in list_texts(examples.texts.filter(untranslated_mask)) for segment in text]
