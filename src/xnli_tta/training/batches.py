"""Assigning examples to optimiser steps and to ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from xnli_tta.model.tokens import Inputs, Tokens
from xnli_tta.runtime.batch_stream import BatchStream

IGNORE_INDEX = -100
STEPS_PER_SORT = 50


@dataclass
class Batch:
    inputs: Inputs
    labels: torch.Tensor  # [batch, ...], the task's targets; IGNORE_INDEX on a padding row
    weight: float = 1.0  # scales this batch's summed loss to its term of the step's mean loss


def plan_epoch_steps(lengths: np.ndarray, batch_size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """Partition the row indices into steps of similar length. The result is deterministic, so all ranks agree."""
    generator = np.random.default_rng([seed, epoch])
    shuffled_rows = generator.permutation(len(lengths))
    bucket_size = batch_size * STEPS_PER_SORT
    steps = []
    for start in range(0, len(shuffled_rows), bucket_size):
        bucket = shuffled_rows[start : start + bucket_size]
        bucket = bucket[np.argsort(-lengths[bucket], kind="stable")]
        steps.extend(np.split(bucket, range(batch_size, len(bucket), batch_size)))
    return [steps[index] for index in generator.permutation(len(steps))]


@dataclass(frozen=True)
class LabelledTokens:
    tokens: Tokens
    targets: np.ndarray  # [examples, ...], from `Task.encode_targets`

    def build_batch(self, row_indices: np.ndarray, weight: float = 1.0) -> Batch:
        if len(row_indices):
            return Batch(self.tokens.pad_rows(row_indices), torch.from_numpy(self.targets[row_indices]), weight)
        # Every rank must run every step, so a rank with no rows runs one padding row that adds no loss.
        shortest_row = np.array([self.tokens.lengths.argmin()])
        ignored_targets = np.full_like(self.targets[shortest_row], IGNORE_INDEX)
        return Batch(self.tokens.pad_rows(shortest_row), torch.from_numpy(ignored_targets), weight)


@dataclass(frozen=True, kw_only=True)
class TrainingBatchSampler:
    """Yields this rank's batches of each step. `get_position` returns the epoch and its completed batch count."""

    data: LabelledTokens
    batch_size: int
    seed: int
    rank: int
    world_size: int
    batches_per_step: int
    get_position: Callable[[], tuple[int, int]]

    def __len__(self) -> int:
        return math.ceil(len(self.data.targets) / self.batch_size) * self.batches_per_step

    def generate_batches(self) -> Iterator[Batch]:
        epoch, completed_count = self.get_position()
        steps = plan_epoch_steps(self.data.tokens.lengths, self.batch_size, self.seed, epoch)
        shard_count = self.world_size * self.batches_per_step
        for batch_index in range(completed_count, len(self)):
            step_index, index_in_step = divmod(batch_index, self.batches_per_step)
            step_rows = steps[step_index]
            shard_index = index_in_step * self.world_size + self.rank
            # DDP averages over ranks and Lightning over accumulated batches. The factor `shard_count` cancels both.
            yield self.data.build_batch(step_rows[shard_index::shard_count], shard_count / len(step_rows))


def build_validation_batches(
    dataset: LabelledTokens, token_budget: int, rank: int, world_size: int
) -> BatchStream[Batch]:
    """Assign every row to exactly one rank, so that the metrics do not depend on `world_size`."""
    batches = list(dataset.tokens.iterate_batches(token_budget))
    while len(batches) % world_size:
        batches.append(np.array([], dtype=int))
    rank_batches = batches[rank::world_size]
    return BatchStream(len(rank_batches), partial(map, dataset.build_batch, rank_batches))
