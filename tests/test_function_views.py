"""`--views NAME=module:function`: a user's function as a view."""

import importlib
import json
import sys
import threading
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import toy

from xnli_tta import Predictor
from xnli_tta.data.batches import ExampleBatch, list_texts
from xnli_tta.errors import InputError
from xnli_tta.views.gather import gather_views
from xnli_tta.views.names import parse_views

VIEW_ENTRY = "unprefixed=fake_views:transform"
PAIRS = pd.DataFrame({"language": "en", "premise": ["a", "a", "d"], "hypothesis": ["b", "c", ""]})


class PrefixRemover:
    """Converts the toy task's foreign words to English, and records its calls."""

    revision = "1"

    def __init__(self):
        self.requested_texts = []
        self.threads = set()

    def __call__(self, texts, language):
        self.requested_texts += texts
        self.threads.add(threading.current_thread())
        return [" ".join(word.removeprefix(language) for word in text.split()) for text in texts]


@pytest.fixture
def view_module(monkeypatch):
    module = ModuleType("fake_views")
    module.transform = PrefixRemover()
    monkeypatch.setitem(sys.modules, "fake_views", module)
    return module


@pytest.fixture
def run_tta_test(run_command, fit_directory):
    def run_with_flags(rows, *flags, status=0):
        input_flags = ["--checkpoint", fit_directory, "--data.test", toy.write_csv(Path("test.csv"), rows)]
        return run_command("tta-test", *input_flags, "--out", "out", *flags, status=status)

    return run_with_flags


def read_language_results(language):
    return json.loads(Path("out/results.json").read_text())["languages"][language]


def generate_pair_views(requested_flags=(True, True, True)):
    [view] = gather_views(PAIRS, VIEW_ENTRY).values()
    return view.source.generate_views(ExampleBatch.from_table(PAIRS, np.arange(3), "en"), np.array(requested_flags))


def test_view_is_evaluated_saved_and_deployed(view_module, run_tta_test, run_command, caplog):
    english_rows = [{"language": "en"} | row for row in toy.generate_english_rows(30, start=3000)]
    rows = toy.generate_multilingual_rows(60)[0] + english_rows
    run_tta_test(rows, "--views", f"{VIEW_ENTRY},Copy=fake_views:transform")
    for language in ("sw", "en"):
        results = read_language_results(language)
        assert (results["accuracy"]["unprefixed"], results["cost"]["unprefixed"]) == (1, 3)
    assert read_language_results("sw")["accuracy"]["original"] < 0.5

    run_command("aggregate", "--run", "out", "--views", "unprefixed", "--out", "chosen")
    run_command("predict", "--aggregator", "chosen", "--input", "test.csv", "--output", "labels.csv")
    assert pd.read_csv("labels.csv")["prediction"].tolist() == [row["label"] for row in rows]
    assert view_module.transform.threads == {threading.main_thread()}
    assert "now comes from" not in caplog.text

    view_module.transform.revision = "2"
    prediction = Predictor(aggregator="chosen", views="unprefixed")((rows[0]["premise"], rows[0]["hypothesis"]), "sw")
    assert prediction.views["unprefixed"].text == ("the cat sees the cat cat", "surely the cat runs")
    assert "view unprefixed was fitted on fake_views:transform at" in caplog.text


def test_early_exit_does_not_call_the_function(view_module, run_tta_test):
    rows = [{"language": "en"} | row for row in toy.generate_english_rows(360, start=3000)]
    test_rows = [row | {"premise": f"{row['premise']} marker"} for row in rows[:60]]
    validation_path = toy.write_csv(Path("validation.csv"), rows[60:])
    run_tta_test(test_rows, "--views", VIEW_ENTRY, "--data.validation", validation_path, "--adaptive")
    assert read_language_results("en")["accuracy"]["adaptive"] > 0.9
    assert view_module.transform.requested_texts
    assert not any("marker" in text for text in view_module.transform.requested_texts)


