"""The view source of `--views NAME=module:function`: a user's function `(texts, language) -> texts`."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from xnli_tta.core.plugins import Plugin, convert_plugin_errors
from xnli_tta.data.batches import ExampleBatch
from xnli_tta.errors import InputError
from xnli_tta.views.protocol import ViewBatch, replace_rows

RETURN_CONTRACT = "Return a list with one string, or None, for each text."


@dataclass(frozen=True)
class FunctionSource:
    view_name: str
    plugin: Plugin
    languages: Sequence[str]
    is_deferred = True

    def describe_origins(self, language: str) -> list[str]:
        return [describe_function(self.plugin)]

    def get_fingerprint(self, examples: ExampleBatch) -> str:
        return self.plugin.fingerprint

    def generate_views(self, examples: ExampleBatch, requested_mask: np.ndarray) -> ViewBatch:
        """Return the function's outputs. Reject an example if any of its segments maps to None or a blank string."""
        available_mask = np.ones(len(examples), bool)
        indices = np.flatnonzero(requested_mask)
        if not len(indices):
            return ViewBatch.from_texts(examples.texts, available_mask, requested_mask)
        columns = examples.texts.take(indices).columns
        segments = pa.concat_arrays([column.combine_chunks() for column in columns]).dictionary_encode()
        outputs = self._transform_texts(segments.dictionary.to_pylist(), examples.language).take(segments.indices)
        rejected_mask = np.zeros(len(examples), bool)
        missing_mask = outputs.is_null().to_numpy(zero_copy_only=False).reshape(len(columns), -1)  # [segments, indices]
        rejected_mask[indices] = missing_mask.any(axis=0)
        outputs = outputs.fill_null("")
        output_columns = [outputs.slice(start, len(indices)) for start in range(0, len(outputs), len(indices))]
        texts = replace_rows(examples.texts, indices, pa.table(output_columns, names=examples.texts.column_names))
        shortened_mask = np.zeros(len(examples), bool)
        return ViewBatch(texts, requested_mask & ~rejected_mask, available_mask, rejected_mask, shortened_mask)

    @property
    def _flag(self) -> str:
        return f"--views {self.view_name}={self.plugin.reference}"

    def _transform_texts(self, texts: list[str], language: str) -> pa.Array:
        """Return the output for each of the distinct `texts`, or null. Empty texts are not passed to the function."""
        inputs = list(filter(None, texts))
        outputs = self._call_function(inputs, language) if inputs else []
        outputs_by_input = dict(zip(inputs, map(self._read_output, outputs), strict=True))
        try:
            return pa.array([outputs_by_input.get(text, "") for text in texts], pa.large_string())
        except UnicodeEncodeError as error:
            raise InputError(
                f"{self._flag} returned a string with a lone surrogate. Return valid Unicode text."
            ) from error

    def _call_function(self, texts: list[str], language: str) -> list[object]:
        context = f"{self._flag} failed on {len(texts):,} texts in {language}"
        with convert_plugin_errors(InputError, context):
            result = self.plugin.target(list(texts), language)  # a copy, which the function may modify
        if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | Set | pd.DataFrame):
            raise InputError(f"{self._flag} returned a value of type {type(result).__name__}. {RETURN_CONTRACT}")
        with convert_plugin_errors(InputError, context):  # a generator's code runs here
            outputs = list(result)
        if len(outputs) != len(texts):
            raise InputError(
                f"{self._flag} returned {len(outputs):,} results for {len(texts):,} texts. {RETURN_CONTRACT}"
            )
        return outputs

    def _read_output(self, output: object) -> str | None:
        if isinstance(output, str):
            return output if output.strip() else None
        if pd.isna(output) is True:  # None, NaN or pd.NA
            return None
        raise InputError(f"{self._flag} returned an item of type {type(output).__name__}. {RETURN_CONTRACT}")


def describe_function(plugin: Plugin) -> str:
    return f"{plugin.reference} at {plugin.fingerprint[:8]}"
