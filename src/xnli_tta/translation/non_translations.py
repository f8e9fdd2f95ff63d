"""Detection of outputs that are not translations: error cells, placeholders, outage messages and refusals.

The same check applies to translator functions, their caches, view columns and translations files.
"""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import regex

from xnli_tta.data.languages import UNKNOWN_LANGUAGE
from xnli_tta.data.stored import get_text_bytes
from xnli_tta.translation.checks import has_letters
from xnli_tta.translation.language_tables import get_relative_length
from xnli_tta.translation.messages import COMBINED_MESSAGE_PATTERN, classify_message

type Texts = Sequence[str] | pa.Array

REPEATED_OUTPUT = "repeated output"
MIN_SHARING_SOURCES = 3
MAX_COMPARED_SOURCES = 24
MIN_COLUMNAR_ROWS = 64  # on fewer rows, compiling the pattern in Arrow is slower than matching in Python
DIGIT_PATTERN = re.compile(r"[0-9]")
IDENTIFIER_PATTERN = re.compile(r"(?<![\w-])[A-Za-z_-]*+[0-9][\w-]*", re.ASCII)  # a count, timestamp or id
ARROW_IDENTIFIER_PATTERN = r"(^|[^\w-])[A-Za-z_-]*[0-9][\w-]*"  # the equivalent for RE2, which has no lookbehind
NON_LETTER_PATTERN = regex.compile(r"[^\p{L}\p{M}]+")


class RepetitionRule(NamedTuple):
    """An output is rejected if the sources that share it meet all of these bounds."""

    min_count: int
    min_share: float  # of all sources in their language
    min_length: int  # of the output or the median source, in characters of English
    max_similarity: float  # the mean Jaccard index of character n-grams, over pairs of sources
    min_length_ratio: float = 1.0  # of the longest source to the shortest


# Short synonyms ("Genial", "Muy bien") and paraphrases do share a translation, so their thresholds are higher.
REPETITION_RULES = (
    RepetitionRule(MIN_SHARING_SOURCES, min_share=0.0, min_length=25, max_similarity=0.08, min_length_ratio=1.3),
    RepetitionRule(8, min_share=0.0, min_length=22, max_similarity=0.08),
    RepetitionRule(6, min_share=0.1, min_length=22, max_similarity=0.6),
    RepetitionRule(16, min_share=0.5, min_length=0, max_similarity=0.6),
)


@dataclass(frozen=True)
class SharedOutput:
    """One output, and the sources that produced it."""

    text: str
    sources: Sequence[str]
    total_count: int  # of sources with any output
    unlisted_count: int = 0  # of additional sources whose text is unavailable

    def is_non_translation(self, source_language: str, target_language: str) -> bool:
        """Return True if one of `REPETITION_RULES` matches."""
        sources = sorted(set(map(_normalize_source, self.sources)) - {""})
        source_count = len(sources) + self.unlisted_count
        if source_count < MIN_SHARING_SOURCES or not sources or not has_letters(get_output_key(self.text)):
            return False
        lengths = [len(source) / get_relative_length(source_language) for source in sources]
        reference_length = max(statistics.median(lengths), len(self.text) / get_relative_length(target_language))
        # Sources of unknown language may be one text in several languages, which have low n-gram similarity.
        rules = REPETITION_RULES[2:] if source_language == UNKNOWN_LANGUAGE else REPETITION_RULES
        similarity = _compute_similarity(sources, source_language)
        return any(
            source_count >= max(rule.min_count, rule.min_share * self.total_count)
            and reference_length >= rule.min_length
            and similarity <= rule.max_similarity
            and max(lengths) >= rule.min_length_ratio * min(lengths)
            for rule in rules
        )


def get_output_key(text: str) -> str:
    """Return `text` without the numbers and ids that vary between instances of one message."""
    return (IDENTIFIER_PATTERN.sub("", text) if DIGIT_PATTERN.search(text) else text).strip()


def compute_output_keys(outputs: pa.LargeStringArray) -> pa.Array:
    """Return `get_output_key` of each output, using vectorized operations."""
    lengths, text_bytes = get_text_bytes(outputs)
    digit_offsets = np.flatnonzero(np.frombuffer(text_bytes, np.uint8) - ord("0") < 10)  # smaller bytes wrap around
    digit_mask = np.zeros(len(outputs), bool)
    digit_mask[np.searchsorted(np.cumsum(lengths), digit_offsets, side="right")] = True
    if digit_mask.any():
        masked_outputs = pc.replace_substring_regex(outputs.filter(digit_mask), ARROW_IDENTIFIER_PATTERN, r"\1")
        outputs = pc.replace_with_mask(outputs, pa.array(digit_mask), masked_outputs)
    return pc.utf8_trim_whitespace(outputs)


