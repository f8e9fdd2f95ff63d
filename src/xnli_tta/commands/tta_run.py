"""A `tta-test` run: its identity, its output directory, and the files and W&B records that it writes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L

from xnli_tta.aggregate.aggregator import Aggregator
from xnli_tta.aggregate.methods import MethodPredictions, fit_split
from xnli_tta.aggregate.saved import SavedAggregator
from xnli_tta.aggregate.scores import ScoreTable
from xnli_tta.core.config import convert_to_config
from xnli_tta.core.settings import RunSettings
from xnli_tta.evaluation.schema import EvaluationResults
from xnli_tta.inference.evaluation_inputs import EvaluationInputs
from xnli_tta.inference.evaluation_setup import build_run_settings
from xnli_tta.inference.options import EvaluationOptions
from xnli_tta.inference.policy import ViewSelectionPolicy
from xnli_tta.options import TtaWandb, split_list
from xnli_tta.report.run_files import build_prediction_table, write_run
from xnli_tta.report.wandb_charts import log_examples, log_results
from xnli_tta.runtime.run_context import open_run
from xnli_tta.runtime.runs import RunIdentity, choose_run_directory, get_working_directory
from xnli_tta.runtime.tracking import tolerate_wandb_failure
from xnli_tta.tta.job import ScoringJob

# A rerun may add views, languages and methods. Model and data fingerprints identify a run; their paths do not.
NON_IDENTIFYING_SETTINGS = (
    "checkpoint",
    "recipe",
    "views",
    "experts",
    "expert_weights",
    "translator",
    "files",
    "test",
    "validation",
    "class_shares",
    "class_weights",
    "selection_metric",
    "input_kind",
    "methods",
)


def build_run_identity(
    inputs: EvaluationInputs, settings: RunSettings, expert_fingerprints: dict[str, str]
) -> RunIdentity:
    identifying_settings = {key: value for key, value in settings.items() if key not in NON_IDENTIFYING_SETTINGS}
    data_fingerprints = {f"{split} data": source.compute_fingerprint() for split, source in inputs.sources.items()}
    content_fingerprints = inputs.compute_content_fingerprints(expert_fingerprints)
    return RunIdentity("tta-test", identifying_settings | data_fingerprints, content_fingerprints)


@dataclass(frozen=True, kw_only=True)
class TtaRun:
    """Run state, with no reference to the examples or the models, so that both can be freed after scoring."""

    output_directory: Path
    identity: RunIdentity
    settings: RunSettings
    command_config: dict[str, Any]  # the content of config.yaml
    saved_aggregator: SavedAggregator | None
    wandb: TtaWandb
    overwrite: bool

    @classmethod
    def from_job(
        cls, job: ScoringJob, inputs: EvaluationInputs, options: EvaluationOptions, arguments: Mapping[str, Any]
    ) -> TtaRun:
        """Build the run for `job` from the `arguments` that were passed to `tta_test`."""
        config = inputs.config
        precision = str(job.trainer.precision)
        translation_files = split_list(arguments["translations"])
        settings = build_run_settings(inputs, job.ensemble, precision, arguments["data"], translation_files, options)
        identity = build_run_identity(inputs, settings, job.ensemble.compute_expert_fingerprints())
        default_directory = Path("runs") / config.checkpoint.short_name
        output_directory = choose_run_directory(arguments["out"], default_directory, identity, arguments["overwrite"])
        resolved_arguments = {"checkpoint": config.checkpoint_argument, "out": output_directory, "overwrite": False}
        return cls(
            output_directory=output_directory,
            identity=identity,
            settings=settings,
            command_config=convert_to_config(**{**arguments, **resolved_arguments}),
            saved_aggregator=config.saved_aggregator,
            wandb=arguments["wandb"],
            overwrite=arguments["overwrite"],
        )

    @property
    def working_directory(self) -> Path:
        return get_working_directory(self.output_directory, self.overwrite)

    @property
    def parts_directory(self) -> Path:
        return self.working_directory / "parts"

    def open_directory(self, trainer: L.Trainer) -> AbstractContextManager[Any]:
        """Lock the output directory, and yield the W&B run or None."""
        return open_run(trainer, self.output_directory, self.identity, self.command_config, self.wandb, self.overwrite)

    def score_views(self, job: ScoringJob, inputs: EvaluationInputs) -> tuple[ScoreTable | None, Aggregator | None]:
        """Return the scores on rank zero, and the aggregator if it was saved or had to be fitted for --adaptive."""
        aggregator = self.saved_aggregator.aggregator if self.saved_aggregator else None
        policy = None
        if self.settings["adaptive"]:
            aggregator = aggregator or self._fit_validation_aggregator(job, inputs)
            policy = ViewSelectionPolicy(aggregator, adaptive=True) if aggregator else None
        view_data = job.score_examples(inputs.examples, self.parts_directory, policy)
        if not job.trainer.is_global_zero:
            return None, aggregator
        scores = view_data.scores(self.working_directory / "scores.parquet", self.settings, inputs.notes)
        view_data.release_examples()
        return scores, aggregator

    def _fit_validation_aggregator(self, job: ScoringJob, inputs: EvaluationInputs) -> Aggregator | None:
        examples = inputs.examples
        view_data = job.score_examples(examples[examples["split"] == "validation"], self.parts_directory)
        aggregator = None
        if job.trainer.is_global_zero:
            scores = view_data.scores(settings=self.settings)
            if validation_split := scores.read_split("validation"):
                aggregator = fit_split(scores, validation_split)
        return job.trainer.strategy.broadcast(aggregator)

    def write_results(
        self, scores: ScoreTable, predictions: MethodPredictions, results: EvaluationResults, wandb_run: Any
    ) -> None:
        write_run(self.working_directory, scores, predictions, results, self.saved_aggregator)
        if not wandb_run:
            return
        with tolerate_wandb_failure("log the results"):
            log_results(wandb_run, results)
            if self.wandb.examples:
                prediction_table = build_prediction_table(scores, predictions, results)
                row_indices = predictions.test.examples["row"]
                log_examples(wandb_run, scores, prediction_table, row_indices, self.wandb.examples)
