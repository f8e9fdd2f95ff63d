"""Preparing a `tta-test` run: its validated inputs, and its `RunSettings`."""

from collections.abc import Sequence
from pathlib import Path

from xnli_tta.aggregate.names import CALIBRATED_METHOD
from xnli_tta.aggregate.priors import SAMPLE, parse_specified_priors
from xnli_tta.aggregate.saved import compute_aggregator_fingerprint
from xnli_tta.aggregate.user_methods import parse_method_references, validate_user_methods
from xnli_tta.core.settings import RunSettings
from xnli_tta.core.storage import compute_file_fingerprint, compute_fingerprint
from xnli_tta.data.columns import get_text_columns
from xnli_tta.errors import InputError
from xnli_tta.inference.config import InferenceConfig, get_input_kind
from xnli_tta.inference.evaluation_inputs import EvaluationInputs, read_evaluation_inputs
from xnli_tta.inference.options import EvaluationOptions, InferenceOptions
from xnli_tta.inference.relocation import resolve_location
from xnli_tta.options import DEFAULT_TOLERANCE, TtaData, split_list
lazy from xnli_tta.inference.ensemble import ModelEnsemble

SHORT_FINGERPRINT_LENGTH = 8


def prepare_evaluation(
    data: TtaData, inference_options: InferenceOptions, options: EvaluationOptions
) -> EvaluationInputs:
    """Read the examples and assemble their views. Raise if `options` cannot be applied to them."""
    method_references = parse_method_references(options.methods)
    config = InferenceConfig.resolve(inference_options, user_method_names=method_references)
    class_priors = split_list(options.class_priors)
    if config.saved_aggregator:
        hint = f"Refit it: aggregate --run {inference_options.aggregator}."
        fitted_tolerance = config.saved_aggregator.aggregator.tolerance
        if options.tolerance not in (None, fitted_tolerance):
            raise InputError(
                f"--aggregator was fitted for another --tolerance: {fitted_tolerance}, not {options.tolerance}. {hint}"
            )
        if class_priors:
            raise InputError(f"--class_priors cannot change a fitted aggregator. {hint}")
    has_given_priors = class_priors not in ([], [SAMPLE])
    if has_given_priors and config.checkpoint.classes:  # reject invalid priors before any scoring
        parse_specified_priors(class_priors, config.checkpoint.classes)
    inputs = read_evaluation_inputs(
        data, config, inference_options.translations, allow_unlabelled_validation=has_given_priors
    )
    validate_user_methods(
        method_references, config.method, list(inputs.views), options.adaptive, bool(config.saved_aggregator)
    )
    can_fit_thresholds = "validation" in inputs.sources and config.method in (None, CALIBRATED_METHOD)
    if options.adaptive and not config.saved_aggregator and not can_fit_thresholds:
        raise InputError(
            "--adaptive fits calibrated thresholds, so it needs --data.validation that the model was not trained on, "
            "or another run's output directory as --aggregator."
        )
    config.require_files(inputs.plan, inference_options.download_only)
    return inputs


def build_run_settings(
    inputs: EvaluationInputs,
    ensemble: ModelEnsemble,
    precision: str,
    data: TtaData,
    translation_files: Sequence[str],
    options: EvaluationOptions,
) -> RunSettings:
    config = inputs.config
    tolerance = config.saved_aggregator.aggregator.tolerance if config.saved_aggregator else options.tolerance
    settings: RunSettings = {
        **_build_model_settings(config, ensemble, precision, get_text_columns(inputs.examples.columns)),
        "test": str(inputs.sources["test"]),
        "validation": str(inputs.sources["validation"]) if "validation" in inputs.sources else None,
        "files": [compute_file_fingerprint(Path(name).expanduser()) for name in translation_files],
        "limit": data.limit,
        "detected_languages": inputs.has_detected_languages,
        "method": config.method,
        "fitted_on": _compute_fitting_fingerprint(inputs),
        "given_aggregator": config.saved_aggregator is not None,
        "adaptive": options.adaptive,
        "translation_cost": options.translation_cost,
        "int8": options.int8,
        "seed": options.seed,
        "tolerance": DEFAULT_TOLERANCE if tolerance is None else tolerance,
        "metric": options.metric,
        "class_priors": split_list(options.class_priors) or None,
    }
    if method_references := parse_method_references(options.methods):
        settings["methods"] = method_references
    return settings


def _build_model_settings(
    config: InferenceConfig, ensemble: ModelEnsemble, precision: str, text_columns: Sequence[str]
) -> RunSettings:
    """Return the settings that determine the scores of examples with `text_columns`."""
    checkpoint = config.checkpoint
    routes = {pair: resolve_location(route) for pair, route in (config.mt.routes or {}).items()}
    settings: RunSettings = {
        "checkpoint": resolve_location(config.checkpoint_argument),
        "weights": ensemble.weights,
        "recipe": checkpoint.provenance.recipe,
        "labels": ", ".join(ensemble.classes),
        "precision": precision,
        "max_length": config.max_length and ensemble.main.get_length_limit(config.max_length),
        "views": config.views,
        "experts": {expert.name: resolve_location(expert.checkpoint) for expert in config.experts},
        "expert_weights": ensemble.expert_weights,
        "translator": {
            "name": resolve_location(config.translator or "none"),
            "beams": config.mt.beams,
            "routes": routes or None,
        },
        "class_shares": checkpoint.class_shares,
        "class_weights": checkpoint.class_weights,
        "selection_metric": checkpoint.selection_metric,
        "input_kind": get_input_kind(text_columns),
    }
    if checkpoint.output_classes:
        settings["checkpoint_labels"] = checkpoint.output_classes
    return settings


def _compute_fitting_fingerprint(inputs: EvaluationInputs) -> str | None:
    """Hash the saved aggregator's parameters if set, otherwise the validation data. Return None if cross-fitted."""
    if saved := inputs.config.saved_aggregator:
        fingerprint = compute_aggregator_fingerprint(saved.aggregator)
    elif "validation" in inputs.sources:
        fingerprint = inputs.sources["validation"].compute_fingerprint()
    else:
        return None
    return compute_fingerprint([fingerprint])[:SHORT_FINGERPRINT_LENGTH]
