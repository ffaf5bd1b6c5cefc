"""Implements the fork's fake quantization, with one scale for a whole tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from kvport_common.errors import listed
from kvport_models.families.reallm.config import Rounding


def extremes(x: Tensor, routed: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest value. In an expert, only the `routed` tokens count."""
    if routed is None:
        return x.amin(), x.amax()
    return torch.where(routed, x, math.inf).amin(), torch.where(routed, x, -math.inf).amax()


def quantize(x: Tensor, rounding: Rounding, least: Tensor, most: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, as floats, with their zero point and scale."""
    low, high = -(1 << rounding.bits - 1), (1 << rounding.bits - 1) - 1
    if rounding.method == "symmetric_quant":
        scale = torch.maximum(-least, most) / high
        zero = torch.zeros_like(scale)
    else:
        scale = (most - least) / (high - low)
        zero = low - (least / scale).round()
    return ((x / scale).round() + zero).clamp(low, high), zero, scale


def rounded(x: Tensor, rounding: Rounding, least: Tensor, most: Tensor) -> Tensor:
    """Return `x` quantized and dequantized. With no range, where the original gives NaN, it stays as it is."""
    codes, zero, scale = quantize(x, rounding, least, most)
    return torch.where(scale > 0, (codes - zero) * scale, x)


def round_activation(x: Tensor, rounding: Rounding | None, routed: Tensor | None = None) -> Tensor:
    """Fake-quantize an activation by its own range, if `rounding` is given."""
    return x if rounding is None else rounded(x, rounding, *extremes(x, routed))


def round_linear(weight: Tensor, rounding: Rounding) -> tuple[Tensor, bool]:
    """Fake-quantize a weight, and say whether it wrapped around.

    The original subtracts the zero point in the codes' own integer type, which can overflow.
    """
    codes, zero, scale = quantize(weight, rounding, *extremes(weight))
    if scale == 0:
        return weight, False
    kind = torch.int8 if rounding.bits <= 8 else torch.int16 if rounding.bits <= 16 else torch.int32
    exact = codes.to(kind).long() - zero.long()
    return exact.to(kind) * scale, bool((exact.to(kind) != exact).any())


def round_embedding(weight: Tensor, rounding: Rounding) -> tuple[Tensor, bool]:
    """Fake-quantize an embedding. It never wraps around."""
    return rounded(weight, rounding, *extremes(weight)), False


def ternary(weight: Tensor, rounding: Rounding | None) -> tuple[Tensor, bool]:
    """Round a weight to -1, 0 and 1 times its mean magnitude, as BitNet b1.58 does."""
    inverse = 1 / weight.abs().mean().clamp(min=1e-5)
    return (weight * inverse).round().clamp(-1, 1) / inverse, False


def binary(weight: Tensor, rounding: Rounding | None) -> tuple[Tensor, bool]:
    """Round a weight to its sign about its mean, as BitNet does."""
    return (weight - weight.mean()).sign(), False


@dataclass(frozen=True)
class WeightQuantizer:
    """How a layer's weight is quantized once it is loaded. The original does it on every call."""

    function: Callable[..., tuple[Tensor, bool]]
    rounding: Rounding | None = None


def quantize_weights(model: nn.Module) -> list[str]:
    """Apply each layer's `weight_quantizer`, keeping shared weights shared. Returns the notes."""

    @cache
    def quantized(weight: Tensor, weight_quantizer: WeightQuantizer) -> tuple[nn.Parameter, bool]:
        value, wraps = weight_quantizer.function(weight, weight_quantizer.rounding)
        return nn.Parameter(value, requires_grad=False), wraps

    wrapped = []
    for name, layer in model.named_modules():
        if weight_quantizer := getattr(layer, "weight_quantizer", None):
            layer.weight, wraps = quantized(layer.weight, weight_quantizer)
            wrapped += [name] if wraps else []
    if not wrapped:
        return []
    return [
        "A bug of the original is reproduced: its integer wrap-around (int8 at 8 bits) flips the sign "
        f"of the largest weights in {listed(wrapped, 2)}. Training does not wrap; "
        "--set linear_variant_attn=linear --set linear_variant_mlp=linear exports the float weights."
    ]
