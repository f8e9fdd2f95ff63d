"""Translation in the Trainer: the progress bar, device placement, and the loop of the `translate` command."""

import math
from collections.abc import Mapping

import lightning as L
import numpy as np
import pandas as pd

from xnli_tta.runtime.batch_stream import BatchStream
from xnli_tta.runtime.progress import JobProgressBar
from xnli_tta.translation.plan import TranslationPlan
from xnli_tta.views.planning import fill_translation_cache
from xnli_tta.views.spec import ViewSpec

CHUNK_SIZE = 512


class TranslationProgress(L.Callback):
    """Sets the translator's device for this rank, and reports translated sentences to the progress bar."""

    def __init__(self, plan: TranslationPlan) -> None:
        self.plan = plan

    def on_predict_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        translator = self.plan.translator
        progress_bar = trainer.progress_bar_callback
        translator.device = str(trainer.strategy.root_device)
        if isinstance(progress_bar, JobProgressBar) and self.plan.uncached_sentence_count:
            progress_bar.start_bar(
                "Translating", "sentence", math.ceil(self.plan.uncached_sentence_count / trainer.world_size)
            )
            translator.on_batch = progress_bar.bars["Translating"].update


class CacheFiller(L.LightningModule):
    """Translates every view of the examples into the cache, in chunks of `CHUNK_SIZE` rows."""

    def __init__(self, examples: pd.DataFrame, views: Mapping[str, ViewSpec]) -> None:
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True
        self.examples = examples
        self.row_order = np.argsort(pd.factorize(examples["language"])[0], kind="stable")  # avoids model reloads
        self.views = views

    def predict_dataloader(self) -> BatchStream[int]:
        start_indices = range(0, len(self.examples), CHUNK_SIZE)[self.global_rank :: self.trainer.world_size]
        return BatchStream(len(start_indices), lambda: iter(start_indices))

    def predict_step(self, batch: int, batch_idx: int) -> int:
        return fill_translation_cache(self.examples.iloc[self.row_order[batch : batch + CHUNK_SIZE]], self.views)

    def teardown(self, stage: str) -> None:
        self.trainer.strategy.barrier()  # waits until every rank has written to the cache
