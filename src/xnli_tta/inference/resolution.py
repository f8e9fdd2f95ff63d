"""Resolving `InferenceOptions`: the defaults from a saved aggregator, and the checkpoints that the flags name."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from xnli_tta.aggregate.saved import SavedAggregator
from xnli_tta.aggregate.view_names import parse_view_name, restore_view_entries
from xnli_tta.core.hub import UnavailableError
from xnli_tta.core.settings import TranslatorSettings
from xnli_tta.data.labels import get_class_key
from xnli_tta.errors import InputError
from xnli_tta.inference.options import InferenceOptions
from xnli_tta.inference.relocation import is_missing_path, relocate_settings, resolve_location
from xnli_tta.model.checkpoints import DEFAULT_POSITION_COUNT, Checkpoint, find_checkpoint
from xnli_tta.options import CommaList, MtOptions, split_list

log = logging.getLogger(__name__)


def apply_saved_defaults(options: InferenceOptions, saved_aggregator: SavedAggregator) -> InferenceOptions:
    """Fill the unset `options` from the run that fitted `saved_aggregator`."""
    settings = relocate_settings(saved_aggregator.settings, str(options.aggregator))
    if not options.checkpoint and is_missing_path(settings["checkpoint"]):
        raise InputError(
            f"--aggregator {options.aggregator} was fitted for the checkpoint {settings['checkpoint']}, which no "
            "longer exists. Pass its new location as --checkpoint."
        )
    experts = [f"{parse_view_name(name).base}={location}" for name, location in settings["experts"].items()]
    views = settings["views"]
    if options.views is not None:
        views = restore_view_entries(split_list(options.views), views)
    options = replace(
        options,
        checkpoint=options.checkpoint or settings["checkpoint"],
        max_length=options.max_length or settings["max_length"],
        views=views,
        experts=experts if options.experts is None else options.experts,
    )
    return _apply_saved_translator(options, settings["translator"])


def _apply_saved_translator(options: InferenceOptions, translator: TranslatorSettings) -> InferenceOptions:
    if options.translator is not None or options.translations:
        if options.translator and options.translator != "none":
            _warn_if_translator_differs(options.translator, translator["name"])
        return options
    mt_options = options.mt
    if mt_options.beams == MtOptions.beams and mt_options.routes is None:
        mt_options = replace(mt_options, beams=translator["beams"], routes=translator["routes"])
    return replace(options, translator=translator["name"], mt=mt_options)


def _warn_if_translator_differs(translator: str, fitted_translator: str) -> None:
    if resolve_location(translator) == fitted_translator:
        return
    origin = "from --translations or view columns" if fitted_translator == "none" else f"by {fitted_translator}"
    log.warning(
        "The aggregator was fitted on translations %s. If --translator %s translates differently, run tta-test with "
        "it and pass that run as --aggregator.",
        origin,
        translator,
    )


def find_checkpoints(locations: Sequence[str]) -> list[Checkpoint]:
    """Report all unavailable `locations` in one error. An empty location maps to a placeholder with no classes."""
    checkpoints = []
    errors = []
    for location in locations:
        try:
            checkpoints.append(find_checkpoint(location) if location else Checkpoint(".", [], DEFAULT_POSITION_COUNT))
        except UnavailableError as error:
            errors.append(error)
    UnavailableError.raise_combined_error(errors)
    return checkpoints


def choose_class_names(
    checkpoint: Checkpoint, checkpoint_labels: CommaList | None, saved_aggregator: SavedAggregator | None
) -> CommaList | None:
    """Return `checkpoint_labels` if set, otherwise the class names of `saved_aggregator` if the counts match."""
    if checkpoint_labels or not saved_aggregator:
        return checkpoint_labels or None
    if saved_labels := saved_aggregator.settings.get("checkpoint_labels"):
        return saved_labels
    return saved_aggregator.labels if len(saved_aggregator.labels) == len(checkpoint.classes) else None


def require_same_classes(checkpoint: Checkpoint, checkpoint_argument: str, experts: Mapping[str, Checkpoint]) -> None:
    expected_keys = sorted(map(get_class_key, checkpoint.classes))
    for name, expert in experts.items():
        if sorted(map(get_class_key, expert.classes)) != expected_keys:
            raise InputError(
                f"--experts: {expert.location} has the classes {', '.join(expert.classes)}, but {checkpoint_argument} "
                f"has {', '.join(checkpoint.classes)}. The view {name} requires the same classes, in any order."
            )
