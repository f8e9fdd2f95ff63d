"""Computing logits in the device's fastest precision, with low-margin predictions rescored in float32."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from xnli_tta.core.devices import describe_device
from xnli_tta.data.text import Text
from xnli_tta.errors import InputError
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.cpu.int8 import ActivationRanges, quantize_layer
from xnli_tta.model.encoder import has_fast_path
from xnli_tta.model.margins import MIN_MARGIN_THRESHOLDS, estimate_margin_threshold, is_confident
from xnli_tta.model.projections import Projection, build_frozen_projection, build_shared_projection, is_onednn_supported
from xnli_tta.model.tokens import Tokens
from xnli_tta.model.variants import PrecisionVariant

log = logging.getLogger(__name__)

BASE_HIDDEN_SIZE = 768
MIN_INT8_WIDTH = 256  # below this hidden size, quantizing the inputs takes longer than it saves
CHECK_SAMPLE_SIZE = 64  # the maximum number of texts that `check_precision` compares
CALIBRATION_SAMPLE_SIZE = 32  # the number of texts that the int8 scales are fitted on
MAX_RESCORED_SHARE = 1 / 3  # above this share of the sample, rescoring cancels the speedup


class ScoredTexts(NamedTuple):
    logits: np.ndarray  # [texts, classes]
    truncated_mask: np.ndarray  # [texts]
    int8_mask: np.ndarray  # [texts]


def get_token_budget(device: torch.device, hidden_size: int = BASE_HIDDEN_SIZE) -> int:
    """Return the tokens per batch. A CPU is fastest while a batch fits its cache; a GPU needs large batches."""
    if device.type == "cuda":
        return min(65_536, torch.cuda.get_device_properties(device).total_memory >> 20)
    if device.type == "cpu":
        return min(8192, 2048 * max(1, BASE_HIDDEN_SIZE // hidden_size))
    return 8192


def build_projection(
    projections: dict[int, Projection], dtype: torch.dtype, linears: Sequence[nn.Linear], gelu: bool
) -> Projection:
    """Return a frozen projection, from `projections` if these weights have been converted before."""
    key = id(linears[0].weight)
    if key not in projections:
        projections[key] = build_frozen_projection(linears, gelu, dtype)
    return projections[key]


class Scorer:
    """A classifier prepared for inference on its current device. Create a new instance after training."""

    def __init__(self, classifier: Classifier, dtype: torch.dtype, token_budget: int | None = None) -> None:
        self.classifier = classifier
        self.dtype = dtype
        self.device = classifier.model.device
        hidden_size = getattr(classifier.model.config.get_text_config(), "hidden_size", None) or BASE_HIDDEN_SIZE
        self.token_budget = token_budget or get_token_budget(self.device, hidden_size)
        self.is_mixed = dtype.itemsize < classifier.model.dtype.itemsize
        self.projection_factory = partial(build_projection, {}, dtype)

    @cached_property
    def converted(self) -> PrecisionVariant:
        """Return the variant with weights converted to `dtype`, and on a CPU prepacked."""
        variant = PrecisionVariant.freeze_classifier(self.classifier, self.projection_factory, self.dtype)
        return (
            replace(variant, margin_threshold=MIN_MARGIN_THRESHOLDS.get(self.dtype, 0.0)) if self.is_mixed else variant
        )

    @cached_property
    def reference(self) -> PrecisionVariant:
        """Return the variant that shares the original weights, without copying or prepacking them."""
        return PrecisionVariant.freeze_classifier(self.classifier, build_shared_projection, self.classifier.model.dtype)

    @property
    def exact(self) -> PrecisionVariant:
        return self.reference if self.is_mixed else self.converted

    @cached_property
    def lossy_variants(self) -> list[PrecisionVariant]:
        """Return the lossy variants, fastest first. Low-margin rows fall back to the next, and finally to `exact`."""
        return [self.converted] if self.is_mixed else []

    @property
    def margin_threshold(self) -> float:
        """Return the logit margin below which `score_tokens` rescores a row, or 0 if it is always exact."""
        return max((variant.margin_threshold for variant in self.lossy_variants), default=0.0)

    @property
    def description(self) -> str:
        step_descriptions = [
            f"{variant}, then margins under {variant.margin_threshold:.3f} in " for variant in self.lossy_variants
        ]
        if (self.lossy_variants[0] if self.lossy_variants else self.exact).uses_varlen_attention:
            engine = "variable-length attention"
        else:
            engine = "the fused encoder" if has_fast_path(self.classifier.model) else "transformers' forward pass"
        return f"{describe_device(self.device)} in {''.join(step_descriptions)}{self.exact}, with {engine}"

    def compute_logits(self, variant: PrecisionVariant, tokens: Tokens) -> np.ndarray:
        while True:
            try:
                return variant.compute_logits(tokens, self.token_budget)
            except torch.OutOfMemoryError as error:
                if self.token_budget <= tokens.lengths.max():
                    raise InputError(
                        f"{self.device} has too little memory for one text of {tokens.lengths.max()} tokens. "
                        "Lower --max_length."
                    ) from error
                self.token_budget //= 2
                log.info("Out of memory. Continuing with batches of %s tokens.", f"{self.token_budget:,}")

    def run_variants(self, variants: Sequence[PrecisionVariant], tokens: Tokens) -> ScoredTexts:
        logits = np.empty((len(tokens), len(self.classifier.classes)), dtype=np.float32)
        int8_mask = np.zeros(len(tokens), dtype=bool)
        row_indices = np.arange(len(tokens))
        for variant in variants:
            if len(row_indices):
                logits[row_indices] = self.compute_logits(variant, tokens.select_rows(row_indices))
                int8_mask[row_indices] = variant.dtype == torch.int8
                row_indices = row_indices[~is_confident(logits[row_indices], variant.margin_threshold)]
        if nonfinite_count := np.count_nonzero(~np.isfinite(logits)):
            hint = "Try --trainer.precision 32-true." if variants[-1].dtype.itemsize < 4 else "The weights are corrupt."
            raise InputError(
                f"{nonfinite_count:,} of {logits.size:,} logits are NaN or infinite in {variants[-1]}. {hint}"
            )
        return ScoredTexts(logits, tokens.truncated_mask, int8_mask)

    def score_tokens(self, tokens: Tokens) -> ScoredTexts:
        return self.run_variants([*self.lossy_variants, self.exact], tokens)

    def score_reference_tokens(self, tokens: Tokens) -> ScoredTexts:
        """Score `tokens` in the weights' dtype. No weights are converted or prepacked, which suits small inputs."""
        return self.run_variants([self.reference], tokens)

    def score_texts(self, texts: Sequence[Text], max_length: int | None = None) -> ScoredTexts:
        """Score `texts`, truncated to `max_length` tokens. A repeated text is scored once."""
        indices_by_text: dict[Text, int] = {}
        indices = [indices_by_text.setdefault(text, len(indices_by_text)) for text in texts]
        scored_texts = self.score_tokens(self.classifier.tokenize_texts(list(indices_by_text), max_length))
        return ScoredTexts(*(column[indices] for column in scored_texts))

    def check_precision(
        self, sample: Sequence[Text], max_length: int | None = None, calibration_texts: Sequence[Text] = ()
    ) -> None:
        """Set each lossy variant's threshold from `sample`, or disable it. Calibrate int8 on `calibration_texts`."""
        candidates = [self.converted] if self.is_mixed else []
        if len(calibration_texts) and self.supports_int8():
            candidates.insert(0, self.quantize_encoder(self.classifier.tokenize_texts(calibration_texts, max_length)))
        self.lossy_variants = []
        if not candidates:
            return
        tokens = self.classifier.tokenize_texts(sample, max_length)
        expected_logits = self.compute_logits(self.exact, tokens)
        for candidate in candidates:
            actual_logits = self.compute_logits(candidate, tokens)
            min_threshold = MIN_MARGIN_THRESHOLDS.get(candidate.dtype, 0.0)
            threshold = estimate_margin_threshold(actual_logits, expected_logits, min_threshold)
            rescored_count = np.count_nonzero(~is_confident(actual_logits, threshold))
            if threshold == min_threshold:  # the errors are small, so treat one low margin as sampling noise
                rescored_count -= 1
            if rescored_count <= MAX_RESCORED_SHARE * len(sample):
                self.lossy_variants.append(replace(candidate, margin_threshold=threshold))
            else:
                log.info("%s failed its check against %s on %d texts.", candidate, self.exact, len(sample))

    def drop_int8(self) -> None:
        self.lossy_variants = [variant for variant in self.lossy_variants if variant.dtype != torch.int8]

    def supports_int8(self) -> bool:
        model = self.classifier.model
        if self.device.type != "cpu" or model.dtype != torch.float32 or not is_onednn_supported(self.dtype):
            return False
        return len(self.converted.classifier.frozen_layers) > 1 and model.config.hidden_size >= MIN_INT8_WIDTH

    def quantize_encoder(self, calibration_tokens: Tokens) -> PrecisionVariant:
        ranges: dict[nn.Linear, ActivationRanges] = defaultdict(ActivationRanges)
        classifier = self.classifier.create_inference_copy(
            lambda linears, gelu: ranges[linears[0]].observe_projection(self.projection_factory(linears, gelu))
        )
        self.compute_logits(PrecisionVariant(classifier, self.dtype), calibration_tokens)
        # The last layer may process only first tokens, which are too few to calibrate on.
        layers = [quantize_layer(layer, ranges, self.dtype) for layer in classifier.frozen_layers[:-1]]
        classifier.frozen_layers = [*layers, self.converted.classifier.frozen_layers[-1]]
        return PrecisionVariant(classifier, torch.int8)
