"""The cost of views, in passes of the main classifier over one example."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from xnli_tta.aggregate.scores import ORIGINAL, ViewInfo


@dataclass(frozen=True)
class ViewCosts:
    views: Mapping[str, ViewInfo]
    translation_cost: float  # classifier passes per translation
    language: str | None = None  # if None, every view is assumed to require translation

    def count_translations(self, views: Iterable[str]) -> int:
        """Return the translation count per example for `views`. Views with the same `text` are counted once."""
        text_counts = {self.views[name]["text"]: self.views[name]["translations"] for name in views if name != ORIGINAL}
        if self.language is None:
            return sum(max(counts.values(), default=0) for counts in text_counts.values())
        return sum(counts.get(self.language, 0) for counts in text_counts.values())

    def is_view_available(self, view: str) -> bool:
        """Return True if `view` has a source for `language`."""
        return view == ORIGINAL or self.language is None or self.language in self.views[view]["translations"]

    def compute_cost(self, views: Iterable[str]) -> float:
        available_views = [view for view in views if self.is_view_available(view)] or [ORIGINAL]
        pass_count = sum(1.0 if name == ORIGINAL else self.views[name]["passes"] for name in available_views)
        return pass_count + self.translation_cost * self.count_translations(available_views)
