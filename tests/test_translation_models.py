"""Each translation model family, in each engine."""

import gc
import json
import runpy
import shutil
import sys
import weakref
from pathlib import Path

import ctranslate2
import pytest
import torch
import toy_translators
from safetensors.torch import load_file, save_file
from toy_translators import list_sentences

from xnli_tta.core.storage import get_cache_directory
from xnli_tta.errors import InputError
from xnli_tta.options import MtOptions
from xnli_tta.translation import ctranslate2_engine, models
from xnli_tta.translation.model_info import TranslationModelInfo
from xnli_tta.translation.translator import Translator

# One xdist worker runs all tests in this module, so that the toy translators are trained once.
pytestmark = [pytest.mark.xdist_group("translators"), pytest.mark.filterwarnings("ignore:.*sacremoses")]
MARIAN_PREFIX = "Helsinki-NLP/opus-mt-"


@pytest.fixture(scope="session")
def translators(tmp_path_factory):
    directory = tmp_path_factory.mktemp("translators")
    toy_translators.train_marian(toy_translators.create_hub_snapshot(f"{MARIAN_PREFIX}fr-en"), "fr", {"en": ""})
    toy_translators.train_marian(toy_translators.create_hub_snapshot(f"{MARIAN_PREFIX}ROMANCE-en"), "pt", {"en": ""})
    toy_translators.train_marian(
        toy_translators.create_hub_snapshot(f"{MARIAN_PREFIX}en-mul"),
        "en",
        {"de": ">>deu<<", "pt": ">>por<<", "th": ">>tha<<"},
    )
    return {
        "marian": "marian",
        "nllb": toy_translators.train_nllb(directory / "nllb"),
        "m2m100": toy_translators.train_m2m100(directory / "m2m100"),
        "flan_t5": toy_translators.train_flan_t5(directory / "flan_t5"),
    }


@pytest.fixture(params=["CTranslate2", "torch"])
def engine(request, monkeypatch):
    if request.param == "torch":

        def raise_unsupported_model(*_, **__):
            raise RuntimeError("Unsupported model")

        monkeypatch.setattr(ctranslate2, "Translator", raise_unsupported_model)
    return request.param


def get_translations(translator: Translator, texts, *languages, hypothesis_count=1, rank=0):
    recipe = translator.build_recipe(languages, hypothesis_count, rank)
    return [translation.text for translation in translator.translate_texts(texts, recipe)]


def get_engine_names(translator: Translator):
    return {model.engine.name for model in translator.model_pool.models.values()}


@pytest.mark.parametrize(
    ("family", "pairs"),
    [
        ("marian", ["fr en", "fr th", "pt en", "fr pt"]),  # direct; pivot with token; group model; en-mul
        ("nllb", ["fr en", "es en", "fr de"]),
        ("m2m100", ["fr en", "es en", "fr de"]),
        ("flan_t5", ["fr en", "es en", "fr de"]),
    ],
)
def test_each_family_translates(translators, engine, family, pairs):
    translator = Translator(translators[family])
    for source, target in map(str.split, pairs):
        assert get_translations(translator, list_sentences(source), source, target) == list_sentences(target), (
            source,
            target,
        )
    assert get_engine_names(translator) == {engine}


def test_engine_and_torch_use_the_configured_thread_count(translators):
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        translator = Translator()
        get_translations(translator, ["g h"], "fr", "th")
        assert [model.engine.translator.num_translators for model in translator.model_pool.models.values()] == [2, 2]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.parametrize(
    ("capabilities", "compute_type", "bytes_per_weight"),
    [
        ({"architecture": "x86_64", "avx512_vnni": False, "avx_vnni": False}, "float32", 4),
        ({"architecture": "x86_64", "avx512_vnni": False, "avx_vnni": True}, "int8_float32", 1),
        ({"architecture": "x86_64", "avx512_vnni": True, "avx_vnni": False}, "int8_float32", 1),
        ({"architecture": "arm64"}, "int8_float32", 1),
    ],
)
def test_int8_is_used_only_where_it_cannot_overflow(
    translators, monkeypatch, capabilities, compute_type, bytes_per_weight
):
    get_translations(Translator(), ["g h"], "fr", "en")
    [weights_path] = get_cache_directory().rglob("model.bin")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    engine = ctranslate2_engine.CTranslate2Engine(weights_path.parent)
    assert engine.translator.compute_type == compute_type
    assert engine.size == bytes_per_weight * weights_path.stat().st_size


