"""The score table, which has a row per example and view, and the arrays that aggregators read."""

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from xnli_tta.aggregate.view_names import canonicalize_view_name, parse_view_name, restore_view_entries
from xnli_tta.core.settings import RunSettings
from xnli_tta.core.storage import add_format_version, create_table, open_table
from xnli_tta.data.groups import get_unique_values
from xnli_tta.errors import InputError
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK

ORIGINAL = "original"
ORACLE = "oracle"
NO_LABEL = "-1"  # unless it is a class
MIN_LOG_PROBABILITY = -30.0
MAX_BATCH_ROWS = 20_000
MAX_BATCH_LOGITS = 4_000_000
SCHEMA = pa.schema(
    dict.fromkeys(["split", "language", "id", "group", "view"], pa.string())
    | {"logits": pa.list_(pa.float32()), "label": pa.string(), "row": pa.int64(), "hash": pa.uint64()}
    | dict.fromkeys(["seen", "cut", "int8"], pa.bool_())
    | {"text": pa.list_(pa.string())}
)

ViewSubset = tuple[str, ...]  # names of views


def get_batch_size(class_count: int) -> int:
    return min(MAX_BATCH_ROWS, MAX_BATCH_LOGITS // class_count)


class ViewInfo(TypedDict):
    languages: dict[str, str]  # by the examples' language, as are the sources and the translations
    sources: dict[str, list[str]]
    oracle: bool
    text: str  # views with the same value share one translation
    translations: dict[str, int]  # the translation count per text, for each language that has a source
    passes: float  # the cost of scoring it, where the main classifier's is 1


@dataclass(frozen=True)
class ViewLogProbabilities:
    """Each view's scores for a set of examples. Examples are the last axis, for fast sums over classes."""

    views: ViewSubset
    log_probabilities: np.ndarray  # [views, classes, examples]; -inf for a missing view
    present_mask: np.ndarray  # [views, examples]

    @classmethod
    def allocate(cls, views: Sequence[str], class_count: int, example_count: int) -> ViewLogProbabilities:
        log_probabilities = np.full((len(views), class_count, example_count), -np.inf, dtype=np.float32)
        return cls(tuple(views), log_probabilities, np.zeros((len(views), example_count), dtype=bool))

    @property
    def class_count(self) -> int:
        return self.log_probabilities.shape[1]

    def add_logits(self, view_indices: np.ndarray, example_indices: np.ndarray, logits: np.ndarray) -> None:
        log_probabilities = SINGLE_LABEL_TASK.normalize_logits(logits, axis=1)
        self.log_probabilities[view_indices, :, example_indices] = np.maximum(log_probabilities, MIN_LOG_PROBABILITY)
        self.present_mask[view_indices, example_indices] = True

    def __len__(self) -> int:
        return self.present_mask.shape[1]

    def get_view_indices(self, views: Iterable[str]) -> list[int]:
        return [self.views.index(view) for view in views if view in self.views]

    def select_views(self, views: Iterable[str]) -> ViewLogProbabilities:
        indices = self.get_view_indices(views)
        names = tuple(self.views[index] for index in indices)
        return ViewLogProbabilities(names, self.log_probabilities[indices], self.present_mask[indices])

    def align_views(self, views: ViewSubset) -> ViewLogProbabilities:
        """Return a copy with exactly `views`, which must include all of `self.views`. Added views are missing."""
        aligned_scores = ViewLogProbabilities.allocate(views, self.class_count, len(self))
        indices = aligned_scores.get_view_indices(self.views)
        aligned_scores.log_probabilities[indices] = self.log_probabilities
        aligned_scores.present_mask[indices] = self.present_mask
        return aligned_scores

    def select_rows(self, rows: np.ndarray) -> ViewLogProbabilities:
        """Return a copy with only `rows`, which is a boolean mask or an array of row indices."""
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows
        return ViewLogProbabilities(
            self.views, self.log_probabilities.take(indices, axis=2), self.present_mask.take(indices, axis=1)
        )


@dataclass(frozen=True)
class ScoredSplit:
    examples: pd.DataFrame  # language, id, group, label, row, hash and seen, in the input's order
    labels: np.ndarray  # [examples]; -1 where there is none, or the model was trained on the example
    view_scores: ViewLogProbabilities
    truncated_mask: np.ndarray  # [views, examples]
    label_names: list[str]  # by index in `labels`: the model's classes, then the unknown labels

    def group_by_language(self) -> dict[str, np.ndarray]:
        codes, names = pd.factorize(self.examples["language"], sort=True)
        return {name: np.flatnonzero(codes == code).astype(np.int32) for code, name in enumerate(names)}


@dataclass(frozen=True)
class ScoreTable:
    """A scores.parquet. Its texts stay on disk."""

    path: Path
    classes: list[str]
    views: dict[str, ViewInfo]  # all but the original
    settings: RunSettings
    notes: list[str]
    view_sources: dict[str, dict[str, list[str]]]  # of every text view in the file; not filtered by `select_views`

    @classmethod
    def write(cls, path: Path, tables: Iterable[pa.Table], metadata: dict[str, Any]) -> ScoreTable:
        """Write `tables` to `path`, and return the resulting score table.

        `metadata` contains `labels` and `views`, and optionally `settings` and `notes`. It is read after `tables`.
        """
        with create_table(path, SCHEMA, "zstd") as writer:
            buffered_tables: list[pa.Table] = []
            for table in tables:
                buffered_tables.append(table.select(SCHEMA.names).cast(SCHEMA))
                if len(table) and sum(map(len, buffered_tables)) >= get_batch_size(len(table["logits"][0])):
                    writer.write_table(pa.concat_tables(buffered_tables))
                    buffered_tables.clear()
            if buffered_tables:
                writer.write_table(pa.concat_tables(buffered_tables))
            writer.add_key_value_metadata({"xnli_tta": json.dumps(add_format_version(metadata))})
        return cls.load(path)

    @classmethod
    def load(cls, path: Path) -> ScoreTable:
        with open_table(path) as (file, metadata):
            if missing_columns := set(SCHEMA.names) - set(file.schema_arrow.names):
                raise InputError(
                    f"{path} has no {min(missing_columns)} column. Run the same tta-test again to rewrite it."
                )
        views = metadata["views"]
        view_sources = {name: view["sources"] for name, view in views.items() if view.get("text", name) == name}
        return cls(
            path, metadata["labels"], views, metadata.get("settings", {}), metadata.get("notes", []), view_sources
        )

    @property
    def view_names(self) -> list[str]:
        return [ORIGINAL, *self.views]

    def select_views(self, views: Sequence[str]) -> ScoreTable:
        selected_names = {stored_name for name in views for stored_name in self._resolve_view_name(name)}
        selected_views = {name: view for name, view in self.views.items() if name in selected_names}
        settings = self.settings.copy()
        settings["experts"] = _select_keys(settings.get("experts", {}), selected_views)
        settings["expert_weights"] = _select_keys(settings.get("expert_weights", {}), selected_views)
        families = [parse_view_name(name).family for name in selected_views if name not in settings["experts"]]
        settings["views"] = restore_view_entries(dict.fromkeys(families), settings.get("views") or [])
        return replace(self, views=selected_views, settings=settings)

    def _resolve_view_name(self, name: str) -> list[str]:
        """Return the stored views that an entry of --views selects. beams:3 selects each of its hypotheses."""
        if hypotheses := [
            view for view in self.views if (parsed_name := parse_view_name(view)).rank and parsed_name.family == name
        ]:
            return hypotheses
        if name in self.view_names:
            return [name]
        if equivalent_views := [
            view for view in self.views if canonicalize_view_name(view) == canonicalize_view_name(name)
        ]:
            return equivalent_views
        raise InputError(f"--views: {self.path} has no view {name}. Choose from {', '.join(self.view_names)}.")

    def iterate_batches(self, split: str, columns: Sequence[str]) -> Iterable[pa.RecordBatch]:
        with open_table(self.path) as (file, _):
            batch_size = get_batch_size(len(self.classes))
            for batch in file.iter_batches(batch_size, columns=["split", "view", *columns], use_threads=False):
                row_mask = pc.and_(pc.equal(batch["split"], split), pc.is_in(batch["view"], pa.array(self.view_names)))
                yield batch.filter(row_mask).drop_columns("split")

    def read_split(self, name: str) -> ScoredSplit | None:
        batch_row_ids = [get_unique_values(batch["row"].to_numpy()) for batch in self.iterate_batches(name, ["row"])]
        row_ids = get_unique_values(np.concatenate(batch_row_ids))
        del batch_row_ids
        if not len(row_ids):
            return None
        scores = ViewLogProbabilities.allocate(self.view_names, len(self.classes), len(row_ids))
        truncated_mask = np.zeros_like(scores.present_mask)
        read_order = np.empty(len(row_ids), dtype=np.int32)  # each example's index in the chunks of `columns`
        columns: dict[str, list[pa.Array]] = {key: [] for key in ("language", "id", "group", "label", "hash", "seen")}
        example_count = 0
        for batch in self.iterate_batches(name, [*columns, "row", "logits", "cut"]):
            example_indices = np.searchsorted(row_ids, batch["row"])
            view_indices = pc.index_in(batch["view"], pa.array(self.view_names)).to_numpy()
            unique_indices, first_rows = np.unique(example_indices, return_index=True)
            first_rows = first_rows[~scores.present_mask[:, unique_indices].any(axis=0)]  # of new examples only
            read_order[example_indices[first_rows]] = np.arange(example_count, example_count + len(first_rows))
            example_count += len(first_rows)
            for key, chunks in columns.items():
                chunk = batch[key].take(first_rows)
                chunks.append(chunk.dictionary_encode() if key in ("language", "label") else chunk)
            logits = batch["logits"].flatten().to_numpy().reshape(-1, len(self.classes))
            scores.add_logits(view_indices, example_indices, logits)
            truncated_mask[view_indices, example_indices] = batch["cut"]
        examples = pd.DataFrame({"row": row_ids}, copy=False)
        for key in list(columns):  # one at a time, so that only one column is in memory twice
            examples[key] = pa.chunked_array(columns.pop(key)).take(read_order).to_pandas()
        examples["language"] = examples["language"].cat.set_categories(sorted(examples["language"].unique()))
        unknown_labels = set(examples["label"].cat.categories) - {*self.classes, NO_LABEL}
        label_names = [*self.classes, *sorted(unknown_labels)]
        labels = SINGLE_LABEL_TASK.encode_targets(examples["label"], label_names)
        labels = labels.astype(np.min_scalar_type(-len(label_names) - 2))  # the smallest signed type saves memory
        return ScoredSplit(examples, np.where(examples["seen"], -1, labels), scores, truncated_mask, label_names)

    def read_texts(self, rows: Sequence[int]) -> dict[int, dict[str, list[str]]]:
        """Return the texts of the test `rows`, by row and then by view."""
        texts: dict[int, dict[str, list[str]]] = {row: {} for row in rows}
        if not rows:
            return texts
        for batch in self.iterate_batches("test", ["row", "text"]):
            for record in batch.filter(np.isin(batch["row"], rows)).to_pylist():
                texts[record["row"]][record["view"]] = record["text"]
        return texts


def _select_keys(values: Mapping[str, str], keys: Container[str]) -> dict[str, str]:
    return {key: value for key, value in values.items() if key in keys}