def test_edited_function_never_reuses_scores(run_tta_test, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    rows = toy.generate_multilingual_rows(30)[0]
    flags = ["--views", "edited=edited_views:transform"]
    Path("edited_views.py").write_text("def transform(texts, language):\n    return texts\n")
    importlib.invalidate_caches()
    run_tta_test(rows, *flags)
    assert read_language_results("sw")["accuracy"]["edited"] < 0.6

    del sys.modules["edited_views"]  # as in a new process
    Path("edited_views.py").write_text(
        "def transform(texts, language):\n    return [text.replace(language, '') for text in texts]\n"
    )
    assert "test sw edited" in run_tta_test(rows, *flags, status=2)
    run_tta_test(rows, *flags, "--overwrite")
    del sys.modules["edited_views"]
    assert read_language_results("sw")["accuracy"]["edited"] == 1


def test_function_receives_distinct_non_empty_fields_of_requested_examples(view_module):
    batch = generate_pair_views([False, True, True])
    assert sorted(view_module.transform.requested_texts) == ["a", "c", "d"]
    assert list_texts(batch.texts.filter(batch.present_mask)) == [("a", "c"), ("d", "")]


@pytest.mark.parametrize("container", [list, iter, pd.Series])
@pytest.mark.parametrize("missing_output", [None, "", " \n"])
def test_missing_output_removes_only_its_example(view_module, container, missing_output):
    view_module.transform = lambda texts, _: container([missing_output if text == "c" else 2 * text for text in texts])
    batch = generate_pair_views()
    assert batch.rejected_mask.tolist() == [False, True, False]
    assert list_texts(batch.texts.filter(batch.present_mask)) == [("aa", "bb"), ("dd", "")]


def test_missing_output_has_the_status_view_missing(view_module, fit_directory):
    view_module.transform = lambda texts, _: [None] * len(texts)
    prediction = Predictor(fit_directory, views=VIEW_ENTRY)(("the cat", "surely"), "en")
    assert (prediction.status, list(prediction.views)) == ("view missing", ["original"])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda texts, _: texts[1:], "returned 3 results for 4 texts"),
        (lambda texts, _: "abcd", "returned a value of type str"),
        (lambda texts, _: None, "returned a value of type NoneType"),
        (lambda texts, _: set(texts), "returned a value of type set"),
        (lambda texts, _: [[text] for text in texts], "returned an item of type list"),
        (lambda texts, _: [text.encode() for text in texts], "returned an item of type bytes"),
        (lambda texts, _: ["\ud800"] * len(texts), "returned a string with a lone surrogate"),
        (lambda texts, _: (int(text) for text in texts), "failed on 4 texts in en: ValueError"),
        (lambda texts: texts, "failed on 4 texts in en: TypeError"),
    ],
)
def test_invalid_result_is_rejected(view_module, function, message):
    view_module.transform = function
    with pytest.raises(InputError, match=f"--views {VIEW_ENTRY} {message}"):
        generate_pair_views()


@pytest.mark.usefixtures("view_module")
@pytest.mark.parametrize(
    ("views", "message"),
    [
        ("copy=fake_views", "is not NAME=module:function"),
        ("copy=fake_views.py:transform", "is not NAME=module:function"),
        ("=fake_views:transform", "is not NAME=module:function"),
        ("a@b=fake_views:transform", "is not NAME=module:function"),
        ("fake_views:transform", "needs a name"),
        ("copy=fake_views:absent", "Cannot load the view fake_views:absent"),
        ("de=fake_views:transform", "de is the name of a language"),
        ("French=fake_views:transform", "French is the name of a language"),
        ("Mean=fake_views:transform", "Mean is the name of an aggregation method"),
        ("label=fake_views:transform", "label is the name of an output column"),
        ("original=fake_views:transform", "original is the name of a built-in view"),
        ("copy=fake_views:transform,copy=services:swap_prefixes", "another view is already named copy"),
    ],
)
def test_invalid_entry_is_rejected(views, message):
    with pytest.raises(InputError, match=message):
        parse_views(views)


def test_translate_rejects_a_function_view(run_command):
    output = run_command("translate", "--input", "test.csv", "--output", "views.csv", "--views", VIEW_ENTRY, status=2)
    assert "Pass this view to tta-test or predict" in output
