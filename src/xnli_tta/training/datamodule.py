"""The DataModule for fine-tuning."""

import logging
from functools import cached_property
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import torch

from xnli_tta.core.devices import move_to_device
from xnli_tta.data.examples import get_texts
from xnli_tta.data.labels import conform_labels
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.scoring import get_token_budget
from xnli_tta.runtime.batch_stream import BatchStream
from xnli_tta.training.batches import Batch, LabelledTokens, TrainingBatchSampler, build_validation_batches

log = logging.getLogger(__name__)


class TrainingData(L.LightningDataModule):
    """Provides batches from example tables. `batch_size` is per optimiser step, summed over all devices.

    `fold` is scored at each validation too, but is not used for model selection.
    """

    trainer: Any

    def __init__(
        self,
        classifier: Classifier,
        train: pd.DataFrame,
        validation: pd.DataFrame,
        batch_size: int = 32,
        max_length: int = 128,
        seed: int = 0,
        fold: pd.DataFrame | None = None,
    ) -> None:
        super().__init__()
        self.classifier = classifier
        self.examples = {"training": train, "validation": validation}
        if fold is not None:
            self.examples["fold"] = fold
        self.batch_size = batch_size
        self.max_length = max_length
        self.seed = seed

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.classifier.record_training_data(self.examples["training"], self.training_set.targets)

    @cached_property
    def training_set(self) -> LabelledTokens:
        return self._encode_split("training", self.max_length)

    @cached_property
    def held_out_sets(self) -> list[LabelledTokens]:
        return [self._encode_split(name, None) for name in self.examples if name != "training"]

    def _encode_split(self, split_name: str, max_length: int | None) -> LabelledTokens:
        examples = self.examples[split_name]
        classes = self.classifier.classes
        labels = conform_labels(examples["label"], classes, f"The {split_name} data")
        targets = self.classifier.task.encode_targets(labels, classes)
        labelled_mask = np.all(targets >= 0, axis=tuple(range(1, targets.ndim)))
        tokens = self.classifier.tokenize_texts(get_texts(examples[labelled_mask]), max_length)
        truncation_summary = "none truncated"
        if tokens.truncated_mask.any():
            truncation_summary = f"{tokens.truncated_mask.sum():,} truncated to {tokens.lengths.max()} tokens"
        log.info("%s: %s examples, %s.", split_name.capitalize(), f"{len(tokens):,}", truncation_summary)
        return LabelledTokens(tokens, targets[labelled_mask])

    def _get_position(self) -> tuple[int, int]:
        return self.trainer.current_epoch, self.trainer.fit_loop.epoch_loop.batch_progress.current.completed

    def train_dataloader(self) -> BatchStream[Batch]:
        sampler = TrainingBatchSampler(
            data=self.training_set,
            batch_size=self.batch_size,
            seed=self.seed,
            rank=self.trainer.global_rank,
            world_size=self.trainer.world_size,
            batches_per_step=self.trainer.accumulate_grad_batches,
            get_position=self._get_position,
        )
        return BatchStream(len(sampler), sampler.generate_batches)

    def val_dataloader(self) -> list[BatchStream[Batch]]:
        token_budget = get_token_budget(self.trainer.strategy.root_device)
        return [
            build_validation_batches(dataset, token_budget, self.trainer.global_rank, self.trainer.world_size)
            for dataset in self.held_out_sets
        ]

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        inputs = {name: move_to_device(tensor, device) for name, tensor in batch.inputs.items()}
        return Batch(inputs, move_to_device(batch.labels, device), batch.weight)
