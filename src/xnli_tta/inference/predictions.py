"""The combined predictions for one batch of examples, and the status of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xnli_tta.data.languages import UNKNOWN_LANGUAGE
from xnli_tta.inference.scores import ScoreBatch
from xnli_tta.views.spec import ViewSpec

# Each status, with its description in the final log message.
STATUSES = {
    "ok": "predicted from all requested views",
    "blank": "blank, with no prediction",
    "language uncertain": "predicted from the original alone, as their language could not be detected",
    "no route": "predicted without a view, as their language has no route to it",
    "view missing": "predicted without a view whose translation is rejected or missing",
    "truncated": "predicted from a text that was truncated at the length limit",
}
STATUS_CODES = {status: code for code, status in enumerate(STATUSES)}


@dataclass(frozen=True)
class PredictionBatch:
    scores: ScoreBatch
    probabilities: np.ndarray  # [examples, classes]
    statuses: np.ndarray  # [examples]; values of STATUS_CODES


def compute_statuses(
    scores: ScoreBatch,
    language: str,
    views: Mapping[str, ViewSpec],
    required_views: Sequence[str],
    has_requested_views: bool,
) -> np.ndarray:
    """Return a code per example. A missing view takes precedence over truncation, and skipped views are ignored."""
    statuses = np.full(len(scores), STATUS_CODES["ok"], np.int8)
    incomplete_mask = (scores.present_mask & (scores.truncated_mask | scores.shortened_mask)).any(axis=0)
    statuses[incomplete_mask] = STATUS_CODES["truncated"]
    for name in required_views:
        if name not in views or language not in views[name].languages:
            continue
        view = views[name]
        view_index = scores.view_names.index(name)
        missing_mask = scores.rejected_mask[view_index] | ~scores.available_mask[view_index]
        statuses[missing_mask] = STATUS_CODES["no route" if view.lacks_route(language) else "view missing"]
    if has_requested_views and language == UNKNOWN_LANGUAGE:
        statuses[~scores.present_mask[1:].any(axis=0)] = STATUS_CODES["language uncertain"]
    return statuses
