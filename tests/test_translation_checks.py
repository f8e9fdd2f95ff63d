"""Reference-free translation checks and sentence splitting."""

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xnli_tta.translation.checks import TranslationOutput, find_fault, find_repetitions, has_letters, has_loop
from xnli_tta.translation.non_translations import compute_output_keys, get_output_key
from xnli_tta.translation.sentences import MAX_SENTENCE_LENGTH, split_sentences, truncate_sentences

FRENCH_SENTENCE = "Le marché du village ouvre à sept heures tous les samedis, même quand il pleut."


def check_translation(sentence, text, source="fr", target="en"):
    return find_fault(sentence, TranslationOutput([text], [False], [0.0]), 0, source, target)


@pytest.mark.parametrize(
    ("sentence", "text", "languages", "expected"),
    [
        (FRENCH_SENTENCE, "The village market opens at seven every Saturday, even when it rains.", "fr en", None),
        (FRENCH_SENTENCE, "即使下雨，村里的集市也会在每周六七点开门。", "fr zh", None),
        (FRENCH_SENTENCE, "村の市場は、雨でも毎週土曜日の七時にオープンします。", "fr ja", None),
        ("IBM et Microsoft", "IBM и Microsoft", "fr ru", None),
        ("Paris", "Paris", "fr en", None),
        ("Non, non, non, non, non, non.", "No, no, no, no, no, no, no.", "fr en", None),
        ("Je ne sais pas.", "I, I, I don't know.", "fr en", None),
        (FRENCH_SENTENCE, " . ", "fr en", "empty"),
        (FRENCH_SENTENCE, "The <unk> <unk> <unk> opens", "fr en", "unknown tokens"),
        ("Non.", "No, no, no, no, no, no, no.", "fr en", "looping"),
        (FRENCH_SENTENCE, "The market opens at seven and at seven and at seven and at seven", "fr en", "looping"),
        (FRENCH_SENTENCE, "Деревенский рынок открывается в семь часов каждую субботу.", "fr en", "wrong script"),
        (FRENCH_SENTENCE, "The village market opens at seven every Saturday.", "fr ru", "wrong script"),
        (FRENCH_SENTENCE, FRENCH_SENTENCE, "fr en", "untranslated"),
        (FRENCH_SENTENCE, "The market.", "fr en", "too short"),
        ("Oui.", "The European Parliament adopted the following resolution:", "fr en", "too long"),
    ],
)
def test_fault_reason_matches_expected(sentence, text, languages, expected):
    assert check_translation(sentence, text, *languages.split()) == expected


@given(st.text("ab c", max_size=8), st.text("abc d", min_size=1, max_size=14), st.integers(2, 7))
def test_loop_prefilter_misses_no_loop(prefix, unit, repeat_count):
    text = prefix + unit * repeat_count
    assert has_loop(text) == any(count >= 6 or length >= 30 for count, length in find_repetitions(text))


@given(st.lists(st.text("aZ09/:_- é中\n", max_size=12), min_size=1, max_size=8))
def test_columnar_output_keys_match_scalar_keys(outputs):
    sliced_array = pa.array(["1", *outputs], pa.large_string())[1:]
    assert compute_output_keys(sliced_array).to_pylist() == list(map(get_output_key, outputs))


@pytest.fixture
def real_translations(real_data):
    file_names = ["google", "google-first500", "nllb-first500"]
    table = pd.concat(pd.read_parquet(real_data / f"xnli-mt/{name}.parquet").assign(file=name) for name in file_names)
    column_tables = (
        table[["file", "language", f"source_{column}", column]].set_axis(["file", "language", "source", "text"], axis=1)
        for column in ("premise", "hypothesis")
    )
    pairs = pd.concat(column_tables).drop_duplicates()
    return pairs[pairs["source"].map(has_letters)]


def test_under_one_percent_of_real_translations_are_rejected(real_translations):
    for (file_name, language), rows in real_translations.groupby(["file", "language"]):
        rejected_share = sum(
            bool(check_translation(row.source, row.text, language)) for row in rows.itertuples()
        ) / len(rows)
        print(f"{file_name} {language} {rejected_share:.2%} of {len(rows)}")
        assert rejected_share < 0.01 or language in ("ur", "hi")


CORRUPTIONS = {
    "empty": lambda row: "",
    "truncated": lambda row: row.text[: len(row.text) // 5],
    "looping": lambda row: row.text[:40] + f" {row.text.split()[-1]} and" * 8,
    "repeated": lambda row: " ".join([row.text] * 3),
    "in Cyrillic": lambda row: row.text.lower().translate({code: code + 975 for code in range(97, 123)}),
    "unknown tokens": lambda row: " ".join(
        "<unk>" if index % 4 else word for index, word in enumerate(row.text.split())
    ),
    "untranslated": lambda row: row.source,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_translations_are_rejected(real_translations, corruption):
    rows = real_translations[real_translations["text"].str.len() >= 60].sample(2000, random_state=0)
    rejected_share = sum(
        bool(check_translation(row.source, CORRUPTIONS[corruption](row), row.language)) for row in rows.itertuples()
    ) / len(rows)
    print(f"{corruption} {rejected_share:.2%}")
    assert rejected_share > 0.97


def test_text_is_split_at_sentence_boundaries():
    assert split_sentences("M. Dupont est la\u0300.\n Il  dort.", "fr") == ["M. Dupont est là.", "Il dort."]
    assert split_sentences("你好。我很好！", "zh") == ["你好。", "我很好！"]
    assert split_sentences("  ", "fr") == []


@pytest.mark.parametrize("text", ["euh et puis " * 200, "ไม่มีช่องว่าง" * 200])
def test_unpunctuated_text_is_split_losslessly(text):
    segments = split_sentences(text, "fr")
    assert max(map(len, segments)) <= MAX_SENTENCE_LENGTH
    assert "".join(segments).replace(" ", "") == text.replace(" ", "")


def test_sentences_are_truncated_to_the_token_limit():
    assert len(truncate_sentences(["one two three four five."] * 100, max_tokens=20)) == 6
    assert len(truncate_sentences(["一二三四五。"] * 100, max_tokens=20)) == 6
