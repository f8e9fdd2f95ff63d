"""Reference-free checks that reject an invalid translation."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import regex

from xnli_tta.translation.language_tables import LANGUAGE_TABLES, get_default_script, get_relative_length
from xnli_tta.translation.sentences import WORD

LETTER_PATTERN = regex.compile(r"\p{L}")
LATIN_WORD_PATTERN = regex.compile(r"\p{Latin}+")
UNKNOWN_TOKEN_PATTERN = regex.compile(r"<unk>|⁇|\ufffd")
NON_WORD_PATTERN = regex.compile(r"\W+")
REPEATED_SUBSTRING_PATTERN = regex.compile(r"(.{1,200}?)\1{2,}")
REPEATED_CHARACTER_PATTERN = regex.compile(r"(.)\1{5}")
LOOP_NGRAM_SIZE = 8
MIN_UNTRANSLATED_WORDS = 5  # a shorter text, such as a name, may equal its translation
# XNLI's human validation translations are within these bounds. The smoothing term is added to both lengths, because
# the ratio varies most for short texts.
MAX_LENGTH_RATIO = 2.2
LENGTH_SMOOTHING = 15


class TranslationOutput(NamedTuple):
    """A translator's output for one sentence. Each list has one entry per hypothesis, best first."""

    texts: list[str]
    truncated_flags: list[bool]
    unknown_shares: list[float]  # of unknown tokens in the source or in the hypothesis, whichever is larger
    rejection_reason: str = ""  # set by checks that compare several outputs


def has_letters(text: str) -> bool:
    return bool(LETTER_PATTERN.search(text))


def find_fault(
    sentence: str, output: TranslationOutput, rank: int, source_language: str, target_language: str
) -> str | None:
    """Return the reason to reject hypothesis `rank` as a translation of `sentence`, or None if it is valid."""
    if output.rejection_reason:
        return output.rejection_reason
    if rank >= len(output.texts):
        return "empty"
    text = output.texts[rank]
    if output.unknown_shares[rank] > 0.5 or 2 * len(UNKNOWN_TOKEN_PATTERN.findall(text)) > len(text.split()):
        return "unknown tokens"
    if has_loop(text) and not _has_repetition(sentence):
        return "looping"
    if output.truncated_flags[rank]:
        return "cut off"
    if not any(map(str.isalnum, text)):
        return "empty"
    if _has_wrong_script(sentence, text, target_language):
        return "wrong script"
    if text.casefold() == sentence.casefold() and len(WORD.findall(text)) >= MIN_UNTRANSLATED_WORDS:
        return "untranslated"
    source_length = len(sentence) / get_relative_length(source_language) + LENGTH_SMOOTHING
    output_length = len(text) / get_relative_length(target_language) + LENGTH_SMOOTHING
    length_ratio = output_length / source_length
    if length_ratio < 1 / MAX_LENGTH_RATIO:
        return "too short"
    if length_ratio > MAX_LENGTH_RATIO:
        return "too long"
    return None


def find_repetitions(text: str) -> Iterator[tuple[int, int]]:
    """Yield the repeat count and total length of each substring that occurs three or more times consecutively."""
    for match in REPEATED_SUBSTRING_PATTERN.finditer(_normalize_words(text)):
        if has_letters(match[1]):
            yield len(match[0]) // len(match[1]), len(match[0])


def has_loop(text: str) -> bool:
    """Return True if a substring repeats at least 6 times, or over at least 30 characters."""
    # Such a text has six equal characters or an n-gram that occurs three times, which is faster to test.
    normalized_text = _normalize_words(text)
    ngrams = [
        normalized_text[start : start + LOOP_NGRAM_SIZE] for start in range(len(normalized_text) - LOOP_NGRAM_SIZE + 1)
    ]
    distinct_count = len(set(ngrams))
    has_frequent_ngram = distinct_count <= len(ngrams) - 2 and max(Counter(ngrams).values()) >= 3
    if not has_frequent_ngram and not REPEATED_CHARACTER_PATTERN.search(normalized_text):
        return False
    return any(repeat_count >= 6 or length >= 30 for repeat_count, length in find_repetitions(text))


def _has_repetition(sentence: str) -> bool:
    return any(repeat_count >= 4 or length >= 6 for repeat_count, length in find_repetitions(sentence))


def _normalize_words(text: str) -> str:
    return NON_WORD_PATTERN.sub(" ", f"{text.casefold()} ")


def _has_wrong_script(sentence: str, text: str, target_language: str) -> bool:
    """Return True if under half of the letters are in the target script, ignoring Latin words of `sentence`."""
    if get_default_script(target_language) != "Latn":
        source_words = set(LATIN_WORD_PATTERN.findall(sentence))
        text = LATIN_WORD_PATTERN.sub(lambda match: "" if match[0] in source_words else match[0], text)
    elif text.isascii():
        return False
    script_letter_count = len(_compile_script_pattern(target_language).findall(text))
    return 2 * script_letter_count < len(LETTER_PATTERN.findall(text))


@cache
def _compile_script_pattern(language: str) -> regex.Pattern[str]:
    """Return a pattern that matches one letter in any script of `language`."""
    default_script = get_default_script(language)
    scripts = LANGUAGE_TABLES.unicode_scripts.get(default_script, [default_script])
    if language in LANGUAGE_TABLES.optional_latin_languages:
        scripts = [*scripts, "Latin"]
    character_class = "".join(rf"\p{{Script={script}}}" for script in scripts)
    return regex.compile(rf"(?=\p{{L}})[{character_class}]")