def find_non_translations(sources: Texts, outputs: Texts, source_language: str, target_language: str) -> dict[int, str]:
    """Return the reason for each index at which `outputs` is not a translation of `sources`."""
    source_array = pa.array(sources, pa.large_string())
    output_array = pa.array(outputs, pa.large_string())
    indices, message_mask = _find_candidates(output_array, source_array)
    if not len(indices):
        return {}
    reasons = _check_candidates(
        source_array.take(indices).to_pylist(),
        output_array.take(indices).to_pylist(),
        message_mask,
        pc.count_distinct(source_array).as_py(),
        source_language,
        target_language,
    )
    return {int(indices[index]): reason for index, reason in reasons.items()}


def _find_candidates(outputs: pa.Array, sources: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of outputs that are shared or match a message pattern, and a mask of the matches."""
    if len(outputs) < MIN_COLUMNAR_ROWS:
        return np.arange(len(outputs)), np.ones(len(outputs), dtype=bool)
    key_indices = compute_output_keys(outputs).dictionary_encode().indices.to_numpy()
    is_shared = np.bincount(key_indices)[key_indices] >= MIN_SHARING_SOURCES
    if is_shared.any():  # one premise has several hypotheses, so only distinct sources are counted
        shared_keys = key_indices[is_shared].astype(np.int64)
        source_indices = sources.filter(is_shared).dictionary_encode().indices.to_numpy()
        distinct_pairs = pd.unique(shared_keys * len(sources) + source_indices)
        source_counts = np.bincount(distinct_pairs // len(sources))
        is_shared[is_shared] = source_counts[shared_keys] >= MIN_SHARING_SOURCES
    message_mask = pc.match_substring_regex(outputs, COMBINED_MESSAGE_PATTERN).to_numpy(zero_copy_only=False)
    indices = np.flatnonzero(is_shared | message_mask)
    return indices, message_mask[indices]


def _check_candidates(
    sources: Sequence[str],
    outputs: Sequence[str],
    message_mask: np.ndarray,
    total_count: int,
    source_language: str,
    target_language: str,
) -> dict[int, str]:
    reasons = {}
    for index in np.flatnonzero(message_mask).tolist():
        if reason := classify_message(sources[index], outputs[index], source_language, target_language):
            reasons[index] = reason

    keys = list(map(get_output_key, outputs))
    groups: dict[str, list[int]] = {key: [] for key, count in Counter(keys).items() if count >= MIN_SHARING_SOURCES}
    for index, key in enumerate(keys):
        if key in groups:
            groups[key].append(index)
    for indices in groups.values():
        # An output that is rejected as a message for at least half of its sources is rejected for all of them.
        rejected_indices = [index for index in indices if index in reasons and has_letters(outputs[index])]
        if 2 * len(rejected_indices) >= len(indices):
            reasons |= dict.fromkeys(indices, reasons[rejected_indices[0]])
            continue
        distinct_sources = list({sources[index] for index in indices})
        if len(distinct_sources) < MIN_SHARING_SOURCES:
            continue
        shared_output = SharedOutput(outputs[indices[0]], distinct_sources, total_count)
        if shared_output.is_non_translation(source_language, target_language):
            reasons = dict.fromkeys(indices, REPEATED_OUTPUT) | reasons
    return reasons


def _normalize_source(source: str) -> str:
    return NON_LETTER_PATTERN.sub(" ", get_output_key(source).casefold()).strip()


def _compute_similarity(sources: Sequence[str], language: str) -> float:
    ngram_size = 2 if get_relative_length(language) < 0.6 else 3  # a CJK character is roughly a syllable
    stride = math.ceil(len(sources) / MAX_COMPARED_SOURCES)
    sample = sources[::stride]
    ngram_sets = [
        {text[start : start + ngram_size] for start in range(max(1, len(text) - ngram_size + 1))} for text in sample
    ]
    pairs = itertools.combinations(ngram_sets, 2)
    similarities = [len(first_set & second_set) / len(first_set | second_set) for first_set, second_set in pairs]
    return statistics.fmean(similarities) if similarities else 0.0
