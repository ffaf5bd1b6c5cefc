"""Quantizes a matrix by rounding to the nearest code, in blocks along its input axis."""

import torch
from torch import Tensor
from torch.nn import functional

from kvport_common.mapped import on_disk
from kvport_exporter.ir.packed import BLOCKS, Packed

BLOCK = 64
"""The block size for a width that no wider block divides."""
TOP_CODE = 15
"""The largest 4-bit code."""
_WIDE_BLOCKS = {4: (128,), 8: (256, 128)}
_CACHED_ELEMENTS = 1 << 17  # A piece of this size stays in the processor's cache from one op to the next.
_CLIPPING = (1.0, 0.96, 0.92, 0.88, 0.84, 0.79, 0.73)  # The shares of a block's range that its 4-bit codes may cover.


def block_for(width: int, bits: int) -> int:
    """Choose the block size for a matrix. Wider blocks are faster and coarser, and are used where they fit exactly."""
    return next((block for block in _WIDE_BLOCKS[bits] if not width % block), BLOCK)


def fitted_block(width: int, block: int) -> int:
    """Return `block`, or a smaller size if a narrow matrix then needs less padding."""
    return max(min(block, 1 << (width - 1).bit_length()), BLOCKS[-1])


def in_rows(weight: Tensor, elements: int) -> tuple[Tensor, ...]:
    """Split a matrix into views of whole rows, of about `elements` values each."""
    return weight.split(max(elements // weight.shape[1], 1))


def in_blocks(matrix: Tensor, block: int) -> Tensor:
    """Reshape [rows, width] to [rows, blocks, block], with zeros to fill the last block."""
    return functional.pad(matrix, (0, -matrix.shape[1] % block)).unflatten(1, (-1, block))


def to_nearest(weight: Tensor, bits: int, block: int) -> Packed:
    """Round each weight to its nearest code.

    A 4-bit block gets a zero point and a searched scale. At 8 bits neither is worth its cost.
    """
    block = fitted_block(weight.shape[1], block)
    parts = [_nearest(in_blocks(rows, block), bits) for rows in in_rows(weight, _CACHED_ELEMENTS)]
    return joined(parts, bits, weight.shape[1])


def joined(parts: list[tuple[Tensor, Tensor, Tensor]], bits: int, width: int) -> Packed:
    """Build a matrix from the codes, scales and zero points of consecutive rows, each [rows, blocks, ...]."""
    codes, scales, zeros = (torch.cat(column).flatten(1) for column in zip(*parts, strict=True))
    return Packed(on_disk(codes), on_disk(scales), zeros.byte() if bits == 4 else None, bits, width)


def search_scales(weight: Tensor, block: int, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Find each 4-bit block's scale and zero point, [rows, blocks, 1], with each column's error times `importance`."""
    importance = in_blocks(importance[None], block)
    parts = [_best_scales(in_blocks(rows, block), importance) for rows in in_rows(weight, _CACHED_ELEMENTS)]
    scales, zeros = (torch.cat(column) for column in zip(*parts, strict=True))
    return scales, zeros


def _nearest(blocks: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    if bits == 4:
        scales, zeros = _best_scales(blocks, None)
    else:
        scales = _storable(torch.maximum(blocks.amax(-1, keepdim=True), -blocks.amin(-1, keepdim=True)) / 127)
        zeros = torch.full_like(scales, 128)
    codes = (blocks / scales).round_().add_(zeros).clamp_(0, (1 << bits) - 1)
    return codes.short().byte(), scales, zeros  # Torch converts a float to a byte more slowly than by way of int16.


def _best_scales(blocks: Tensor, importance: Tensor | None) -> tuple[Tensor, Tensor]:
    """Try each clipping of each block's range, and keep the scale and zero point with the least squared error."""
    low, high = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
    scales = _storable((high - low) * (torch.tensor(_CLIPPING) / TOP_CODE).view(-1, 1, 1, 1))
    zeros = (TOP_CODE / 2 - (high + low) / (2 * scales)).round_().clamp_(0, TOP_CODE)
    errors, unrounded, codes = torch.empty_like(scales), torch.empty_like(blocks), torch.empty_like(blocks)
    for inverse, zero, error in zip(scales.reciprocal(), zeros, errors, strict=True):
        torch.mul(blocks, inverse, out=unrounded).add_(zero)
        misses = unrounded.sub_(torch.round(unrounded, out=codes).clamp_(0, TOP_CODE))
        weighted = misses if importance is None else misses.mul_(importance)
        torch.linalg.vector_norm(weighted, dim=-1, keepdim=True, out=error)
    best = errors.mul_(scales).min(0, keepdim=True).indices
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def _storable(scales: Tensor) -> Tensor:
    """Round scales to the positive float16 values that the file holds."""
    return scales.clamp(2**-24, 65504).half().float()
