"""Which constants are worth packing."""

from dataclasses import dataclass

import torch

from kvport_exporter.ir.graph import region, users, walk
from kvport_exporter.ir.layers import Linear, Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, Matmul, NonZero, Take, chooses
from kvport_exporter.ir.packed import Packed
from kvport_exporter.ir.stateful import Attention

MIN_SIDE = 16
"""A narrower matrix saves next to nothing, and each of its outputs tends to matter a great deal."""


@dataclass(frozen=True)
class Selection:
    matrices: list[Constant]
    vocabulary: list[Constant]
    """The head and the embeddings, which are among the matrices."""


def select(logits: Node) -> Selection:
    nodes = walk(logits)
    choices = [node for node in nodes if chooses(node) or (node.dependent and isinstance(node, NonZero))]
    routers = {layer.weight for choice in choices for layer in _layers_before(choice)}
    used_by = users(logits)
    large = [node for node in nodes if isinstance(node, Constant) and _is_large_matrix(node) and node not in routers]
    chosen = [node for node in large if all(_reads_packed(user, node) for user in used_by[node])]
    head = [node.weight for node in nodes if isinstance(node, Linear)][-1:]
    looked_up = [node for node in chosen if any(isinstance(user, Take) for user in used_by[node])]
    return Selection(chosen, [node for node in chosen if node in head + looked_up])


def _is_large_matrix(node: Constant) -> bool:
    is_float = node.dtype == torch.float32 and not isinstance(node.value, Packed)
    return is_float and node.rank == 2 and min(node.shape) >= MIN_SIDE


def _reads_packed(user: Node, matrix: Node) -> bool:
    looks_up = isinstance(user, Take) and (user.x, user.axis) == (matrix, 0)
    return user.dependent and (isinstance(user, Linear) or looks_up)


def _layers_before(choice: Node) -> list[Linear]:
    _, stops = region(choice, lambda node: not isinstance(node, Linear | Norm | Attention | Matmul))
    return [stop for stop in stops if isinstance(stop, Linear)]
