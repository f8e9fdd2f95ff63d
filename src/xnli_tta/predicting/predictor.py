"""The Python API for notebooks and services, which loads the models once for repeated calls."""

import logging
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xnli_tta.aggregate.scores import ORIGINAL
from xnli_tta.core.hub import UnavailableError
from xnli_tta.data.batches import MAX_BATCH_SIZE, ExampleBatch, build_text_table, list_texts
from xnli_tta.data.columns import ColumnMapping
from xnli_tta.data.detection import detect_languages
from xnli_tta.data.examples import get_texts, read_examples
from xnli_tta.data.sources import SAMPLE_DIRECTORY
from xnli_tta.data.text import Text
from xnli_tta.errors import InputError, TranslatorError
from xnli_tta.inference.config import InferenceConfig
from xnli_tta.inference.options import InferenceOptions
from xnli_tta.inference.pipeline import InferencePipeline, PreparedBatch
from xnli_tta.inference.predictions import STATUSES, PredictionBatch
from xnli_tta.inference.prefetch import prefetch_batches
from xnli_tta.options import CommaList, MtOptions
from xnli_tta.predicting.inputs import parse_language, parse_text, select_role_columns
from xnli_tta.views.spec import ViewSpec
lazy from xnli_tta.core.devices import choose_device_type, choose_precision, get_compute_dtype
lazy from xnli_tta.inference.ensemble import MIN_TEXTS_FOR_INT8, ModelEnsemble, choose_calibration_rows, is_int8_allowed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ViewScores:
    text: str | tuple[str, ...]
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Prediction:
    label: str | None  # None for a blank example
    probabilities: dict[str, float]
    language: str | None  # None if it was neither specified nor needed
    status: str
    views: dict[str, ViewScores]  # the scored views, by name


class Predictor:
    """A classifier with its views and aggregator. The arguments are `predict`'s flags.

    `device` is a torch device, by default a GPU if one is available. `precision` is as in Lightning, e.g. 32-true.
    """

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        *,
        views: CommaList | None = None,
        translator: str | None = None,
        experts: CommaList | None = None,
        aggregator: str | Path | None = None,
        adaptive: bool = False,
        checkpoint_labels: CommaList | None = None,
        mt: MtOptions = MtOptions(),
        max_length: int | None = None,
        device: Any = None,
        precision: str | None = None,
        int8: bool = False,
    ) -> None:
        options = InferenceOptions(
            checkpoint=checkpoint,
            checkpoint_labels=checkpoint_labels,
            views=views,
            experts=experts,
            translator=translator,
            mt=mt,
            max_length=max_length,
            aggregator=aggregator,
        )
        self.config = InferenceConfig.resolve(options)
        self.policy = self.config.create_policy(self.config.view_names, adaptive)
        self.config.warn_about_changed_functions()
        self.translating_config = self.config.choose_translator()  # for examples without provided translations
        self.translator = self.translating_config.translator_instance
        self.pipelines: dict[str, InferencePipeline] = {}  # by language
        self.lock = threading.Lock()

        self.is_int8_calibration_pending = is_int8_allowed(int8, precision)
        device = choose_device_type() if device is None else str(device)
        self.ensemble = _load_calibrated_ensemble(self.config, device, precision)
        if self.translator:
            self.translator.device = device

    @property
    def classes(self) -> list[str]:
        return self.ensemble.main.classes

    def __call__(
        self, examples: Any, language: str | Sequence[str] | None = None, columns: CommaList | None = None
    ) -> Any:
        """Return a `Prediction` for a string or a pair in a tuple, and a list for a list, DataFrame or Dataset.

        `language` is one code, or one code per example. By default it is read from a table's column, or detected.
        `columns` maps roles to non-default column names, as --data.columns does.
        """
        if isinstance(examples, str | tuple):
            return self([examples], language)[0]
        if "datasets" in sys.modules and isinstance(examples, sys.modules["datasets"].Dataset):
            examples = examples.with_format("pandas")[:]
        table = None
        if isinstance(examples, pd.DataFrame | Mapping):
            table = select_role_columns(examples, ColumnMapping.from_flag(columns))
            examples = get_texts(table)
            language = table.get("language") if language is None else language
        texts = [parse_text(example, index) for index, example in enumerate(examples)]
        if len({len(text) for text in texts if any(text)}) > 1:
            raise InputError("`examples` mixes single texts and pairs. Pass each kind in a separate call.")
        if first_text := next(filter(any, texts), None):
            self.config.require_input_kind(first_text)
        language_names = [language] * len(texts) if language is None or isinstance(language, str) else list(language)
        with self.lock:  # the scorers and the translator's cache are not thread-safe
            languages = self._resolve_languages(texts, language_names)
            try:
                views = None if table is None else self._create_column_views(table.assign(language=languages))
                predictions = dict(self._predict_texts(texts, languages, views))
            except UnavailableError as error:  # only translation models are loaded during a call
                if error.is_not_found:
                    raise
                raise TranslatorError(str(error)) from error
        return [predictions.get(index) or Prediction(None, {}, None, "blank", {}) for index in range(len(texts))]

    def _resolve_languages(self, texts: Sequence[Text], language_names: Sequence[Any]) -> list[str]:
        if len(language_names) != len(texts):
            raise InputError(
                f"There are {len(texts)} examples, but `language` has {len(language_names)} languages. "
                "Pass one language, or one per example."
            )
        language_codes = list(map(parse_language, language_names))
        if all(language_codes) or not (self.config.source_views or self.config.saved_aggregator):
            return language_codes
        texts_without_language = [text for text, code in zip(texts, language_codes, strict=True) if not code]
        detected_codes = iter(detect_languages(lambda: texts_without_language))
        return [code or next(detected_codes) for code in language_codes]

    def _create_column_views(self, table: pd.DataFrame) -> dict[str, ViewSpec] | None:
        """Return views for columns such as `text_en`, or None. Only an explicit translator fills blank cells."""
        if not self.config.has_view_columns(table):
            return None
        return self.config.choose_translator(table).create_views(table)

    def _get_pipeline(self, language: str) -> InferencePipeline:
        if language not in self.pipelines:
            views = self.translating_config.create_language_views(language)
            self.pipelines[language] = InferencePipeline(self.ensemble, views, self.policy)
        return self.pipelines[language]

    def _calibrate_int8(self, texts: Sequence[Text]) -> None:
        """Fit the int8 scales once, on the first `texts` with at least MIN_TEXTS_FOR_INT8 elements."""
        if len(texts) >= MIN_TEXTS_FOR_INT8:
            indices = choose_calibration_rows(len(texts), len(texts), int8=True)
            self.ensemble.calibrate_precision([texts[index] for index in indices])
            self.is_int8_calibration_pending = False
            log.info("Scoring on %s.", self.ensemble.description)

    def _predict_texts(
        self, texts: Sequence[Text], languages: Sequence[str], provided_views: dict[str, ViewSpec] | None
    ) -> Iterator[tuple[int, Prediction]]:
        """Yield the index and the prediction of each non-blank text."""
        if self.is_int8_calibration_pending:
            self._calibrate_int8(list(filter(any, texts)))
        indices_by_language: dict[str, list[int]] = {}
        for index, (text, language) in enumerate(zip(texts, languages, strict=True)):
            if any(text):
                indices_by_language.setdefault(language, []).append(index)
        batches = []
        for language, indices in indices_by_language.items():
            if provided_views is None:
                pipeline = self._get_pipeline(language)
            else:
                pipeline = InferencePipeline(self.ensemble, provided_views, self.policy)
            for start in range(0, len(indices), MAX_BATCH_SIZE):
                batches.append((pipeline, language, indices[start : start + MAX_BATCH_SIZE]))
        for pipeline, batch in prefetch_batches(partial(_prepare_batch, texts), batches):
            predictions = pipeline.predict_batch(batch, has_requested_views=bool(self.config.source_views))
            converted_predictions = _convert_predictions(pipeline, batch.examples.language, predictions)
            yield from zip(batch.examples.row_indices.tolist(), converted_predictions, strict=True)


