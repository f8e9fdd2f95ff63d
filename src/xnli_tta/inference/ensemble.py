"""The models that score views: the main classifier, and any experts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from xnli_tta.core.devices import describe_device, format_dtype
from xnli_tta.core.storage import compute_fingerprint
from xnli_tta.data.labels import get_class_key
from xnli_tta.data.text import Text
from xnli_tta.model.checkpoints import Checkpoint
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.scoring import CALIBRATION_SAMPLE_SIZE, CHECK_SAMPLE_SIZE, ScoredTexts, Scorer
from xnli_tta.model.tokens import Tokens
from xnli_tta.views.spec import MAIN_MODEL, ViewSpec

MIN_TEXTS_FOR_INT8 = 1000  # with fewer texts, calibration takes longer than int8 saves
TEXTS_PER_SAMPLE_ROW = 64
EXPERT_SAMPLE_SIZE = 8  # experts are large, and the sample is not in their language


def is_int8_allowed(int8: bool, precision: object) -> bool:
    """Return True if `int8` is set and `precision` is None, bf16 or bf16-mixed."""
    return int8 and precision in (None, "bf16", "bf16-mixed")


def choose_calibration_rows(example_count: int, text_count: int, int8: bool) -> np.ndarray:
    """Return the indices of the examples on which to calibrate the precision of a job of `text_count` texts."""
    sample_size = min(CHECK_SAMPLE_SIZE, example_count, math.ceil(text_count / TEXTS_PER_SAMPLE_ROW))
    if int8 and text_count >= MIN_TEXTS_FOR_INT8 and example_count >= CHECK_SAMPLE_SIZE + CALIBRATION_SAMPLE_SIZE:
        sample_size = CHECK_SAMPLE_SIZE + CALIBRATION_SAMPLE_SIZE
    return np.random.default_rng(0).choice(example_count, sample_size, replace=False)


class ModelEnsemble(nn.Module):
    def __init__(
        self, main: Classifier, experts: Mapping[str, Classifier] | None = None, max_length: int | None = None
    ) -> None:
        super().__init__()
        self.main = main
        self.max_length = max_length
        self.experts = dict(experts or {})
        self.expert_modules = nn.ModuleList(self.experts.values())  # so that `to` moves them
        self.classes = main.classes
        self.expert_weights = {name: expert.compute_fingerprint() for name, expert in self.experts.items()}
        self.scorers: dict[str, Scorer] = {}
        self.always_exact = False

    @cached_property
    def weights(self) -> str:
        """Return the main model's fingerprint, which requires reading all its weights."""
        return self.main.compute_fingerprint()

    @classmethod
    def load(cls, main: Checkpoint, experts: Mapping[str, Checkpoint], max_length: int | None) -> ModelEnsemble:
        classifier = Classifier.load(main)
        return cls(classifier, {name: Classifier.load(checkpoint) for name, checkpoint in experts.items()}, max_length)

    def assign_expert_costs(self, views: Mapping[str, ViewSpec]) -> dict[str, ViewSpec]:
        """Return `views` with each expert's cost in forward passes of the main model."""
        costed_views = dict(views)
        for name, expert in self.experts.items():
            pass_count = round(expert.count_linear_weights() / self.main.count_linear_weights(), 2)
            costed_views[name] = replace(views[name], cost=replace(views[name].cost, passes=pass_count))
        return costed_views

    def compute_expert_fingerprints(self) -> dict[str, str]:
        """Hash each expert's weights and classes, as run.json records them."""
        return {
            name: compute_fingerprint([self.expert_weights[name], expert.classes])
            for name, expert in self.experts.items()
        }

    def get_model_name(self, view_name: str) -> str:
        return view_name if view_name in self.experts else MAIN_MODEL

    def get_fingerprint(self, view_name: str) -> str:
        """Hash the weights that score a view, and the class order of their logits."""
        if view_name not in self.experts:
            return self.weights
        return compute_fingerprint([self.expert_weights[view_name], self._get_class_order(view_name)])

    def create_scorers(self, dtype: torch.dtype | None) -> None:
        """Create scorers for the models' current device. If `dtype` is None, no weights are converted or prepacked."""
        self.always_exact = dtype is None
        classifiers = {MAIN_MODEL: self.main} | self.experts
        self.scorers = {
            name: Scorer(classifier, dtype or classifier.model.dtype) for name, classifier in classifiers.items()
        }

    def calibrate_precision(self, sample: Sequence[Text]) -> None:
        """Choose each model's precision. Texts after the first `CHECK_SAMPLE_SIZE` fit the main model's int8 scales."""
        self.scorers[MAIN_MODEL].check_precision(
            sample[:CHECK_SAMPLE_SIZE], self.max_length, calibration_texts=sample[CHECK_SAMPLE_SIZE:]
        )
        for name in self.experts:
            self.scorers[name].check_precision(sample[:EXPERT_SAMPLE_SIZE], self.max_length)

    @property
    def description(self) -> str:
        if self.always_exact:
            return f"{describe_device(self.main.model.device)} in {format_dtype(self.main.model.dtype)}"
        return self.scorers[MAIN_MODEL].description

    def get_margin_threshold(self, view_name: str) -> float:
        return self.scorers[self.get_model_name(view_name)].margin_threshold

    def tokenize_texts(self, model_name: str, texts: pa.Table) -> Tokens:
        """Tokenize `texts` for the model `model_name`. Thread-safe, and independent of `create_scorers`."""
        return self.experts.get(model_name, self.main).tokenize_texts(texts, self.max_length)

    def score_tokens(self, model_name: str, tokens: Tokens, exact: bool = False) -> ScoredTexts:
        """Return logits in the order of `classes`."""
        scorer = self.scorers[model_name]
        scored_texts = (
            scorer.score_reference_tokens(tokens) if exact or self.always_exact else scorer.score_tokens(tokens)
        )
        if model_name == MAIN_MODEL:
            return scored_texts
        return scored_texts._replace(logits=scored_texts.logits[:, self._get_class_order(model_name)])

    def _get_class_order(self, expert_name: str) -> list[int]:
        expert_keys = list(map(get_class_key, self.experts[expert_name].classes))
        return [expert_keys.index(get_class_key(name)) for name in self.classes]
