"""Known values of translation cache keys. A change to any of them invalidates users' caches."""

import sys
from pathlib import Path

import pytest

from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.translation.model_info import Prompt
from xnli_tta.translation.translator import Translator

PLUGIN_SOURCE = b"def translate(texts, source, target): return texts\n"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (Prompt(), "a609400cb39cc67b"),
        (Prompt(prefix_tokens=(">>deu<<",)), "143df1e13e73738e"),
        (Prompt(prefix_tokens=("fra_Latn",), forced_tokens=("eng_Latn",)), "523d2c29f793a602"),
        (Prompt(prefix_text="translate Norwegian Bokmål to English: "), "50fbd4c9d92be35c"),
    ],
)
def test_prompt_hash_is_stable(prompt, expected):
    assert compute_fingerprint(["0123456789abcdef", memoryview(prompt.serialize_key()), 4]) == expected


@pytest.mark.parametrize(
    ("translator_name", "expected_step_name", "expected_fingerprint"),
    [
        ("model", "fr-en-a2611bc4946e9887", "0ad2726b04260ff3"),
        ("unversioned_plugin:translate", "fr-en-b6db4750f2f79a03", "271f0d7bb8226512"),
        ("versioned_plugin:translate", "fr-en-97aedc364444330b", "e105e2fcbda3cd15"),
    ],
)
def test_step_name_and_recipe_fingerprint_are_stable(
    monkeypatch, translator_name, expected_step_name, expected_fingerprint
):
    Path("model").mkdir()
    Path("model/config.json").write_bytes(b'{"model_type": "marian"}')
    Path("model/model.safetensors").write_bytes(b"weights")
    Path("unversioned_plugin.py").write_bytes(PLUGIN_SOURCE)
    Path("versioned_plugin.py").write_bytes(PLUGIN_SOURCE + b"translate.revision = 7\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    translator = Translator(translator_name)
    recipe = translator.build_recipe(["fr", "en"])
    assert translator.get_step_name(*recipe) == expected_step_name
    assert translator.get_recipe_fingerprint(recipe) == expected_fingerprint
