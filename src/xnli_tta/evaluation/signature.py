"""A run's signature. Results with equal signatures are comparable."""

from importlib.metadata import version

import numpy as np

from xnli_tta.aggregate.methods import FOLD_COUNT, MethodPredictions
from xnli_tta.aggregate.priors import ClassPriors
from xnli_tta.aggregate.scores import ScoredSplit, ScoreTable
from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.labels import get_class_key

FINGERPRINT_LENGTH = 8


def build_signature(scores: ScoreTable, predictions: MethodPredictions, seed: int) -> str:
    """Return `key:value` fields joined by `|`, excluding fields with empty values."""
    settings = scores.settings
    precision = settings.get("precision", "")
    if settings.get("int8_scores"):
        precision += "+int8"
    fitting_data = settings.get("fitted_on", predictions.fitted_on)
    if predictions.fitted_on == "test":
        fitting_data = f"cv{FOLD_COUNT}"
    expert_fingerprints = (settings.get("expert_weights") or {}).values()
    method_classes = sorted(settings.get("methods", {}).items())
    fields = {
        "version": version("xnli-tta"),
        "model": settings.get("weights", "")[:FINGERPRINT_LENGTH],
        "experts": "+".join(fingerprint[:FINGERPRINT_LENGTH] for fingerprint in expert_fingerprints),
        "data": _compute_data_fingerprint(predictions.test)[:FINGERPRINT_LENGTH],
        "views": "+".join(scores.view_names),
        "sources": _compute_source_fingerprint(scores)[:FINGERPRINT_LENGTH],
        "arithmetic": precision,
        "length": settings.get("max_length"),
        "method": predictions.default,
        "methods": compute_fingerprint(method_classes)[:FINGERPRINT_LENGTH] if method_classes else "",
        "metric": predictions.metric,
        "priors": _describe_priors(predictions.aggregator.class_priors),
        "fit": fitting_data,
        "tolerance": f"{predictions.aggregator.tolerance:g}",
        "translation": f"{predictions.costs.translation_cost:g}",
        "seed": str(seed),
    }
    return "|".join(f"{key}:{value}" for key, value in fields.items() if value)


def parse_signature(signature: str) -> dict[str, str]:
    return dict(field.split(":", 1) for field in signature.split("|"))


def _compute_data_fingerprint(test_split: ScoredSplit) -> str:
    """Hash the examples and the sorted ranks of their labels, so that the model's class order has no effect."""
    class_ranks = np.argsort(np.argsort([get_class_key(name) for name in test_split.label_names]))
    label_ranks = np.where(test_split.labels >= 0, class_ranks[test_split.labels], -1)
    return compute_fingerprint(np.ascontiguousarray(array).data for array in (test_split.examples["hash"], label_ranks))


def _compute_source_fingerprint(scores: ScoreTable) -> str:
    view_sources = sorted((name, view["sources"]) for name, view in scores.views.items())
    if not view_sources:
        return compute_fingerprint([view_sources])
    return compute_fingerprint([view_sources, scores.settings.get("translator"), scores.settings.get("files")])


def _describe_priors(priors: ClassPriors | None) -> str:
    if priors is None:
        return ""
    if priors.source == "given":
        return compute_fingerprint(priors.shares.round(6).tolist())[:FINGERPRINT_LENGTH]
    return priors.source
