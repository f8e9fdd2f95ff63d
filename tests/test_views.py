"""Joining provided translations to examples, and assigning them to views."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

from xnli_tta.aggregate.view_names import canonicalize_view_name, parse_view_name
from xnli_tta.data.examples import get_texts, read_examples
from xnli_tta.errors import InputError
from xnli_tta.inference.config import InferenceConfig
from xnli_tta.inference.evaluation_inputs import read_evaluation_inputs
from xnli_tta.inference.options import InferenceOptions
from xnli_tta.options import DataOptions, TtaData
from xnli_tta.views.gather import gather_views
from xnli_tta.views.sources import ProvidedSource

EXAMPLES, TRANSLATIONS = toy.generate_multilingual_rows(12, ["sw", "ur"])
ENGLISH_PAIRS = [(row["premise"], row["hypothesis"]) for row in TRANSLATIONS]


def get_provided_texts(view):
    return view.find_source(ProvidedSource).texts


@pytest.fixture
def gather_from_rows(tmp_path):
    def write_and_gather_views(examples=EXAMPLES, views="en", **rows_by_file_name):
        paths = [toy.write_csv(tmp_path / f"{name}.csv", rows) for name, rows in rows_by_file_name.items()]
        return gather_views(read_examples(toy.write_csv(tmp_path / "test.csv", examples)), views, paths)

    return write_and_gather_views


def test_rows_match_by_text_and_the_first_duplicate_is_used(gather_from_rows):
    duplicate_row = TRANSLATIONS[0] | {"premise": "a second translation"}
    assert (
        get_texts(get_provided_texts(gather_from_rows(mt=[*TRANSLATIONS[::-1], duplicate_row])["en"])) == ENGLISH_PAIRS
    )


@given(st.permutations(range(12)), st.integers(1, 12), st.integers(0, 12), st.sampled_from([3, 99]))
def test_join_is_independent_of_row_order_subset_and_file_split(permutation, row_count, split_index, batch_size):
    indices = permutation[:row_count]
    partitions = filter(None, (indices[:split_index], indices[split_index:]))
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch("xnli_tta.data.formats.rows.ROW_BATCH_SIZE", batch_size),
    ):
        paths = [
            toy.write_csv(Path(directory, f"{file_index}.csv"), [TRANSLATIONS[index] for index in partition])
            for file_index, partition in enumerate(partitions)
        ]
        examples = read_examples(toy.write_csv(Path(directory, "test.csv"), EXAMPLES))
        [view] = gather_views(examples, "en", paths).values()
    actual = dict(zip(get_provided_texts(view).index, get_texts(get_provided_texts(view)), strict=True))
    assert actual == {index: ENGLISH_PAIRS[index] for index in indices}


def test_row_aligned_file_does_not_match_the_same_text_in_another_language(gather_from_rows):
    examples = [EXAMPLES[0], EXAMPLES[0] | {"language": "ur"}]
    translations = [TRANSLATIONS[0] | {"language": "ur", "premise": "from Urdu"}, TRANSLATIONS[0]]
    assert get_provided_texts(gather_from_rows(examples, mt=translations)["en"])["premise"].tolist() == [
        ENGLISH_PAIRS[0][0],
        "from Urdu",
    ]


def test_matching_ignores_whitespace_and_unicode_composition(gather_from_rows):
    example = EXAMPLES[0] | {"premise": "\u0958  e\u0301"}
    translation = TRANSLATIONS[0] | {"source_premise": "\u0915\u093c é ", "language": "Swahili", "view_language": "EN"}
    assert get_texts(get_provided_texts(gather_from_rows([example], mt=[translation])["en"])) == ENGLISH_PAIRS[:1]


def test_repeated_premise_keeps_each_rows_translation(gather_from_rows):
    assert EXAMPLES[0]["premise"] == EXAMPLES[2]["premise"]
    view = gather_from_rows(mt=[TRANSLATIONS[0], TRANSLATIONS[2] | {"premise": "other words"}])["en"]
    assert get_provided_texts(view)["premise"].to_dict() == {0: ENGLISH_PAIRS[0][0], 2: "other words"}


def test_disjoint_files_merge_despite_a_duplicated_example(gather_from_rows):
    views = gather_from_rows([*EXAMPLES, EXAMPLES[0]], a=TRANSLATIONS[:6], b=[*TRANSLATIONS[6:], TRANSLATIONS[0]])
    assert list(views) == ["en"]
    assert get_texts(get_provided_texts(views["en"])) == [*ENGLISH_PAIRS, ENGLISH_PAIRS[0]]


def test_second_file_for_the_same_rows_is_an_alternative_view(gather_from_rows):
    views = gather_from_rows(google=TRANSLATIONS[::2], nllb=TRANSLATIONS)
    assert {name: view.source.files for name, view in views.items()} == {
        "en": {"sw": ["google.csv"], "ur": ["nllb.csv"]},
        "en@nllb": {"sw": ["nllb.csv"]},
    }


def test_view_columns_exclude_rows_with_a_blank_premise_or_hypothesis(gather_from_rows):
    rows = [
        row | {"premise_en": premise, "Hypothesis_EN": hypothesis}
        for row, (premise, hypothesis) in zip(EXAMPLES, ENGLISH_PAIRS, strict=True)
    ]
    rows[0]["Hypothesis_EN"] = ""
    assert get_texts(get_provided_texts(gather_from_rows(rows)["en"])) == ENGLISH_PAIRS[1:]


def test_view_in_the_examples_language_is_skipped(gather_from_rows):
    english_rows = [{"language": "en"} | row for row in toy.generate_english_rows(3)]
    assert gather_from_rows(english_rows) == {}
    assert get_provided_texts(
        gather_from_rows([*english_rows, *EXAMPLES], mt=TRANSLATIONS)["en"]
    ).index.tolist() == list(range(3, 15))


@pytest.mark.parametrize(("stored_code", "code"), [("nb", "no"), ("tl", "fil")])
def test_equivalent_language_codes_resolve_to_the_same_view(gather_from_rows, stored_code, code):
    direct_rows = [row | {"view": stored_code, "view_language": stored_code} for row in TRANSLATIONS]
    round_trip_rows = [row | {"view": f"back:{stored_code}", "view_language": row["language"]} for row in TRANSLATIONS]
    views = gather_from_rows(views=f"{stored_code},back:{stored_code}", mt=direct_rows + round_trip_rows)
    assert {name: len(get_provided_texts(view)) for name, view in views.items()} == {code: 12, f"back:{code}": 12}


@pytest.mark.parametrize(
    ("name", "parts", "canonical_name"),
    [
        ("en", ("en", "", ""), "en"),
        ("beams:3#2@mt#1@a", ("beams:3", "2", "mt#1@a"), "beams:3#2@mt#1@a"),
        ("nb@expert", ("nb", "", "expert"), "no@expert"),
        ("back:tl", ("back:tl", "", ""), "back:fil"),
    ],
)
def test_view_name_is_parsed_and_canonicalized(name, parts, canonical_name):
    assert parse_view_name(name) == parts
    assert str(parse_view_name(name)) == name
    assert canonicalize_view_name(name) == canonical_name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "the view en of sw, ur.*--translator.*--translations"),
        ({"mt": TRANSLATIONS, "views": "en,de"}, "the view de"),
        ({"mt": toy.generate_multilingual_rows(12, ["sw", "ur"], start=99)[1]}, "mt.csv matches no example"),
        ({"mt": EXAMPLES}, "no view_language, source_premise, source_hypothesis column"),
        ({"views": "Elvish"}, "unknown language"),
        ({"views": "beams:1"}, "from 2 to 16"),
        ({"views": "back:"}, "unknown language"),
        ({"views": "none,en"}, "none cannot"),
        ({"views": "oracle"}, "needs XNLI"),
    ],
)
def test_unavailable_view_is_rejected(gather_from_rows, arguments, message):
    with pytest.raises(InputError, match=message):
        gather_from_rows(**arguments)


def test_google_and_gpt_translations_cover_only_the_test_split(real_data, fit_directory):
    translation_paths = [real_data / "xnli-mt/google.parquet", real_data / "xnli-mt/gpt35.parquet"]
    options = DataOptions(languages="sw,ur,de,fr")
    views = gather_views(read_examples(real_data / "xnli/test.parquet", options), "en", translation_paths)
    refusal_count = 8  # in gpt35.parquet
    assert {name: len(get_provided_texts(view)) for name, view in views.items()} == {"en": 4 * 5010 - refusal_count}
    test_path, validation_path = (str(real_data / f"xnli/{split}.parquet") for split in ("test", "validation"))
    with pytest.raises(InputError, match=r"validation\.parquet has the view en.*cross-fit"):
        read_evaluation_inputs(
            TtaData(test=test_path, validation=validation_path, languages="sw"),
            InferenceConfig.resolve(InferenceOptions(checkpoint=fit_directory)),
            str(translation_paths[0]),
        )


def test_official_translations_join_only_to_the_same_official_split(real_data):
    official_path = real_data / "formats/XNLI-1.0/xnli.test.tsv"
    translations_directory = real_data / "formats/XNLI-MT-1.0/xnli"
    view = gather_views(read_examples(official_path), "en", [translations_directory / "xnli.test.en.tsv"])["en"]
    assert get_provided_texts(view)["hypothesis"].to_dict() == {0: "I never talked to him again."}
    for examples_path, translations_path, message in [
        (official_path, translations_directory / "xnli.dev.en.tsv", "matches no example"),
        (
            real_data / "xnli/test.parquet",
            translations_directory / "xnli.test.en.tsv",
            "only be joined to XNLI's official files",
        ),
        (official_path, official_path, "contains the examples themselves"),
    ]:
        with pytest.raises(InputError, match=message):
            gather_views(read_examples(examples_path), "en", [translations_path])
