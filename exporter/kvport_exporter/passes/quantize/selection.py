"""Chooses the matrices to quantize, and the tokens to measure them on."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from kvport_exporter.ir.graph import subgraph, users, walk
from kvport_exporter.ir.layers import Linear, Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Matmul, NonZero, Take, is_top_choice
from kvport_exporter.ir.packed import Packed
from kvport_exporter.ir.stateful import Attention
from kvport_exporter.passes.fuse.experts import find_mixtures
from kvport_exporter.passes.quantize.rounding import block_for

_MIN_SIDE = 16  # A narrower matrix saves next to nothing, and each of its outputs tends to matter a great deal.
_FEW_TOKENS = 1024


@dataclass(frozen=True)
class Group:
    """Matrices that one op reads, and that therefore share their bits and their block size."""

    matrices: tuple[Constant, ...]

    @property
    def weights(self) -> int:
        """The number of weights in all the matrices."""
        return sum(matrix.value.numel() for matrix in self.matrices)

    def block(self, bits: int) -> int:
        """Choose the group's block size. MatMulNBits takes a padded last block, and QMoE does not."""
        width = math.gcd(*(matrix.shape[1] for matrix in self.matrices))
        return block_for(width, bits) if len(self.matrices) == 1 else math.gcd(width, block_for(width, bits))


@dataclass(frozen=True)
class Selection:
    """The matrices of a graph that are to be quantized."""

    body: list[Group]
    """Those between the embeddings and the head."""
    vocabulary: list[Constant]
    """The head and the embeddings."""


def select(logits: Node, fuses_experts: bool) -> Selection:
    """Sort the packable matrices into groups. With `fuses_experts`, the experts of a mixture form one."""
    matrices, head, used_by = packable(logits), head_layer(logits), users(logits)
    vocabulary = [one for one in matrices if any(user is head or isinstance(user, Take) for user in used_by[one])]
    groups = {one: Group((one,)) for one in matrices if one not in vocabulary}
    for members in (mixture.matrices for mixture in find_mixtures(logits)) if fuses_experts else ():
        if all(one in groups and len(groups[one].matrices) == 1 for one in members):
            groups |= dict.fromkeys(members, Group(members))
    return Selection(list(dict.fromkeys(groups.values())), vocabulary)


def head_layer(logits: Node) -> Linear | None:
    """Find the language-model head, which is the graph's last linear layer."""
    return next((node for node in reversed(walk(logits)) if isinstance(node, Linear)), None)


def packable(logits: Node) -> list[Constant]:
    """List the float matrices whose every user can read them packed. A router's stay exact, as its choice may flip."""
    nodes, used_by = walk(logits), users(logits)
    choices = [node for node in nodes if is_top_choice(node) or (node.data_dependent and isinstance(node, NonZero))]
    routers = {layer.weight for choice in choices for layer in _layers_before(choice)}
    large = [node for node in nodes if isinstance(node, Constant) and _is_large_matrix(node) and node not in routers]
    return [node for node in large if all(_reads_packed(user, node) for user in used_by[node])]


def first_batches(batches: list[Tensor]) -> list[Tensor]:
    """Take the batches that hold the first 1,024 tokens, which are enough for a mean by channel or by position."""
    return batches[: 1 + sum(total < _FEW_TOKENS for total in accumulate(ids.numel() for ids in batches))]


def _is_large_matrix(node: Constant) -> bool:
    is_float = node.dtype == torch.float32 and not isinstance(node.value, Packed)
    return is_float and node.rank == 2 and min(node.shape) >= _MIN_SIDE


def _reads_packed(user: Node, matrix: Node) -> bool:
    looks_up = isinstance(user, Take) and user.x is matrix and user.axis == 0
    return user.data_dependent and (isinstance(user, Linear) or looks_up)


def _layers_before(choice: Node) -> list[Linear]:
    """Find the linear layers whose outputs are the scores of a top-k or a `nonzero`."""
    _, stops = subgraph(choice, lambda node: not isinstance(node, Linear | Norm | Attention | Matmul))
    return [stop for stop in stops if isinstance(stop, Linear)]
