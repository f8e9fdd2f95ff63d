"""The user's aggregation methods, from `--methods NAME=module:Class`: loading them and validating their outputs."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from xnli_tta.aggregate.base import BaseMethod
from xnli_tta.aggregate.names import ADAPTIVE_METHOD
from xnli_tta.aggregate.protocol import AggregationMethod, FittingData
from xnli_tta.aggregate.registry import BUILTIN_METHODS
from xnli_tta.aggregate.scores import ORACLE, ORIGINAL, ViewLogProbabilities, ViewSubset
from xnli_tta.aggregate.sklearn_adapter import SklearnAdapter, is_estimator_class
from xnli_tta.core.plugins import PLUGIN_REFERENCE, convert_plugin_errors, load_plugin
from xnli_tta.errors import InputError
from xnli_tta.options import CommaList, split_list

METHOD_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,39}")
RESERVED_COLUMNS = ("language", "id", "label", "seen", "rows")  # of predictions.parquet and the table
RESERVED_NAMES = (*BUILTIN_METHODS, ADAPTIVE_METHOD, ORIGINAL, ORACLE, "none", *RESERVED_COLUMNS)
PROBABILITY_TOLERANCE = 1e-3


def parse_method_references(value: CommaList | None) -> dict[str, str]:
    """Return each `module:Class` of `--methods` by its name."""
    entries = split_list(value)
    if entries == ["none"]:
        return {}
    references: dict[str, str] = {}
    for entry in entries:
        name, _, reference = (part.strip() for part in entry.partition("="))
        if not PLUGIN_REFERENCE.fullmatch(reference):
            raise InputError(
                f"--methods: {entry!r} is not NAME=module:Class, "
                "such as logistic=sklearn.linear_model:LogisticRegression."
            )
        if not METHOD_NAME.fullmatch(name):
            raise InputError(
                f"--methods: the name {name!r} is invalid. Use a letter and up to 39 letters, digits, - or _."
            )
        if name.lower() in RESERVED_NAMES:
            raise InputError(f"--methods: {name} is the name of a built-in method or column. Choose another name.")
        if name in references:
            raise InputError(f"--methods has the name {name} twice. Use a unique name for each method.")
        references[name] = reference
    return references


def validate_user_methods(
    references: Mapping[str, str],
    default_method: str | None,
    view_names: Collection[str],
    adaptive: bool = False,
    has_saved_aggregator: bool = False,
) -> None:
    """Import and construct each method, and raise an InputError if the run could not evaluate or save it."""
    if references and adaptive:
        raise InputError("--methods needs every view of every test example, and --adaptive skips views. Omit one flag.")
    if references and has_saved_aggregator:
        raise InputError(
            "--methods must be fitted, and --aggregator with another run's directory fits nothing. Omit one flag."
        )
    for name, reference in references.items():
        if name in view_names:
            raise InputError(f"--methods: {name} is the name of a view. Choose another name.")
        method = UserMethod(name, reference, (ORIGINAL, *view_names), class_count=0)
        if name == default_method and not method.has_exportable_state():
            raise method.create_unsavable_error()


class UserMethod(BaseMethod):
    """Wraps an instance of the user's class. The instance always receives the fitted views, in their fitted order."""

    def __init__(self, name: str, reference: str, views: ViewSubset, class_count: int, is_saved: bool = False) -> None:
        """Load `reference`, and validate the class before constructing it, because `reference` may come from a file."""
        super().__init__(views, class_count, {})
        self.name = name
        self.reference = reference
        plugin = load_plugin(reference, "method")
        self.code_fingerprint = plugin.fingerprint
        method_class = plugin.target
        is_class = isinstance(method_class, type)
        if is_saved and not (is_class and issubclass(method_class, AggregationMethod)):
            raise InputError(
                f"The saved method {name}={reference} is not a class with fit_scores, predict_probabilities, "
                "export_state and load_state. Restore that class, or fit the aggregator again."
            )
        is_method = hasattr(method_class, "fit_scores") and hasattr(method_class, "predict_probabilities")
        if not (is_class and (is_method or is_estimator_class(method_class))):
            raise InputError(
                f"--methods {name}={reference} must be a class with fit_scores and predict_probabilities, "
                "or a scikit-learn classifier."
            )
        with self._convert_errors("its constructor, which is called without arguments"):
            self.instance: Any = method_class() if is_method else SklearnAdapter(method_class)

    def _convert_errors(self, operation: str) -> AbstractContextManager[None]:
        return convert_plugin_errors(InputError, f"The method {self.name}={self.reference} failed in {operation}")

    def fit_scores(self, data: FittingData) -> None:
        data = data.select_views(self.views)
        with self._convert_errors(f"fit_scores, on {len(data.pooled.labels):,} pooled rows"):
            self.instance.fit_scores(data)

    def combine_views(self, scores: ViewLogProbabilities, language: str, views: ViewSubset) -> np.ndarray:
        expected_shape = scores.log_probabilities.shape[1:]
        if not len(scores):
            return np.empty(expected_shape, dtype=np.float32)
        scores = scores.select_views(views).align_views(self.views)
        with self._convert_errors(f"predict_probabilities for {language}"):
            probabilities = np.asarray(self.instance.predict_probabilities(scores, language), dtype=np.float32)
        message_prefix = f"predict_probabilities of the method {self.name}={self.reference} returned"
        if probabilities.shape != expected_shape:
            raise InputError(
                f"{message_prefix} the shape {probabilities.shape}. Return [classes, examples]: {expected_shape}."
            )
        if nonfinite_count := np.count_nonzero(~np.isfinite(probabilities)):
            raise InputError(
                f"{message_prefix} {nonfinite_count:,} NaN or infinite values for {language}. "
                "A missing view has log-probabilities of -inf: check scores.present_mask."
            )
        sums = probabilities.sum(axis=0)
        if probabilities.min() < 0 or np.abs(sums - 1).max() > PROBABILITY_TOLERANCE:
            raise InputError(
                f"{message_prefix} a minimum of {probabilities.min():g} and "
                f"sums from {sums.min():g} to {sums.max():g} for {language}. "
                "Return non-negative probabilities that sum to 1 for each example."
            )
        return probabilities

    def has_exportable_state(self) -> bool:
        """Return False if the unfitted instance shows that it cannot be saved."""
        if not isinstance(self.instance, AggregationMethod):
            return False
        try:
            return self.instance.export_state() is not None
        except NotImplementedError:
            return False
        except Exception:  # it may need `fit_scores` first; `verify_state` checks it after that
            return True

    def create_unsavable_error(self) -> InputError:
        return InputError(
            f"--aggregator {self.name}: {self.reference} has no exportable state, so it cannot be the saved default. "
            "Omit --aggregator to evaluate it only, or use a class with load_state and an export_state that returns "
            "a JSON value other than None, even before fitting."
        )

    def export_state(self) -> Any:
        if not isinstance(self.instance, AggregationMethod):
            raise self.create_unsavable_error()
        with self._convert_errors("export_state, which must return a JSON value with finite numbers"):
            state = json.loads(json.dumps(self.instance.export_state(), allow_nan=False))
        if state is None:
            raise self.create_unsavable_error()
        return state

    def load_state(self, state: Any) -> None:
        with self._convert_errors("load_state"):
            self.instance.load_state(state)

    def verify_state(self, scores: ViewLogProbabilities, language: str) -> None:
        """Raise an InputError unless a new instance with the exported state predicts the same for `scores`."""
        restored_method = UserMethod(self.name, self.reference, self.views, self.class_count)
        restored_method.load_state(self.export_state())
        expected_probabilities = self.predict_probabilities(scores, language)
        max_difference = np.abs(restored_method.predict_probabilities(scores, language) - expected_probabilities).max()
        if max_difference > PROBABILITY_TOLERANCE:
            raise InputError(
                f"--aggregator {self.name}: after export_state and load_state, the probabilities of {self.reference} "
                f"for {language} differ by up to {max_difference:.3g}. Export every fitted parameter."
            )
