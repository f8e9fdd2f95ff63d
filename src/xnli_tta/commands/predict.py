"""The `predict` command."""

import logging
from pathlib import Path
from typing import Any, Literal

from xnli_tta.commands.paths import require_distinct_outputs
from xnli_tta.errors import InputError
from xnli_tta.inference.options import InferenceOptions, select_options
from xnli_tta.options import CommaList, DataOptions, MtOptions, split_list
lazy from xnli_tta.aggregate.priors import parse_specified_priors
lazy from xnli_tta.core.storage import write_atomically
lazy from xnli_tta.inference.config import InferenceConfig
lazy from xnli_tta.predicting.files import FileJob
lazy from xnli_tta.predicting.output import (
    assign_kaggle_class_ids,
    require_column_capacity,
    write_kaggle_submission,
    write_predictions,
)

log = logging.getLogger(__name__)


def predict(
    checkpoint: str | None = None,
    input: str | None = None,
    output: str | None = None,
    aggregator: str | None = None,
    views: CommaList | None = None,
    translations: CommaList | None = None,
    translator: str | None = None,
    experts: CommaList | None = None,
    adaptive: bool = False,
    format: Literal["table", "kaggle"] = "table",
    checkpoint_labels: CommaList | None = None,
    data: DataOptions = DataOptions(),
    mt: MtOptions = MtOptions(),
    max_length: int | None = None,
    int8: bool = False,
    trainer: dict[str, Any] | None = None,
    dry_run: bool = False,
    download_only: bool = False,
    overwrite: bool = False,
    class_priors: CommaList | None = None,
) -> dict[str, int] | None:
    """Label a file, keeping its rows and columns.

    Args:
        checkpoint: A fit output directory, a .ckpt, a Hugging Face directory or a hub name. Defaults to the
            aggregator's checkpoint, or else the latest completed run under checkpoints/.
        input: The examples: a file, or a name with an optional split.
        output: The file to write: .csv, .tsv, .jsonl, .parquet or .xlsx.
        aggregator: A tta-test output directory, whose fitted aggregator, views, experts and translator are used.
            Without it, views are combined by their mean.
        views: The additional views, as in tta-test, or none. Defaults to the aggregator's views, or else en.
        translations: Files of translations.
        translator: marian (the routing table), a hub name or directory, module:function, or none. Defaults to the
            aggregator's translator, or else to none if --translations is set and marian otherwise.
        experts: Additional single-language classifiers, such as en=facebook/bart-large-mnli.
        adaptive: Translate and score additional views only for low-confidence examples.
        format: kaggle writes only the id and prediction columns, with the integers of --data.labels.
        checkpoint_labels: The checkpoint's class names in index order, if its configuration has none.
        max_length: The maximum token count before truncation. Defaults to the model's limit.
        int8: On an x86 CPU, score a large job in int8. Its scales depend on the job, so a few predictions can change.
        trainer: Any option of Lightning's Trainer, as in --trainer.devices 2.
        dry_run: List the languages, routes, models and cache misses, and exit.
        download_only: Download the models and data that this command needs, and exit.
        overwrite: Replace an existing output file.
        class_priors: The input's class distribution, if known: uniform, or positive=0.7,negative=0.3. Each
            language's probabilities are shifted to match it, so each prediction depends on the whole file.
            Incompatible with a fitted --aggregator.

    Returns:
        The number of rows with each status, or None if nothing was written.
    """
    arguments = dict(locals())
    require_distinct_outputs("predict", arguments)
    if not input or not (output or dry_run or download_only):
        raise InputError("predict needs --input, and --output or --dry_run.")
    if data.labels and format != "kaggle":
        raise InputError(
            f"--data.labels {','.join(split_list(data.labels))} applies to predict only with --format kaggle. "
            "Remove it, or name the checkpoint's classes with --checkpoint_labels."
        )

    config = InferenceConfig.resolve(select_options(InferenceOptions, arguments))
    classes = config.checkpoint.classes
    class_ids = None
    if format == "kaggle":
        class_ids = assign_kaggle_class_ids(classes, split_list(data.labels))
    priors = None
    if class_priors is not None and classes:  # under --download_only, the classes may be unknown
        priors = parse_specified_priors(class_priors, classes)
    output_path = None
    if output and not (dry_run or download_only):
        output_path = Path(output).expanduser()
    job = FileJob.read_input(input, output_path, overwrite, data, config, split_list(translations), adaptive, priors)
    if output_path and format == "table":
        require_column_capacity(job.source, data, len(classes), output_path)
    if class_ids and not job.loaded.has_ids:
        raise InputError(
            f"--format kaggle needs the ids, and {input} has no id column. Map it: --data.columns id=NAME."
        )
    if dry_run:
        print(job.format_summary())
        return None
    config.require_files(job.plan, download_only)
    if output_path is None:
        return None

    with job.compute_predictions(output_path, trainer, int8) as predictions:
        if predictions is None:  # on ranks other than zero
            return None
        with write_atomically(output_path) as staged_path:
            if class_ids:
                write_kaggle_submission(predictions, class_ids, staged_path, output_path)
            else:
                write_predictions(predictions, job.source, data, staged_path, output_path)
            job.require_unchanged_source()
    log.info("Wrote %s rows to %s: %s.", f"{len(predictions.examples):,}", output_path, predictions.format_counts())
    return predictions.count_statuses()
