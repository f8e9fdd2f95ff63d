"""Rejection of error cells, placeholders, outage messages and refusals from functions, caches, columns and files."""

import json
import sys
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest
import toy

from xnli_tta.data.examples import read_examples
from xnli_tta.errors import InputError, TranslatorError
from xnli_tta.translation.cache_log import hash_sentence
from xnli_tta.translation.non_translations import find_non_translations
from xnli_tta.translation.translator import Translator
from xnli_tta.views.gather import gather_views

ENGLISH_BY_FRENCH_TEXT = {
    "Le train de nuit part à onze heures.": "The night train leaves at eleven.",
    "Ma sœur a vendu sa vieille voiture rouge à un voisin.": "My sister sold her old red car to a neighbour.",
    "Il pleut depuis trois jours ici.": "It has been raining here for three days.",
    "Nous avons attendu quarante minutes pour un dessert froid.": "We waited forty minutes for a cold dessert.",
    "Personne ne répond jamais au téléphone.": "Nobody ever answers the telephone.",
    "Cette chambre donne sur un jardin très calme.": "This room overlooks a very quiet garden.",
}
FRENCH_TEXTS = list(ENGLISH_BY_FRENCH_TEXT)
UNLISTED_MESSAGE = "Our hamsters are resting, come back soon"
REASON_BY_MESSAGE = {
    "#VALUE!": "error cell",
    "#N/A": "error cell",
    "#¡VALOR!": "error cell",
    '=GOOGLETRANSLATE(A2, "fr", "en")': "error cell",
    "Loading...": "placeholder",
    "None": "placeholder",
    "nan": "placeholder",
    "[translation pending]": "placeholder",
    "-": "placeholder",
    "429 Too Many Requests": "outage message",
    "HTTP Error 503: try again": "outage message",
    "Service Unavailable": "outage message",
    "Rate limit exceeded. Retry in 17 seconds.": "outage message",
    '{"error": {"code": 403, "message": "No access"}}': "outage message",
    "<html><body>We are down</body></html>": "outage message",
    "ConnectionError: the host closed the socket": "outage message",
    "I'm sorry, but I can't assist with that request.": "refusal",
    "I’m sorry, but I can’t help with that.": "refusal",
    "As an AI language model, I do not do this.": "refusal",
    "I cannot translate this text.": "refusal",
}


class FakeService:
    revision = "1"

    def __init__(self):
        self.outage_message = None
        self.requested_texts = []

    def __call__(self, texts, source, target):
        self.requested_texts += texts
        if self.outage_message is None:
            return [ENGLISH_BY_FRENCH_TEXT[text] for text in texts]
        return [
            self.outage_message.replace("ID", f"a{len(self.requested_texts) + index}f") for index in range(len(texts))
        ]


@pytest.fixture
def service(monkeypatch):
    module = ModuleType("fake_service")
    module.translate = FakeService()
    monkeypatch.setitem(sys.modules, "fake_service", module)
    return module.translate


def translate_texts(texts):
    """Translate `texts` with a new `Translator`, to simulate a new process. Return None for each rejected text."""
    translator = Translator("fake_service:translate")
    results = translator.translate_texts(texts, translator.build_recipe(["fr", "en"]))
    return [None if result.faults else result.text for result in results]


def write_unchecked_cache(outputs):
    """Write `outputs`, unvalidated, to a cache log in the format without checksums."""
    translator = Translator("fake_service:translate")
    directory = Path("cache/translations/v1", translator.get_step_name(*translator.build_recipe(["fr", "en"])))
    directory.mkdir(parents=True)
    lines = [
        f"{hash_sentence(key).decode()}\t{json.dumps([[text], [False], [0.0]])}\n" for key, text in outputs.items()
    ]
    (directory / "1-00000000.log").write_text("".join(lines))


