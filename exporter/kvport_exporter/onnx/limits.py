"""What each provider's kernels take, and fitting packed weights to it."""

from dataclasses import dataclass, replace
from functools import cache

from torch.nn import functional

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Take
from kvport_exporter.ir.packed import Packed


@dataclass(frozen=True)
class KernelLimits:
    widest_head: int | None = None
    """Of GroupQueryAttention."""
    takes_attention_bias: bool = True
    """Whether GroupQueryAttention takes a bias and sinks."""
    widest_4_bit_block: int = 256
    """Of MatMulNBits."""
    row_multiple: int = 1
    """MatMulNBits is fast only for a multiple of so many rows."""
    needs_whole_blocks: bool = False
    """With 8 bits, it is fast only if the last block is full."""


CPU = KernelLimits()
# From ONNX Runtime 1.32's CUDA provider. Past the first three limits it throws, or only some cards have a kernel. Past
# the last two it dequantizes the whole matrix in every step.
CUDA = KernelLimits(512, takes_attention_bias=False, widest_4_bit_block=128, row_multiple=8, needs_whole_blocks=True)


def with_fitted_weights(logits: Node, limits: KernelLimits) -> Node:
    """Split the blocks of packed matrices and pad them with zeros, as the limits require. No weight changes."""

    @cache
    def fitted(weight: Constant) -> Constant:
        packed = _fitted(weight.value, limits)
        return weight if packed is weight.value else Constant(packed)

    done: dict[Node, Node] = {}
    for node in walk(logits):
        done[node] = new = node.with_inputs(done.__getitem__)
        old = new.weight if isinstance(new, Linear) else new.x if isinstance(new, Take) else None
        if not (isinstance(old, Constant) and isinstance(old.value, Packed)) or (weight := fitted(old)) is old:
            continue
        if isinstance(new, Linear):
            rows, columns = (after - before for before, after in zip(old.shape, weight.shape, strict=True))
            zeros = build.mul(build.narrow(new.x, new.rank - 1, 0, 1), 0)
            x = (
                build.concat([new.x, build.expand(zeros, (*new.shape[:-1], columns))], new.rank - 1)
                if columns
                else new.x
            )
            new = new.replace(x=x, weight=weight, bias=new.bias and Constant(functional.pad(new.bias.value, (0, rows))))
        else:
            new = new.replace(x=weight)
        done[node] = build.narrow(new, new.rank - 1, 0, node.shape[-1])
    return done[logits]


def _fitted(packed: Packed, limits: KernelLimits) -> Packed:
    if packed.bits == 4 and (parts := packed.block // limits.widest_4_bit_block) > 1:
        blocks = -(-packed.width // limits.widest_4_bit_block)
        scales, zeros = (x.repeat_interleave(parts, 1)[:, :blocks] for x in (packed.scales, packed.zero_points))
        packed = replace(
            packed, codes=packed.codes[:, : blocks * limits.widest_4_bit_block], scales=scales, zeros=zeros
        )
    if packed.bits == 8 and limits.needs_whole_blocks and packed.width % packed.block:
        packed = replace(packed, width=packed.codes.shape[1])
    if rows := -packed.shape[0] % limits.row_multiple:  # Their scales are zero.
        codes, scales, zeros = (
            functional.pad(x, (0, 0, 0, rows)) for x in (packed.codes, packed.scales, packed.zero_points)
        )
        packed = replace(packed, codes=codes, scales=scales, zeros=None if packed.zeros is None else zeros)
    return packed
