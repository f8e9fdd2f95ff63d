"""Dropout with precomputed masks on a CPU."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

MASK_OFFSET_COUNT = 2**22
MAX_MASK_SIZE = 2**23


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def get_mask_pool(rate: float, dtype: torch.dtype) -> Tensor:
    random_values = torch.rand(MAX_MASK_SIZE + MASK_OFFSET_COUNT, generator=torch.Generator().manual_seed(0))
    return ((random_values >= rate) / (1 - rate)).to(dtype)


def apply_dropout(inputs: Tensor, rate: float) -> Tensor:
    """Apply dropout at `rate`. On a CPU, whose RNG is slow, the mask is a random slice of a precomputed mask."""
    if rate == 0:
        return inputs
    if rate == 1 or inputs.device.type != "cpu":
        return F.dropout(inputs, rate)
    if inputs.numel() > MAX_MASK_SIZE:
        return torch.cat([apply_dropout(chunk, rate) for chunk in inputs.flatten().split(MAX_MASK_SIZE)]).view(
            inputs.shape
        )
    offset = int(torch.randint(MASK_OFFSET_COUNT, ()))
    return inputs * get_mask_pool(rate, inputs.dtype).narrow(0, offset, inputs.numel()).view(inputs.shape)
