"""The records in metrics.json. Field names are the JSON keys."""

import logging
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

METRIC_PREFIXES = ("val/", "fold/")


@dataclass(frozen=True)
class ValidationResult:
    """The result of one validation run. It is also stored in last.ckpt."""

    step: int
    scores: dict[str, float]  # by logged name, such as val/acc
    confusion: list[list[int]]  # [true class, predicted class]
    one_class: bool  # whether the model predicts one class although the labels have several

    def to_dict(self) -> dict[str, Any]:
        return {"step": self.step, **self.scores, "confusion": self.confusion, "one_class": self.one_class}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> ValidationResult:
        scores = {name: value for name, value in content.items() if name.startswith(METRIC_PREFIXES)}
        return cls(content["step"], scores, content["confusion"], content["one_class"])


@dataclass(frozen=True)
class FitMetrics:
    """The result of training one model."""

    labels: list[str]
    train_rows: int
    train_rows_cut: int  # truncated to `max_length`
    max_length: int
    validation_rows: int
    steps: int
    chosen_by: str  # the key of `best.scores` that selected the model
    best: ValidationResult
    is_exported: bool  # False for a fold that collapsed; stored under the key "kept"

    @property
    def recall(self) -> dict[str, float]:
        """Return the recall by class name, for the classes present in the validation data."""
        confusion_rows = enumerate(zip(self.labels, self.best.confusion, strict=True))
        return {name: counts[index] / sum(counts) for index, (name, counts) in confusion_rows if any(counts)}

    @property
    def never_predicted(self) -> list[str]:
        columns = zip(*self.best.confusion, strict=True)
        return [name for name, counts in zip(self.labels, columns, strict=True) if not any(counts)]

    def to_dict(self) -> dict[str, Any]:
        content = vars(self) | {"best": self.best.to_dict()}
        content["kept"] = content.pop("is_exported")
        return content | {"recall": self.recall, "never_predicted": self.never_predicted}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> FitMetrics:
        values = dict(content)
        values["best"] = ValidationResult.from_dict(content["best"])
        values["is_exported"] = content["kept"]
        return cls(**{field.name: values[field.name] for field in fields(cls)})


@dataclass(frozen=True)
class FoldStatistics:
    mean: float
    sd: float
    folds: list[float]


@dataclass(frozen=True)
class CrossValidationMetrics:
    labels: list[str]
    model: str  # the relative path of the model with the best validation score
    accuracy: FoldStatistics
    f1: FoldStatistics
    loss: FoldStatistics


def log_fit_metrics(metrics: FitMetrics, output_directory: Path) -> None:
    if not metrics.is_exported:
        log.warning("This fold collapsed to one class. No model is exported, and its score is included in the mean.")
        return
    log.info(
        "The best model, with %.1f%% validation accuracy and %.1f macro F1, is in %s.",
        100 * metrics.best.scores["val/acc"],
        100 * metrics.best.scores["val/f1"],
        output_directory / "model",
    )
    log.info("Recall: %s.", ", ".join(f"{name} {100 * value:.1f}" for name, value in metrics.recall.items()))
    if metrics.never_predicted:
        log.warning("Classes that the model never predicts: %s.", ", ".join(metrics.never_predicted))
