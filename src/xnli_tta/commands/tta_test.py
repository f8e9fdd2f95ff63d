"""The `tta-test` command."""

import logging
from typing import Any

from xnli_tta.commands.paths import require_distinct_outputs
from xnli_tta.evaluation.schema import EvaluationResults
from xnli_tta.inference.options import EvaluationOptions, InferenceOptions, select_options
from xnli_tta.options import TRANSLATION_COST, CommaList, Metric, MtOptions, TtaData, TtaWandb
lazy from xnli_tta.aggregate.methods import answer
lazy from xnli_tta.commands.tta_run import TtaRun
lazy from xnli_tta.inference.evaluation_setup import prepare_evaluation
lazy from xnli_tta.report.results import summarise
lazy from xnli_tta.report.table import format_table
lazy from xnli_tta.tta.job import ScoringJob

log = logging.getLogger(__name__)


def tta_test(
    checkpoint: str | None = None,
    checkpoint_labels: CommaList | None = None,
    data: TtaData = TtaData(),
    views: CommaList | None = None,
    translations: CommaList | None = None,
    translator: str | None = None,
    mt: MtOptions = MtOptions(),
    max_length: int | None = None,
    trainer: dict[str, Any] | None = None,
    wandb: TtaWandb = TtaWandb(),
    seed: int = 0,
    out: str | None = None,
    overwrite: bool = False,
    experts: CommaList | None = None,
    aggregator: str | None = None,
    adaptive: bool = False,
    tolerance: float | None = None,
    translation_cost: float = TRANSLATION_COST,
    int8: bool = False,
    download_only: bool = False,
    metric: Metric | None = None,
    class_priors: CommaList | None = None,
    methods: CommaList | None = None,
) -> EvaluationResults | None:
    """Score every view, combine the scores and report. With no flags: the paper's Experiment 1.

    Args:
        checkpoint: A fit output directory, a .ckpt, a Hugging Face directory or a hub name. Defaults to the latest
            completed run under checkpoints/.
        checkpoint_labels: The checkpoint's class names in index order, if they are missing or differ from the data's.
        views: The additional views: language codes, close, far, back:de (a round trip), beams:3 (three
            English hypotheses), oracle (XNLI's human English), NAME=module:function (a custom function from texts
            and their language to texts), or none. By default en.
        translations: Files of translations. For XNLI's official splits, the view en defaults to the released files.
        translator: Generates the views that no file provides: marian (the routing table), a hub name or directory,
            module:function, or none. Defaults to none if --translations is set, and to marian otherwise.
        max_length: The maximum token count before truncation. Defaults to the model's limit.
        trainer: Any option of Lightning's Trainer, as in --trainer.devices 2.
        seed: Seeds the folds and the bootstrap samples.
        out: The output directory. Defaults to a subdirectory of runs/ named after the model.
        overwrite: Replace an existing run in the output directory.
        experts: Additional single-language classifiers: en=facebook/bart-large-mnli adds the view en@expert.
        aggregator: The primary method, which is saved: calibrated (the default), selected, nelder-mead, mean or a name
            from --methods. Or another run's directory, to test its aggregator with its views without fitting.
        adaptive: Translate and score additional views only for low-confidence test examples.
        tolerance: The maximum expected metric loss on new rows from skipping views, in points. Defaults to 0.3.
        translation_cost: The cost of one translation, in classifier forward passes.
        int8: On an x86 CPU, score a large job in int8. Its scales depend on the job, so a few predictions can change.
        download_only: Download the models and data that this command needs, and exit.
        metric: The primary metric, for view selection and confidence intervals: accuracy, or f1 for macro F1.
            Defaults to fit's model selection metric, or else accuracy.
        class_priors: The target class distribution of calibration: sample, uniform, or positive=0.7,negative=0.3.
            Defaults to the model's priors, such as its training distribution.
        methods: Custom aggregation methods, as NAME=module:Class: an AggregationMethod or a scikit-learn classifier.

    Returns:
        The content of results.json, or None on ranks other than zero.
    """
    arguments = dict(locals())
    require_distinct_outputs("tta-test", arguments)
    options = select_options(EvaluationOptions, arguments)

    # 1. Define each example's views. A translation is generated when step 2 requests it.
    inputs = prepare_evaluation(data, select_options(InferenceOptions, arguments), options)
    if download_only:
        return None

    job = ScoringJob.from_config(inputs.config, inputs.views, inputs.plan, trainer, int8)
    run = TtaRun.from_job(job, inputs, options, arguments)
    with run.open_directory(job.trainer) as wandb_run:
        # 2. Run the classifier on every view.
        scores, fitted_aggregator = run.score_views(job, inputs)
        if scores is None:  # on ranks other than zero
            return None
        del job, inputs  # frees the example table before the statistics are computed

        # 3. Combine the views' probabilities. 4. Predict the most probable class.
        predictions = answer(scores, seed, fitted_aggregator)

        results = summarise(scores, predictions, seed)
        run.write_results(scores, predictions, results, wandb_run)
    print(format_table(results))
    log.info("Wrote the report to %s.", run.output_directory / "report.html")
    return results
