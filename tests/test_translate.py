"""The `translate` command, the cache, and views that `tta-test` generates, with a translator plug-in."""

import json
import signal
from pathlib import Path

import pandas as pd
import pytest
import toy
from services import read_calls

from xnli_tta.data.examples import get_texts, read_examples
from xnli_tta.errors import InputError
from xnli_tta.translation.translator import SENTENCE_BATCH_SIZES, Translator
from xnli_tta.views.gather import gather_views

EXAMPLES, TRANSLATIONS = toy.generate_multilingual_rows(60, ["sw", "fr"])
TRANSLATOR_FLAGS = ["--translator", "services:swap_prefixes"]


@pytest.fixture
def run_translate(run_command, tmp_path):
    def run_with_flags(*flags, rows=EXAMPLES, status=0):
        input_path = toy.write_csv(tmp_path / "test.csv", rows)
        return run_command(
            "translate", "--input", input_path, "--output", "views.csv", *TRANSLATOR_FLAGS, *flags, status=status
        )

    return run_with_flags


@pytest.fixture
def run_tta_test(run_command, fit_directory, tmp_path):
    def run_with_flags(*flags, rows=EXAMPLES):
        test_path = toy.write_csv(tmp_path / "test.csv", rows)
        run_command(
            "tta-test", "--checkpoint", fit_directory, "--data.test", test_path, "--out", "out", "--overwrite", *flags
        )
        return json.loads(Path("out/results.json").read_text())

    return run_with_flags


def list_requested_sentences(*language_pair):
    """Return the sentences that the translator received, for `language_pair`, or for all pairs if it is empty."""
    return [text for source, target, texts in read_calls() for text in texts if language_pair in ((), (source, target))]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_output_file_round_trips_every_view(run_translate, suffix):
    rows = [EXAMPLES[0], EXAMPLES[0] | {"premise": '=swsum "swcat"', "hypothesis": "'+1", "label": "7"}]
    run_translate("--output", f"views.{suffix}", "--views", "en,close,back:de", rows=rows)
    views = gather_views(read_examples("test.csv", labelled=False), "en,close,back:de", [f"views.{suffix}"])
    assert {name: get_texts(view.source.texts)[1] for name, view in views.items()} == {
        "en": ('=swsum "swcat"', "'+1"),
        "close": ('fr=swsum fr"swcat"', "'+1"),
        "back:de": ('sw=swsum sw"swcat"', "'+1"),
    }
    assert get_texts(views["en"].source.texts)[0] == (TRANSLATIONS[0]["premise"], TRANSLATIONS[0]["hypothesis"])


def test_csv_cells_are_escaped_against_formulas(run_translate):
    run_translate(rows=[EXAMPLES[0] | {"premise": "=swsum(1)", "hypothesis": "@swcat(1)"}])
    assert pd.read_csv("views.csv").iloc[0, 3:7].tolist() == ["'=swsum(1)", "'@swcat(1)"] * 2


def test_newer_format_version_is_rejected(run_translate):
    run_translate()
    pd.read_csv("views.csv").assign(format_version=2).to_csv("later.csv", index=False)
    with pytest.raises(InputError, match="format version 2"):
        gather_views(read_examples("test.csv"), "en", ["later.csv"])


def test_distinct_sentences_with_letters_are_requested_longest_first():
    translator = Translator("services:swap_prefixes")
    texts = ["Oui. Il pleut fort.", "Il pleut fort.", "12:30 !", "", "Oui."]
    results = translator.translate_texts(texts, translator.build_recipe(["fr", "de"]))
    assert list_requested_sentences() == ["Il pleut fort.", "Oui."]
    assert [result.text for result in results[:4]] == [
        "deOui. deIl depleut defort.",
        "deIl depleut defort.",
        "12:30 !",
        "",
    ]


def test_pivot_translations_and_reruns_use_the_cache(run_translate):
    flags = ["--views", "en,de,back:en", "--data.languages", "sw", "--mt.routes.sw-de", "via en"]
    run_translate(*flags)
    assert (
        len(list_requested_sentences("sw", "en"))
        == len(set(list_requested_sentences("sw", "en")))
        == len(list_requested_sentences("en", "de"))
        == len(list_requested_sentences("en", "sw"))
        > 0
    )
    expected_sentences = list_requested_sentences()
    expected_content = Path("views.csv").read_bytes()
    run_translate(*flags)
    assert list_requested_sentences() == expected_sentences
    assert Path("views.csv").read_bytes() == expected_content


