"""The DataModule that streams batches of examples to the ranks, and merges their part files."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import pyarrow as pa

from xnli_tta.aggregate.scores import ScoreTable
from xnli_tta.core.settings import RunSettings
from xnli_tta.data.batches import MAX_BATCH_SIZE, ExampleBatch, split_into_batches
from xnli_tta.data.overlap import hash_rows
from xnli_tta.data.stored import release_mapped_pages
from xnli_tta.errors import InputError
from xnli_tta.inference.pipeline import InferencePipeline, PreparedBatch
from xnli_tta.inference.policy import ViewSelectionPolicy
from xnli_tta.inference.prefetch import prefetch_batches
from xnli_tta.inference.scores import ScoreBatch, ScoredChunk
from xnli_tta.runtime.batch_stream import BatchStream
from xnli_tta.translation.fault_log import FaultLog
from xnli_tta.tta.parts import Part, PartWriter, concatenate_view_texts, read_part, write_part
from xnli_tta.views.spec import ViewSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chunk:
    """The unit of work: consecutive examples of one split and language, whose scores are one part file."""

    number: int  # among all chunks of the job, including finished chunks
    split: str
    language: str
    indices: np.ndarray  # row indices in the example table
    path: Path
    pipeline: InferencePipeline


@dataclass(frozen=True)
class PreparedChunk:
    chunk: Chunk
    batch: PreparedBatch
    batch_fingerprint: str


class ViewData(L.LightningDataModule):
    """Distributes unfinished chunks to the ranks. Part files are written to `folder`, shared by all ranks.

    Without a `split` column, all rows are test examples. `policy` applies only to test examples. The default
    `chunk_size` depends on the device type and, on a CPU, on the number of examples.
    """

    trainer: Any

    def __init__(
        self,
        examples: pd.DataFrame,
        views: Mapping[str, ViewSpec],
        folder: str | Path,
        chunk_size: int | None = None,
        policy: ViewSelectionPolicy | None = None,
    ) -> None:
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True
        if "split" not in examples:
            examples = examples.assign(split=pd.Categorical(["test"]).repeat(len(examples)))
        self.examples = examples
        self.views = views
        self.parts_directory = Path(folder)
        self.chunk_size = chunk_size
        self.policy = policy
        self.chunks: list[Chunk] = []
        self.classes: list[str] = []
        self.model_fingerprints: dict[str, str] = {}  # by view
        self.expected_fingerprints: dict[int, str] = {}  # by chunk number, where a part existed before scoring
        self.writer = PartWriter()

    def predict_dataloader(self) -> BatchStream[PreparedChunk]:
        trainer = self.trainer
        self._create_chunks()
        pending_indices = []
        if trainer.is_global_zero:  # ranks may read inconsistent states from a network file system
            pending_indices = [chunk.number for chunk in self.chunks if not self._is_finished(chunk)]
            if finished_count := len(self.chunks) - len(pending_indices):
                log.info("%d of %d chunks are already scored.", finished_count, len(self.chunks))
        chunk_indices = trainer.strategy.broadcast(pending_indices)[trainer.global_rank :: trainer.world_size]
        return BatchStream(len(chunk_indices), lambda: prefetch_batches(self._prepare_chunk, chunk_indices))

    def _create_chunks(self) -> None:
        trainer = self.trainer
        module = trainer.lightning_module
        module_fingerprint = module.compute_fingerprint() if trainer.is_global_zero else None
        directory = self.parts_directory / trainer.strategy.broadcast(module_fingerprint)
        pipeline = InferencePipeline(module.ensemble, self.views)
        test_pipeline = replace(pipeline, policy=self.policy)
        chunk_size = self.chunk_size or (None if self._is_on_cpu() else MAX_BATCH_SIZE)
        self.classes = module.ensemble.classes
        self.model_fingerprints = {name: module.ensemble.get_fingerprint(name) for name in pipeline.view_names}
        self.expected_fingerprints = {}
        self.chunks = []
        for split, language, part_index, indices in split_into_batches(self.examples, chunk_size):
            path = directory / f"{split}-{language}-{part_index:06}.parquet"
            chunk_pipeline = test_pipeline if split == "test" else pipeline
            self.chunks.append(Chunk(len(self.chunks), split, language, indices, path, chunk_pipeline))

    def _is_on_cpu(self) -> bool:
        return self.trainer.strategy.root_device.type == "cpu"

    def _read_examples(self, chunk: Chunk) -> ExampleBatch:
        release_mapped_pages()
        return ExampleBatch.from_table(self.examples, chunk.indices, chunk.language)

    def _is_finished(self, chunk: Chunk) -> bool:
        """Return True if `chunk` has a current part without rejected translations, which a rerun must retry."""
        if (part := read_part(chunk.path, with_texts=False)) is None:
            return False
        self.expected_fingerprints[chunk.number] = chunk.pipeline.get_fingerprint(self._read_examples(chunk))
        return part.batch_fingerprint == self.expected_fingerprints[chunk.number] and not part.scores.faults

    def _prepare_chunk(self, chunk_index: int) -> PreparedChunk:
        chunk = self.chunks[chunk_index]
        examples = self._read_examples(chunk)
        part = read_part(chunk.path)
        cached_scores = part.get_reusable_scores(self.model_fingerprints) if part else None
        batch = chunk.pipeline.prepare_batch(examples, cached_scores)
        return PreparedChunk(chunk, batch, chunk.pipeline.get_fingerprint(examples))

    def save_scores(self, prepared_chunk: PreparedChunk, scores: ScoreBatch) -> None:
        part = Part(scores, prepared_chunk.batch_fingerprint, list(self.model_fingerprints.values()))
        if self._is_on_cpu():  # no core is idle for a writer thread, and SIGKILL then loses no finished chunk
            write_part(prepared_chunk.chunk.path, part)
        else:
            self.writer.submit_part(prepared_chunk.chunk.path, part)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # the scorer copies the tokens

    def on_exception(self, exception: BaseException) -> None:
        try:
            self.writer.flush_parts()
        except InputError as error:  # must not replace `exception`
            log.warning("%s", error)

    def teardown(self, stage: str) -> None:
        self.writer.flush_parts()
        self.trainer.strategy.barrier()  # waits until every rank has written its parts

    def release_examples(self) -> None:
        """Drop the references to the examples, which the Trainer would otherwise keep alive through this object."""
        self.examples = pd.DataFrame()
        self.views = {}
        self.chunks = []

    def _read_current_part(self, chunk: Chunk, with_texts: bool = False) -> Part | None:
        part = read_part(chunk.path, with_texts)
        if part and part.batch_fingerprint == self.expected_fingerprints.get(chunk.number, part.batch_fingerprint):
            return part
        return None

    def read_scores(self, with_texts: bool = False) -> Iterator[ScoredChunk]:
        """Yield each chunk's scores, after `Trainer.predict`."""
        for chunk in self.chunks:
            if (part := self._read_current_part(chunk, with_texts)) is None:
                missing_count = sum(part is None for part in map(self._read_current_part, self.chunks))
                raise InputError(
                    f"{missing_count} of {len(self.chunks)} chunks have no scores under {self.parts_directory}. Remove "
                    "--trainer.limit_predict_batches (use --data.limit for a subset), check that all nodes share the "
                    "directory, and rerun the command."
                )
            yield ScoredChunk(chunk.language, chunk.indices, part.scores)

    def scores(
        self, path: Path | None = None, settings: RunSettings | None = None, notes: list[str] | None = None
    ) -> ScoreTable:
        """Concatenate the parts into a score table, and write rejected translations to its directory."""
        path = path or self.parts_directory / "scores.parquet"
        metadata = {
            "labels": self.classes,
            "views": {name: view.get_info() for name, view in self.views.items()},
            "settings": {**(settings or {}), "int8_scores": 0},
            "notes": list(notes or []),
        }
        tables = self._build_score_tables(metadata, path.with_name("bad_translations.jsonl"))
        return ScoreTable.write(path, tables, metadata)

    def _build_score_tables(self, metadata: dict[str, Any], faults_path: Path) -> Iterator[pa.Table]:
        """Yield a table per chunk, and update `metadata` with the int8 count and the fault notes."""
        fault_log = FaultLog()
        for chunk, (language, indices, scores) in zip(self.chunks, self.read_scores(with_texts=True), strict=True):
            scores.record_faults(language, fault_log)
            metadata["settings"]["int8_scores"] += int(scores.int8_mask.sum())
            # Slice first: taking from a chunked Arrow column would concatenate all of it.
            rows = self.examples.iloc[indices[0] : indices[-1] + 1].iloc[indices - indices[0]]
            yield _build_score_table(rows, scores, chunk.pipeline.sort_view_indices(language))
            release_mapped_pages()
        metadata["notes"] += fault_log.write_report(faults_path)