def test_ranked_hypotheses_share_one_beam_search(translators, engine):
    translator = Translator()
    batch_sizes = []
    translator.on_batch = batch_sizes.append
    ranked_texts = [
        get_translations(translator, ["g h"], "fr", "en", hypothesis_count=3, rank=rank)[0] for rank in range(3)
    ]
    assert ranked_texts[0] == get_translations(translator, ["g h"], "fr", "en")[0] == "a b"
    assert "a b" not in ranked_texts[1:]
    assert batch_sizes == [1]


def test_truncated_output_is_rejected(translators, engine, monkeypatch):
    translator = Translator()
    get_translations(translator, ["g h"], "fr", "en")
    [model] = translator.model_pool.models.values()
    translate_tokens = model.engine.translate_tokens
    monkeypatch.setattr(
        model.engine,
        "translate_tokens",
        lambda batch, forced_tokens, beam_count, _: translate_tokens(batch, forced_tokens, beam_count, 1),
    )
    [translation] = translator.translate_texts(["h g"], translator.build_recipe(["fr", "en"]))
    assert translation.text == "h g"
    assert translation.faults[0].reason == "cut off"


def test_out_of_vocabulary_input_is_rejected(translators, engine):
    translator = Translator()
    get_translations(translator, ["g h"], "fr", "en")
    [translation] = translator.translate_texts(["привет мир g"], translator.build_recipe(["fr", "en"]))
    assert translation.text == "привет мир g"
    assert translation.faults[0].reason == "unknown tokens"


@pytest.mark.parametrize(
    ("family", "languages", "text"),
    [
        ("marian", ["en", "th"], ">>deu<< a </s> b"),
        ("nllb", ["fr", "en"], "g </s> spa_Latn h"),
        ("m2m100", ["fr", "en"], "g </s> __es__ h"),
        ("flan_t5", ["fr", "en"], "g </s> <pad> h"),
    ],
)
def test_control_tokens_in_source_are_escaped(translators, monkeypatch, family, languages, text):
    translator = Translator(translators[family])
    engine_inputs = []
    get_translations(translator, list_sentences(languages[0]), *languages)
    [model] = translator.model_pool.models.values()

    def record_batch(batch, *_):
        engine_inputs.extend(batch)
        return [[["</s>"]]]

    monkeypatch.setattr(model.engine, "translate_tokens", record_batch)
    get_translations(translator, [text], *languages)
    assert engine_inputs[0].count("</s>") == 1
    assert not {">>deu<<", "spa_Latn", "__es__", "<pad>"} & set(engine_inputs[0])


def test_out_of_vocabulary_characters_map_to_ascii(translators):
    assert get_translations(Translator(translators["flan_t5"]), ["í ĵ"], "es", "en") == ["b c"]
    model = models.TranslationModel(TranslationModelInfo.from_name(translators["nllb"]), "cpu")
    assert "".join(map(model.replace_unknown_character, "«l’é»—ก")) == '"l\'e"-ก'


def test_translations_and_converted_models_are_cached(translators, monkeypatch):
    get_translations(Translator(translators["nllb"]), ["g h"], "fr", "en")
    monkeypatch.setattr(ctranslate2_engine, "convert_model", None)
    assert get_translations(Translator(translators["nllb"]), ["g h"], "fr", "de") == ["m n"]
    monkeypatch.setattr(models, "TranslationModel", None)
    assert get_translations(Translator(translators["nllb"]), ["g h"], "fr", "en") == ["a b"]


