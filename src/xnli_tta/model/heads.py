"""Classification heads, which map token states [batch, length, width] and a mask [batch, length] to logits.

No head's output depends on padding or on the other rows of the batch, in training or in inference.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xnli_tta.model.state_keys import register_stored_name

HIDDEN_UNIT_COUNT = 128
MAX_KERNEL_SIZE = 3
DROPOUT_RATE = 0.1
MIN_NORM_MOMENTUM = 0.05


def _apply_bert_head(model: Any, first_state: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.base_model.pooler(first_state)))


def _apply_albert_head(model: Any, first_state: Tensor) -> Tensor:
    pooled_state = model.albert.pooler_activation(model.albert.pooler(first_state[:, 0]))
    return model.classifier(model.dropout(pooled_state))


def _apply_roberta_head(model: Any, first_state: Tensor) -> Tensor:
    return model.classifier(first_state)


def _apply_distilbert_head(model: Any, first_state: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.pre_classifier(first_state[:, 0]).relu()))


def _apply_deberta_head(model: Any, first_state: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.pooler(first_state)))


# Each architecture's built-in head, as a function of the model and the first token's state, [batch, 1, width].
BUILT_IN_HEADS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "bert": _apply_bert_head,
    "albert": _apply_albert_head,
    "roberta": _apply_roberta_head,
    "xlm-roberta": _apply_roberta_head,
    "distilbert": _apply_distilbert_head,
    "deberta-v2": _apply_deberta_head,
}


def compute_masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    return states.float().masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)


def compute_masked_max(states: Tensor, mask: Tensor) -> Tensor:
    return states.float().masked_fill(~mask[..., None], -torch.inf).amax(1)


class RunningNorm(nn.BatchNorm1d):
    """Batch norm that uses its running statistics in training too.

    Batch statistics would depend on the number of devices, and on the text length by which batches are grouped.
    """

    def forward(self, input: Tensor) -> Tensor:
        mean = self.running_mean
        variance = self.running_var
        batch_count = self.num_batches_tracked
        assert mean is not None and variance is not None and batch_count is not None
        output = (input - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias
        if self.training:
            batch_count.add_(1)
            momentum = max(MIN_NORM_MOMENTUM, 1 / (1 + int(batch_count)))
            mean.lerp_(input.detach().mean(0), momentum)
            variance.lerp_((input.detach() - mean).square().mean(0), momentum)
        return output


class MeanPool(nn.Module):
    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return compute_masked_mean(states, mask)


class LstmPool(nn.Module):
    """Two unidirectional LSTMs, both on right-padded input. Packed sequences would not use the CPU's fused kernel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.forward_lstm = nn.LSTM(width, HIDDEN_UNIT_COUNT, batch_first=True)
        self.backward_lstm = nn.LSTM(width, HIDDEN_UNIT_COUNT, batch_first=True)
        register_stored_name(self, "forward_lstm", "ahead")
        register_stored_name(self, "backward_lstm", "back")

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        last_positions = mask.sum(1, keepdim=True) - 1
        reversed_positions = (last_positions - torch.arange(mask.shape[1], device=mask.device)).clamp_min(0)
        row_indices = torch.arange(len(states), device=mask.device)
        reversed_states = states[row_indices[:, None], reversed_positions]
        with torch.autocast(states.device.type, enabled=False):  # rounding errors would accumulate along the sequence
            forward_outputs, _ = self.forward_lstm(states)
            backward_outputs, _ = self.backward_lstm(reversed_states)
            outputs = torch.cat([forward_outputs, backward_outputs], dim=-1)
        return torch.cat([compute_masked_mean(outputs, mask), compute_masked_max(outputs, mask)], dim=-1)


class ConvolutionPool(nn.Module):
    """Convolutions over one, two and three tokens, with max pooling."""

    def __init__(self, width: int) -> None:
        super().__init__()
        kernel_sizes = range(1, MAX_KERNEL_SIZE + 1)
        self.filters = nn.ModuleList(nn.Linear(size * width, HIDDEN_UNIT_COUNT) for size in kernel_sizes)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        _, length, width = states.shape
        padded_states = nn.functional.pad(states.masked_fill(~mask[..., None], 0), (0, 0, 0, MAX_KERNEL_SIZE - 1))
        windows = torch.cat([padded_states[:, start : start + length] for start in range(MAX_KERNEL_SIZE)], dim=-1)
        feature_maps = [linear(windows[..., : size * width]) for size, linear in enumerate(self.filters, start=1)]
        return compute_masked_max(torch.cat(feature_maps, dim=-1).relu(), mask)


class Head(nn.Module):
    """A custom head: the pooling `name` (mean, bilstm or cnn), optional batch norm, dropout and a linear layer."""

    pool: nn.Module

    def __init__(self, name: str, width: int, class_count: int, batch_norm: bool = False) -> None:
        super().__init__()
        self.name = name
        self.batch_norm = batch_norm
        if name == "bilstm":
            self.pool = LstmPool(width)
            feature_count = 4 * HIDDEN_UNIT_COUNT  # the mean and the maximum of two directions
        elif name == "cnn":
            self.pool = ConvolutionPool(width)
            feature_count = MAX_KERNEL_SIZE * HIDDEN_UNIT_COUNT
        else:
            self.pool = MeanPool()
            feature_count = width
        self.norm = RunningNorm(feature_count) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(DROPOUT_RATE)
        self.output_layer = nn.Linear(feature_count, class_count)
        register_stored_name(self, "output_layer", "out")

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        dtype = self.output_layer.weight.dtype
        features = self.pool(states.to(dtype), mask).to(dtype)
        return self.output_layer(self.dropout(self.norm(features)))
