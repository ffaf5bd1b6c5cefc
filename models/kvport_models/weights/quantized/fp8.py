"""Reads fp8: 8-bit floats with a scale for each block, row or tensor. They are dequantized."""

from typing import Any

import torch
from torch import Tensor

from kvport_common.errors import KvportError
from kvport_models.weights.quantized.reader import (
    QuantizedWeights,
    Weights,
    drop_activation_scales,
    names_with_suffix,
    unsupported,
)

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_EXPONENT_BIAS = 127
_DEFAULT_BLOCK = [128, 128]


def read_fp8(weights: Weights, config: dict[str, Any]) -> QuantizedWeights:
    """Read 8-bit floats beside their `_scale_inv`.

    Despite its name that is a factor, as in transformers. GPTQModel stores a divisor, and its config says so.
    """
    semantics = config.get("weight_scale_semantics")
    if semantics not in (None, "inverse"):
        raise unsupported(f"fp8 scales of the kind {str(semantics)[:40]}")
    if other := names_with_suffix(weights, ".weight_scale"):
        raise unsupported(f"AutoFP8's layout of fp8 ({other[0]}.weight_scale)")
    drop_activation_scales(weights)
    for name in names_with_suffix(weights, "_scale_inv"):
        codes, scales = weights.pop(name), weights.pop(f"{name}_scale_inv")
        if codes.dtype not in _FP8:
            raise unsupported(f"fp8 scales on a tensor of {codes.dtype} ({name})")
        scales = _each_weights_scale(scales, codes.shape, config.get("weight_block_size", _DEFAULT_BLOCK))
        yield name, codes.float().div_(scales) if semantics else codes.float().mul_(scales)


def refuse_mxfp4(weights: Weights, config: dict[str, Any]) -> QuantizedWeights:
    """Refuse experts that are stored as `_blocks` of 4-bit floats. After a merge, the weights are plain floats."""
    if packed := names_with_suffix(weights, "_blocks"):
        raise KvportError(
            f"This model is quantized with the mxfp4 layout ({packed[0]}_blocks), which kvport does not read. "
            "Load it with quantization_config=Mxfp4Config(dequantize=True), and export that model or a saved copy."
        )
    return iter(())


def _each_weights_scale(scales: Tensor, shape: torch.Size, block: list[int] | None) -> Tensor:
    """Spread scales over a weight of `shape`. The last block along each axis may be cut short."""
    scales = (scales.float() - _EXPONENT_BIAS).exp2() if scales.dtype == torch.uint8 else scales.float()
    if scales.numel() == 1:
        return scales.reshape(())
    if not block or scales.ndim == 1:
        return scales.reshape(*shape[:-2], -1, 1)  # One for each row, or for each expert.
    for axis, size in zip((-2, -1), block, strict=True):
        if scales.shape[axis] != -(-shape[axis] // size):
            raise ValueError(f"{list(scales.shape)} scales do not cover {list(shape)} weights in blocks of {block}")
        scales = scales.index_select(axis, torch.arange(shape[axis]) // size)
    return scales
