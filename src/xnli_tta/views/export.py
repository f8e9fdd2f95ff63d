"""Export of views as a translations file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from xnli_tta.core.storage import FORMAT_VERSION
from xnli_tta.data.batches import list_texts
from xnli_tta.data.columns import get_text_columns
from xnli_tta.data.examples import hash_examples
from xnli_tta.data.formats.writing import write_rows
from xnli_tta.translation.fault_log import FaultLog
from xnli_tta.views.planning import iterate_blocks, iterate_language_batches
from xnli_tta.views.spec import ViewSpec

Row = list[str | int]


@dataclass
class ExportSummary:
    row_count: int = 0
    faults: FaultLog = field(default_factory=FaultLog)


def write_translations(
    examples: pd.DataFrame, views: Mapping[str, ViewSpec], temporary_path: Path, output_path: Path
) -> ExportSummary:
    """Write a row per view and distinct example to `temporary_path`, in the format of `output_path`."""
    text_columns = get_text_columns(examples.columns)
    distinct_examples = examples[~hash_examples(examples, text_columns).duplicated()]
    source_columns = [f"source_{name}" for name in text_columns]
    string_columns = ["language", "view", "view_language", *source_columns, *text_columns]
    column_types = [pa.string()] * len(string_columns) + [pa.int64()]
    summary = ExportSummary()
    rows = _iterate_rows(distinct_examples, views, summary)
    write_rows(temporary_path, output_path.name, [*string_columns, "format_version"], rows, column_types)
    return summary


def _iterate_rows(examples: pd.DataFrame, views: Mapping[str, ViewSpec], summary: ExportSummary) -> Iterator[Row]:
    for view in views.values():
        for block in iterate_blocks(examples):
            rows = _build_rows(block, view, summary.faults)
            summary.row_count += len(rows)
            yield from rows


def _build_rows(examples: pd.DataFrame, view: ViewSpec, faults: FaultLog) -> list[Row]:
    """Return the rows of `view` and add its faults to `faults`, both in the order of `examples`."""
    rows: dict[int, Row] = {}  # by row index in `examples`, as is `fault_records`
    fault_records: dict[int, tuple[str, str, bool, bool]] = {}
    for row_indices, batch in iterate_language_batches(examples, view):
        view_batch = view.source.generate_views(batch, np.ones(len(batch), bool))
        key_cells = [batch.language, view.name, view.languages[batch.language]]
        source_texts = list_texts(batch.texts)
        view_texts = list_texts(view_batch.texts)
        for index, row_index in enumerate(row_indices.tolist()):
            is_shortened = bool(view_batch.shortened_mask[index])
            is_rejected = bool(view_batch.rejected_mask[index])
            fault_records[row_index] = (batch.language, view_batch.faults.get(index, ""), is_shortened, is_rejected)
            if view_batch.present_mask[index]:
                rows[row_index] = [*key_cells, *source_texts[index], *view_texts[index], FORMAT_VERSION]
    for row_index in sorted(fault_records):
        faults.add_faults(view.name, *fault_records[row_index])
    return [rows[row_index] for row_index in sorted(rows)]
