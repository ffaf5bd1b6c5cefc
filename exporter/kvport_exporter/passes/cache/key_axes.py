"""In attention, finding which length axes count keys, and which tensors therefore need their past.

scores [B, H, T, T] = q [B, H, T, d] @ k [B, H, d, T]       the last axis of scores and of k counts keys
mixed [B, H, T, d] = softmax(scores) @ v [B, H, T, d]       it is summed away, so axis 2 of v counts keys too
"""

from contextlib import suppress
from dataclasses import dataclass, field

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir.analysis.axes import sizes_worked_along
from kvport_exporter.ir.layers import Linear, Norm
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import (
    AlongAxis,
    Concat,
    Elementwise,
    Expand,
    Gather,
    Layout,
    Matmul,
    Permute,
    Reduce,
    TopIndices,
)
from kvport_exporter.ir.sizes import LENGTH, axes_with, has
from kvport_exporter.passes.cache.mixing import is_pair


class Mixing(Unsupported):
    def __init__(self, node: Node) -> None:
        super().__init__(f"{node.location} mixes positions in a way that is not attention")


@dataclass
class Roles:
    keys_last: bool
    key_axis: dict[Node, int] = field(default_factory=dict)
    """For each tensor that depends on the ids and has an entry for every pair of positions."""
    key_inputs: dict[Node, dict[int, int]] = field(default_factory=dict)
    """For a node, by the place of each input among its inputs, the axis of that input which counts keys."""


def find_roles(nodes: list[Node]) -> Roles:
    try:
        return _assign(nodes, Roles(keys_last=True))
    except Mixing:
        with suppress(Mixing):  # Scores may be laid out keys by queries.
            return _assign(nodes, Roles(keys_last=False))
        raise


def is_attention(nodes: list[Node]) -> bool:
    with suppress(Mixing):
        return bool(find_roles(nodes))
    return False


def _assign(nodes: list[Node], roles: Roles) -> Roles:
    for node in nodes:
        if not node.data_dependent or not any(map(is_pair, (node, *node.operands))):
            continue
        if isinstance(node, Matmul):
            _product(node, roles)
        elif isinstance(node, Elementwise | Expand):
            _broadcast(node, roles)
        elif isinstance(node, Layout | AlongAxis | Concat | Linear | Norm):
            _carry(node, roles)
        else:
            raise Mixing(node)
    return roles


def _product(node: Matmul, roles: Roles) -> None:
    a, b = node.a, node.b
    if not has(a.shape[-1], LENGTH):
        if a in roles.key_axis or b in roles.key_axis or not (has(a.shape[-2], LENGTH) and has(b.shape[-1], LENGTH)):
            _broadcast(node, roles)
        else:
            roles.key_axis[node] = node.rank - (1 if roles.keys_last else 2)
            roles.key_inputs[node] = {1: b.rank - 1} if roles.keys_last else {0: a.rank - 2}
        return
    contracted = {0: a.rank - 1, 1: b.rank - 2}
    if is_pair(a) == is_pair(b) or any(has(size, LENGTH) and size != LENGTH for size in node.shape):
        raise Mixing(node)
    if any(roles.key_axis.get(x, contracted[place]) != contracted[place] for place, x in enumerate((a, b))):
        raise Mixing(node)
    roles.key_inputs[node] = contracted


def _broadcast(node: Node, roles: Roles) -> None:
    if not is_pair(node):
        return
    known = {roles.key_axis[x] - x.rank for x in node.inputs if x in roles.key_axis}
    if len(known) > 1:
        raise Mixing(node)
    from_end = known.pop() if known else axes_with(node.shape, LENGTH)[roles.keys_last] - node.rank
    roles.key_axis[node] = node.rank + from_end
    roles.key_inputs[node] = {
        place: x.rank + from_end
        for place, x in enumerate(node.inputs)
        if x.rank + from_end >= 0 and has(x.shape[from_end], LENGTH)
    }


def _carry(node: Node, roles: Roles) -> None:
    """Operators that pass the key axis on. Of the two length axes, they may work along that one only."""
    x = next(source for source in node.inputs if source.data_dependent)
    key = roles.key_axis.get(x)
    lengthwise = any(has(size, LENGTH) for size in sizes_worked_along(node))
    if key is None or (lengthwise and not (isinstance(node, AlongAxis | Concat) and node.axis == key)):
        raise Mixing(node)
    if isinstance(node, Permute):
        roles.key_axis[node] = node.order.index(key)
    elif is_pair(node):
        roles.key_axis[node] = axes_with(node.shape, LENGTH)[axes_with(x.shape, LENGTH).index(key)]
    elif not isinstance(node, Reduce | TopIndices | Gather):
        raise Mixing(node)
    roles.key_inputs[node] = {
        place: key
        for place, source in enumerate(node.inputs)
        if source.rank == x.rank and has(source.shape[key], LENGTH)
    }
