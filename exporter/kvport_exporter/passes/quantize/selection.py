"""Which constants are worth packing."""

from dataclasses import dataclass

import torch

from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node, region, users, walk
from kvport_exporter.ir.packed import Packed

MIN_SIDE = 16
"""A narrower matrix saves next to nothing, and each of its outputs tends to matter a great deal."""
_CHOICES = (ops.top_indices, ops.nonzero)


@dataclass(frozen=True)
class Selection:
    matrices: list[Node]
    vocabulary: list[Node]
    """The head and the embeddings, which are among the matrices."""


def select(logits: Node) -> Selection:
    nodes = walk(logits)
    routers = {layer.args[1] for node in nodes if _chooses(node) for layer in _layers_before(node)}
    used_by = users(logits)
    chosen = [
        node
        for node in nodes
        if _is_large_matrix(node) and node not in routers and all(_reads_packed(user, node) for user in used_by[node])
    ]
    head = [node.args[1] for node in nodes if node.op is ops.linear][-1:]
    looked_up = [node for node in chosen if any(user.op is ops.take for user in used_by[node])]
    return Selection(chosen, [node for node in chosen if node in head + looked_up])


def _is_large_matrix(node: Node) -> bool:
    is_float = node.is_constant and node.dtype == torch.float32 and not isinstance(node.value, Packed)
    return is_float and node.rank == 2 and min(node.shape) >= MIN_SIDE


def _reads_packed(user: Node, matrix: Node) -> bool:
    return user.dependent and (user.op is ops.linear or (user.op is ops.take and user.args[:2] == (matrix, 0)))


def _chooses(node: Node) -> bool:
    return node.dependent and (node.op in _CHOICES or (node.op is ops.reduce and node.args[2].startswith("arg")))


def _layers_before(choice: Node) -> list[Node]:
    _, stops = region(choice, lambda node: node.op not in (ops.linear, ops.norm, ops.attention, ops.matmul))
    return [stop for stop in stops if stop.op is ops.linear]
