"""Self-attention over a batch whose hidden states are [tokens, width], in a padded or a variable-length layout."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from torch.nn.attention.varlen import varlen_attn

from xnli_tta.model.dropout import apply_dropout
from xnli_tta.model.tokens import Inputs

MIN_DENSITY_FOR_PADDING = 0.9  # a denser batch trains faster on a CPU with padding


class Layout:
    """The padded layout: one hidden state row per position, including padding."""

    def __init__(self, mask: Tensor, head_count: int) -> None:
        self.mask = mask
        self.head_count = head_count

    @cached_property
    def bias(self) -> Tensor:
        return torch.where(self.mask, 0.0, -torch.inf)[:, None, None]  # [batch, 1, 1, length]

    def to_rows(self, padded_states: Tensor) -> Tensor:
        return padded_states.flatten(0, 1)

    def to_padded(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, self.mask.shape)

    def split_heads(self, rows: Tensor) -> Sequence[Tensor]:
        """Return query, key and value, each [batch, heads, length, head width], from [tokens, 3 * width]."""
        return [part.transpose(1, 2) for part in rows.view(*self.mask.shape, 3, self.head_count, -1).unbind(2)]

    def join_heads(self, head_states: Tensor) -> Tensor:
        return head_states.transpose(1, 2).flatten(2).flatten(0, 1)

    def compute_attention(self, query_key_value: Tensor, dropout_rate: float) -> Tensor:
        query, key, value = self.split_heads(query_key_value)
        if query.device.type != "cpu":
            bias = self.bias.to(query.dtype)
            return self.join_heads(F.scaled_dot_product_attention(query, key, value, bias, dropout_rate))
        # At sentence lengths a CPU's fused kernel is slower than these products, especially in the backward pass.
        scores = (query.contiguous() @ key.contiguous().mT).float().mul_(query.shape[-1] ** -0.5).add_(self.bias)
        return self.join_heads(apply_dropout(scores.softmax(-1).to(value.dtype), dropout_rate) @ value)


class PackedLayout(Layout):
    """A layout without padding rows. The transposed copies that attention requires insert and remove the padding."""

    def __init__(self, mask: Tensor, head_count: int) -> None:
        super().__init__(mask, head_count)
        self.row_indices = mask.flatten().cumsum(0).view_as(mask) - 1  # padding repeats the preceding token

    @cached_property
    def grid_indices(self) -> Tensor:
        head_indices = torch.arange(3 * self.head_count).view(3, 1, self.head_count, 1)
        return (self.row_indices[:, None] * 3 * self.head_count + head_indices).flatten()

    @cached_property
    def output_indices(self) -> Tensor:
        cell_indices = torch.arange(self.mask.numel() * self.head_count).view(len(self.mask), self.head_count, -1)
        return cell_indices.transpose(1, 2)[self.mask].flatten()

    def to_rows(self, padded_states: Tensor) -> Tensor:
        return padded_states[self.mask]

    def to_padded(self, rows: Tensor) -> Tensor:
        return rows[self.row_indices]

    def split_heads(self, rows: Tensor) -> Sequence[Tensor]:
        batch_size, length = self.mask.shape
        head_width = rows.shape[1] // (3 * self.head_count)
        head_states = rows.view(-1, head_width).index_select(0, self.grid_indices)
        return head_states.view(3, batch_size, -1, length, head_width).unbind()

    def join_heads(self, head_states: Tensor) -> Tensor:
        return (
            head_states.flatten(0, 2)
            .index_select(0, self.output_indices)
            .view(-1, self.head_count * head_states.shape[-1])
        )


class VariableLengthLayout(PackedLayout):
    """A layout with unpadded attention, for `Tokens.pack_rows` inputs. Inference only: the kernel has no dropout."""

    def __init__(self, mask: Tensor, head_count: int, token_indices: Tensor, offsets: Tensor) -> None:
        super().__init__(mask, head_count)
        self.token_indices = token_indices
        self.offsets = offsets

    def to_rows(self, padded_states: Tensor) -> Tensor:
        return padded_states.flatten(0, 1).index_select(0, self.token_indices)

    def compute_attention(self, query_key_value: Tensor, dropout_rate: float) -> Tensor:
        query, key, value = query_key_value.unflatten(1, (3, self.head_count, -1)).unbind(1)
        max_length = self.mask.shape[1]
        context = varlen_attn(query, key, value, self.offsets, self.offsets, max_length, max_length)
        assert isinstance(context, Tensor)
        return context.flatten(1)


def choose_layout(inputs: Inputs, head_count: int) -> Layout:
    mask = inputs["attention_mask"].bool()
    if "offsets" in inputs:
        return VariableLengthLayout(mask, head_count, inputs["token_indices"], inputs["offsets"])
    min_density = MIN_DENSITY_FOR_PADDING if torch.is_grad_enabled() else 1
    if mask.device.type == "cpu" and int(mask.sum()) < mask.numel() * min_density:
        return PackedLayout(mask, head_count)
    return Layout(mask, head_count)