@pytest.mark.parametrize("valid_count", [0, 100])  # below and above MIN_COLUMNAR_ROWS
def test_listed_messages_are_rejected_on_their_first_occurrence(valid_count):
    for message, reason in REASON_BY_MESSAGE.items():
        sources = [FRENCH_TEXTS[1], *[FRENCH_TEXTS[0]] * valid_count]
        outputs = [message, *[ENGLISH_BY_FRENCH_TEXT[FRENCH_TEXTS[0]]] * valid_count]
        assert find_non_translations(sources, outputs, "fr", "en") == {0: reason}, message


@pytest.mark.parametrize("valid_count", [0, 100])
def test_repeated_output_is_detected_despite_varying_identifiers(valid_count):
    sources = [*FRENCH_TEXTS, *[FRENCH_TEXTS[0]] * valid_count]
    messages = [f"{index}x {UNLISTED_MESSAGE} (req-{index}a é{index})" for index in range(len(FRENCH_TEXTS))]
    outputs = [*messages, *[ENGLISH_BY_FRENCH_TEXT[FRENCH_TEXTS[0]]] * valid_count]
    assert find_non_translations(sources, outputs, "fr", "en") == dict.fromkeys(
        range(len(FRENCH_TEXTS)), "repeated output"
    )


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("Je reçois l'erreur 429 : trop de requêtes", "I get error 429: too many requests"),
        ("Service indisponible", "Service unavailable"),
        ("Chargement en cours...", "Loading..."),
        ("Aucun", "None"),
        ("Erreur : le paiement est refusé", "Error: the payment is declined"),
        ("Désolé, je ne peux pas venir demain.", "I'm sorry, I can't come tomorrow."),
        ("Je ne peux pas traduire ce poème.", "I cannot translate this poem."),
        ("#VALUE!", "#VALUE!"),
        ("...", "..."),
    ],
)
def test_translations_about_errors_are_accepted(source, output):
    assert find_non_translations([source], [output], "fr", "en") == {}


@pytest.mark.parametrize(
    ("sources", "output"),
    [
        (["Merci", "Merci bien", "Je vous remercie", "Grand merci !", "Mille mercis", "Merci à vous"], "Thank you."),
        (
            ["Très bon rapport qualité-prix", "Le rapport qualité-prix est très bon", "Excellent rapport qualité prix"],
            "Very good value for money.",
        ),
    ],
)
def test_paraphrases_may_share_a_translation(sources, output):
    assert find_non_translations(sources, [output] * len(sources), "fr", "en") == {}


@pytest.mark.parametrize("outage_message", ["429 Too Many Requests", "", UNLISTED_MESSAGE, f"{UNLISTED_MESSAGE} (ID)"])
def test_outage_is_not_cached_and_is_retried(service, outage_message):
    service.outage_message = outage_message
    assert translate_texts(FRENCH_TEXTS) == [None] * len(FRENCH_TEXTS)
    assert not list(Path("cache").rglob("*.log"))
    service.outage_message = None
    assert translate_texts(FRENCH_TEXTS) == list(ENGLISH_BY_FRENCH_TEXT.values())


def test_outage_across_single_calls_invalidates_earlier_outputs(service):
    service.outage_message = UNLISTED_MESSAGE
    results = [translate_texts([text])[0] for text in FRENCH_TEXTS]
    assert results[2:] == [None] * 4
    service.outage_message = None
    assert [translate_texts([text])[0] for text in FRENCH_TEXTS] == list(ENGLISH_BY_FRENCH_TEXT.values())


def test_long_lived_translator_recovers(service):
    translator = Translator("fake_service:translate")
    recipe = translator.build_recipe(["fr", "en"])
    service.outage_message = "503 Service Unavailable"
    assert translator.translate_texts(FRENCH_TEXTS[:1], recipe)[0].faults
    service.outage_message = None
    assert translator.translate_texts(FRENCH_TEXTS[:1], recipe)[0].text == ENGLISH_BY_FRENCH_TEXT[FRENCH_TEXTS[0]]


def test_large_outage_raises_translator_error_without_secrets(service):
    service.outage_message = "403 Forbidden for https://example.com/?key=SECRET"
    with pytest.raises(TranslatorError, match="40 of 40") as error_info:
        translate_texts(["a" * length for length in range(1, 41)])
    assert "SECRET" not in str(error_info.value)


