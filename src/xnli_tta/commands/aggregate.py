"""The `aggregate` command."""

import logging
from dataclasses import replace
from pathlib import Path

from xnli_tta.commands.paths import require_distinct_outputs
from xnli_tta.core.config import convert_to_config, dump_config
from xnli_tta.core.settings import RunSettings
from xnli_tta.errors import InputError
from xnli_tta.evaluation.schema import ComparisonResults, EvaluationResults
from xnli_tta.options import CommaList, Metric, split_list, validate_fit_options
lazy from xnli_tta.aggregate.methods import answer
lazy from xnli_tta.aggregate.registry import DEFAULT_METHOD_CHOICES
lazy from xnli_tta.aggregate.saved import SavedAggregator
lazy from xnli_tta.aggregate.scores import ScoreTable
lazy from xnli_tta.aggregate.user_methods import parse_method_references, validate_user_methods
lazy from xnli_tta.core.storage import compute_file_fingerprint
lazy from xnli_tta.evaluation.comparison import Run
lazy from xnli_tta.report.comparison import compare_runs, format_comparison, write_comparison
lazy from xnli_tta.report.results import summarise
lazy from xnli_tta.report.run_files import write_run
lazy from xnli_tta.report.table import format_table
lazy from xnli_tta.runtime.runs import RunIdentity, choose_run_directory, get_working_directory, lock_run_directory

log = logging.getLogger(__name__)

SCORES_FILE = "scores.parquet"


def aggregate(
    run: CommaList | None = None,
    views: CommaList | None = None,
    aggregator: str | None = None,
    tolerance: float | None = None,
    translation_cost: float | None = None,
    seed: int | None = None,
    out: str | None = None,
    overwrite: bool = False,
    metric: Metric | None = None,
    class_priors: CommaList | None = None,
    methods: CommaList | None = None,
) -> EvaluationResults | ComparisonResults:
    """Fit and report again from saved scores, without loading a model. Multiple runs are summarised across seeds.

    Args:
        run: One or more tta-test output directories. Each setting below defaults to the run's value.
        views: Which of the scored views to add to the original, or none.
        aggregator: The default method, which is saved: calibrated, selected, nelder-mead, mean, or a --methods name.
        tolerance: The maximum expected loss from skipping views on new rows, in points of the metric.
        translation_cost: The cost of one translation, in passes of the classifier.
        seed: The seed of the folds and the bootstrap samples.
        out: The output directory. By default, one under runs/ named after the first run.
        overwrite: Replace the files of an earlier aggregate in the output directory.
        metric: The metric for view selection, the summary and confidence intervals: accuracy, or f1 for macro F1.
        class_priors: The class shares that calibration targets: sample, uniform, or positive=0.7,negative=0.3.
        methods: Custom aggregation methods, as NAME=module:Class: an AggregationMethod or a scikit-learn
            classifier. Or none.

    Returns:
        The content of results.json.
    """
    arguments = convert_to_config(**locals())
    require_distinct_outputs("aggregate", arguments)
    validate_fit_options(seed or 0, tolerance, translation_cost, metric)
    run_directories = [Path(name).expanduser() for name in split_list(run)]
    if not run_directories:
        raise InputError("aggregate needs --run, with one or more tta-test output directories.")
    overrides = _collect_overrides(aggregator, tolerance, translation_cost, metric, class_priors, methods)

    runs = []
    for run_directory in run_directories:
        scores, saved_aggregator = _load_run(run_directory, overrides, views, seed)
        run_seed = scores.settings.get("seed", 0)
        predictions = answer(scores, run_seed, saved_aggregator.aggregator if saved_aggregator else None)
        runs.append(Run(run_directory, predictions, summarise(scores, predictions, run_seed)))
    comparison = compare_runs(runs, seed or 0) if len(runs) > 1 else None

    fingerprints = [compute_file_fingerprint(directory / SCORES_FILE) for directory in run_directories]
    identity_settings = {"scores": fingerprints, "seed": seed, **overrides, "views": views and split_list(views)}
    identity = RunIdentity("aggregate", identity_settings)
    default_directory = Path("runs") / f"{run_directories[0].absolute().name}-aggregate"
    output_directory = choose_run_directory(out, default_directory, identity, overwrite)
    working_directory = get_working_directory(output_directory, overwrite)
    config = dump_config(arguments | {"out": str(output_directory), "overwrite": False})
    with lock_run_directory(output_directory, identity, config, overwrite) as begin_run:
        begin_run()
        if comparison:
            write_comparison(working_directory, comparison)
            print(format_comparison(comparison))
        else:
            write_run(working_directory, scores, predictions, runs[0].results, saved_aggregator)
            print(format_table(runs[0].results))
    log.info("The results are in %s.", output_directory)
    return comparison or runs[0].results


def _collect_overrides(
    aggregator: str | None,
    tolerance: float | None,
    translation_cost: float | None,
    metric: Metric | None,
    class_priors: CommaList | None,
    methods: CommaList | None,
) -> RunSettings:
    """Return the run settings that the flags replace."""
    overrides: RunSettings = {}
    if aggregator is not None:
        overrides["method"] = aggregator
    if tolerance is not None:
        overrides["tolerance"] = tolerance
    if translation_cost is not None:
        overrides["translation_cost"] = translation_cost
    if metric is not None:
        overrides["metric"] = metric
    if split_list(class_priors):
        overrides["class_priors"] = split_list(class_priors)
    if split_list(methods):
        overrides["methods"] = parse_method_references(methods)
    return overrides


def _load_run(
    run_directory: Path, overrides: RunSettings, views: CommaList | None, seed: int | None
) -> tuple[ScoreTable, SavedAggregator | None]:
    """Return the run's scores with the flags applied, and its aggregator if that cannot be fitted again."""
    if not (run_directory / SCORES_FILE).is_file():
        raise InputError(
            f"--run: {run_directory} has no {SCORES_FILE}. Specify the directory of a finished tta-test run."
        )
    scores = ScoreTable.load(run_directory / SCORES_FILE)
    saved_aggregator = None
    if scores.settings.get("adaptive") or scores.settings.get("given_aggregator"):
        if overrides.keys() - {"metric"} or views is not None:
            raise InputError(
                f"--run {run_directory} is adaptive or used another run's aggregator, "
                "so only --seed and --metric can change. Omit the other flags."
            )
        saved_aggregator = SavedAggregator.load(run_directory, keep_view_names=True)

    settings = scores.settings | overrides
    if seed is not None:
        settings["seed"] = seed
    scores = replace(scores, settings=settings)
    if views is not None:
        scores = scores.select_views([name for name in split_list(views) if name != "none"])

    method_references = settings.get("methods", {})
    default_method = settings.get("method")
    choices = [*DEFAULT_METHOD_CHOICES, *method_references]
    if default_method is not None and default_method not in choices:
        raise InputError(f"--aggregator must be one of {', '.join(choices)}, not {default_method}.")
    validate_user_methods(method_references, default_method, list(scores.views))
    return scores, saved_aggregator