def _load_calibrated_ensemble(config: InferenceConfig, device: str, precision: str | None) -> ModelEnsemble:
    precision = str(precision or choose_precision(device.partition(":")[0], training=False))
    dtype = get_compute_dtype(precision)
    weight_dtype = dtype if precision.endswith(("-true", "64")) else None
    ensemble = config.load_ensemble().to(device, weight_dtype)
    ensemble.create_scorers(dtype)
    if any(map(ensemble.get_margin_threshold, [ORIGINAL, *config.view_names])):
        # Calibrate on a fixed sample, so that no prediction depends on earlier calls.
        ensemble.calibrate_precision(get_texts(read_examples(SAMPLE_DIRECTORY / "test.csv")))
    log.info("Scoring on %s.", ensemble.description)
    return ensemble


def _prepare_batch(
    texts: Sequence[Text], batch: tuple[InferencePipeline, str, list[int]]
) -> tuple[InferencePipeline, PreparedBatch]:
    pipeline, language, indices = batch
    examples = ExampleBatch(np.array(indices), language, build_text_table([texts[index] for index in indices]))
    return pipeline, pipeline.prepare_batch(examples)


def _convert_predictions(pipeline: InferencePipeline, language: str, batch: PredictionBatch) -> list[Prediction]:
    classes = pipeline.ensemble.classes
    scores = batch.scores
    view_probabilities = np.exp(scores.create_view_scores().log_probabilities)  # [views, classes, examples]
    view_scores: list[dict[str, ViewScores]] = [{} for _ in range(len(scores))]
    for view_index in pipeline.sort_view_indices(language):
        indices = np.flatnonzero(scores.present_mask[view_index]).tolist()
        texts = list_texts(scores.texts[view_index]) if indices else []
        probabilities = view_probabilities[view_index].T.tolist()
        for index in indices:
            text = texts[index] if len(texts[index]) > 1 else texts[index][0]
            class_probabilities = dict(zip(classes, probabilities[index], strict=True))
            view_scores[index][scores.view_names[view_index]] = ViewScores(text, class_probabilities)
    status_names = list(STATUSES)
    class_indices = pipeline.task.decode_predictions(batch.probabilities).tolist()
    predictions = []
    for index, (combined_probabilities, status) in enumerate(
        zip(batch.probabilities.tolist(), batch.statuses.tolist(), strict=True)
    ):
        label = classes[class_indices[index]]
        class_probabilities = dict(zip(classes, combined_probabilities, strict=True))
        predictions.append(
            Prediction(label, class_probabilities, language or None, status_names[status], view_scores[index])
        )
    return predictions