def test_rejected_sentence_falls_back_to_source_or_drops_the_view(run_translate, caplog):
    caplog.set_level("INFO", "xnli_tta")
    rows = [
        {"language": "sw", "premise": "swthe swcat swruns. A FROG.", "hypothesis": "swthe swdog"},
        {"language": "sw", "premise": "swthe swFROG swsees swthe swcat", "hypothesis": "swthe swdog"},
    ]
    run_translate(rows=rows)
    assert pd.read_csv("views.csv")["premise"].tolist() == ["the cat runs. A FROG."]
    assert "replaced by their source sentence: 2 empty." in caplog.text
    assert "drop the view because over half of it was rejected: 1." in caplog.text
    assert json.loads(Path("views.csv.bad.jsonl").read_text().splitlines()[0])["sentence"] == "A FROG."


def test_long_text_is_translated_up_to_the_length_limit(run_tta_test):
    premise = " ".join(f"Word{index} swthe swcat swruns." for index in range(200))
    notes = run_tta_test(*TRANSLATOR_FLAGS, rows=[EXAMPLES[0] | {"premise": premise}])["notes"]
    assert len(list_requested_sentences()) == 64 * 1.5 / 4 + 1
    assert any("only up to the length limit: 1." in note for note in notes)
    assert any("truncated to the length limit: sw 2." in note for note in notes)


def test_dry_run_counts_uncached_sentences_without_translating(run_translate):
    rows = [{"language": "sw", "text": text} for text in ("swcat swruns", "swdog", "swdog", "42")]
    assert "2 sentences (17 characters) to translate, 0 cached" in run_translate("--dry_run", rows=rows)
    assert list_requested_sentences() == []
    assert not Path("views.csv").exists()
    run_translate(rows=rows[:1])
    assert "1 sentences (5 characters) to translate, 1 cached" in run_translate("--dry_run", rows=rows)


def test_dry_run_lists_marian_routes_offline(run_translate):
    output = run_translate("--dry_run", "--translator", "marian", "--views", "far", "--data.languages", "sw")
    assert "far of sw: sw > en > de" in output
    assert "Helsinki-NLP/opus-mt-swc-en (licence: mostly Apache-2.0)" in output
    assert "Unavailable" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--views en,de --mt.routes.fr-de absent/model", "absent/model"),
        ("--views beams:3", "cannot make beams:3"),
        ("--views oracle", "nor the oracle"),
        ("--views fr --data.languages fr", "nothing to translate"),
        ("--translator services:absent", "Cannot load the translator"),
        ("--translator services:omit_first_text", "one string for each"),
        ("--output test.csv --overwrite", "is the input file"),
        ("--output views.docx", "must be a file that ends in"),
    ],
)
def test_invalid_flags_are_rejected_before_translating(run_translate, flags, message):
    assert message in run_translate(*flags.split(), status=2)
    assert list_requested_sentences() == []
    assert not Path("views.csv").exists()


def test_fully_rejected_batch_stops_the_job_and_is_not_cached(run_translate, tmp_path):
    rows = [{"language": "sw", "text": f"swFROG {index}"} for index in range(40)]
    assert "failed: 40 of 40" in run_translate(rows=rows, status=3)
    assert not list(tmp_path.rglob("*.log"))


def test_translator_exception_exits_with_status_3(run_translate):
    assert "ConnectionError: no response" in run_translate("--translator", "services:raise_connection_error", status=3)
    assert not Path("views.csv").exists()


def test_rerun_retries_rejected_sentences_once_and_keeps_an_identical_file(run_translate):
    rows = [{"language": "sw", "text": text} for text in ("swcat swruns", "swFROG swruns")]
    run_translate(rows=rows)
    run_translate(rows=rows)
    assert sorted(list_requested_sentences()) == ["swFROG swruns", "swFROG swruns", "swcat swruns"]


def test_close_view_is_rejected_for_unlisted_language(run_translate):
    assert "not for pt" in run_translate(
        "--views", "close", rows=toy.generate_multilingual_rows(3, ["pt"])[0], status=2
    )


