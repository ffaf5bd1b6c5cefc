"""fp8 and MXFP4: small floats with a scale for each block. They are dequantized."""

from typing import Any

import torch
from torch import Tensor

from kvport_models.quantized.stored import Found, Weights, drop_activation_scales, owners, unsupported

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_EXPONENT_BIAS = 127


def read_fp8(weights: Weights, config: dict[str, Any]) -> Found:
    """Read 8-bit floats beside their `_scale_inv` or `_scale`. Despite the first name, both are factors."""
    drop_activation_scales(weights)
    for suffix in ("_scale_inv", "_scale"):
        for name in (name for name in owners(weights, suffix) if name in weights):
            codes, scales = weights.pop(name), weights.pop(name + suffix)
            if codes.dtype not in _FP8:
                raise unsupported(f"fp8 scales on a tensor of {codes.dtype} ({name})")
            yield name, codes.float().mul_(_each_weights_scale(scales, codes.shape, config.get("weight_block_size")))


def read_mxfp4(weights: Weights, config: dict[str, Any]) -> Found:
    """Read experts that are stored as `_blocks` of 32 4-bit floats, with a power of two each in `_scales`."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in owners(weights, "_blocks"):  # bfloat16 holds every such product exactly.
        yield name, convert_moe_packed_tensors(weights.pop(f"{name}_blocks"), weights.pop(f"{name}_scales"))


def _each_weights_scale(scales: Tensor, shape: torch.Size, block: list[int] | None) -> Tensor:
    """Spread scales over a weight of `shape`. The last block along each axis may be cut short."""
    scales = (scales.float() - _EXPONENT_BIAS).exp2() if scales.dtype == torch.uint8 else scales.float()
    if scales.numel() == 1:
        return scales.reshape(())
    if not block:
        return scales.reshape(*shape[:-2], -1, 1)  # One for each row, or for each expert.
    for axis, size in zip((-2, -1), block, strict=True):
        if scales.shape[axis] != -(-shape[axis] // size):
            raise ValueError(f"{list(scales.shape)} scales do not cover {list(shape)} weights in blocks of {block}")
        scales = scales.index_select(axis, torch.arange(shape[axis]) // size)
    return scales
