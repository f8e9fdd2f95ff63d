"""Loading and calling `--translator module:function`."""

import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest

from xnli_tta.errors import InputError, Interrupted, TranslatorError
from xnli_tta.translation.service import FunctionTranslator
from xnli_tta.translation.translator import Translator


@pytest.fixture(autouse=True)
def configure_imports(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def load_service(reference):
    importlib.invalidate_caches()
    try:
        return FunctionTranslator.from_reference(reference)
    finally:
        for module_name in ("plugin", "plugin.impl"):
            sys.modules.pop(module_name, None)


def call_function(function):
    return FunctionTranslator("plugin:english", function, "1").translate_sentences(["un", "deux"], "fr", "en")


@pytest.mark.parametrize(
    "definition",
    [
        "def english(texts, source, target): return texts",
        "import functools\nenglish = functools.partial(lambda key, texts, source, target: texts, 1)",
        "class Client:\n    def __call__(self, texts, source, target): return texts\nenglish = Client()",
        "class Client:\n    def run(self, texts, source, target): return texts\nenglish = Client().run",
    ],
)
def test_revision_depends_on_the_defining_file(definition):
    Path("plugin").mkdir()
    Path("plugin/__init__.py").write_text("from plugin.impl import english")
    Path("plugin/impl.py").write_text(definition)
    revision = load_service("plugin:english").revision
    assert load_service("plugin:english").revision == revision
    Path("plugin/impl.py").write_text(f"{definition}\n# edited")
    assert load_service("plugin:english").revision != revision


def get_step_name(source_suffix):
    Path("plugin.py").write_text(f"def english(texts, source, target):\n    return texts\n{source_suffix}")
    importlib.invalidate_caches()
    translator = Translator("plugin:english")
    try:
        return translator.get_step_name(*translator.build_recipe(["fr", "en"]))
    finally:
        del sys.modules["plugin"]


def test_source_edit_changes_the_cache_key():
    assert get_step_name("") != get_step_name("# edited")


def test_revision_attribute_overrides_the_source_hash():
    assert get_step_name("english.revision = 1") == get_step_name("english.revision = 1  # edited")


def test_revision_of_an_imported_module_changes_only_on_reload():
    source = "def english(texts, source, target): return texts"
    Path("plugin.py").write_text(source)
    importlib.invalidate_caches()
    original_revision = FunctionTranslator.from_reference("plugin:english").revision
    Path("plugin.py").write_text(f"{source}[::-1]")
    edited_revision = FunctionTranslator.from_reference("plugin:english").revision
    importlib.reload(sys.modules["plugin"])
    reloaded_revision = load_service("plugin:english").revision
    assert original_revision == edited_revision != reloaded_revision


def test_function_without_a_file_is_identified_by_its_code(monkeypatch):
    def get_revision(expression):
        module = ModuleType("__main__")
        exec(f"def english(texts, source, target): return {expression}", vars(module))
        monkeypatch.setitem(sys.modules, "__main__", module)
        return FunctionTranslator.from_reference("__main__:english").revision

    assert get_revision("['a']") == get_revision("['a']") != get_revision("['b']")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise KeyError('MY_KEY')", "KeyError: 'MY_KEY'"),
        ("import sys; sys.exit('no key')", "SystemExit: no key"),
        ("def english(:", "SyntaxError"),
        ("english = 3", "must be a function"),
    ],
)
def test_invalid_module_raises_input_error(code, message):
    Path("plugin.py").write_text(code)
    with pytest.raises(InputError, match=message):
        load_service("plugin:english")


@pytest.mark.parametrize(
    "result", [{"un": "one", "deux": "two"}, {"one", "two"}, pd.DataFrame(columns=["a", "b"]), None]
)
def test_unordered_result_is_rejected(result):
    with pytest.raises(InputError, match=f"returned a {type(result).__name__}"):
        call_function(lambda *_: result)


def test_series_is_accepted():
    assert [output.texts for output in call_function(lambda *_: pd.Series(["one", "two"]))] == [["one"], ["two"]]


def test_sys_exit_is_a_translator_error():
    with pytest.raises(TranslatorError, match="SystemExit: 0"):
        call_function(lambda *_: sys.exit(0))


def test_interrupted_propagates_from_a_function():
    def raise_interrupted(*_):
        raise Interrupted(15)

    with pytest.raises(Interrupted):
        call_function(raise_interrupted)


def test_secret_is_absent_from_the_whole_traceback():
    url = "https://example.com/translate?key=SECRET"

    def raise_connection_error(*_):
        raise ConnectionError(f"no response from {url}")

    with pytest.raises(TranslatorError, match="no response from") as exception_info:
        call_function(raise_connection_error)
    assert "SECRET" not in "".join(traceback.format_exception(exception_info.value))
