"""The base class of the methods in an `Aggregator`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from xnli_tta.aggregate.protocol import AggregationMethod, FittingData
from xnli_tta.aggregate.scores import ViewLogProbabilities, ViewSubset
from xnli_tta.data.languages import EQUIVALENT_CODES, get_base_language


class BaseMethod(AggregationMethod, ABC):
    """An `AggregationMethod` that can also run on a subset of its views. By default it has no state."""

    name: str
    is_calibrated: ClassVar[bool] = True  # if False, it is also evaluated on the paper's subsets of the views
    selects_views: ClassVar[bool] = False  # if True, it is not reported for a run with a single view
    can_be_default: ClassVar[bool] = True

    def __init__(self, views: ViewSubset, class_count: int, methods: Mapping[str, BaseMethod]) -> None:
        """Store `methods`, the aggregator's methods by name, so that a subclass can reuse another method's fit."""
        self.views = views
        self.class_count = class_count
        self.methods = methods

    @abstractmethod
    def combine_views(self, scores: ViewLogProbabilities, language: str, views: ViewSubset) -> np.ndarray:
        """Return probabilities [classes, examples] from `views`."""

    def get_required_views(self, language: str) -> ViewSubset:
        """Return the views that are scored, and included in the cost, for an example in `language`."""
        return self.views

    def supports_views(self, language: str, views: ViewSubset) -> bool:
        """Return False if `combine_views` has no fitted parameters for `views`."""
        return True

    def fit_scores(self, data: FittingData) -> None:
        return None

    def predict_probabilities(self, scores: ViewLogProbabilities, language: str) -> np.ndarray:
        return self.combine_views(scores, language, self.get_required_views(language))

    def export_state(self) -> Any:
        return None

    def load_state(self, state: Any) -> None:
        return None


def find_language_entry[Entry](entries: Mapping[str, Entry], language: str) -> Entry | None:
    """Return the entry stored under `language`, under its code without the script, or under an equivalent code."""
    base_language = get_base_language(language)
    codes = (language, base_language, *EQUIVALENT_CODES.get(base_language, ()))
    return next((entries[code] for code in codes if code in entries), None)
