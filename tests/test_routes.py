"""Route selection and language tokens."""

import json
from pathlib import Path

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from xnli_tta.data.languages import XNLI_LANGUAGES
from xnli_tta.errors import InputError
from xnli_tta.translation.model_info import TranslationModelInfo
from xnli_tta.translation.routes import Router
from xnli_tta.views.names import parse_views

# The checkpoints for each language's en, close and far views.
EXPECTED_CHECKPOINTS = {
    "ar": "ar-en, ar-he, ar-de",
    "bg": "bg-en, bg-ru, bg-en en-vi",
    "de": "de-en, de-nl, de-vi",
    "el": "grk-en, el-fr, el-ar",
    "en": "en-de, en-vi",
    "es": "es-en, es-fr, es-vi",
    "fr": "fr-en, fr-es, fr-vi",
    "hi": "hi-en, hi-ur, hi-en en-vi",
    "ru": "ru-en, ru-uk, ru-vi",
    "sw": "swc-en, swc-fr, swc-en en-de",
    "th": "th-en, th-en en-vi, th-en en-de",
    "tr": "tr-en, tr-az, tr-en en-de",
    "ur": "ur-en, ur-en en-hi, ur-en en-vi",
    "vi": "vi-en, vi-fr, vi-de",
    "zh": "zh-en, zh-vi, zh-de",
}


def format_route(router, source, target):
    return " ".join(hop.model_name.removeprefix("Helsinki-NLP/opus-mt-") for hop in router.find_route(source, target))


@pytest.mark.parametrize("language", XNLI_LANGUAGES)
def test_experiment_2_routes_resolve_without_hub_queries(language):
    router = Router("marian")
    language_paths = filter(None, (view.get_language_path(language) for view in parse_views("en,close,far")))
    assert ", ".join(format_route(router, *path) for path in language_paths) == EXPECTED_CHECKPOINTS[language]
    assert router.model_cache == {}


def test_irregular_checkpoint_names_are_resolved():
    pairs = [("en", "tr"), ("en", "th"), ("de", "ru"), ("ru", "de")]
    assert [format_route(Router("marian"), *pair) for pair in pairs] == [
        "en-trk",
        "en-mul",
        "de-en en-ru",
        "ru-en en-de",
    ]


def create_stub_model(name, tokens=(), **config):
    directory = Path(name)
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps({"model_type": "marian"} | config))
    for file_name in ("vocab.json", "special_tokens_map.json"):
        (directory / file_name).write_text(json.dumps(dict.fromkeys(tokens, 0)))
    return TranslationModelInfo.from_name(name)


def test_unlisted_language_prefers_bilingual_then_group_then_multilingual_model():
    for name in ("mul-en", "gmq-en", "da-en"):
        create_stub_model(f"Helsinki-NLP/opus-mt-{name}")
        assert format_route(Router("marian"), "da", "de") == f"{name} en-de"


def test_transient_hub_error_does_not_select_a_fallback_model(monkeypatch):
    def raise_unavailable(*_, **__):
        raise LocalEntryNotFoundError("503 Service Unavailable")  # as raised by huggingface_hub

    create_stub_model("Helsinki-NLP/opus-mt-mul-en")
    monkeypatch.setattr("huggingface_hub.snapshot_download", raise_unavailable)
    monkeypatch.setattr("xnli_tta.core.hub.is_online", lambda: True)
    with pytest.raises(InputError, match="503"):
        Router("marian").find_route("pt", "en")


def test_overrides_replace_model_or_pivot():
    router = Router("marian", {"SW-en": "custom/sw", "fr-de": "via es"})
    assert format_route(router, "sw", "de") == "custom/sw en-de"
    assert format_route(router, "fr", "de") == "fr-es es-de"


def test_override_key_must_be_a_language_pair():
    with pytest.raises(InputError, match="not a pair"):
        Router("marian", {"french": "custom/fr"})


@pytest.mark.parametrize(
    ("group", "language"), [("ROMANCE", "fr"), ("ROMANCE", "es"), ("zle", "ru"), ("trk", "tr"), ("ine", "hi")]
)
def test_group_model_accepts_its_main_languages_only(group, language):
    model_info = create_stub_model("group")
    (model_info.directory / "tokenizer_config.json").write_text(json.dumps({"source_lang": group, "target_lang": "en"}))
    assert format_route(Router("group"), language, "en") == "group"
    with pytest.raises(InputError, match="no route from ja"):
        Router("group").find_route("ja", "en")


def test_macrolanguages_map_to_nllb_varieties():
    nllb_info = create_stub_model("nllb", ["pbt_Arab", "fuv_Latn", "quy_Latn", "eng_Latn"], model_type="m2m_100")
    assert [nllb_info.get_language_token(language) for language in ("ps", "ff", "qu")] == [
        "pbt_Arab",
        "fuv_Latn",
        "quy_Latn",
    ]


def test_source_script_selects_the_language_token():
    create_stub_model("nllb", ["zho_Hans", "zho_Hant", "eng_Latn"], model_type="m2m_100")
    router = Router("nllb")
    assert [router.get_prompt(*router.find_route(tag, "en")).prefix_tokens for tag in ("zh", "zh-Hant")] == [
        ("zho_Hans",),
        ("zho_Hant",),
    ]
    assert format_route(Router("marian"), "zh-Hant", "en") == "zh-en"


def test_language_tokens_are_read_from_the_checkpoint_vocabulary():
    tokens = ["ara", "arz", "ara_Latn", "bul", "bul_Latn", "cmn", "cmn_Hans", "cmn_Hant", "yue", "vie", "pt", "pt_BR"]
    marian_info = create_stub_model("marian", [f">>{token}<<" for token in tokens])
    actual = [marian_info.get_language_token(language) for language in ("ar", "bg", "zh", "vi", "pt", "fr")]
    assert actual == [">>ara<<", ">>bul<<", ">>cmn_Hans<<", ">>vie<<", ">>pt<<", None]
    varieties_info = create_stub_model("varieties", [">>mol<<", ">>ron<<", ">>swc<<", ">>swh<<"])
    assert (varieties_info.get_language_token("ro"), varieties_info.get_language_token("sw")) == (">>ron<<", ">>swh<<")
    codes = ["acm_Arab", "arb_Arab", "arb_Latn", "swh_Latn", "zho_Hans", "zho_Hant", "nno_Latn", "nob_Latn"]
    nllb_info = create_stub_model("nllb", codes, model_type="m2m_100")
    actual = [nllb_info.get_language_token(language) for language in ("ar", "sw", "zh", "no")]
    assert actual == ["arb_Arab", "swh_Latn", "zho_Hans", "nob_Latn"]
