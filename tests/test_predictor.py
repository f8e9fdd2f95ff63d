"""`Predictor`'s statuses, errors and calibration."""

from pathlib import Path

import pandas as pd
import pytest
import toy

from xnli_tta import Predictor
from xnli_tta.errors import TranslatorError
from xnli_tta.model.scoring import Scorer

PAIRS = [(row["premise"], row["hypothesis"]) for row in toy.generate_english_rows(90)]
SHORT_TEXT = "never the cat"
LONG_TEXT = "never the cat" + " runs" * 99


def fail_translation(texts, source, target):
    raise ConnectionError("The service is down")


def keep_first_word(texts, source, target):
    return [text.split()[0].removeprefix(source) + " the cat." for text in texts]


@pytest.fixture(scope="module")
def single_text_model_directory(tmp_path_factory):
    return toy.save_tiny_model(tmp_path_factory.mktemp("single_text_model"), classes=["a", "b", "c"])


def test_text_over_the_length_limit_has_status_truncated(run_command, single_text_model_directory):
    predictions = Predictor(single_text_model_directory, views="none")([SHORT_TEXT, LONG_TEXT])
    assert [prediction.status for prediction in predictions] == ["ok", "truncated"]
    rows = [{"language": "sw", "text": SHORT_TEXT, "text_en": text} for text in (SHORT_TEXT, LONG_TEXT)]
    run_command(
        "predict",
        "--checkpoint",
        single_text_model_directory,
        "--input",
        toy.write_csv(Path("in.csv"), rows),
        "--output",
        "out.csv",
    )
    assert pd.read_csv("out.csv")["status"].tolist() == ["ok", "truncated"]


def test_shortened_translation_has_status_truncated(single_text_model_directory, monkeypatch):
    monkeypatch.setattr(
        "xnli_tta.translation.translator.truncate_sentences", lambda sentences, max_tokens: sentences[:1]
    )
    predictor = Predictor(single_text_model_directory, translator="test_predictor:keep_first_word")
    predictions = predictor(["swnever swthe swcat.", "swnever swthe swcat. Swmaybe swthe swdog."], "sw")
    assert [prediction.status for prediction in predictions] == ["ok", "truncated"]


@pytest.mark.parametrize("language", ["unknown", "Unknown", "n/a", "und", None])
def test_unknown_language_is_accepted(single_text_model_directory, language):
    prediction = Predictor(single_text_model_directory, translator="services:swap_prefixes")("12 34", language)
    assert (prediction.language, prediction.status) == ("und", "language uncertain")


def test_translator_outage_raises_translator_error(single_text_model_directory):
    with pytest.raises(TranslatorError, match="The service is down"):
        Predictor(single_text_model_directory, translator="test_predictor:fail_translation")(SHORT_TEXT, "fr")


def test_calls_do_not_calibrate_or_change_later_predictions(fit_directory, monkeypatch):
    predictor = Predictor(fit_directory, views="none", precision="bf16-mixed")
    monkeypatch.setattr(Scorer, "check_precision", lambda *_, **__: pytest.fail("The precision was calibrated again"))
    expected = predictor(PAIRS[:3])
    predictor(PAIRS)
    assert predictor(PAIRS[:3]) == expected
