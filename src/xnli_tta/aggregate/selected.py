"""The methods that run the calibrated method on the views that its fit selected."""

import numpy as np

from xnli_tta.aggregate.base import BaseMethod
from xnli_tta.aggregate.calibrated_method import get_calibrated_method
from xnli_tta.aggregate.names import BEST_VIEW, SELECTED_METHOD
from xnli_tta.aggregate.scores import ViewLogProbabilities, ViewSubset


class SelectedMethod(BaseMethod):
    """The cheapest views whose loss is within the tolerance."""

    name = SELECTED_METHOD
    selects_views = True

    def get_required_views(self, language: str) -> ViewSubset:
        return get_calibrated_method(self.methods).get_language_fit(language).selection.selected

    def combine_views(self, scores: ViewLogProbabilities, language: str, views: ViewSubset) -> np.ndarray:
        return get_calibrated_method(self.methods).combine_views(scores, language, views)


class BestViewMethod(SelectedMethod):
    """The single view with the lowest log-loss."""

    name = BEST_VIEW
    can_be_default = False

    def get_required_views(self, language: str) -> ViewSubset:
        return (get_calibrated_method(self.methods).get_language_fit(language).selection.best_view,)
