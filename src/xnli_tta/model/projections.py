"""Running one or more linear layers as a single matrix product, with trainable or with frozen weights."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Projection = Callable[[Tensor], Tensor]
ProjectionFactory = Callable[[Sequence[nn.Linear], bool], Projection]  # the layers, and whether a GELU follows
TYPICAL_ROW_COUNT = 1024


def _get_bias(linear: nn.Linear) -> Tensor:
    return linear.weight.new_zeros(linear.out_features) if linear.bias is None else linear.bias


def concatenate_weights(linears: Sequence[nn.Linear]) -> tuple[Tensor, Tensor]:
    biases = [_get_bias(linear) for linear in linears]
    if len(linears) == 1:
        return linears[0].weight, biases[0]
    return torch.cat([linear.weight for linear in linears]), torch.cat(biases)


def apply_projection(inputs: Tensor, weight: Tensor, bias: Tensor, gelu: bool) -> Tensor:
    outputs = F.linear(inputs, weight, bias)
    return F.gelu(outputs) if gelu else outputs


def build_trainable_projection(linears: Sequence[nn.Linear], gelu: bool) -> Projection:
    """Return a projection that reads the weights at each call, so that they receive gradients."""
    return lambda inputs: apply_projection(inputs, *concatenate_weights(linears), gelu)


def get_post_operation(gelu: bool) -> tuple[str, list[float], str]:
    return ("gelu", [], "none") if gelu else ("none", [], "")


def build_frozen_projection(linears: Sequence[nn.Linear], gelu: bool, dtype: torch.dtype) -> Projection:
    """Convert the weights once: to `dtype`, and on a CPU to the layout that oneDNN multiplies fastest."""
    weight, bias = (tensor.detach().to(dtype) for tensor in concatenate_weights(linears))
    if weight.device.type != "cpu" or not is_onednn_supported(dtype):
        return lambda inputs: apply_projection(inputs.to(dtype), weight, bias, gelu)
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROW_COUNT)
    post_operation = get_post_operation(gelu)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs.to(dtype), packed_weight, bias, *post_operation)


def build_shared_projection(linears: Sequence[nn.Linear], gelu: bool) -> Projection:
    """Return an inference projection in the weights' dtype that stores no copy of them, for small jobs."""
    weight = linears[0].weight
    if weight.device.type != "cpu" or not is_onednn_supported(weight.dtype):
        return build_trainable_projection(linears, gelu)
    post_operation = get_post_operation(gelu)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, *concatenate_weights(linears), *post_operation)


def is_onednn_supported(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
