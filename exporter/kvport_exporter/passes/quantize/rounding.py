"""Rounding a matrix to codes."""

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.ir.packed import BLOCKS, Packed

BLOCK = 64
_WIDE_BLOCKS = {4: (128,), 8: (256, 128)}
_ROWS_AT_ONCE = 2048
_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.79, 0.73)
_DAMPING = 0.01
_PANEL = 64


def block_for(width: int, bits: int) -> int:
    """Wider blocks are faster and round more coarsely. They are used where they fit exactly."""
    return next((block for block in _WIDE_BLOCKS[bits] if not width % block), BLOCK)


def to_nearest(weight: Tensor, bits: int, block: int, importance: Tensor | None = None) -> Packed:
    """4-bit blocks get a zero point and a searched scale. At 8 bits neither is worth its cost."""
    block = max(min(block, 1 << (weight.shape[1] - 1).bit_length()), BLOCKS[-1])  # A narrow matrix needs less padding.
    parts = [_grid(_blocks(rows, block), bits, importance) for rows in weight.split(_ROWS_AT_ONCE)]
    scales, zeros, codes = (torch.cat(column) for column in zip(*parts, strict=True))
    return Packed(codes.flatten(1), scales[..., 0], zeros[..., 0].byte() if bits == 4 else None, bits, weight.shape[1])


def _blocks(matrix: Tensor, block: int) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % block)).unflatten(1, (-1, block))


def _grid(blocks: Tensor, bits: int, importance: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    top = (1 << bits) - 1
    low, high = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
    if bits == 8:
        scale, zero = _storable(torch.maximum(high, -low) / 127), torch.full_like(low, 128)
        return scale, zero, _codes(blocks, scale, zero, top).byte()
    weights = 1.0 if importance is None else _blocks(importance[None], blocks.shape[-1])
    best_error, scale, zero = torch.full_like(low, torch.inf), torch.ones_like(low), torch.zeros_like(low)
    for shrink in _SHRINKS:
        step = _storable((high - low) * (shrink / top))
        middle = (top / 2 - (high + low) / (2 * step)).round().clamp(0, top)
        error = (((_codes(blocks, step, middle, top) - middle) * step - blocks).square() * weights).sum(
            -1, keepdim=True
        )
        better = error < best_error
        best_error, scale, zero = (
            torch.where(better, new, old) for new, old in ((error, best_error), (step, scale), (middle, zero))
        )
    return scale, zero, _codes(blocks, scale, zero, top).byte()


def _storable(scale: Tensor) -> Tensor:
    """The file holds scales as float16."""
    return scale.clamp(2**-24, 65504).half().float()


def _codes(values: Tensor, scale: Tensor, zero: Tensor, top: int) -> Tensor:
    return (values / scale).round_().add_(zero).clamp_(0, top)


def damped(moments: Tensor) -> Tensor:
    """Channels that the samples never used still count for a little."""
    return moments + torch.eye(len(moments)) * (_DAMPING * moments.diagonal().mean() + 1e-20)


def with_compensation(weight: Tensor, moments: Tensor, block: int) -> Packed:
    """4 bits, by GPTQ (Frantar et al., 2022): the columns not yet rounded make up for each one's error.

    `moments` is the sum of x xᵀ over the layer's inputs. The busiest columns go first.
    """
    order = moments.diagonal().argsort(descending=True)
    spread = _error_spread(damped(moments)[order][:, order])
    grid = to_nearest(weight, 4, block, spread.diagonal().pow(-2)[order.argsort()])
    scales, zeros = grid.scales.T.contiguous(), grid.zero_points.T.float().contiguous()
    rest, codes = weight.T[order].contiguous(), grid.codes.T.contiguous()
    columns = order.tolist()
    for start in range(0, len(rest), _PANEL):
        stop = min(start + _PANEL, len(rest))
        for index in range(start, stop):
            scale, zero = scales[columns[index] // grid.block], zeros[columns[index] // grid.block]
            # Finished rows of `rest` hold their errors.
            column = rest[index] - spread[start:index, index] @ rest[start:index]
            codes[columns[index]] = code = _codes(column, scale, zero, 15)
            rest[index] = (column - (code - zero) * scale) / spread[index, index]
        rest[stop:].addmm_(spread[start:stop, stop:].T, rest[start:stop], alpha=-1)
    return Packed(codes.T.contiguous(), grid.scales, grid.zeros, 4, grid.width)


def _error_spread(moments: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse."""
    lower = torch.linalg.cholesky(moments.double().flip(0, 1))
    return torch.linalg.solve_triangular(lower.flip(0, 1), torch.eye(len(lower)).double(), upper=True).float()
