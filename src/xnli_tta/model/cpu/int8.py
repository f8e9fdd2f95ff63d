"""An encoder layer's matrix products in int8. The scales are static, so a row's output is independent of its batch."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xnli_tta.model.encoder import Layer
from xnli_tta.model.projections import TYPICAL_ROW_COUNT, Projection, concatenate_weights, get_post_operation

MAX_CODE = 255  # inputs are unsigned, as the kernel for signed inputs is 1,000 times slower
RANGE_MARGIN_FACTOR = 1.15  # widens the calibrated ranges, for values outside the calibration sample
REPEATED_CHANNEL_SHARE = 1 / 24  # extra copies of input channels, as a share of the channel count
OUTLIER_SHARE = 1 / 48  # the share of a feed-forward block's neurons that is not quantized
MIN_GELU = -0.17


@dataclass
class ActivationRanges:
    """The minimum, maximum and mean of each input channel of a projection, for each calibration batch."""

    batch_statistics: list[Tensor] = field(default_factory=list)

    def observe_projection(self, projection: Projection) -> Projection:
        """Return `projection`, wrapped to record the statistics of its inputs."""
        return functools.partial(self._record_and_project, projection)

    def _record_and_project(self, projection: Projection, inputs: Tensor) -> Tensor:
        self.batch_statistics.append(torch.stack([inputs.amin(0), inputs.amax(0), inputs.mean(0)]).float())
        return projection(inputs)

    def compute_bounds(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each channel's lower bound, upper bound and mean."""
        minima, maxima, means = torch.stack(self.batch_statistics, dim=1)
        mean = means.mean(0)
        return mean.lerp(minima.amin(0), RANGE_MARGIN_FACTOR), mean.lerp(maxima.amax(0), RANGE_MARGIN_FACTOR), mean


@dataclass(frozen=True)
class Quantizer:
    """Convert values to uint8 codes: `floor(value * scale + shift + dither)`.

    A few channels have ten times the range of the others, which would reduce the resolution of the weights. They are
    `repeated_channels`: the sum of n copies with evenly spaced dithers has n times the resolution of one.
    """

    scale: Tensor
    shift: Tensor
    dither: Tensor | float = 0.5
    copy_counts: Tensor | int = 1
    repeated_channels: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))

    @classmethod
    def from_ranges(cls, ranges: ActivationRanges) -> Quantizer:
        lower_bound, upper_bound, mean = ranges.compute_bounds()
        channel_count = len(mean)
        observed_range = (upper_bound - lower_bound).clamp_min(1e-6)
        quantized_range = observed_range.clamp_min(observed_range.median())
        scale = MAX_CODE / quantized_range
        # The mean has the same relative position in the quantized range as in the observed range.
        shift = MAX_CODE * (mean - lower_bound) / observed_range - mean * scale
        # Each extra copy is assigned to the channel with the largest range per existing copy.
        extra_count = math.ceil(channel_count * REPEATED_CHANNEL_SHARE)
        range_per_copy = quantized_range[:, None] / torch.arange(1, extra_count + 1)  # [channels, extra_count]
        selected_indices = range_per_copy.flatten().argsort(descending=True, stable=True)[:extra_count]
        repeated_channels = selected_indices // extra_count
        channels = torch.cat([torch.arange(channel_count), repeated_channels])
        copy_indices = F.pad(selected_indices % extra_count + 1, (channel_count, 0))
        copy_counts = channels.bincount()[channels]
        dither = (copy_indices + 0.5) / copy_counts
        return cls(scale[channels], shift[channels], dither, copy_counts, repeated_channels)

    def repeat_columns(self, values: Tensor) -> Tensor:
        column_indices = self.repeated_channels.expand(*values.shape[:-1], -1)
        return torch.cat([values, values.gather(-1, column_indices)], dim=-1).float()

    def quantize_inputs(self, inputs: Tensor) -> Tensor:
        codes = self.repeat_columns(inputs)
        torch.addcmul(self.shift + self.dither, codes, self.scale, out=codes)
        codes.clamp_(0, MAX_CODE)
        return codes.to(torch.int16).to(torch.uint8)  # faster than one conversion


def build_int8_product(
    weight: Tensor, weight_scale: Tensor, bias: Tensor, output: torch.dtype | Quantizer
) -> Projection:
    """Multiply uint8 codes by the integer `weight`. If `output` is a Quantizer, also apply GELU and quantize."""
    packed_weight = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), [TYPICAL_ROW_COUNT, weight.shape[1]])
    zero_points = torch.zeros(len(weight), dtype=torch.long)
    weight_arguments = (packed_weight, weight_scale, zero_points, bias)
    if isinstance(output, Quantizer):
        output_arguments = (1 / float(output.scale), int(output.shift), torch.uint8, *get_post_operation(True))
    else:
        output_arguments = (1.0, 0, output, *get_post_operation(False))
    return lambda codes: torch.ops.onednn.qlinear_pointwise(codes, 1.0, 0, *weight_arguments, *output_arguments)


