"""The metric loss from skipping views on held-out rows, averaged over labelled samples, is at most `tolerance`."""

from dataclasses import replace

import numpy as np
import pytest
from simulated import simulate_table, write_score_table

from xnli_tta.aggregate.fit_options import FitOptions
from xnli_tta.aggregate.fitting import fit_aggregator
from xnli_tta.aggregate.methods import fit_split
from xnli_tta.aggregate.outputs import replay_policy
from xnli_tta.aggregate.selection import NO_EXIT_THRESHOLD
from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK


@pytest.mark.parametrize(("metric", "row_count"), [("accuracy", 40), ("accuracy", 150), ("accuracy", 600), ("f1", 300)])
def test_mean_loss_on_held_out_rows_is_within_the_tolerance(metric, row_count):
    scores = write_score_table(
        simulate_table(12_000, (2.2, 1.5), languages=["sw"], shares=(0.6, 0.3, 0.1)), metric=metric
    )
    split = scores.read_split("test")
    options = replace(FitOptions.from_scores(scores), tolerance=0.5)
    view_scores = split.view_scores.select_rows(np.arange(6000, 12_000))
    labels = split.labels[6000:]
    generator = np.random.default_rng(0)
    losses = []
    for _ in range(25):
        aggregator = fit_aggregator(split, {"sw": generator.choice(6000, row_count, replace=False)}, options)
        language_fit = aggregator.get_language_fit("sw")
        outputs = [aggregator.combine_views("sw", view_scores, method) for method in ("calibrated", "selected")]
        outputs.append(
            replay_policy(language_fit.selection.policies[0], view_scores, language_fit.fits, aggregator.views)[0]
        )
        reference_metric, *metric_values = (
            SINGLE_LABEL_TASK.compute_metrics(labels, output.argmax(axis=0))[metric] for output in outputs
        )
        losses.append(100 * (reference_metric - np.array(metric_values)))
    assert np.mean(losses, axis=0).max() <= 0.5


def test_view_selection_uses_only_the_rows_of_its_language():
    accurate_table = simulate_table(2000, (4, 1), languages=["fr"])
    inaccurate_table = simulate_table(100, (0.5, 2), languages=["sw"])
    scores = write_score_table(accurate_table, inaccurate_table.assign(row=inaccurate_table["row"] + 2000))
    aggregator = fit_split(scores, scores.read_split("test"))
    assert aggregator.get_required_views("fr", "selected") == ("original",)
    assert (
        aggregator.get_required_views("sw", "selected")
        == aggregator.get_required_views("ur", "selected")
        == ("original", "en")
    )


def test_no_view_is_skipped_if_the_sample_is_missing_a_frequent_class():
    table = simulate_table(2000, (4, 1), languages=["sw"], shares=(0.5, 0.5, 0), model_priors=(1, 1, 1))
    scores = write_score_table(table, class_priors="uniform")
    [policy, *_] = fit_split(scores, scores.read_split("test")).get_language_fit("sw").selection.policies
    assert (len(policy.order), policy.threshold) == (2, NO_EXIT_THRESHOLD)
