"""Predicting for a whole file. Jobs use the Trainer and resume from part files, unless they are small."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from xnli_tta.aggregate.scores import ORIGINAL
from xnli_tta.core.ownership import get_fault_log_path
from xnli_tta.data.batches import ExampleBatch, split_into_batches
from xnli_tta.data.columns import get_text_columns
from xnli_tta.data.examples import LoadedExamples, is_blank, is_text_column, load_examples
from xnli_tta.data.formats.writing import require_writable_format, require_writable_output
from xnli_tta.data.sources import Source
from xnli_tta.data.stored import take_rows
from xnli_tta.errors import InputError
from xnli_tta.inference.config import InferenceConfig
from xnli_tta.inference.pipeline import InferencePipeline
from xnli_tta.inference.policy import ViewSelectionPolicy
from xnli_tta.inference.predictions import STATUS_CODES
from xnli_tta.inference.scores import ScoredChunk
from xnli_tta.options import DataOptions
from xnli_tta.predicting.output import Predictions
from xnli_tta.predicting.priors import fit_class_priors
from xnli_tta.runtime.launch import is_multi_process_launch
from xnli_tta.runtime.locks import get_scratch_directory, lock_output_file
from xnli_tta.translation.fault_log import FaultLog
from xnli_tta.translation.plan import TranslationPlan
from xnli_tta.views.planning import plan_views
from xnli_tta.views.spec import ViewSpec
lazy from xnli_tta.core.devices import choose_device_type, prepare_process
lazy from xnli_tta.tta.job import ScoringJob

log = logging.getLogger(__name__)

MAX_DIRECT_EXAMPLE_COUNT = 16  # up to this count, Trainer and weight set-up take longer than scoring


@dataclass(frozen=True, kw_only=True)
class FileJob:
    config: InferenceConfig
    source: Source
    source_fingerprint: str  # computed when the source was read
    loaded: LoadedExamples  # all rows, indexed by their row numbers in the input
    examples: pd.DataFrame  # the non-blank rows
    views: dict[str, ViewSpec]
    policy: ViewSelectionPolicy
    plan: TranslationPlan | None
    overwrite: bool
    class_priors: np.ndarray | None

    @classmethod
    def read_input(
        cls,
        input_argument: str,
        output_path: Path | None,
        overwrite: bool,
        data_options: DataOptions,
        config: InferenceConfig,
        translations: Sequence[str],
        adaptive: bool,
        class_priors: np.ndarray | None = None,
    ) -> FileJob:
        source = Source.parse(input_argument, "test")
        config.require_saved_aggregator(adaptive)
        if class_priors is not None and config.saved_aggregator:
            raise InputError(
                "--class_priors cannot change a fitted --aggregator. Refit it with aggregate --run RUN --class_priors, "
                "or remove --aggregator to correct the mean of the views."
            )
        if output_path:
            require_writable_output(output_path, overwrite)
        loaded_examples = load_examples(source, data_options, labelled=False)
        source_fingerprint = source.compute_fingerprint()
        if output_path:
            require_writable_format(output_path, len(loaded_examples.table))
        examples = take_rows(loaded_examples.table, np.flatnonzero(~is_blank(loaded_examples.table)), is_text_column)
        config.require_input_kind(get_text_columns(examples.columns))
        config = config.choose_translator(examples, translations)
        views = config.create_views(examples, translations)
        return cls(
            config=config,
            source=source,
            source_fingerprint=source_fingerprint,
            loaded=loaded_examples,
            examples=examples,
            views=views,
            policy=config.create_policy(list(views), adaptive),
            plan=plan_views(examples, views),
            overwrite=overwrite,
            class_priors=class_priors,
        )

    def require_unchanged_source(self) -> None:
        if self.source.compute_fingerprint() != self.source_fingerprint:
            raise InputError(f"--input {self.source} changed while it was being labelled. Run the command again.")

    def format_summary(self) -> str:
        row_counts = self.examples["language"].value_counts()
        language_summary = ", ".join(f"{language} {row_count:,}" for language, row_count in row_counts.items())
        view_names = ", ".join([ORIGINAL, *self.views])
        method = "adaptive" if self.policy.adaptive else self.policy.aggregator.method
        lines = [
            f"Rows: {language_summary}; blank {len(self.loaded.table) - len(self.examples):,}",
            f"Model: {self.config.checkpoint_argument}. Views: {view_names}. Method: {method}.",
        ]
        for name, view in self.views.items():
            if unrouted_languages := view.list_unrouted_languages():
                lines.append(f"No route to the view {name} from: {', '.join(unrouted_languages)}")
        if self.plan:
            lines.append(self.plan.format_summary())
        return "\n".join(lines)

    @contextmanager
    def compute_predictions(
        self, output_path: Path, trainer_options: dict[str, Any] | None, int8: bool
    ) -> Iterator[Predictions | None]:
        """Yield the predictions, or None on non-zero ranks. Remove the part files if the `with` block succeeds."""
        if len(self.examples) <= MAX_DIRECT_EXAMPLE_COUNT and not trainer_options and not is_multi_process_launch():
            with self._lock_output(output_path):
                yield self._predict_without_trainer(output_path)
            return

        job = ScoringJob.from_config(self.config, self.views, self.plan, trainer_options, int8)
        if not job.trainer.is_global_zero:
            job.score_examples(self.examples, get_scratch_directory(output_path), self.policy)
            yield None
            return
        with self._lock_output(output_path):
            yield self._predict_with_trainer(job, output_path)

    @contextmanager
    def _lock_output(self, output_path: Path) -> Iterator[None]:
        with lock_output_file(output_path):
            require_writable_output(output_path, self.overwrite)  # another job may have finished since the first check
            yield

    def _predict_without_trainer(self, output_path: Path) -> Predictions:
        """Score the examples in the weights' stored precision, with no Trainer and no part files."""
        prepare_process()
        device = choose_device_type()
        if self.plan:
            log.info("%s", self.plan.format_summary())
            self.plan.translator.device = device
        ensemble = self.config.load_ensemble().to(device)
        ensemble.create_scorers(dtype=None)
        log.info("Scoring on %s.", ensemble.description)
        pipeline = InferencePipeline(ensemble, self.views, self.policy)
        chunks = []
        for _, language, _, indices in split_into_batches(self.examples.assign(split="test"), None):
            batch = pipeline.prepare_batch(ExampleBatch.from_table(self.examples, indices, language))
            chunks.append(ScoredChunk(language, indices, pipeline.score_batch(batch)))
        if self.class_priors is not None:
            pipeline = replace(pipeline, policy=fit_class_priors(self.examples, chunks, self.class_priors))
        return self._combine_scores(pipeline, chunks, output_path)

    def _predict_with_trainer(self, job: ScoringJob, output_path: Path) -> Predictions:
        view_data = job.score_examples(self.examples, get_scratch_directory(output_path), self.policy)
        pa.default_memory_pool().release_unused()  # the writer cannot reuse memory that the worker threads freed
        if self.class_priors is None:
            pipeline = InferencePipeline(job.ensemble, self.views, self.policy)
            return self._combine_scores(pipeline, view_data.read_scores(), output_path)
        policy = fit_class_priors(self.examples, view_data.read_scores(), self.class_priors)
        pipeline = InferencePipeline(job.ensemble, self.views, policy)
        job.restore_scorers()
        chunks = _rescore_chunks(pipeline, view_data.read_scores(with_texts=True))
        return self._combine_scores(pipeline, chunks, output_path)

    def _combine_scores(
        self, pipeline: InferencePipeline, chunks: Iterable[ScoredChunk], output_path: Path
    ) -> Predictions:
        all_rows = self.loaded.table
        classes = pipeline.ensemble.classes
        probabilities = np.full((len(all_rows), len(classes)), np.nan, dtype=np.float32)
        statuses = np.full(len(all_rows), STATUS_CODES["blank"], np.int8)
        row_numbers = all_rows.index.to_numpy()
        scored_counts = np.zeros(len(pipeline.view_names), int)
        truncated_count = 0
        fault_log = FaultLog()
        is_translating = bool(self.config.source_views)
        for language, indices, scores in chunks:
            batch = pipeline.combine_scores(language, scores, is_translating)
            output_indices = np.searchsorted(row_numbers, self.examples.index[indices])
            probabilities[output_indices] = batch.probabilities
            statuses[output_indices] = batch.statuses
            scored_counts += scores.present_mask.sum(axis=1)
            truncated_count += int(scores.truncated_mask.sum())
            scores.record_faults(language, fault_log)
        for note in fault_log.write_report(get_fault_log_path(output_path)):
            log.info("%s", note)
        count_summary = ", ".join(
            f"{name} {count:,}" for name, count in zip(pipeline.view_names, scored_counts, strict=True)
        )
        log.info("Views scored: %s. Texts truncated at the length limit: %s.", count_summary, f"{truncated_count:,}")
        return Predictions(all_rows, classes, probabilities, statuses, self.loaded.has_detected_languages)


def _rescore_chunks(pipeline: InferencePipeline, chunks: Iterable[ScoredChunk]) -> Iterator[ScoredChunk]:
    """Rescore the examples whose margin is low under `pipeline.policy`, which was fitted after they were scored."""
    for chunk in chunks:
        pipeline.rescore_low_margins(chunk.language, chunk.scores)
        yield chunk
