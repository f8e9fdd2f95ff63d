"""A corrupt aggregator.json is rejected, or still produces valid probabilities."""

import copy
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulated import simulate_table, write_score_table

from xnli_tta.aggregate.methods import answer
from xnli_tta.aggregate.outputs import replay_policy
from xnli_tta.aggregate.registry import BUILTIN_METHODS
from xnli_tta.aggregate.saved import SavedAggregator
from xnli_tta.errors import InputError

AGGREGATOR_PATH = Path("aggregator.json")
DELETE_SENTINEL = object()


def save_aggregator(language="sw"):
    scores = write_score_table(simulate_table(60, languages=[language]))
    predictions = answer(scores)
    SavedAggregator(predictions.aggregator, scores.classes, scores.settings, predictions.provenance).save(
        AGGREGATOR_PATH
    )
    return json.loads(AGGREGATOR_PATH.read_text()), predictions.test.view_scores


def list_key_paths(node):
    """Yield the path of every value, with only the last item of each list."""
    keys = list(node) if isinstance(node, dict) else [-1] if isinstance(node, list) and node else []
    for key in keys:
        yield (key,)
        yield from ((key, *path) for path in list_key_paths(node[key]))


def write_modified_content(content, key_path, value):
    parent = modified_content = copy.deepcopy(content)
    for key in key_path[:-1]:
        parent = parent[key]
    if value is DELETE_SENTINEL:
        del parent[key_path[-1]]
    else:
        parent[key_path[-1]] = value
    AGGREGATOR_PATH.write_text(json.dumps(modified_content))


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e300, None, "text", [], DELETE_SENTINEL])
def test_no_single_invalid_value_crashes_or_produces_invalid_probabilities(value):
    content, view_scores = save_aggregator()
    for key_path in list_key_paths(content):
        write_modified_content(content, key_path, value)
        try:
            aggregator = SavedAggregator.load(AGGREGATOR_PATH).aggregator
        except InputError as error:
            assert str(AGGREGATOR_PATH) in str(error)
            continue
        for language in ("sw", "ur"):
            language_fit = aggregator.get_language_fit(language)
            outputs = [aggregator.combine_views(language, view_scores, method) for method in BUILTIN_METHODS]
            outputs.append(
                replay_policy(language_fit.selection.policies[0], view_scores, language_fit.fits, aggregator.views)[0]
            )
            np.testing.assert_allclose(np.sum(outputs, axis=1), 1, atol=1e-4, err_msg=str(key_path))


def test_the_error_names_the_key_and_the_value():
    content, _ = save_aggregator()
    write_modified_content(content, ("languages", "sw", "policies", 0, "threshold"), math.nan)
    with pytest.raises(InputError, match="threshold has the invalid value nan"):
        SavedAggregator.load(AGGREGATOR_PATH)


@pytest.mark.parametrize(("stored_code", "code"), [("nb", "no"), ("zh", "zh-Hant")])
def test_a_fit_is_found_under_an_equivalent_language_code(stored_code, code):
    save_aggregator(stored_code)
    aggregator = SavedAggregator.load(AGGREGATOR_PATH).aggregator
    assert aggregator.get_language_fit(code) is aggregator.languages[stored_code]


@pytest.mark.parametrize(
    ("stored_view", "view"), [("nb", "no"), ("tl", "fil"), ("back:nb", "back:no"), ("tl@deepl", "fil@deepl")]
)
def test_a_view_stored_under_an_equivalent_code_is_renamed(run_command, stored_view, view):
    table = simulate_table(90, languages=["sw"])
    expected_scores = write_score_table(table.replace({"view": {"en": view}}))
    expected = answer(expected_scores)
    write_score_table(table.replace({"view": {"en": stored_view}}), directory="run")
    run_command("aggregate", "--run", "run", "--views", view, "--out", "out")
    saved_aggregator = SavedAggregator.load("out")
    assert saved_aggregator.aggregator.views == ("original", view)
    assert saved_aggregator.settings["views"] == [view.partition("@")[0]]
    for method in BUILTIN_METHODS:
        np.testing.assert_allclose(
            saved_aggregator.aggregator.combine_views("sw", expected.test.view_scores, method),
            expected.aggregator.combine_views("sw", expected.test.view_scores, method),
        )


def test_a_view_keeps_its_name_if_the_canonical_name_is_in_use(run_command):
    write_score_table(
        simulate_table(60, (1, 1, 1), languages=["sw"]).replace({"view": {"en": "no", "de": "nb"}}), directory="run"
    )
    run_command("aggregate", "--run", "run", "--out", "out")
    assert SavedAggregator.load("out").aggregator.views == ("original", "no", "nb")


@pytest.mark.parametrize("stored_code", ["nb", "tl"])
def test_a_released_aggregator_predicts_with_a_renamed_view(run_command, stored_code):
    shutil.copytree(Path(__file__).with_name("stored") / "version_1", ".", dirs_exist_ok=True)
    path = Path("run/aggregator.json")
    path.write_text(path.read_text().replace('"en"', f'"{stored_code}"'))
    pd.read_csv("first.csv").assign(view_language=stored_code).to_csv("first.csv", index=False)
    flags = ["--checkpoint", "stock", "--aggregator", "run", "--translations", "first.csv"]
    run_command("predict", *flags, "--input", "test.csv", "--output", "output.csv", "--trainer.precision", "32-true")
    expected = pd.read_csv("expected/run.csv")
    pd.testing.assert_frame_equal(pd.read_csv("output.csv")[expected.columns], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("stored_code", "code"), [("nb", "no"), ("tl", "fil")])
def test_scores_in_an_equivalent_language_produce_a_fit_for_the_canonical_code(run_command, stored_code, code):
    write_score_table(simulate_table(60, languages=[stored_code]), directory="run")
    run_command("aggregate", "--run", "run", "--out", "out")
    aggregator = SavedAggregator.load("out").aggregator
    assert aggregator.find_language_fit(code) is not None
    assert list(aggregator.get_nelder_mead_weights(code)) == ["original", "en"]