@functools.cache
def get_max_weight() -> int:
    """Return 127, or 63 on a CPU without VNNI, whose 16-bit sums of two products overflow with 8-bit weights."""
    matrix_size = 64
    product = build_int8_product(
        torch.full((matrix_size, matrix_size), 127), torch.ones(matrix_size), torch.zeros(matrix_size), torch.float32
    )
    outputs = product(torch.full((matrix_size, matrix_size), MAX_CODE, dtype=torch.uint8))
    return 127 if (outputs == matrix_size * 127 * MAX_CODE).all() else 63


def quantize_linear(
    weight: Tensor, bias: Tensor, quantizer: Quantizer, mean: Tensor, output: torch.dtype | Quantizer
) -> Projection:
    """Return a projection of `quantizer`'s codes. Its bias is corrected so that it is exact for the input `mean`."""
    max_weight = get_max_weight()
    scaled_weight = quantizer.repeat_columns(weight).div_(quantizer.scale * quantizer.copy_counts)
    weight_scale = scaled_weight.abs().amax(1).clamp_min(1e-12) / max_weight
    integer_weight = scaled_weight.div_(weight_scale[:, None]).add_(quantizer.dither).floor_()
    integer_weight.clamp_(-max_weight, max_weight)
    mean_code = quantizer.repeat_columns(mean) * quantizer.scale + quantizer.shift + quantizer.dither - 0.5
    corrected_bias = bias + weight @ mean - integer_weight @ mean_code * weight_scale
    return build_int8_product(integer_weight, weight_scale, corrected_bias, output)


def quantize_projection(
    linears: Sequence[nn.Linear], ranges: Mapping[nn.Linear, ActivationRanges], dtype: torch.dtype
) -> Projection:
    weight, bias = concatenate_weights(linears)
    input_ranges = ranges[linears[0]]
    quantizer = Quantizer.from_ranges(input_ranges)
    _, _, input_mean = input_ranges.compute_bounds()
    product = quantize_linear(weight, bias, quantizer, input_mean, dtype)
    return lambda inputs: product(quantizer.quantize_inputs(inputs))


@dataclass(frozen=True, kw_only=True)
class Int8FeedForward:
    """The sum of the inlier neurons' int8 path and the outlier neurons' floating-point path."""

    input_quantizer: Quantizer
    up_product: Projection
    down_product: Projection
    outlier_up_weight: Tensor
    outlier_up_bias: Tensor
    outlier_down_weight: Tensor  # [outliers, width]

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self.down_product(self.up_product(self.input_quantizer.quantize_inputs(inputs)))
        float_inputs = inputs.to(self.outlier_up_weight.dtype)
        outlier_activations = F.gelu(F.linear(float_inputs, self.outlier_up_weight, self.outlier_up_bias))
        return outputs.addmm_(outlier_activations, self.outlier_down_weight)


def quantize_feed_forward(
    up_linear: nn.Linear, down_linear: nn.Linear, ranges: Mapping[nn.Linear, ActivationRanges], dtype: torch.dtype
) -> Projection:
    """Quantize the hidden activations with one shared scale. The neurons with the largest values stay in `dtype`."""
    _, _, input_mean = ranges[up_linear].compute_bounds()
    _, hidden_upper_bound, hidden_mean = ranges[down_linear].compute_bounds()
    neuron_order = hidden_upper_bound.argsort(descending=True, stable=True)
    outlier_indices, inlier_indices = neuron_order.tensor_split([math.ceil(len(neuron_order) * OUTLIER_SHARE)])
    inlier_indices = inlier_indices.sort().values
    hidden_scale = (MAX_CODE - 1) / (hidden_upper_bound[inlier_indices].max().clamp_min(0) - MIN_GELU)
    hidden_quantizer = Quantizer(hidden_scale, (-MIN_GELU * hidden_scale).ceil())
    input_quantizer = Quantizer.from_ranges(ranges[up_linear])
    up_weight = up_linear.weight[inlier_indices]
    down_weight = down_linear.weight.index_select(1, inlier_indices)
    return Int8FeedForward(
        input_quantizer=input_quantizer,
        up_product=quantize_linear(
            up_weight, up_linear.bias[inlier_indices], input_quantizer, input_mean, hidden_quantizer
        ),
        down_product=quantize_linear(
            down_weight, down_linear.bias, hidden_quantizer, hidden_mean[inlier_indices], dtype
        ),
        outlier_up_weight=up_linear.weight[outlier_indices].to(dtype),
        outlier_up_bias=up_linear.bias[outlier_indices].to(dtype),
        outlier_down_weight=down_linear.weight.T[outlier_indices].to(dtype),
    )


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def quantize_layer(layer: Layer, ranges: Mapping[nn.Linear, ActivationRanges], dtype: torch.dtype) -> Layer:
    """Return `layer` in int8, with other values in `dtype`. `ranges` is keyed by each projection's first linear."""
    module = layer.module
    attention = module.attention.self
    return replace(
        layer,
        query_key_value=quantize_projection([attention.query, attention.key, attention.value], ranges, dtype),
        attention_out=quantize_projection([module.attention.output.dense], ranges, dtype),
        feed_forward=quantize_feed_forward(module.intermediate.dense, module.output.dense, ranges, dtype),
    )
