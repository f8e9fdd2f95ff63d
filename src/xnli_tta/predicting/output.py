"""The file that `predict` writes: the input's rows, unchanged, with their predictions."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from xnli_tta.data.formats.cells import Column
from xnli_tta.data.formats.rows import ROW_BATCH_SIZE, get_file_format
from xnli_tta.data.formats.writing import SEPARATORS, require_writable_format, write_columns
from xnli_tta.data.labels import get_class_key
from xnli_tta.data.sources import Source
from xnli_tta.errors import InputError
from xnli_tta.inference.predictions import STATUS_CODES, STATUSES
from xnli_tta.options import DataOptions
from xnli_tta.predicting.passthrough import read_input_columns
from xnli_tta.tasks.protocol import Task
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK

log = logging.getLogger(__name__)

PROBABILITY_DECIMALS = 6


@dataclass(frozen=True)
class Predictions:
    examples: pd.DataFrame  # indexed by their row numbers in the input, ascending
    classes: list[str]
    probabilities: np.ndarray  # [examples, classes]; NaN for a blank example
    statuses: np.ndarray  # [examples], as indices into STATUSES
    has_detected_languages: bool = False
    task: Task = SINGLE_LABEL_TASK

    def get_blank_mask(self, row_slice: slice) -> np.ndarray:
        return self.statuses[row_slice] == STATUS_CODES["blank"]

    def compute_class_indices(self, row_slice: slice) -> pa.Array:
        """Return the index of each row's most probable class, or null for a blank row."""
        return pa.array(
            self.task.decode_predictions(self.probabilities[row_slice]), mask=self.get_blank_mask(row_slice)
        )

    def build_schema(self) -> pa.Schema:
        fields = [("prediction", pa.string())]
        fields += [(f"p_{name}", pa.float64()) for name in self.classes]
        fields.append(("status", pa.string()))
        if self.has_detected_languages:
            fields.append(("detected_language", pa.string()))
        return pa.schema(fields)

    def build_columns(self, row_slice: slice) -> list[pa.Array]:
        """Return the columns of `build_schema` for the rows in `row_slice`."""
        blank_mask = self.get_blank_mask(row_slice)
        probabilities = self.probabilities[row_slice].astype(np.float64).round(PROBABILITY_DECIMALS)
        columns = [pa.array(self.classes, pa.string()).take(self.compute_class_indices(row_slice))]
        columns += [pa.array(column, mask=blank_mask) for column in probabilities.T]
        columns.append(pa.array(list(STATUSES)).take(self.statuses[row_slice]))
        if self.has_detected_languages:
            languages = self.examples["language"].iloc[row_slice].to_numpy(object)
            columns.append(pa.array(languages, pa.string(), mask=blank_mask))
        return columns

    def count_statuses(self) -> dict[str, int]:
        return dict(zip(STATUSES, np.bincount(self.statuses, minlength=len(STATUSES)).tolist(), strict=True))

    def format_counts(self) -> str:
        return "; ".join(f"{count:,} {STATUSES[status]}" for status, count in self.count_statuses().items() if count)


def assign_kaggle_class_ids(classes: Sequence[str], labels: Sequence[str]) -> list[int]:
    """Return the integer of each class: its name if all names are integers, otherwise its index in `labels`."""
    if all(name.removeprefix("-").isdecimal() for name in classes):
        return list(map(int, classes))
    label_keys = list(map(get_class_key, labels))
    if sorted(label_keys) != sorted(map(get_class_key, classes)):
        raise InputError(
            "--format kaggle writes integers. Specify the competition's class order with --data.labels, "
            f"which must list these classes: {', '.join(classes)}."
        )
    return [label_keys.index(get_class_key(name)) for name in classes]


def write_kaggle_submission(
    predictions: Predictions, class_numbers: Sequence[int], staged_path: Path, output_path: Path
) -> None:
    example_ids = predictions.examples["id"]
    class_number_array = pa.array(class_numbers, pa.int64())
    row_slices = (slice(start, start + ROW_BATCH_SIZE) for start in range(0, len(example_ids), ROW_BATCH_SIZE))
    batches = (
        [example_ids.iloc[row_slice].tolist(), class_number_array.take(predictions.compute_class_indices(row_slice))]
        for row_slice in row_slices
    )
    schema = pa.schema({"id": pa.string(), "prediction": pa.int64()})
    write_columns(staged_path, output_path.name, schema, batches, byte_order_mark=False)


def deduplicate_names(column_names: Sequence[str]) -> list[str]:
    """Append _2, _3, ... to each name that duplicates an earlier name."""
    unique_names: dict[str, None] = {}
    last_suffixes: dict[str, int] = {}
    for name in column_names:
        candidate = name
        while candidate in unique_names:
            last_suffixes[name] = last_suffixes.get(name, 1) + 1
            candidate = f"{name}_{last_suffixes[name]}"
        unique_names[candidate] = None
    return list(unique_names)


def require_column_capacity(source: Source, options: DataOptions, class_count: int, output_path: Path) -> None:
    """Raise InputError if `output_path` is xlsx and the input and prediction columns exceed its column limit."""
    if get_file_format(output_path) == ".xlsx":
        input_schema, _ = read_input_columns(source, options, np.empty(0, int), is_typed=False)
        require_writable_format(
            output_path, column_count=len(input_schema) + class_count + len(("prediction", "status"))
        )


def _append_predictions(batches: Iterator[Sequence[Column]], predictions: Predictions) -> Iterator[list[Column]]:
    start = 0
    for columns in batches:
        stop = start + len(columns[0])
        yield [*columns, *predictions.build_columns(slice(start, stop))]
        start = stop


def write_predictions(
    predictions: Predictions, source: Source, options: DataOptions, staged_path: Path, output_path: Path
) -> None:
    """Write the input columns and the prediction columns to `staged_path`, in the format of `output_path`."""
    file_format = get_file_format(output_path)
    row_numbers = predictions.examples.index.to_numpy()
    input_schema, batches = read_input_columns(source, options, row_numbers, is_typed=file_format == ".parquet")
    added_schema = predictions.build_schema()
    column_names = deduplicate_names(input_schema.names + added_schema.names)
    added_names = column_names[len(input_schema) :]
    if added_names != added_schema.names:
        log.info("To avoid duplicate column names, the prediction columns are named: %s.", ", ".join(added_names))
    if file_format in (*SEPARATORS, ".xlsx"):  # these formats allow duplicate names
        column_names = input_schema.names + added_names
    schema = pa.schema(zip(column_names, input_schema.types + added_schema.types, strict=True))
    write_columns(staged_path, output_path.name, schema, _append_predictions(batches, predictions))