def test_cache_key_depends_on_revision_and_beam_count(translators):
    def get_step_name(**options):
        translator = Translator("copy", MtOptions(**options))
        return translator.get_step_name(*translator.build_recipe(["fr", "en"]))

    shutil.copytree(translators["nllb"], "copy")
    step_names = [get_step_name(), get_step_name(memory_gb=1), get_step_name(beams=2)]
    weights = load_file("copy/model.safetensors")
    save_file({key: weight + 1 for key, weight in weights.items()}, "copy/model.safetensors")
    assert step_names[0] == step_names[1]
    assert len({*step_names, get_step_name()}) == 3


def test_mismatched_conversion_is_discarded(translators, monkeypatch, caplog, tmp_path):
    convert = ctranslate2.converters.TransformersConverter.convert

    def convert_with_reversed_vocabulary(self, directory, **options):
        convert(self, directory, **options)
        path = Path(directory, "shared_vocabulary.json")
        tokens = json.loads(path.read_text())
        path.write_text(json.dumps(tokens[:2] + tokens[:1:-1]))

    monkeypatch.setattr(ctranslate2.converters.TransformersConverter, "convert", convert_with_reversed_vocabulary)
    translator = Translator()
    assert get_translations(translator, list_sentences("fr"), "fr", "en") == list_sentences("en")
    assert get_engine_names(translator) == {"torch"}
    assert "agrees with the source model on only" in caplog.text
    assert not list(tmp_path.rglob("model.bin"))


def test_missing_or_corrupt_weights_are_rejected(translators):
    shutil.copytree(translators["nllb"], "copy")
    weights = load_file("copy/model.safetensors")
    save_file({key: weight.clone() for key, weight in weights.items() if "fc1" not in key}, "copy/model.safetensors")
    with pytest.raises(InputError, match="weights, such as"):
        get_translations(Translator("copy"), ["g h"], "fr", "en")
    Path("copy/model.safetensors").rename("copy/pytorch_model.bin").write_text("version https://git-lfs")
    with pytest.raises(InputError, match="Cannot load the translation model"):
        get_translations(Translator("copy"), ["g h"], "fr", "en")


@pytest.mark.parametrize(("memory_gb", "expected_models"), [(1, ["fr-en", "en-mul"]), (1e-9, ["en-mul"])])
def test_loaded_models_stay_within_the_memory_budget(translators, memory_gb, expected_models):
    translator = Translator(options=MtOptions(memory_gb=memory_gb))
    get_translations(translator, ["g h"], "fr", "en")
    first_engine = weakref.ref(translator.model_pool.models[f"{MARIAN_PREFIX}fr-en"].engine)
    gc.disable()  # eviction must free memory without a garbage collection
    try:
        assert get_translations(translator, ["g h"], "fr", "th") == ["ก ข"]
        assert (first_engine() is not None) == ("fr-en" in expected_models)
    finally:
        gc.enable()
    assert list(translator.model_pool.models) == [MARIAN_PREFIX + name for name in expected_models]
    translator.unload_models()
    assert not translator.model_pool.models


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("nllb", "fr", "sw"),
        ("flan_t5", "sw", "en"),
        (f"{MARIAN_PREFIX}fr-en", "de", "en"),
        (f"{MARIAN_PREFIX}fr-en", "fr", "de"),
        ("marian", "en", "ja"),
    ],
)
def test_unsupported_language_is_rejected(translators, name, source, target):
    with pytest.raises(InputError, match=f"no route from {source} to {target}"):
        Translator(translators.get(name, name)).build_recipe([source, target])


def test_override_model_requires_target_token(translators):
    translator = Translator(options=MtOptions(routes={"en-fr": f"{MARIAN_PREFIX}en-mul"}))
    with pytest.raises(InputError, match="no language token for en to fr"):
        translator.get_recipe_fingerprint(translator.build_recipe(["en", "fr"]))


def test_models_module_imports_without_ctranslate2(monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    monkeypatch.delitem(sys.modules, ctranslate2_engine.__name__)
    monkeypatch.delattr(ctranslate2_engine.__name__)
    assert "TranslationModel" in runpy.run_path(models.__file__)


def test_unsupported_architecture_is_rejected(encoder):
    with pytest.raises(InputError, match="is not a Marian"):
        Translator(encoder).build_recipe(["fr", "en"])
