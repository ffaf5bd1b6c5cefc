"""Rounding a matrix to codes, a few rows at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from kvport_common.mapped import on_disk
from kvport_exporter.ir.packed import BLOCKS, Packed

BLOCK = 64
_WIDE_BLOCKS = {4: (128,), 8: (256, 128)}
_CACHED_ELEMENTS, _COMPENSATED_ELEMENTS = 1 << 17, 1 << 24
_SHRINKS = (1.0, 0.96, 0.92, 0.88, 0.84, 0.79, 0.73)
_DAMPING = 0.5
"""Added to each channel's moment, as a share of the mean. GPTQ's usual 0.01 fits a few thousand tokens too closely."""
_PANEL = 64


def block_for(width: int, bits: int) -> int:
    """Wider blocks are faster and round more coarsely. They are used where they fit exactly."""
    return next((block for block in _WIDE_BLOCKS[bits] if not width % block), BLOCK)


def in_rows(weight: Tensor, elements: int) -> tuple[Tensor, ...]:
    return weight.split(max(elements // weight.shape[1], 1))


def to_nearest(weight: Tensor, bits: int, block: int) -> Packed:
    """4-bit blocks get a zero point and a searched scale. At 8 bits neither is worth its cost."""
    return _packed(*_nearest(weight, bits, block), bits, weight.shape[1])


def _packed(scales: Tensor, zeros: Tensor, codes: Tensor, bits: int, width: int) -> Packed:
    return Packed(on_disk(codes), on_disk(scales), zeros.byte() if bits == 4 else None, bits, width)


def _nearest(weight: Tensor, bits: int, block: int, importance: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Scales and zero points [rows, blocks], and codes [rows, blocks × block]."""
    block = max(min(block, 1 << (weight.shape[1] - 1).bit_length()), BLOCKS[-1])  # A narrow matrix needs less padding.
    shares = None if importance is None else _blocks(importance[None], block)
    parts = [_grid(_blocks(rows, block), bits, shares) for rows in in_rows(weight, _CACHED_ELEMENTS)]
    scales, zeros, codes = (torch.cat(column).flatten(1) for column in zip(*parts, strict=True))
    return scales, zeros, codes


def _blocks(matrix: Tensor, block: int) -> Tensor:
    return functional.pad(matrix, (0, -matrix.shape[1] % block)).unflatten(1, (-1, block))


def _grid(blocks: Tensor, bits: int, importance: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    top = (1 << bits) - 1
    low, high = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
    if bits == 8:
        scale, zero = _storable(torch.maximum(high, -low) / 127), torch.full_like(low, 128)
        return scale, zero, _codes(blocks, scale, zero, top).byte()
    steps = _storable((high - low) * (torch.tensor(_SHRINKS) / top))  # Each block's candidates lie along the last axis.
    middles = (top / 2 - (high + low) / (2 * steps)).round().clamp(0, top)
    errors = []
    for step, middle in zip(steps.split(1, -1), middles.split(1, -1), strict=True):
        squares = _codes(blocks, step, middle, top).sub_(middle).mul_(step).sub_(blocks).square_()
        errors.append((squares if importance is None else squares.mul_(importance)).sum(-1))
    best = torch.stack(errors, -1).argmin(-1, keepdim=True)
    scale, zero = steps.gather(-1, best), middles.gather(-1, best)
    return scale, zero, _codes(blocks, scale, zero, top).byte()


def _storable(scale: Tensor) -> Tensor:
    """The file holds scales as float16."""
    return scale.clamp(2**-24, 65504).half().float()


def _codes(values: Tensor, scale: Tensor, zero: Tensor, top: int) -> Tensor:
    return (values / scale).round_().add_(zero).clamp_(0, top)


class Compensation:
    """4 bits, by GPTQ (Frantar et al., 2022): the columns not yet rounded make up for each one's error.

    `moments` is the sum of x xᵀ over the layer's inputs. The busiest columns go first.
    """

    def __init__(self, moments: Tensor) -> None:
        self._order = moments.diagonal().argsort(descending=True)
        backward = self._order.flip(0)
        damped = moments[backward[:, None], backward].div_(moments.diagonal().mean().clamp(min=1e-30))
        damped.diagonal().add_(_DAMPING)
        lower, failed = torch.linalg.cholesky_ex(damped)
        upper = (torch.linalg.cholesky(damped.double()).float() if failed else lower).flip(0, 1)
        del damped, lower
        # The upper Cholesky factor of the inverse.
        self._spread = torch.linalg.solve_triangular(upper, torch.eye(len(upper)), upper=True)

    def round(self, weight: Tensor, block: int) -> Packed:
        parts = [self._round_rows(rows, block) for rows in in_rows(weight, _COMPENSATED_ELEMENTS)]
        scales, zeros, codes = (torch.cat(column) for column in zip(*parts, strict=True))
        return _packed(scales, zeros, codes, 4, weight.shape[1])

    def _round_rows(self, weight: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
        spread, columns = self._spread, self._order.tolist()
        grid = _nearest(weight, 4, block, spread.diagonal().pow(-2)[self._order.argsort()])
        scales, zeros, codes = (part.T.contiguous() for part in grid)
        block = len(codes) // len(scales)
        rest = weight.T.clone(memory_format=torch.contiguous_format)[self._order]
        for start in range(0, len(rest), _PANEL):
            stop = min(start + _PANEL, len(rest))
            for index in range(start, stop):
                scale, zero = scales[columns[index] // block], zeros[columns[index] // block]
                # Finished rows of `rest` hold their errors.
                column = rest[index] - spread[start:index, index] @ rest[start:index]
                codes[columns[index]] = code = _codes(column, scale, zero, 15)
                rest[index] = (column - (code - zero) * scale) / spread[index, index]
            rest[stop:].addmm_(spread[start:stop, stop:].T, rest[start:stop], alpha=-1)
        return grid[0], grid[1], codes.T
