"""Finds which length axes of attention count keys, and so which tensors need their past.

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
from kvport_exporter.passes.cache.mixing import is_pairwise


class NotAttention(Unsupported):
    """A node uses a tensor of pairs in a way that no KV cache can serve."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"{node.location} mixes positions in a way that is not attention")


@dataclass
class KeyAxes:
    """The axes that count keys, in all the attention of a graph."""

    keys_last: bool
    key_axis: dict[Node, int] = field(default_factory=dict)
    """For each tensor that depends on the ids and has an entry for every pair of positions."""
    key_inputs: dict[Node, dict[int, int]] = field(default_factory=dict)
    """For a node, by the place of each input among its inputs, the axis of that input which counts keys."""


def find_key_axes(nodes: list[Node]) -> KeyAxes:
    """Assign the key axes of these nodes, or raise NotAttention."""
    try:
        return _assign(nodes, KeyAxes(keys_last=True))
    except NotAttention:
        with suppress(NotAttention):  # Scores may be laid out keys by queries.
            return _assign(nodes, KeyAxes(keys_last=False))
        raise


def is_attention(nodes: list[Node]) -> bool:
    """Return whether the nodes have consistent key axes."""
    with suppress(NotAttention):
        return bool(find_key_axes(nodes))
    return False


def _assign(nodes: list[Node], axes: KeyAxes) -> KeyAxes:
    for node in nodes:
        if not node.data_dependent or not any(map(is_pairwise, (node, *node.operands))):
            continue
        if isinstance(node, Matmul):
            _product(node, axes)
        elif isinstance(node, Elementwise | Expand):
            _broadcast(node, axes)
        elif isinstance(node, Layout | AlongAxis | Concat | Linear | Norm):
            _carry(node, axes)
        else:
            raise NotAttention(node)
    return axes


def _product(node: Matmul, axes: KeyAxes) -> None:
    a, b = node.a, node.b
    if not has(a.shape[-1], LENGTH):
        if a in axes.key_axis or b in axes.key_axis or not (has(a.shape[-2], LENGTH) and has(b.shape[-1], LENGTH)):
            _broadcast(node, axes)
        else:
            axes.key_axis[node] = node.rank - (1 if axes.keys_last else 2)
            axes.key_inputs[node] = {1: b.rank - 1} if axes.keys_last else {0: a.rank - 2}
        return
    contracted = {0: a.rank - 1, 1: b.rank - 2}
    if is_pairwise(a) == is_pairwise(b) or any(has(size, LENGTH) and size != LENGTH for size in node.shape):
        raise NotAttention(node)
    if any(axes.key_axis.get(x, contracted[place]) != contracted[place] for place, x in enumerate((a, b))):
        raise NotAttention(node)
    axes.key_inputs[node] = contracted


def _broadcast(node: Node, axes: KeyAxes) -> None:
    if not is_pairwise(node):
        return
    known = {axes.key_axis[x] - x.rank for x in node.inputs if x in axes.key_axis}
    if len(known) > 1:
        raise NotAttention(node)
    from_end = known.pop() if known else axes_with(node.shape, LENGTH)[axes.keys_last] - node.rank
    axes.key_axis[node] = node.rank + from_end
    axes.key_inputs[node] = {
        place: x.rank + from_end
        for place, x in enumerate(node.inputs)
        if x.rank + from_end >= 0 and has(x.shape[from_end], LENGTH)
    }


def _carry(node: Node, axes: KeyAxes) -> None:
    """Pass the key axis on through an op. Of the two length axes, it may work along that one only."""
    x = next(source for source in node.inputs if source.data_dependent)
    key = axes.key_axis.get(x)
    lengthwise = any(has(size, LENGTH) for size in sizes_worked_along(node))
    if key is None or (lengthwise and not (isinstance(node, AlongAxis | Concat) and node.axis == key)):
        raise NotAttention(node)
    if isinstance(node, Permute):
        axes.key_axis[node] = node.order.index(key)
    elif is_pairwise(node):
        axes.key_axis[node] = axes_with(node.shape, LENGTH)[axes_with(x.shape, LENGTH).index(key)]
    elif not isinstance(node, Reduce | TopIndices | Gather):
        raise NotAttention(node)
    axes.key_inputs[node] = {
        place: key
        for place, source in enumerate(node.inputs)
        if source.rank == x.rank and has(source.shape[key], LENGTH)
    }
