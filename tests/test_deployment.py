"""Applying a saved aggregator: its views' sources, its input kind, and its location."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import toy

from xnli_tta import Predictor
from xnli_tta.data.examples import read_examples
from xnli_tta.errors import InputError
from xnli_tta.inference.config import InferenceConfig
from xnli_tta.inference.options import InferenceOptions
from xnli_tta.inference.relocation import relocate_path
from xnli_tta.views.fitted import FittedViews
from xnli_tta.views.gather import gather_views
from xnli_tta.views.names import parse_experts

EXAMPLES, TRANSLATIONS = toy.generate_multilingual_rows(6, ["sw"])
SOURCES = {"en": {"sw": ["marian.csv"]}, "en@deepl": {"sw": ["deepl.csv"]}, "en@nllb": {"sw": ["nllb.csv"]}}


def get_view_files(stems, fitted_views=None, experts=None):
    paths = [toy.write_csv(Path(f"{stem}.csv"), TRANSLATIONS) for stem in stems.split()]
    examples = read_examples(toy.write_csv(Path("test.csv"), EXAMPLES))
    views = gather_views(examples, "en", paths, experts=parse_experts(experts), fitted_views=fitted_views)
    return {name: view.source.describe_origins("sw")[0] for name, view in views.items()}


@pytest.mark.parametrize("sources", [SOURCES, {}], ids=["recorded", "not recorded"])
@pytest.mark.parametrize("stems", ["deepl", "marian deepl", "deepl marian"])
def test_selected_view_needs_only_its_own_file(stems, sources):
    assert get_view_files(stems, FittedViews(["original", "en@deepl"], sources)) == {"en@deepl": "deepl.csv"}


def test_file_order_does_not_change_the_views():
    actual = get_view_files("nllb deepl marian", FittedViews(["original", *SOURCES], SOURCES))
    assert list(actual.items()) == [("en", "marian.csv"), ("en@deepl", "deepl.csv"), ("en@nllb", "nllb.csv")]


@pytest.mark.parametrize(
    ("view", "stems", "message"),
    [
        ("en", "deepl", "needs the view en, .*marian.csv"),
        ("en@deepl", "marian", "needs the view en@deepl, .*deepl.csv"),
        ("en", "other", "other.csv is not a source.*marian.csv for en"),
    ],
)
def test_another_translators_file_is_rejected(view, stems, message):
    with pytest.raises(InputError, match=message):
        get_view_files(stems, FittedViews(["original", view], SOURCES))


def test_single_translators_file_may_have_a_new_name(caplog):
    assert get_view_files("monday", FittedViews(["original", "en"], {"en": SOURCES["en"]})) == {"en": "monday.csv"}
    assert "fitted on marian.csv, and now comes from monday.csv" in caplog.text


def test_file_named_expert_does_not_collide_with_an_expert_view():
    actual = get_view_files("marian expert", experts="en=model")
    assert actual == {"en": "marian.csv", "en@expert.csv": "expert.csv", "en@expert": "marian.csv"}


def test_selected_view_is_deployed_after_the_project_moved(run_command, fit_directory):
    examples, translations = toy.generate_multilingual_rows(30, ["sw"])
    test_path = toy.write_csv(Path("test.csv"), examples)
    toy.write_csv(Path("good.csv"), translations)
    toy.write_csv(Path("bad.csv"), [row | {"hypothesis": row["source_hypothesis"]} for row in translations])
    shutil.copytree(fit_directory, "old/checkpoints/fit")
    flags = ["--checkpoint", "old/checkpoints/fit", "--data.test", test_path, "--out", "old/runs/all"]
    run_command("tta-test", *flags, "--translations", "bad.csv,good.csv")
    run_command("aggregate", "--run", "old/runs/all", "--views", "en@good", "--out", "old/runs/chosen")
    Path("old").rename("new")

    flags = ["predict", "--aggregator", "new/runs/chosen", "--input", test_path, "--output", "out.jsonl"]
    assert "needs the view en@good" in run_command(*flags, "--translations", "bad.csv", status=2)
    run_command(*flags, "--translations", "good.csv")
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [(row["prediction"], row["status"]) for row in rows] == [(row["label"], "ok") for row in examples]

    shutil.rmtree("new/checkpoints")
    with pytest.raises(InputError, match=r"no longer exists.*--checkpoint"):
        InferenceConfig.resolve(InferenceOptions(aggregator="new/runs/chosen"))


def test_predictor_ignores_an_error_cell(fit_directory):
    table = pd.DataFrame([EXAMPLES[0] | {"premise_en": "#VALUE!", "hypothesis_en": "#VALUE!"}])
    [prediction] = Predictor(fit_directory)(table)
    assert (prediction.status, list(prediction.views)) == ("view missing", ["original"])


def test_relocation_prefers_the_longest_suffix(tmp_path):
    for directory in ("new/checkpoints/fit", "new/runs/fit"):
        Path(directory).mkdir(parents=True)
    actual = relocate_path(str(tmp_path / "old/checkpoints/fit"), tmp_path / "new/runs/fit")
    assert actual == str(tmp_path / "new/checkpoints/fit")


@pytest.mark.parametrize(
    ("kind", "accepted_columns", "rejected_columns"),
    [("pair", ["premise", "hypothesis"], ["text"]), ("single", ["text"], ["premise", "hypothesis"])],
)
def test_input_of_another_kind_is_rejected(fit_directory, kind, accepted_columns, rejected_columns):
    config = InferenceConfig.resolve(InferenceOptions(checkpoint=fit_directory))
    config = replace(config, checkpoint=replace(config.checkpoint, input_kind=kind))
    config.require_input_kind(accepted_columns)
    with pytest.raises(InputError, match=f"was trained on {kind}.*--data.columns"):
        config.require_input_kind(rejected_columns)
