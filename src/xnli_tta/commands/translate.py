"""The `translate` command."""

import filecmp
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy import pandas as pd

from xnli_tta.commands.paths import require_distinct_outputs
from xnli_tta.errors import InputError
from xnli_tta.options import CommaList, DataOptions, MtOptions, require_at_least, split_list
lazy from xnli_tta.aggregate.scores import ORACLE
lazy from xnli_tta.aggregate.view_names import parse_view_entry
lazy from xnli_tta.core.hub import require_weights
lazy from xnli_tta.core.ownership import get_fault_log_path
lazy from xnli_tta.core.storage import write_atomically
lazy from xnli_tta.data.columns import get_text_columns
lazy from xnli_tta.data.examples import is_blank, load_examples
lazy from xnli_tta.data.formats.writing import require_writable_format
lazy from xnli_tta.data.sources import Source
lazy from xnli_tta.runtime.launch import is_multi_process_launch
lazy from xnli_tta.runtime.locks import lock_output_file
lazy from xnli_tta.runtime.trainer import build_trainer
lazy from xnli_tta.translation.translator import Translator
lazy from xnli_tta.tta.translating import CacheFiller, TranslationProgress
lazy from xnli_tta.views.export import write_translations
lazy from xnli_tta.views.gather import gather_views
lazy from xnli_tta.views.names import parse_views
lazy from xnli_tta.views.planning import plan_views
lazy from xnli_tta.views.spec import ViewSpec

log = logging.getLogger(__name__)


def translate(
    input: str | None = None,
    output: str | None = None,
    views: CommaList = "en",
    translator: str = "marian",
    mt: MtOptions = MtOptions(),
    data: DataOptions = DataOptions(),
    max_length: int = 512,
    trainer: dict[str, Any] | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    download_only: bool = False,
) -> Path | None:
    """Generate views ahead of time, as a file for --translations.

    Args:
        input: The examples: a file, or a name with an optional split.
        output: The file to write: .csv, .tsv, .jsonl, .parquet or .xlsx.
        views: Language codes, close, far, back:de (a round trip) or beams:3 (three English hypotheses).
        translator: marian (the routing table), a hub name or directory, or module:function.
        max_length: The classifier's maximum input length in tokens. Text beyond this limit is not translated.
        trainer: Any option of Lightning's Trainer, as in --trainer.devices 2.
        dry_run: List the routes, models, licences and cache misses, and exit.
        overwrite: Replace an existing output file whose content differs.
        download_only: Download the models and data that this command needs, and exit.

    Returns:
        The output file, or None if nothing was written.
    """
    require_distinct_outputs("translate", locals())
    require_at_least(8, "--max_length", max_length)
    if not input or not (output or dry_run or download_only):
        raise InputError("translate needs --input, and --output or --dry_run.")
    _validate_views(views, translator)
    source = Source.parse(input, "test")
    output_path = Path(output or "").expanduser()
    if output:
        require_writable_format(output_path)

    dataset = load_examples(source, data, labelled=False)
    examples = dataset.table[["language", *get_text_columns(dataset.table.columns)]][~is_blank(dataset.table)]
    view_translator = Translator(translator, mt, max_length)
    view_translator.retry_rejected = False  # the file is written from a second pass over the same sentences
    view_specs = gather_views(examples, views, translator=view_translator, allow_missing=dataset.has_detected_languages)
    plan = plan_views(examples, view_specs)
    if plan is None:
        raise InputError(
            "There is nothing to translate: the examples are in the views' languages, or have no route. "
            "List other --views, or set --data.language."
        )
    if dry_run:
        print(plan.format_summary())
        return None
    require_weights(plan.list_hub_models(download_only), plan.list_errors(), download_only)
    if download_only:
        return None
    fault_log_path = get_fault_log_path(output_path)
    # After a run with rejected sentences, retrying them may be the only work, and may produce the same file.
    if plan.uncached_sentence_count and output_path.exists() and not fault_log_path.exists() and not overwrite:
        raise _create_overwrite_error(output_path)
    output_path.parent.mkdir(parents=True, exist_ok=True)

    # Launched ranks need the Trainer even with a warm cache, so that only rank zero writes the output.
    if plan.uncached_sentence_count or is_multi_process_launch():
        cache_trainer = build_trainer(trainer or {}, [TranslationProgress(plan)])
        log.info("%s", plan.format_summary())
        cache_trainer.predict(CacheFiller(examples, view_specs), return_predictions=False)
        if not cache_trainer.is_global_zero:
            return None
    else:
        log.info("%s", plan.format_summary())
    _write_output(examples, view_specs, output_path, overwrite)
    return output_path


def _validate_views(views: CommaList, translator: str) -> None:
    for entry in split_list(views):
        if parse_view_entry(entry).reference is not None:
            raise InputError(
                f"--views {entry}: translate writes only translations, as a file cannot track changes to a function. "
                "Pass this view to tta-test or predict, which call the function."
            )
    if translator == "none" or any(request.name == ORACLE for request in parse_views(views)):
        raise InputError(
            "translate generates machine translations, so it accepts neither --translator none nor the oracle. "
            "Name a translator, and remove oracle from --views."
        )


def _write_output(examples: pd.DataFrame, views: Mapping[str, ViewSpec], output_path: Path, overwrite: bool) -> None:
    with lock_output_file(output_path), write_atomically(output_path) as temporary_path:
        summary = write_translations(examples, views, temporary_path, output_path)
        if output_path.exists() and not overwrite and not filecmp.cmp(temporary_path, output_path, shallow=False):
            raise _create_overwrite_error(output_path)
    for note in summary.faults.write_report(get_fault_log_path(output_path)):
        log.info("%s", note)
    routed_languages = [code for view in views.values() for code in (*view.source.languages, *view.languages.values())]
    if omitted_count := (~examples["language"].isin(routed_languages)).sum():
        log.info("Rows excluded, as their language is undetermined or has no route: %s.", f"{omitted_count:,}")
    log.info("Wrote %s translations to %s.", f"{summary.row_count:,}", output_path)


def _create_overwrite_error(output_path: Path) -> InputError:
    return InputError(f"{output_path} exists and its content differs. Choose another --output, or pass --overwrite.")
