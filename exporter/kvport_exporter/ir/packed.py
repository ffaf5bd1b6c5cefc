"""Holds a quantized weight matrix as low-bit codes, in the blocks that ONNX Runtime takes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from kvport_common.mapped import on_disk

BLOCKS = (256, 128, 64, 32, 16)
"""The block sizes that ONNX Runtime's MatMulNBits takes."""


@dataclass(frozen=True, eq=False)
class Packed:
    """A block-quantized matrix: W[o, k] = (codes[o, k] − zeros[o, k // block]) · scales[o, k // block]."""

    codes: Tensor
    """uint8 [out, blocks × block], one code a byte. Columns past `width` are padding."""
    scales: Tensor
    zeros: Tensor | None
    """None means the middle code."""
    bits: int
    width: int
    exact_activations: bool = False
    """Forbids the faster kernel, which rounds activations to 8 bits."""

    @property
    def block(self) -> int:
        """The number of columns that share a scale."""
        return self.codes.shape[1] // self.scales.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the matrix, without its padding."""
        return self.codes.shape[0], self.width

    @property
    def zero_points(self) -> Tensor:
        """The zero point of each block, also where none is stored."""
        middle = 1 << (self.bits - 1)
        return torch.full(self.scales.shape, middle, dtype=torch.uint8) if self.zeros is None else self.zeros

    def dequantize(self) -> Tensor:
        """Return the matrix in float32."""
        blocks = self.codes.unflatten(1, (-1, self.block)).float()
        return blocks.sub_(self.zero_points[..., None]).mul_(self.scales[..., None]).flatten(1)[:, : self.width]


Matrix = Tensor | Packed


def select_rows(matrices: list[Matrix], rows: Tensor) -> Matrix | None:
    """Return these rows of the stacked matrices, where −1 is a row of zeros, or None if they are not packed alike."""

    def pick(parts: list[Tensor]) -> Tensor:
        return on_disk(torch.cat([*parts, torch.zeros_like(parts[0][:1])] if rows.min() < 0 else parts)[rows])

    packed = [matrix for matrix in matrices if isinstance(matrix, Packed)]
    if not packed:
        return pick([matrix for matrix in matrices if isinstance(matrix, Tensor)])
    if len(packed) < len(matrices) or len({(matrix.bits, matrix.block) for matrix in packed}) > 1:
        return None
    zeros = None if all(matrix.zeros is None for matrix in packed) else pick([m.zero_points for m in packed])
    return replace(
        packed[0], codes=pick([m.codes for m in packed]), scales=pick([m.scales for m in packed]), zeros=zeros
    )


def from_groups(
    codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int
) -> tuple[Packed, Tensor | None]:
    """Pack a matrix whose columns are quantized in any groups into blocks of a legal size.

    Return it with the input column that each of its columns reads, or with None if none moved. A group that is not a
    whole number of blocks is padded with its zero point.
    """
    sizes = torch.bincount(groups, minlength=scales.shape[1])
    whole = sizes[:-1] if len(sizes) > 1 else sizes
    block = next((block for block in BLOCKS if not (whole % block).any()), BLOCKS[-1])
    members = groups.argsort(stable=True).split(sizes.tolist())
    columns = torch.cat([functional.pad(group, (0, -len(group) % block), value=-1) for group in members])
    block_groups = groups[columns[::block]]
    block_zeros = zeros[:, block_groups]
    unmoved = torch.equal(columns[: len(groups)], torch.arange(len(groups)))
    if not unmoved or len(columns) > len(groups):
        codes = on_disk(torch.where(columns < 0, block_zeros.repeat_interleave(block, 1), codes[:, columns]))
    width = len(groups) if unmoved else len(columns)
    stored_bits = 4 if bits <= 4 else 8
    is_symmetric = bool((block_zeros == 1 << (stored_bits - 1)).all())
    block_scales = on_disk(scales[:, block_groups].float())
    packed = Packed(codes, block_scales, None if is_symmetric else block_zeros, stored_bits, width, True)
    return packed, None if unmoved else columns.clamp(min=0)
