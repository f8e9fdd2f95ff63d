"""`--methods NAME=module:Class`: evaluation, saving and errors."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy
from simulated import simulate_table, write_score_table
from sklearn.linear_model import LogisticRegression

from xnli_tta.aggregate.methods import answer
from xnli_tta.aggregate.saved import SavedAggregator
from xnli_tta.errors import InputError

LOGISTIC_REFERENCE = "sklearn.linear_model:LogisticRegression"
WEIGHTED_REFERENCE = "example_methods:WeightByAccuracy"


def save_weighted_default(run_command):
    scores = write_score_table(
        simulate_table(60, languages=["sw"]), simulate_table(60, split="validation", seed=1), directory="run"
    )
    run_command(
        "aggregate",
        "--run",
        "run",
        "--methods",
        f"custom={WEIGHTED_REFERENCE}",
        "--aggregator",
        "custom",
        "--out",
        "out",
    )
    return scores.read_split("test").view_scores


def test_user_methods_are_reported_with_their_cost(run_command):
    write_score_table(simulate_table(60), directory="run")
    methods = f"logistic={LOGISTIC_REFERENCE},average-2=example_methods:Stateless"
    assert "logistic" in run_command("aggregate", "--run", "run", "--methods", methods, "--out", "out")
    results = json.loads(Path("out/results.json").read_text())
    assert results["methods"][-2:] == ["logistic", "average-2"]
    assert results["average"]["cost"]["logistic"] == results["average"]["cost"]["mean"]
    predictions = pd.read_parquet("out/predictions.parquet")
    assert predictions["average-2"].equals(predictions["mean"])
    assert "method_class" not in json.loads(Path("out/aggregator.json").read_text())


def test_classifier_is_fitted_on_the_validation_log_probabilities():
    validation_table = simulate_table(90, split="validation", languages=["sw"], bias=[-3, 0, 0], seed=1)
    scores = write_score_table(
        simulate_table(90, languages=["sw"], bias=[-3, 0, 0]),
        validation_table,
        methods={"logistic": LOGISTIC_REFERENCE},
    )
    validation_split, test_split = map(scores.read_split, ("validation", "test"))
    classifier = LogisticRegression().fit(
        validation_split.view_scores.log_probabilities.reshape(6, -1).T, validation_split.labels
    )
    expected = classifier.predict(test_split.view_scores.log_probabilities.reshape(6, -1).T)
    np.testing.assert_array_equal(answer(scores).by_method["logistic"], expected)


def test_memorizing_classifier_is_cross_fitted_and_seeded():
    scores = write_score_table(simulate_table(150, (0.01, 0.01)), methods={"tree": "sklearn.tree:ExtraTreeClassifier"})
    predictions = answer(scores)
    assert np.mean(predictions.by_method["tree"] == predictions.test.labels) < 0.45
    np.testing.assert_array_equal(answer(scores).by_method["tree"], predictions.by_method["tree"])


@pytest.mark.parametrize("reference", [LOGISTIC_REFERENCE, "sklearn.svm:LinearSVC"])
def test_classifier_handles_missing_views_and_absent_classes(reference):
    table = simulate_table(90, (5, 5), shares=(0.5, 0, 0.5), model_priors=(1, 1, 1))
    table = table[(table["view"] == "original") | (table["row"] % 3 > 0)]
    predictions = answer(write_score_table(table, methods={"custom": reference}))
    assert np.mean(predictions.by_method["custom"] == predictions.test.labels) > 0.95


def test_classifier_without_labels_falls_back_to_the_mean():
    validation_table = simulate_table(30, split="validation").assign(label=None)
    predictions = answer(
        write_score_table(simulate_table(30), validation_table, methods={"logistic": LOGISTIC_REFERENCE})
    ).by_method
    np.testing.assert_array_equal(predictions["logistic"], predictions["mean"])


def test_method_cannot_modify_the_inputs_of_other_methods():
    table = simulate_table(45, languages=["sw"])
    expected = answer(write_score_table(table, methods={"custom": WEIGHTED_REFERENCE})).by_key
    actual = answer(
        write_score_table(table, methods={"first": "example_methods:OverwritesInputs", "custom": WEIGHTED_REFERENCE})
    ).by_key
    np.testing.assert_equal({key: actual[key] for key in expected}, expected)


def test_saved_default_reproduces_the_predictions(run_command):
    view_scores = save_weighted_default(run_command)
    saved_aggregator = SavedAggregator.load("out")
    class_indices = saved_aggregator.aggregator.combine_views(
        "sw", view_scores, saved_aggregator.aggregator.method
    ).argmax(axis=0)
    assert [saved_aggregator.labels[index] for index in class_indices] == list(
        pd.read_parquet("out/predictions.parquet")["custom"]
    )


def test_saved_default_runs_on_a_subset_of_its_views(run_command):
    original_scores = save_weighted_default(run_command).select_views(["original"])
    probabilities = SavedAggregator.load("out").aggregator.combine_views("fr", original_scores, "custom")
    np.testing.assert_allclose(probabilities, np.exp(original_scores.log_probabilities[0]), atol=1e-5)


def test_saved_class_is_checked_before_it_is_constructed(run_command):
    save_weighted_default(run_command)
    path = Path("out/aggregator.json")
    path.write_text(path.read_text().replace("WeightByAccuracy", "UnrelatedClass"))
    with pytest.raises(InputError, match="is not a class with fit_scores"):
        SavedAggregator.load(path)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ("custom", "is not NAME=module:Class"),
        (f"a b={WEIGHTED_REFERENCE}", "the name 'a b' is invalid"),
        (f"mean={WEIGHTED_REFERENCE}", "mean is the name of a built-in method"),
        (f"custom={WEIGHTED_REFERENCE},en={WEIGHTED_REFERENCE}", "en is the name of a view"),
        (f"custom={WEIGHTED_REFERENCE},custom={LOGISTIC_REFERENCE}", "the name custom twice"),
        (f"other={WEIGHTED_REFERENCE}", "--aggregator must be one of"),
        ("custom=example_methods:Absent", "Cannot load the method example_methods:Absent"),
        ("custom=example_methods:UnrelatedClass", "must be a class with fit_scores"),
        ("custom=sklearn.linear_model:Ridge", "the estimator type is regressor"),
        (f"custom={LOGISTIC_REFERENCE}", "cannot be the saved default"),
        ("custom=example_methods:Stateless", "cannot be the saved default"),
        ("custom=example_methods:NoneState", "cannot be the saved default"),
        ("custom=example_methods:ArrayState", "must return a JSON value"),
        ("custom=example_methods:IncompleteState", "Export every fitted parameter"),
        (f"custom={WEIGHTED_REFERENCE},bad=example_methods:RaisesInFit", "ZeroDivisionError: no rows"),
        (f"custom={WEIGHTED_REFERENCE},bad=example_methods:Transposed", "returned the shape (30, 3)"),
        (f"custom={WEIGHTED_REFERENCE},bad=example_methods:ReturnsNan", "90 NaN or infinite values"),
        (f"custom={WEIGHTED_REFERENCE},bad=example_methods:ReturnsLogarithms", "Return non-negative probabilities"),
    ],
)
def test_invalid_methods_are_rejected_without_output(run_command, methods, message):
    write_score_table(
        simulate_table(30, languages=["sw"]), simulate_table(20, split="validation", languages=["sw"]), directory="run"
    )
    flags = ["--methods", methods, "--aggregator", "custom", "--out", "out"]
    assert message in run_command("aggregate", "--run", "run", *flags, status=2)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--aggregator", "logistic"], "cannot be the saved default"), (["--adaptive", "true"], "--adaptive skips views")],
)
def test_tta_test_rejects_a_method_before_scoring(run_command, tmp_path, flags, message):
    checkpoint = toy.save_tiny_model(tmp_path / "model", classes=toy.CLASSES)
    test_path = toy.write_csv(Path("test.csv"), toy.generate_english_rows(9))
    run_flags = ["--checkpoint", checkpoint, "--data.test", test_path, "--views", "none", "--out", "out"]
    assert message in run_command(
        "tta-test", *run_flags, "--methods", f"logistic={LOGISTIC_REFERENCE}", *flags, status=2
    )
    assert not Path("out").exists()
