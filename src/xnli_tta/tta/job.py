"""A scoring job: a Trainer, its LightningModule and the views."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import pandas as pd
import pyarrow as pa

from xnli_tta.data.stored import release_mapped_pages
from xnli_tta.inference.config import InferenceConfig
from xnli_tta.inference.ensemble import ModelEnsemble, is_int8_allowed
from xnli_tta.inference.policy import ViewSelectionPolicy
from xnli_tta.runtime.trainer import build_trainer
from xnli_tta.translation.plan import TranslationPlan
from xnli_tta.tta.datamodule import ViewData
from xnli_tta.tta.module import ViewScorer
from xnli_tta.tta.translating import TranslationProgress
from xnli_tta.views.spec import ViewSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoringJob:
    trainer: L.Trainer
    module: ViewScorer
    views: Mapping[str, ViewSpec]

    @classmethod
    def from_config(
        cls,
        config: InferenceConfig,
        views: Mapping[str, ViewSpec],
        plan: TranslationPlan | None,
        trainer_options: dict[str, Any] | None,
        int8: bool,
    ) -> ScoringJob:
        """Build the Trainer and load the models."""
        release_mapped_pages()  # lowers the peak memory while the model loads
        pa.default_memory_pool().release_unused()
        trainer_options = trainer_options or {}
        trainer = build_trainer(trainer_options, [TranslationProgress(plan)] if plan else [])
        if plan:
            log.info("%s", plan.format_summary())
        ensemble = config.load_ensemble()
        module = ViewScorer(ensemble, int8=is_int8_allowed(int8, trainer_options.get("precision")))
        return cls(trainer, module, ensemble.assign_expert_costs(views))

    @property
    def ensemble(self) -> ModelEnsemble:
        return self.module.ensemble

    def score_examples(
        self, examples: pd.DataFrame, parts_directory: Path, policy: ViewSelectionPolicy | None = None
    ) -> ViewData:
        view_data = ViewData(examples, self.views, parts_directory, policy=policy)
        self.trainer.predict(self.module, view_data, return_predictions=False)
        return view_data

    def restore_scorers(self) -> None:
        """Undo the Trainer's teardown on this rank, so that `ensemble` can score after `score_examples`."""
        self.ensemble.to(self.trainer.strategy.root_device)
        self.module.prepare_scorers()
