"""Sentence splitting. Translation models omit whole sentences from multi-sentence input."""

import math
import textwrap

import regex
import sentencex

from xnli_tta.data.text import normalize_text

MAX_SENTENCE_LENGTH = 400  # in characters; speech transcripts and Thai have no sentence-final punctuation
TRAILING_INITIAL_PATTERN = regex.compile(r"(?<!\S)\p{Lu}\.$")
# Matches approximately one word, also in scripts without spaces between words.
WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{1,4}|\w+")
MAX_WORDS_PER_TOKEN = 1.5  # source words per token of the translation


def split_sentences(text: str, language: str) -> list[str]:
    sentences: list[str] = []
    for sentence in filter(None, map(normalize_text, sentencex.segment(language, text))):
        if sentences and TRAILING_INITIAL_PATTERN.search(sentences[-1]):
            sentence = f"{sentences.pop()} {sentence}"
        sentences.append(sentence)
    return [segment for sentence in sentences for segment in _wrap_sentence(sentence)]


def _wrap_sentence(sentence: str) -> list[str]:
    """Split `sentence` into segments of similar length, each at most MAX_SENTENCE_LENGTH."""
    if len(sentence) <= MAX_SENTENCE_LENGTH:
        return [sentence]
    segment_count = math.ceil(len(sentence) / MAX_SENTENCE_LENGTH)
    width = min(MAX_SENTENCE_LENGTH, len(sentence) // segment_count + 20)
    return textwrap.wrap(sentence, width, break_on_hyphens=False)


def truncate_sentences(sentences: list[str], max_tokens: int) -> list[str]:
    """Truncate `sentences` to the shortest prefix whose translation has at least `max_tokens` tokens."""
    word_count = 0
    for sentence_count, sentence in enumerate(sentences[:-1], start=1):
        word_count += len(WORD.findall(sentence))
        if word_count >= max_tokens * MAX_WORDS_PER_TOKEN:
            return sentences[:sentence_count]
    return sentences


def join_sentences(sentences: list[str], language: str) -> str:
    separator = "" if language in ("zh", "ja") else " "
    return separator.join(sentences)
