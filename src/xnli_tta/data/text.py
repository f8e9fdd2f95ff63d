"""Text normalization and special-token escaping."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import partial

Text = tuple[str, ...]  # one text, or a premise and a hypothesis


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, with each run of whitespace replaced by one space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalize_keyword(cell: str) -> str:
    """Return a label or a language name in Unicode NFKC, with normalized whitespace and no trailing period."""
    normalized_text = " ".join(unicodedata.normalize("NFKC", cell).split())
    return normalized_text.removesuffix(".") or normalized_text


def build_token_escaper(tokens: Iterable[str]) -> Callable[[str], str]:
    """Return a function that inserts a space into each of `tokens`, so that "[SEP]" is not encoded as special.

    A tokenizer's `split_special_tokens` is insufficient: SentencePiece vocabularies contain them as ordinary pieces.
    """
    pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in set(tokens) if len(token) > 1)
    return partial(re.compile(pattern).sub, r"\g<0> ")
