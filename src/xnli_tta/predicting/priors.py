"""Fitting the mean of the views to specified class priors, on unlabelled examples."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from xnli_tta.aggregate.fitting import fit_unlabelled
from xnli_tta.aggregate.scores import ViewLogProbabilities
from xnli_tta.data.overlap import hash_rows
from xnli_tta.inference.policy import ViewSelectionPolicy
from xnli_tta.inference.scores import ScoredChunk

MAX_FITTING_ROWS = 20_000  # per language


def fit_class_priors(
    examples: pd.DataFrame, chunks: Iterable[ScoredChunk], class_priors: np.ndarray
) -> ViewSelectionPolicy:
    """Return a policy fitted to `class_priors` on each language's smallest-hash rows, independent of row order."""
    hashes = pd.Series(hash_rows(examples))
    ranks = hashes.groupby(pd.factorize(examples["language"])[0]).rank(method="min").to_numpy()
    samples: dict[str, list[ViewLogProbabilities]] = {}
    for language, indices, scores in chunks:
        sample = scores.create_view_scores().select_rows(ranks[indices] <= MAX_FITTING_ROWS)
        samples.setdefault(language, []).append(sample)
    view_scores = {language: _concatenate_view_scores(score_batches) for language, score_batches in samples.items()}
    return ViewSelectionPolicy(fit_unlabelled(view_scores, class_priors), adaptive=False)


def _concatenate_view_scores(score_batches: list[ViewLogProbabilities]) -> ViewLogProbabilities:
    log_probabilities = np.concatenate([batch.log_probabilities for batch in score_batches], axis=2)
    present_mask = np.concatenate([batch.present_mask for batch in score_batches], axis=1)
    return ViewLogProbabilities(score_batches[0].views, log_probabilities, present_mask)