def _build_score_table(rows: pd.DataFrame, scores: ScoreBatch, view_order: list[int]) -> pa.Table:
    """Return a row per present score, sorted by example and then by `view_order`."""
    ordered_view_indices = np.array(view_order)
    example_indices, order_indices = np.nonzero(scores.present_mask[ordered_view_indices].T)
    view_indices = ordered_view_indices[order_indices]
    example_columns = {
        name: pa.array(rows[name].astype("str")) for name in ("split", "language", "id", "group", "label")
    }
    example_columns["row"] = rows.index.to_numpy()
    example_columns["hash"] = hash_rows(rows)
    example_columns["seen"] = rows.get("seen", np.zeros(len(rows), bool))
    logits = scores.logits[view_indices, example_indices]
    texts = concatenate_view_texts(scores)
    segments = pa.concat_arrays([column.combine_chunks() for column in texts.columns])
    segment_indices = (view_indices * len(scores) + example_indices)[:, None] + len(texts) * np.arange(
        texts.num_columns
    )
    score_columns = {
        "view": pa.array(scores.view_names).take(view_indices),
        "logits": pa.FixedSizeListArray.from_arrays(logits.ravel(), logits.shape[1]),
        "cut": pa.array(scores.truncated_mask[view_indices, example_indices]),
        "int8": pa.array(scores.int8_mask[view_indices, example_indices]),
        "text": pa.FixedSizeListArray.from_arrays(segments.take(segment_indices.ravel()), texts.num_columns),
    }
    table = pa.table(example_columns).take(example_indices)
    for name, column in score_columns.items():
        table = table.append_column(name, column)
    return table
