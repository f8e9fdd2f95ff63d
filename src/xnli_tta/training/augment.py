"""Augmenting training data by translation: into one language, or in round trips through random pivot languages.

Translation follows the split, so a row and its translations are always in the same split.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.columns import get_text_columns
from xnli_tta.data.examples import iterate_texts
from xnli_tta.data.groups import draw_group_ranks
from xnli_tta.data.languages import XNLI_LANGUAGES, parse_language_code
from xnli_tta.errors import InputError
from xnli_tta.options import AugmentOptions, split_list
from xnli_tta.training.augment_blocks import compute_shared_blocks
from xnli_tta.training.splits import Splits, remove_held_out_rows
from xnli_tta.translation.plan import TranslationPlan
from xnli_tta.translation.routes import NoRouteError
from xnli_tta.translation.translator import Recipe, Translator
from xnli_tta.views.translator_source import translate_texts

log = logging.getLogger(__name__)

BLOCK_ROW_COUNT = 1000  # translating a block must take much less than the ranks' rendezvous timeout of 30 minutes
Blocks = Mapping[str, Callable[[], Any]]  # each block's function, by a hash of its input
BlockRunner = Callable[[Blocks], dict[str, Any]]


@dataclass(frozen=True)
class Augmenter:
    options: AugmentOptions
    translator: Translator
    seed: int

    @property
    def translates_validation(self) -> bool:
        """Return True if training uses only the language `options.into`, so that validation must use it too."""
        return bool(self.options.into) and self.options.mode == "replace"

    @property
    def pass_count(self) -> int:
        return self.options.round_trips or 1

    def list_recipes(self, language: str) -> list[Recipe]:
        """Return a translation recipe for each requested language path from `language` that has a route."""
        if self.options.into:
            language_paths = [[language, parse_language_code(self.options.into, "--augment.into")]]
        else:
            pivots = [parse_language_code(name, "--augment.pivots") for name in split_list(self.options.pivots)]
            language_paths = [[language, pivot, language] for pivot in pivots or XNLI_LANGUAGES]
        recipes = []
        for language_path in language_paths:
            if language_path[1] != language:
                with suppress(NoRouteError):
                    recipes.append(self.translator.build_recipe(language_path))
        return recipes

    def assign_recipes(self, table: pd.DataFrame, pass_index: int) -> Iterator[tuple[Recipe, pd.DataFrame]]:
        """Yield each recipe with its rows. A group's rows share one recipe, so their premise is translated once."""
        for language, rows in table.groupby("language"):
            recipes = self.list_recipes(str(language))
            group_ranks = draw_group_ranks(rows["group"] + f" trip {pass_index}", self.seed)
            recipe_indices = (group_ranks * len(recipes)).astype(int)
            for index, recipe in enumerate(recipes):
                if index in recipe_indices:
                    yield recipe, rows[recipe_indices == index]

    def plan_translation(self, splits: Splits) -> TranslationPlan:
        tables = [splits.train]
        if self.translates_validation:
            tables += [table for table in (splits.validation, splits.fold) if table is not None]
        plan = TranslationPlan(self.translator)
        titles: dict[Recipe, str] = {}
        for table, pass_index in itertools.product(tables, range(self.pass_count)):
            for recipe, rows in self.assign_recipes(table, pass_index):
                title = titles.setdefault(recipe, str(len(titles) + 1))
                plan.add_texts(title, list(itertools.chain.from_iterable(iterate_texts(rows))), recipe)
        if not plan.routes:
            languages = ", ".join(splits.train["language"].unique())
            raise InputError(
                f"--augment has no rows to translate: --translator has no matching route from {languages}. "
                "Change --augment.into, --augment.pivots or --translator."
            )
        return plan

    def translate_table(self, table: pd.DataFrame, run_blocks: BlockRunner) -> tuple[pd.DataFrame, np.ndarray]:
        """Return `table` with translated texts, and a mask of the translated rows. Rejected rows are unchanged."""
        table = table.reset_index(drop=True)
        text_columns = get_text_columns(table.columns)
        texts = list(iterate_texts(table))
        languages = table["language"].tolist()
        translated_mask = np.zeros(len(table), bool)
        for pass_index in range(self.pass_count):
            block_results = run_blocks(self._build_blocks(table, pass_index))
            for row_index, language, text in itertools.chain.from_iterable(block_results.values()):
                texts[row_index] = tuple(text)
                languages[row_index] = language
                translated_mask[row_index] = True
            columns = {name: [text[index] for text in texts] for index, name in enumerate(text_columns)}
            table = table.assign(language=languages, **columns)
        return table, translated_mask

    def _build_blocks(self, table: pd.DataFrame, pass_index: int) -> Blocks:
        blocks = {}
        for recipe, rows in self.assign_recipes(table, pass_index):
            recipe_fingerprint = self.translator.get_recipe_fingerprint(recipe)
            for start in range(0, len(rows), BLOCK_ROW_COUNT):
                block = rows.iloc[start : start + BLOCK_ROW_COUNT]
                key = compute_fingerprint([recipe_fingerprint, block.index.tolist(), *iterate_texts(block)])
                blocks[key] = partial(self._translate_block, block, recipe)
        return blocks

    def _translate_block(self, block: pd.DataFrame, recipe: Recipe) -> list[tuple[int, str, tuple[str, ...]]]:
        """Return the index, the language and the text of each row whose translation is not rejected."""
        translations = translate_texts(self.translator, recipe, list(iterate_texts(block)))
        language = recipe[-1].hop.target
        return [
            (row_index, language, translation.text)
            for row_index, translation in zip(block.index.tolist(), translations, strict=True)
            if not translation.is_rejected
        ]

    def augment_splits(
        self,
        splits: Splits,
        device: str,
        sentence_count: int,
        quiet: bool,
        world_size: int = 1,
        is_launcher: bool = False,
    ) -> Splits:
        """Return the augmented splits. `is_launcher` is True if this process starts the remaining ranks later."""
        self.translator.device = device
        run_blocks: BlockRunner = _run_blocks_locally
        if world_size > 1:
            run_blocks = partial(compute_shared_blocks, reuse_results=not is_launcher)
        with tqdm(desc="Translating", total=sentence_count, disable=quiet) as progress_bar:
            self.translator.on_batch = progress_bar.update
            if self.translates_validation:
                fold = splits.fold
                if fold is not None:
                    fold, _ = self.translate_table(fold, run_blocks)
                validation, _ = self.translate_table(splits.validation, run_blocks)
                splits = replace(splits, validation=validation, fold=fold)
            train, translated_mask = self.translate_table(splits.train, run_blocks)
        self.translator.unload_models()
        log.info(
            "Translated %s of %s training rows. The remaining rows are already in the target language, have no route, "
            "or failed the translation checks.",
            f"{translated_mask.sum():,}",
            f"{len(train):,}",
        )
        if self.options.mode == "add":
            train = pd.concat([splits.train, train[translated_mask]])
        train = remove_held_out_rows(train, splits, compare_ids=splits.has_ids)
        return replace(splits, train=train.reset_index(drop=True))


def _run_blocks_locally(blocks: Blocks) -> dict[str, Any]:
    return {key: compute_block() for key, compute_block in blocks.items()}