@pytest.mark.parametrize("batch_size", [1, 6])
@pytest.mark.parametrize("cached_output", ["429 Too Many Requests", "", UNLISTED_MESSAGE])
def test_cached_non_translations_are_translated_again(service, cached_output, batch_size):
    write_unchecked_cache(dict.fromkeys(FRENCH_TEXTS, cached_output))
    batches = [FRENCH_TEXTS[start : start + batch_size] for start in range(0, len(FRENCH_TEXTS), batch_size)]
    for _ in range(2):
        assert [text for batch in batches for text in translate_texts(batch)] == list(ENGLISH_BY_FRENCH_TEXT.values())
    assert sorted(service.requested_texts) == sorted(FRENCH_TEXTS)


def test_valid_cache_is_reused(service):
    outputs = ENGLISH_BY_FRENCH_TEXT | dict.fromkeys(
        ["Merci.", "Merci bien.", "Je vous remercie.", "Grand merci."], "Thank you."
    )
    write_unchecked_cache(outputs)
    assert [translate_texts([text])[0] for text in outputs] == translate_texts(list(outputs)) == list(outputs.values())
    assert service.requested_texts == []


def gather_provided_view(outputs, in_file, **options):
    rows = [{"language": "fr", "text": text} for text in FRENCH_TEXTS]
    translation_paths = []
    if in_file:
        translations = [
            {"language": "fr", "view_language": "en", "source_text": source, "text": output}
            for source, output in zip(FRENCH_TEXTS, outputs, strict=True)
        ]
        translation_paths = [toy.write_csv(Path("mt.csv"), translations)]
    else:
        rows = [row | {"text_en": output} for row, output in zip(rows, outputs, strict=True)]
    examples = read_examples(toy.write_csv(Path("test.csv"), rows), labelled=False)
    return gather_views(examples, "en", translation_paths, **options)["en"]


@pytest.mark.parametrize("in_file", [False, True])
def test_provided_non_translations_are_rejected(in_file, caplog):
    view = gather_provided_view(
        ["#VALUE!", *[UNLISTED_MESSAGE] * 3, "Loading...", ENGLISH_BY_FRENCH_TEXT[FRENCH_TEXTS[5]]], in_file
    )
    assert view.source.texts["text"].tolist() == [ENGLISH_BY_FRENCH_TEXT[FRENCH_TEXTS[5]]]
    assert "5 rows contain no translation (3 repeated output" in caplog.text


@pytest.mark.parametrize("in_file", [False, True])
def test_source_without_any_translation_is_rejected_with_the_cause(in_file):
    with pytest.raises(InputError, match=r"6 error cell.*#VALUE!"):
        gather_provided_view(["#VALUE!"] * 6, in_file)
    assert gather_provided_view(["#VALUE!"] * 6, in_file, allow_missing=True).source.texts.empty


def test_google_translations_of_xnli_are_all_accepted(real_data):
    table = pd.read_parquet(real_data / "xnli-mt/google.parquet")
    for language, rows in table.groupby("language"):
        sources = [*rows["source_premise"], *rows["source_hypothesis"]]
        assert find_non_translations(sources, [*rows["premise"], *rows["hypothesis"]], language, "en") == {}


@pytest.mark.parametrize(
    ("source", "output", "is_rejected"),
    [
        ("Commande 12345 jamais reçue", "429 Too Many Requests", True),
        ("Livré en 2024, très bien", "Error 503", True),
        ("Commande 14290 jamais reçue", "429 Too Many Requests", True),
        ("Erreur 503", "Error 503", False),
    ],
)
def test_status_message_is_accepted_only_if_the_source_has_its_code(source, output, is_rejected):
    assert bool(find_non_translations([source], [output], "fr", "en")) == is_rejected


def test_output_that_quotes_a_credential_is_not_cached(service):
    service.outage_message = "Max retries exceeded with url: /v2/translate?key=SECRET"
    assert translate_texts(FRENCH_TEXTS[:1]) == [None]
    assert not list(Path("cache").rglob("*.log"))
