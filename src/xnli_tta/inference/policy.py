"""The policy that selects the views to score for an example, and their aggregation method."""

from dataclasses import dataclass

from xnli_tta.aggregate.aggregator import Aggregator
from xnli_tta.aggregate.names import CALIBRATED_METHOD
from xnli_tta.aggregate.saved import export_language_state
from xnli_tta.aggregate.selection import NO_EXIT_THRESHOLD, EarlyExitPolicy
from xnli_tta.core.storage import compute_fingerprint


@dataclass(frozen=True)
class ViewSelectionPolicy:
    """Score the views that the aggregator's method reads. If `adaptive`, exit early at a high confidence."""

    aggregator: Aggregator
    adaptive: bool

    @property
    def method(self) -> str:
        return CALIBRATED_METHOD if self.adaptive else self.aggregator.method

    def get_language_policy(self, language: str) -> EarlyExitPolicy:
        if self.adaptive:
            return self.aggregator.get_language_fit(language).selection.policies[0]
        required_views = self.aggregator.get_required_views(language, self.aggregator.method)
        return EarlyExitPolicy(0, required_views, NO_EXIT_THRESHOLD)

    def get_fingerprint(self, language: str) -> str:
        return compute_fingerprint([self.method, self.adaptive, export_language_state(self.aggregator, language)])
