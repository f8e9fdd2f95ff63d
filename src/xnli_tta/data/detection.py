"""Language identification for examples that have no language tag."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

lazy from py3langid import langid

from xnli_tta.data.languages import UNKNOWN_LANGUAGE, find_language
from xnli_tta.data.text import Text

CONFIDENCE_THRESHOLD = 0.9  # at or above this probability, the file's language counts are ignored
MIN_POSTERIOR_PROBABILITY = 0.5
MIN_TEXT_PROBABILITY = 0.05  # required from the text alone, regardless of the language's count in the file
MAX_PREFIX_LENGTH = 500  # characters read from each text
NO_LANGUAGE = "zxx"


@cache
def _load_language_identifier() -> langid.LanguageIdentifier:
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)


def detect_languages(iterate_texts: Callable[[], Iterable[Text]]) -> list[str]:
    """Return a language code for each example, or `und` if no language reaches the probability thresholds.

    Short texts are ambiguous, so a second pass reclassifies the low-confidence examples, with the language counts of
    the confident examples as a prior. `iterate_texts` is called once per pass.
    """
    confident_codes = [_classify_above_threshold(text) for text in iterate_texts()]
    language_counts = Counter(filter(None, confident_codes))
    languages = []
    for text, confident_code in zip(iterate_texts(), confident_codes, strict=True):
        code = confident_code or _classify_with_prior(text, language_counts)
        language = None if code == NO_LANGUAGE else find_language(code)
        languages.append(language or UNKNOWN_LANGUAGE)
    return languages


def _join_prefixes(text: Text) -> str:
    return " ".join(segment[:MAX_PREFIX_LENGTH] for segment in text).lower()


def _classify_above_threshold(text: Text) -> str | None:
    code, probability = _load_language_identifier().classify(_join_prefixes(text))
    return code if probability >= CONFIDENCE_THRESHOLD else None


def _classify_with_prior(text: Text, language_counts: Counter[str]) -> str:
    ranking = _load_language_identifier().rank(_join_prefixes(text))
    candidates = [(probability * (1 + language_counts[code]), probability, code) for code, probability in ranking]
    total_weight = sum(weight for weight, _, _ in candidates)
    best_weight, best_probability, best_code = max(candidates)
    if best_probability >= MIN_TEXT_PROBABILITY and best_weight >= MIN_POSTERIOR_PROBABILITY * total_weight:
        return best_code
    return NO_LANGUAGE
