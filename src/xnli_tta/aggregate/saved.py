"""aggregator.json: a fitted aggregator, with the models, views and translator that it was fitted for."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from xnli_tta.aggregate.aggregator import Aggregator
from xnli_tta.aggregate.language_fit import LanguageFitState
from xnli_tta.aggregate.migration import canonicalize_views
from xnli_tta.aggregate.names import CALIBRATED_METHOD, NELDER_MEAD
from xnli_tta.aggregate.nelder_mead import WeightsState, export_weights
from xnli_tta.aggregate.registry import BUILTIN_METHODS, DEFAULT_METHOD_CHOICES, create_builtin_methods
from xnli_tta.aggregate.scores import ORACLE, ORIGINAL
from xnli_tta.aggregate.state import parse_names, require_valid
from xnli_tta.aggregate.user_methods import UserMethod, parse_method_references
from xnli_tta.core.settings import RunSettings
from xnli_tta.core.storage import compute_fingerprint, read_versioned_json, write_json
from xnli_tta.data.overlap import TrainingProvenance
from xnli_tta.errors import InputError
from xnli_tta.options import Metric

AGGREGATOR_FILE = "aggregator.json"
SETTING_TYPES = {
    "checkpoint": str,
    "weights": str,
    "precision": str,
    "max_length": int,
    "views": list,
    "experts": dict,
    "expert_weights": dict,
    "translator": dict,
}
OPTIONAL_SETTINGS = ("input_kind", "checkpoint_labels", "view_sources")
# The states of these methods are stored under `languages`. Other states are under `method_states`.
PER_LANGUAGE_METHODS = (CALIBRATED_METHOD, NELDER_MEAD)


@dataclass(frozen=True)
class SavedAggregator:
    aggregator: Aggregator
    labels: list[str]
    settings: RunSettings
    provenance: TrainingProvenance  # the rows that it was fitted on

    def save(self, path: Path) -> None:
        aggregator = self.aggregator
        settings = {key: self.settings.get(key) for key in (*SETTING_TYPES, *OPTIONAL_SETTINGS)}
        settings["views"] = [view for view in self.settings.get("views") or [] if view != ORACLE]
        calibration = aggregator.calibration.export_state()
        language_weights = aggregator.nelder_mead.export_state()
        content = {
            "method": aggregator.method,
            "metric": aggregator.metric,
            "class_priors": calibration["class_priors"],
            "labels": self.labels,
            "views": aggregator.views,
            "model": settings,
            "weights": {
                language: aggregator.get_nelder_mead_weights(language) or None for language in aggregator.languages
            },
            "pooled": _merge_language_states(calibration["pooled"], []),
            "languages": {
                language: _merge_language_states(state, language_weights.get(language, []))
                for language, state in calibration["languages"].items()
            },
            "fitted_languages": self.provenance.languages,
            "fitted_rows": base64.b64encode(self.provenance.hashes.astype("<u8").tobytes()).decode(),
        }
        write_json(path, content | _export_method_states(aggregator))

    @classmethod
    def load(cls, argument: str | Path, keep_view_names: bool = False) -> SavedAggregator:
        """Read a run directory or a file. If the default is a user's method, this imports its module.

        Set `keep_view_names` to use the result with the same run's score table, and not with new views.
        """
        path = Path(argument).expanduser()
        if path.is_dir():
            path /= AGGREGATOR_FILE
        if not path.is_file():
            raise InputError(
                f"--aggregator: there is no {path}. Specify a tta-test output directory, or its {AGGREGATOR_FILE}."
            )
        content = read_versioned_json(path)
        try:
            hashes = np.frombuffer(base64.b64decode(content["fitted_rows"], validate=True), "<u8")
            provenance = TrainingProvenance(hashes, parse_names(content["fitted_languages"], "fitted_languages"))
            labels = list(parse_names(content["labels"], "labels"))
            _validate_settings(content["model"])
            parse_names(content["views"], "views")
            if not keep_view_names:
                canonicalize_views(content)
            return cls(_read_aggregator(content, len(labels)), labels, cast(RunSettings, content["model"]), provenance)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"{path} is a corrupt or incomplete aggregator: {cause}. "
                f"Write it again with tta-test, or with aggregate --run {path.parent}."
            ) from error


def export_language_state(aggregator: Aggregator, language: str) -> dict[str, Any]:
    """Return every value that determines the predictions for `language`, for a fingerprint."""
    weights = export_weights(aggregator.nelder_mead.get_subset_weights(language))
    state = _merge_language_states(aggregator.get_language_fit(language).export_state(), weights)
    default_method = aggregator.methods[aggregator.method]
    if isinstance(default_method, UserMethod):
        state["code"] = default_method.code_fingerprint
    return state | _export_method_states(aggregator)


def compute_aggregator_fingerprint(aggregator: Aggregator) -> str:
    states = [_merge_language_states(aggregator.pooled.export_state(), [])]
    states += [export_language_state(aggregator, language) for language in aggregator.languages]
    return compute_fingerprint(states)


def _merge_language_states(fit: LanguageFitState, weights: list[WeightsState]) -> dict[str, Any]:
    """Return one entry of `languages`. Fingerprints depend on the order of its keys."""
    return {"rows": fit["rows"], "calibrated": fit["calibrated"], NELDER_MEAD: weights, **fit}


def _export_method_states(aggregator: Aggregator) -> dict[str, Any]:
    """Return the keys `method_class` and `method_states`, if needed. A user's method is saved only as the default."""
    content: dict[str, Any] = {}
    names = [name for name in BUILTIN_METHODS if name not in PER_LANGUAGE_METHODS]
    default_method = aggregator.methods[aggregator.method]
    if isinstance(default_method, UserMethod):
        content["method_class"] = default_method.reference
        names.append(default_method.name)
    states = {name: state for name in names if (state := aggregator.methods[name].export_state()) is not None}
    if states:
        content["method_states"] = states
    return content


def _validate_settings(settings: dict[str, Any]) -> None:
    """Raise a ValueError if a setting has an invalid type. None is valid, because the Python API stores it."""
    for key, expected_type in SETTING_TYPES.items():
        require_valid(settings[key] is None or isinstance(settings[key], expected_type), key, settings[key])
    parse_names(settings["views"], "views")
    for key in ("experts", "expert_weights"):
        require_valid(all(isinstance(value, str) for value in (settings[key] or {}).values()), key, settings[key])
    if (translator := settings["translator"]) is not None:
        for key, expected_types in {"name": str, "beams": int, "routes": dict | None}.items():
            require_valid(isinstance(translator[key], expected_types), key, translator[key])


def _read_aggregator(content: dict[str, Any], class_count: int) -> Aggregator:
    views = tuple(content["views"])
    require_valid(views[:1] == (ORIGINAL,), "views", views)
    metric = content.get("metric", "accuracy")
    require_valid(metric in get_args(Metric), "metric", metric)
    methods = create_builtin_methods(views, class_count)
    methods[CALIBRATED_METHOD].load_state(content)
    methods[NELDER_MEAD].load_state({language: entry[NELDER_MEAD] for language, entry in content["languages"].items()})

    default_name = content["method"]
    states = content.get("method_states", {})
    if default_name not in DEFAULT_METHOD_CHOICES:
        require_valid("method_class" in content, "method", default_name)
        require_valid(default_name in states, "method_states", states)
        reference = parse_method_references([f"{default_name}={content['method_class']}"])[default_name]
        methods[default_name] = UserMethod(default_name, reference, views, class_count, is_saved=True)
    for name, method in methods.items():
        if name in states:
            method.load_state(states[name])
    return Aggregator(default_name, views, methods, metric)
