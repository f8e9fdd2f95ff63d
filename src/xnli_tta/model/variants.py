"""A classifier frozen in one precision, and its device-specific batch execution."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xnli_tta.core.devices import HALF_DTYPES, disable_cudnn_attention, format_dtype, move_to_device
from xnli_tta.model.classifier import Classifier
from xnli_tta.model.cpu.threads import map_batches
from xnli_tta.model.projections import ProjectionFactory
from xnli_tta.model.tokens import Inputs, Tokens

MAX_VARLEN_HEAD_WIDTH = 256


@dataclass
class PrecisionVariant:
    """A classifier in one `dtype`. A prediction with a margin below `margin_threshold` requires a higher precision."""

    classifier: Classifier
    dtype: torch.dtype
    margin_threshold: float = 0.0

    @classmethod
    def freeze_classifier(
        cls, classifier: Classifier, build_projection: ProjectionFactory, dtype: torch.dtype
    ) -> PrecisionVariant:
        return cls(classifier.create_inference_copy(build_projection), dtype)

    def __str__(self) -> str:
        return format_dtype(self.dtype)

    @functools.cached_property
    def device(self) -> torch.device:
        return self.classifier.model.device

    @functools.cached_property
    def uses_varlen_attention(self) -> bool:
        """Return True if the device, dtype and head width meet FlashAttention's requirements."""
        if not self.classifier.frozen_layers or self.device.type != "cuda" or self.dtype not in HALF_DTYPES:
            return False
        config = self.classifier.model.config
        head_width = config.hidden_size // config.num_attention_heads
        is_supported_width = head_width % 8 == 0 and head_width <= MAX_VARLEN_HEAD_WIDTH
        return is_supported_width and not torch.version.hip and torch.cuda.get_device_capability(self.device)[0] >= 8

    @contextmanager
    def use_precision(self) -> Iterator[None]:
        """Enable autocast for transformers' forward pass in half precision. The fused encoder sets its own dtypes."""
        use_autocast = not self.classifier.frozen_layers and self.dtype in HALF_DTYPES
        autocast = torch.autocast(self.device.type, self.dtype if use_autocast else None, enabled=use_autocast)
        with autocast, disable_cudnn_attention(self.device):
            yield

    def run_classifier(self, inputs: Inputs) -> Tensor:
        with torch.inference_mode(), self.use_precision():
            return self.classifier(inputs)

    def run_batch(self, tokens: Tokens, row_indices: np.ndarray) -> Tensor:
        inputs = tokens.pack_rows(row_indices) if self.uses_varlen_attention else tokens.pad_rows(row_indices)
        return self.run_classifier({name: move_to_device(tensor, self.device) for name, tensor in inputs.items()})

    def compute_logits(self, tokens: Tokens, token_budget: int) -> np.ndarray:
        """Return float32 logits [texts, classes]. A GPU is synchronised once, after the last batch is queued."""
        is_packed_on_cpu = bool(self.classifier.frozen_layers) and self.device.type == "cpu"
        batches = list(tokens.iterate_batches(token_budget, is_packed_on_cpu, self.classifier.supports_padding))
        map_function: Any = map_batches if is_packed_on_cpu else map
        outputs = list(map_function(functools.partial(self.run_batch, tokens), batches))
        return torch.cat(outputs).float().cpu().numpy()[np.argsort(np.concatenate(batches))]
