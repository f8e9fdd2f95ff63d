"""The training loss and the validation metrics of each task. A new task needs one entry in `OBJECTIVES`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MetricCollection, SumMetric
from torchmetrics.classification import MulticlassAccuracy, MulticlassConfusionMatrix, MulticlassF1Score

from xnli_tta.tasks.single_label import SINGLE_LABEL_TASK
from xnli_tta.training.batches import IGNORE_INDEX


class ValidationMetrics(nn.Module):
    """Accumulates one validation loader's metrics over batches and ranks."""

    def add_batch(self, logits: Tensor, targets: Tensor) -> None:
        """Update the metrics with `logits`, excluding the rows whose target is IGNORE_INDEX."""
        raise NotImplementedError

    def pop_metrics(self) -> dict[str, Tensor]:
        """Return the scalars `loss`, `acc` and `f1` and the matrix `confusion`, and reset the state.

        Return an empty dict if no batch was added.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Objective:
    """`compute_loss(logits, targets, class_weights)` sums over the rows whose target is not IGNORE_INDEX.

    It runs on every step, so it must not synchronise the GPU or branch on a tensor's values.
    `build_metrics` takes the class count.
    """

    compute_loss: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    build_metrics: Callable[[int], ValidationMetrics]


def compute_cross_entropy(logits: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
    return F.cross_entropy(logits, targets, class_weights, ignore_index=IGNORE_INDEX, reduction="sum")


class SingleLabelMetrics(ValidationMetrics):
    """Accuracy, macro F1, the confusion matrix and the unweighted mean cross-entropy."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        metric_options: dict[str, Any] = {"num_classes": class_count, "ignore_index": IGNORE_INDEX}
        self.scores = MetricCollection(
            {
                "acc": MulticlassAccuracy(average="micro", **metric_options),  # the default is the macro average
                "f1": MulticlassF1Score(average="macro", **metric_options),
                "confusion": MulticlassConfusionMatrix(**metric_options),
            },
            compute_groups=False,
        )
        self.loss = SumMetric(nan_strategy="disable")  # the default would drop a diverged model's NaN losses

    def add_batch(self, logits: Tensor, targets: Tensor) -> None:
        self.loss.update(compute_cross_entropy(logits, targets))
        self.scores.update(logits.argmax(-1), targets)

    def pop_metrics(self) -> dict[str, Tensor]:
        if not self.loss.update_called:
            return {}
        metrics = self.scores.compute()
        metrics["loss"] = self.loss.compute() / metrics["confusion"].sum()
        self.scores.reset()
        self.loss.reset()
        return metrics


OBJECTIVES = {SINGLE_LABEL_TASK.name: Objective(compute_cross_entropy, SingleLabelMetrics)}  # by `Task.name`
