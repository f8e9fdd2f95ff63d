"""The forward pass for BERT, RoBERTa and XLM-R on every device, over the Hugging Face module's own weights.

It differs from transformers' in three ways: query, key and value are one matrix product, padding can be removed (see
layouts.py), and the last layer can compute only the first token. Training and scoring share it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from xnli_tta.model.dropout import apply_dropout
from xnli_tta.model.layouts import Layout, choose_layout
from xnli_tta.model.projections import Projection, ProjectionFactory
from xnli_tta.model.tokens import Inputs

ARCHITECTURES = {"BertModel", "RobertaModel", "XLMRobertaModel"}


def add_and_normalize(norm: nn.LayerNorm, update: Tensor, residual: Tensor) -> Tensor:
    if update.dtype == residual.dtype:
        return norm(update.add_(residual))
    return norm(update + residual)


@dataclass(frozen=True)
class Layer:
    module: Any  # the Hugging Face layer, for its norms and dropout rates
    query_key_value: Projection
    attention_out: Projection
    feed_forward: Projection


def has_fast_path(model: Any) -> bool:
    config = model.config
    return (
        type(model.base_model).__name__ in ARCHITECTURES
        and config.hidden_act == "gelu"
        and not config.is_decoder
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
        and model.device.type != "mps"
    )


def build_feed_forward(layer: Any, build_projection: ProjectionFactory) -> Projection:
    up_projection = build_projection([layer.intermediate.dense], True)
    down_projection = build_projection([layer.output.dense], False)
    return lambda inputs: down_projection(up_projection(inputs))


def build_layers(model: Any, build_projection: ProjectionFactory) -> list[Layer]:
    layers = []
    for layer in model.base_model.encoder.layer:
        attention = layer.attention.self
        query_key_value = build_projection([attention.query, attention.key, attention.value], False)
        attention_out = build_projection([layer.attention.output.dense], False)
        layers.append(Layer(layer, query_key_value, attention_out, build_feed_forward(layer, build_projection)))
    return layers


def attend_first_token(attention: Any, states: Tensor, layout: Layout, dropout_rate: float) -> Tensor:
    """Compute attention for only the first token of `states` [batch, length, width].

    The key weights are applied to its query, and the value weights to its weighted sum of states, not to every token.
    """
    head_shape = (layout.head_count, -1)
    key_weight = attention.key.weight.unflatten(0, head_shape)
    key_bias = attention.key.bias.unflatten(0, head_shape)
    value_weight = attention.value.weight.unflatten(0, head_shape)
    value_bias = attention.value.bias.unflatten(0, head_shape)
    query = attention.query(states[:, 0]).unflatten(1, head_shape)  # [batch, heads, head width]
    scores = torch.einsum("bhd,hdw->bhw", query, key_weight) @ states.mT + (query * key_bias).sum(-1, keepdim=True)
    probabilities = (scores * query.shape[-1] ** -0.5 + layout.bias[:, 0]).softmax(-1).to(states.dtype)
    probabilities = apply_dropout(probabilities, dropout_rate)  # [batch, heads, length]
    context = torch.einsum("bhw,hdw->bhd", probabilities @ states, value_weight)
    return (context + probabilities.sum(-1, keepdim=True) * value_bias).flatten(1)


def get_dropout_rate(module: Any) -> float:
    return module.dropout.p if module.training else 0.0


def run_layer(layer: Layer, hidden_states: Tensor, layout: Layout, first_only: bool) -> Tensor:
    attention = layer.module.attention
    output_module = layer.module.output
    if first_only:
        states = layout.to_padded(hidden_states)
        hidden_states = states[:, 0]
        context = attend_first_token(attention.self, states, layout, get_dropout_rate(attention.self))
    else:
        context = layout.compute_attention(layer.query_key_value(hidden_states), get_dropout_rate(attention.self))
    update = apply_dropout(layer.attention_out(context), get_dropout_rate(attention.output))
    hidden_states = add_and_normalize(attention.output.LayerNorm, update, hidden_states)
    update = apply_dropout(layer.feed_forward(hidden_states), get_dropout_rate(output_module))
    return add_and_normalize(output_module.LayerNorm, update, hidden_states)


def compute_hidden_states(model: Any, layers: Sequence[Layer], inputs: Inputs, first_only: bool) -> Tensor:
    """Return the last layer's states as [batch, length, width], or as [batch, 1, width] if `first_only`."""
    layout = choose_layout(inputs, model.config.num_attention_heads)
    embeddings = model.base_model.embeddings(input_ids=inputs["input_ids"], token_type_ids=inputs.get("token_type_ids"))
    hidden_states = layout.to_rows(embeddings)  # [tokens, width]
    for layer in layers:
        arguments = layer, hidden_states, layout, first_only and layer is layers[-1]
        if torch.is_grad_enabled() and layer.module.gradient_checkpointing:
            hidden_states = checkpoint(run_layer, *arguments, use_reentrant=False)
        else:
            hidden_states = run_layer(*arguments)
    return hidden_states[:, None] if first_only else layout.to_padded(hidden_states)
