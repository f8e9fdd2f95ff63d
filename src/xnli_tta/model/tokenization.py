"""Tokenizing columns of text into packed arrays. Each distinct sentence is tokenized once."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xnli_tta.data.text import Text, build_token_escaper
from xnli_tta.model.tokens import Tokens

TOKENIZER_BATCH_SIZE = 8192  # bounds the memory of the tokenizer's Encoding objects
PROBE_TEXT = ("The first text, 1.", "a second one")
# transformers stores each call's truncation settings in the shared backend. The backend is parallel internally.
tokenizer_lock = threading.Lock()


class Segment(NamedTuple):
    """One element of a tokenizer's template: a special token, or one sequence of the text or pair."""

    side: int | None  # the sequence index, or None for a special token
    token_id: int
    type_id: int


class TextEncoder:
    """Produce the same tokens as calling `tokenizer`, without a Python object for each row. Thread-safe."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special_tokens = [token for token in tokenizer.all_special_tokens if len(token) > 1]
        self.escape_special_tokens = build_token_escaper(self.special_tokens)
        self.pad_id = tokenizer.pad_token_id or 0
        self.templates: dict[int, list[Segment] | None] = {}  # by the sequence count

    def encode_texts(self, texts: pa.Table | Sequence[Text], max_length: int) -> Tokens:
        """Tokenize a table of one or two string columns, or tuples of one or two strings."""
        if not len(texts):
            empty_array = np.empty(0, np.int64)
            return Tokens({"input_ids": empty_array}, empty_array, empty_array, empty_array.astype(bool), self.pad_id)
        sentences, sentence_indices = deduplicate_sentences(texts)
        concatenated_text = "\0".join(sentences)
        if any(token in concatenated_text for token in self.special_tokens):
            sentences = list(map(self.escape_special_tokens, sentences))
        with tokenizer_lock:
            template = self.get_template(len(sentence_indices))
            if template:
                tokens = self.apply_template(template, sentences, sentence_indices)
            else:
                tokens = self.call_tokenizer(sentences, sentence_indices, truncation=False)
            truncated_mask = tokens.lengths > max_length
            if not truncated_mask.any():
                return tokens
            truncated_tokens = self.call_tokenizer(
                sentences, sentence_indices[:, truncated_mask], truncation=True, max_length=max_length
            )
        tokens.starts[truncated_mask] = truncated_tokens.starts + len(tokens.columns["input_ids"])
        tokens.lengths[truncated_mask] = truncated_tokens.lengths
        columns = {
            name: np.concatenate([values, truncated_tokens.columns[name]]) for name, values in tokens.columns.items()
        }
        return Tokens(columns, tokens.starts, tokens.lengths, truncated_mask, self.pad_id)

    def get_template(self, sequence_count: int) -> list[Segment] | None:
        if sequence_count not in self.templates:
            self.templates[sequence_count] = self.infer_template(PROBE_TEXT[:sequence_count])
        return self.templates[sequence_count]

    def infer_template(self, probe_text: Text) -> list[Segment] | None:
        """Return the tokenizer's template, or None if it has no Rust backend or no template reproduces its output."""
        if not getattr(self.tokenizer, "is_fast", False):
            return None
        [encoding] = self.tokenizer(*([sentence] for sentence in probe_text), truncation=False).encodings
        template: list[Segment] = []
        for segment in map(Segment, encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True):
            if segment.side is None or not template or segment.side != template[-1].side:
                template.append(segment)
        sentence_indices = np.arange(len(probe_text))[:, None]
        expected_columns = self.call_tokenizer(probe_text, sentence_indices, truncation=False).columns
        actual_columns = self.apply_template(template, probe_text, sentence_indices).columns
        has_every_sequence = {segment.side for segment in template} >= set(range(len(probe_text)))
        is_equal = actual_columns.keys() == expected_columns.keys() and all(
            np.array_equal(actual_columns[key], expected_columns[key]) for key in actual_columns
        )
        return template if has_every_sequence and is_equal else None

    def apply_template(self, template: list[Segment], sentences: Sequence[str], sentence_indices: np.ndarray) -> Tokens:
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        id_blocks = [np.array([segment.token_id for segment in template], np.int32)]
        length_blocks = []
        for block in itertools.batched(sentences, TOKENIZER_BATCH_SIZE, strict=False):
            sequences = [encoding.ids for encoding in backend.encode_batch_fast(block, add_special_tokens=False)]
            id_blocks.append(flatten_sequences(sequences))
            length_blocks.append(np.fromiter(map(len, sequences), np.int64, len(sequences)))
        sentence_lengths = np.concatenate(length_blocks)
        sentence_starts = len(template) + get_starts(sentence_lengths)

        # A row is a list of slices of the concatenated `id_blocks`: [rows, segments].
        row_count = sentence_indices.shape[1]
        slice_starts = np.tile(np.arange(len(template)), (row_count, 1))
        slice_lengths = np.ones_like(slice_starts)
        for index, segment in enumerate(template):
            if segment.side is not None:
                slice_starts[:, index] = sentence_starts[sentence_indices[segment.side]]
                slice_lengths[:, index] = sentence_lengths[sentence_indices[segment.side]]
        flat_lengths = slice_lengths.ravel()
        positions = np.repeat(slice_starts.ravel() - get_starts(flat_lengths), flat_lengths)
        positions += np.arange(len(positions))
        columns = {"input_ids": np.concatenate(id_blocks)[positions]}
        if "token_type_ids" in self.tokenizer.model_input_names:
            type_ids = np.array([segment.type_id for segment in template], np.int32)
            columns["token_type_ids"] = np.repeat(np.tile(type_ids, row_count), flat_lengths)
        return self.build_tokens(columns, slice_lengths.sum(axis=1))

    def call_tokenizer(self, sentences: Sequence[str], sentence_indices: np.ndarray, **options: Any) -> Tokens:
        blocks: dict[str, list[np.ndarray]] = {}
        lengths: list[int] = []
        for start in range(0, sentence_indices.shape[1], TOKENIZER_BATCH_SIZE):
            block_indices = sentence_indices[:, start : start + TOKENIZER_BATCH_SIZE].tolist()
            sentence_columns = [[sentences[index] for index in indices] for indices in block_indices]
            batch_encoding = self.tokenizer(*sentence_columns, return_attention_mask=False, verbose=False, **options)
            lengths.extend(map(len, batch_encoding["input_ids"]))
            for name, sequences in batch_encoding.items():
                blocks.setdefault(name, []).append(flatten_sequences(sequences))
        return self.build_tokens({name: np.concatenate(arrays) for name, arrays in blocks.items()}, np.array(lengths))

    def build_tokens(self, columns: dict[str, np.ndarray], lengths: np.ndarray) -> Tokens:
        return Tokens(columns, get_starts(lengths), lengths, np.zeros(len(lengths), bool), self.pad_id)


def deduplicate_sentences(texts: pa.Table | Sequence[Text]) -> tuple[list[str], np.ndarray]:
    """Return the distinct sentences, and each text's indices into them as [sequences, rows]."""
    if isinstance(texts, pa.Table):
        chunks = [chunk for column in texts.columns for chunk in column.cast(pa.large_string()).chunks]
        sentences = pa.concat_arrays(chunks)
    else:
        sentences = pa.array(
            [sentence for column in zip(*texts, strict=True) for sentence in column], pa.large_string()
        )
    dictionary_array = pc.dictionary_encode(sentences)
    return dictionary_array.dictionary.to_pylist(), dictionary_array.indices.to_numpy().reshape(-1, len(texts))


def flatten_sequences(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(sequences), np.int32)


def get_starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths
