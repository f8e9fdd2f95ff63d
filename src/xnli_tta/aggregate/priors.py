"""Class priors: the class shares that an aggregator is fitted for, independent of the labelled sample's shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from xnli_tta.aggregate.scores import ViewLogProbabilities
from xnli_tta.core.settings import RunSettings
from xnli_tta.data.labels import NLI_CLASSES, get_class_key
from xnli_tta.errors import InputError
from xnli_tta.options import CommaList, split_list

SAMPLE = "sample"
UNIFORM_PRIORS = "uniform"
MIN_RELATIVE_SHARE = 1e-4  # of the largest share; keeps log-ratios finite
SCALING_ITERATIONS = 100
RECORDED_PRIOR_ROWS = 10  # at this row count of the rarest class, recorded and implied priors have equal weight
MAX_LISTED_CLASSES = 10

PriorSource = Literal["given", "sample", "training", "weighted-training", "nli", "implied"]


@dataclass(frozen=True)
class ClassPriors:
    shares: np.ndarray  # [classes], positive, with a sum of 1
    source: PriorSource


@dataclass(frozen=True)
class PriorOptions:
    """The priors that the settings determine, before any label is read."""

    model: ClassPriors | None = None  # None if they must be estimated from the model's probabilities
    specified_shares: np.ndarray | None = None  # from --class_priors
    use_sample: bool = False

    @classmethod
    def from_settings(cls, settings: RunSettings, classes: Sequence[str]) -> PriorOptions:
        model_priors = get_recorded_priors(settings, classes)
        items = split_list(settings.get("class_priors"))
        if items == [SAMPLE]:
            return cls(model_priors, use_sample=True)
        return cls(model_priors, parse_specified_priors(items, classes) if items else None)

    def resolve_priors(self, scores: ViewLogProbabilities, labels: np.ndarray) -> tuple[ClassPriors, np.ndarray]:
        """Return the target priors, and the bias that moves the model's priors to them."""
        model_priors = self._estimate_model_priors(scores, labels)
        target_priors = model_priors
        if self.specified_shares is not None:
            target_priors = ClassPriors(self.specified_shares, "given")
        elif self.use_sample:
            counts = np.bincount(labels, minlength=len(model_priors.shares))
            smoothed_counts = counts + len(counts) * model_priors.shares
            target_priors = ClassPriors(normalize_shares(smoothed_counts), "sample")
        return target_priors, np.log(target_priors.shares / model_priors.shares)

    def _estimate_model_priors(self, scores: ViewLogProbabilities, labels: np.ndarray) -> ClassPriors:
        if self.model is None:
            return ClassPriors(estimate_implied_shares(scores, labels), "implied")
        if self.model.source != "weighted-training":
            return self.model
        # A weighted loss balances a model to a varying degree, so interpolate the recorded and implied priors.
        rarest_count = np.bincount(labels, minlength=len(self.model.shares)).min()
        implied_weight = rarest_count / (rarest_count + RECORDED_PRIOR_ROWS)
        shares = self.model.shares ** (1 - implied_weight) * estimate_implied_shares(scores, labels) ** implied_weight
        return ClassPriors(normalize_shares(shares), self.model.source)


def normalize_shares(weights: np.ndarray) -> np.ndarray:
    relative_weights = np.maximum(weights / weights.max(), MIN_RELATIVE_SHARE)
    return relative_weights / relative_weights.sum()


def format_class_list(names: Sequence[str]) -> str:
    """Join at most MAX_LISTED_CLASSES names, and append the count of omitted names."""
    joined_names = ", ".join(name[:60] for name in names[:MAX_LISTED_CLASSES])
    omitted_count = len(names) - MAX_LISTED_CLASSES
    return f"{joined_names} and {omitted_count:,} more" if omitted_count > 0 else joined_names


def parse_specified_priors(value: CommaList, classes: Sequence[str]) -> np.ndarray:
    """Return the shares, in the order of `classes`, that `uniform` or `a=0.7,b=0.3` specifies."""
    items = split_list(value)
    if items == [UNIFORM_PRIORS]:
        return normalize_shares(np.ones(len(classes)))
    if items == [SAMPLE]:
        raise InputError("--class_priors sample needs labelled rows. Specify uniform, or CLASS=SHARE for each class.")
    class_indices = {get_class_key(name): index for index, name in enumerate(classes)}
    weights = np.zeros(len(classes))
    for item in items:
        name, separator, share_text = (part.strip() for part in item.rpartition("="))
        if not separator:
            raise InputError(f"--class_priors must be sample, uniform, or CLASS=SHARE for each class, not {item}.")
        if (index := class_indices.get(get_class_key(name))) is None:
            raise InputError(f"--class_priors: the model has no class {name}. It has {format_class_list(classes)}.")
        if weights[index]:
            raise InputError(f"--class_priors names the class {name} twice. Specify one share for each class.")
        weights[index] = _parse_share(name, share_text)
    if missing_classes := [name for name, weight in zip(classes, weights, strict=True) if not weight]:
        raise InputError(
            f"--class_priors specifies no share for {format_class_list(missing_classes)}. List every class."
        )
    return normalize_shares(weights)


def _parse_share(class_name: str, text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = math.nan
    if not 0 < share < math.inf:
        raise InputError(f"--class_priors: the share of {class_name} must be a number above 0, not {text!r}.")
    return share


def get_recorded_priors(settings: RunSettings, classes: Sequence[str]) -> ClassPriors | None:
    """Return the priors that follow from the `class_shares` that `fit` recorded, or from NLI's class names."""
    class_shares = settings.get("class_shares")
    if class_shares and set(class_shares) <= set(classes):
        shares = np.array([class_shares.get(name, 0.0) for name in classes])
        if settings.get("class_weights"):
            return ClassPriors(normalize_shares(np.sqrt(shares)), "weighted-training")
        return ClassPriors(normalize_shares(shares), "training")
    if sorted(map(get_class_key, classes)) == sorted(NLI_CLASSES):
        return ClassPriors(normalize_shares(np.ones(len(classes))), "nli")
    return None


def estimate_implied_shares(scores: ViewLogProbabilities, labels: np.ndarray) -> np.ndarray:
    """Return the priors that the model's probabilities imply, independently of the class shares of `labels`.

    A foreign language or a translation skews a view towards some classes, so the estimate of highest entropy is used.
    """
    estimates = [
        _estimate_view_shares(np.exp(log_probabilities[:, present_mask]), labels[present_mask])
        for log_probabilities, present_mask in zip(scores.log_probabilities, scores.present_mask, strict=True)
        if 2 * present_mask.sum() > len(labels)
    ]
    uniform_shares = normalize_shares(np.ones(scores.class_count))
    return max(estimates, key=lambda shares: -shares @ np.log(shares), default=uniform_shares)


def _estimate_view_shares(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Solve by iterative scaling for the class ratios that make the expected class counts equal those of `labels`.

    By Bayes' rule, each ratio is the sample's share over the model's prior. A class missing from `labels` keeps its
    mean probability.
    """
    shares = probabilities.mean(axis=1, dtype=float)
    observed_classes, counts = np.unique(labels, return_counts=True)
    observed_probabilities = probabilities[observed_classes].astype(float)
    ratios = np.ones(len(counts))
    for _ in range(SCALING_ITERATIONS):
        ratios = counts / (observed_probabilities @ (1 / (ratios @ observed_probabilities)))
    weights = counts / ratios
    shares[observed_classes] = shares[observed_classes].sum() * weights / weights.sum()
    return normalize_shares(shares)