def test_replacing_different_output_requires_overwrite(run_translate):
    run_translate("--output", "first.csv", "--data.languages", "sw")
    Path("views.csv").write_text("user content")
    for flags in ([], ["--data.languages", "sw"]):  # with and without uncached sentences
        assert "--overwrite" in run_translate(*flags, status=2)
    assert Path("views.csv").read_text() == "user content"
    assert list_requested_sentences("fr", "en") == []
    run_translate("--overwrite")
    assert len(pd.read_csv("views.csv")) == 60


def test_rerun_after_sigkill_repeats_at_most_one_batch(run_translate, tmp_path):
    rows = [{"language": "sw", "text": f"swcat sw{index}"} for index in range(700)]
    flags = ["--input", toy.write_csv(tmp_path / "test.csv", rows), "--output", "views.csv", *TRANSLATOR_FLAGS]
    toy.wait_for_exit(toy.start_command("translate", *flags, TEST_KILL_AT_CALL="3"), status=-signal.SIGKILL)
    assert not Path("views.csv").exists()
    run_translate(rows=rows)
    assert len(list_requested_sentences()) == 700 + SENTENCE_BATCH_SIZES["cpu"]
    assert pd.read_csv("views.csv")["text"].tolist() == [f"cat {index}" for index in range(700)]


def test_two_processes_share_the_work_and_the_cache(tmp_path):
    rows = [{"language": "sw", "text": f"swcat sw{index}"} for index in range(700)]
    flags = ["--input", toy.write_csv(tmp_path / "test.csv", rows), "--output", "views.csv", *TRANSLATOR_FLAGS]
    toy.wait_for_exit(toy.start_command("translate", *flags, "--trainer.devices", 2, "--trainer.accelerator", "cpu"))
    assert len(list_requested_sentences()) == 700
    assert len(list(tmp_path.rglob("*.log"))) == 2
    assert pd.read_csv("views.csv")["text"].tolist() == [f"cat {index}" for index in range(700)]


def test_experiment_2_reports_both_paper_settings(run_tta_test):
    results = run_tta_test("--config", "experiment-2", *TRANSLATOR_FLAGS)
    assert results["methods"] == [
        "original",
        "en",
        "close",
        "far",
        "mean[en]",
        "nelder-mead[en]",
        "mean",
        "nelder-mead",
        "best-view",
        "calibrated",
        "selected",
    ]
    assert results["views"]["close"]["languages"] == {"sw": "fr", "fr": "es"}
    assert results["views"]["far"]["sources"]["fr"][0].startswith("services:swap_prefixes at ")
    accuracy = results["average"]["accuracy"]
    english_only_accuracy = run_tta_test(*TRANSLATOR_FLAGS)["average"]["accuracy"]
    assert accuracy["mean[en]"] == english_only_accuracy["mean"]
    assert accuracy["nelder-mead[en]"] == english_only_accuracy["nelder-mead"]
    assert accuracy["en"] == 1 > accuracy["mean"]


def test_precomputed_views_produce_identical_results(run_tta_test, run_translate):
    expected = run_tta_test("--views", "en,far", *TRANSLATOR_FLAGS)
    run_translate("--views", "en,far")
    assert run_tta_test("--views", "en,far", "--translations", "views.csv")["languages"] == expected["languages"]


def test_missing_translations_are_filled_only_with_translator_flag(run_tta_test, tmp_path):
    partial_path = toy.write_csv(tmp_path / "half.csv", TRANSLATIONS[::2])
    assert run_tta_test("--translations", partial_path)["languages"]["fr"]["missing"] == {"en": 30}
    results = run_tta_test("--translations", partial_path, *TRANSLATOR_FLAGS, "--wandb.examples", 4)
    assert results["average"]["accuracy"]["en"] == 1
    assert results["views"]["en"]["sources"]["sw"] == ["half.csv"]
    assert list_requested_sentences() == list_requested_sentences("fr", "en")


def test_dropped_view_falls_back_to_original(run_tta_test):
    results = run_tta_test(
        *TRANSLATOR_FLAGS, rows=[EXAMPLES[0] | {"premise": "swthe swFROG swsees swthe swcat swand swthe swdog swtoo"}]
    )
    assert results["languages"]["sw"]["missing"] == {"en": 1}
    assert pd.read_parquet("out/scores.parquet")["view"].tolist() == ["original"]
    assert "FROG" in Path("out/bad_translations.jsonl").read_text()
    assert "FROG" not in json.dumps(results)  # the notes in `results` are logged to W&B
