"""Packed tokens equal the output of the transformers tokenizer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import toy
import transformers
from hypothesis import given
from hypothesis import strategies as st

from xnli_tta.model.tokenization import TextEncoder

SENTENCE_STRATEGY = st.lists(st.sampled_from([*toy.WORDS, "é", "猫", " ", "\n"]), max_size=14).map(" ".join)
TEXTS_STRATEGY = st.lists(st.tuples(SENTENCE_STRATEGY), min_size=1) | st.lists(
    st.tuples(SENTENCE_STRATEGY, SENTENCE_STRATEGY), min_size=1
)
TOKENIZERS = {family: toy.build_tiny_tokenizer(family) for family in ("bert", "xlm-roberta", "distilbert")}


def assert_same_tokens(tokens, tokenizer, texts, max_length):
    text_columns = [list(column) for column in zip(*texts, strict=True)]
    expected = tokenizer(*text_columns, truncation=True, max_length=max_length, padding=True, return_tensors="np")
    actual = tokens.pad_rows(np.arange(len(texts)))
    assert {name: tensor.tolist() for name, tensor in actual.items()} == {
        name: array.tolist() for name, array in expected.items()
    }
    assert tokens.truncated_mask.tolist() == [
        len(token_ids) > max_length for token_ids in tokenizer(*text_columns)["input_ids"]
    ]


@pytest.mark.parametrize("family", TOKENIZERS)
@given(texts=TEXTS_STRATEGY)
def test_template_reproduces_the_tokenizer(family, texts):
    encoder = TextEncoder(TOKENIZERS[family])
    assert_same_tokens(encoder.encode_texts(texts, 16), TOKENIZERS[family], texts, 16)
    assert encoder.templates[len(texts[0])] is not None


def test_python_tokenizer_is_called_for_each_row():
    tokenizer = transformers.CanineTokenizer()
    texts = [("ab", "c"), ("ab", "a long hypothesis")]
    assert_same_tokens(TextEncoder(tokenizer).encode_texts(texts, 12), tokenizer, texts, 12)


def test_threads_with_different_max_lengths_tokenize_tables_independently():
    texts = [(row["premise"], row["hypothesis"]) for row in toy.generate_english_rows(90)]
    table = pa.concat_tables(
        [pa.Table.from_pylist(toy.generate_english_rows(45, start)) for start in (0, 45)]
    ).drop_columns("label")
    encoder = TextEncoder(TOKENIZERS["bert"])
    max_lengths = [10, 14, 64] * 4
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda max_length: encoder.encode_texts(table, max_length), max_lengths))
    for tokens, max_length in zip(results, max_lengths, strict=True):
        assert_same_tokens(tokens, TOKENIZERS["bert"], texts, max_length)
