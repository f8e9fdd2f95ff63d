"""The training metadata stored in a checkpoint and its fit directory."""

from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import yaml

from xnli_tta.core.ownership import CONFIG_FILE
from xnli_tta.core.storage import read_json
from xnli_tta.errors import InputError
from xnli_tta.options import split_list

METRICS_FILE = "metrics.json"  # the last file that `fit` writes
NLI_DATASETS = ("mnli", "snli", "xnli")
MAX_SMOKE_TEST_STEPS = 50  # after this many steps, a model may still predict one class
TRUNCATING_OPTIONS = ("max_steps", "max_time", "limit_train_batches", "overfit_batches")  # Trainer options
# A model loads without config.yaml and metrics.json, and files of those names may belong to another program.
FOREIGN_FILE_ERRORS = (OSError, InputError, KeyError, TypeError, yaml.YAMLError)

SelectionMetric = Literal["accuracy", "f1"]
InputKind = Literal["pair", "single"]
SELECTION_METRICS: dict[str, SelectionMetric] = {"val/acc": "accuracy", "val/f1": "f1"}  # by logged name


@dataclass(frozen=True, kw_only=True)
class TrainingMetadata:
    """The field names are keys of xnli_tta.json. None means that the value was not recorded."""

    class_shares: dict[str, float] | None = None  # each class's share of the training rows
    class_weights: bool = False  # whether the loss was weighted by inverse class frequency
    selection_metric: SelectionMetric | None = None
    input_kind: InputKind | None = None


def select_metadata(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `settings` that are fields of `TrainingMetadata`."""
    return {field.name: settings[field.name] for field in fields(TrainingMetadata) if field.name in settings}


def recover_metadata(fit_directory: Path) -> dict[str, Any]:
    """Return the fields that config.yaml and metrics.json imply, for a model whose xnli_tta.json has none."""
    with suppress(*FOREIGN_FILE_ERRORS):
        return _infer_metadata(_read_config(fit_directory)["data"], read_json(fit_directory / METRICS_FILE))
    return {}


def is_smoke_test(fit_directory: Path) -> bool:
    """Return True if the model predicts one class, or if an option limited training to MAX_SMOKE_TEST_STEPS."""
    with suppress(*FOREIGN_FILE_ERRORS):
        metrics = read_json(fit_directory / METRICS_FILE)
        if "model" in metrics:  # the summary of a cross-validation names its best fold
            metrics = read_json((fit_directory / metrics["model"]).with_name(METRICS_FILE))
        config = _read_config(fit_directory)
        limits = [config["data"]["limit"], *map(config["trainer"].get, TRUNCATING_OPTIONS)]
        is_truncated = any(limit and limit != -1 for limit in limits)
        return metrics["best"]["one_class"] or (is_truncated and metrics["steps"] <= MAX_SMOKE_TEST_STEPS)
    return False


def _read_config(fit_directory: Path) -> dict[str, Any]:
    return yaml.safe_load((fit_directory / CONFIG_FILE).read_bytes())


def _infer_metadata(data_options: dict[str, Any], metrics: dict[str, Any]) -> dict[str, Any]:
    sources = split_list(data_options["train"])
    is_nli = any(source.partition(":")[0] in NLI_DATASETS for source in sources)
    # Only rows held out of a single file are a stratified sample of the training rows.
    is_stratified = len(sources) == 1 and bool(Path(sources[0]).suffix) and not data_options["validation"]
    row_counts = [sum(row) for row in metrics["best"]["confusion"]]
    class_shares = None
    if is_stratified and all(row_counts):
        class_shares = {
            name: count / sum(row_counts) for name, count in zip(metrics["labels"], row_counts, strict=True)
        }
    return {
        "class_shares": class_shares,
        "class_weights": data_options["class_weights"],
        "selection_metric": SELECTION_METRICS[metrics["chosen_by"]],
        "input_kind": "pair" if is_nli else None,
    }
