"""Finding where positions meet: which length axes count keys, and which tensors need their past."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node, walk
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, axes_with, has


class Mixing(Unsupported):
    def __init__(self, node: Node) -> None:
        super().__init__(f"{node.origin or node.op.__name__} mixes positions in a way that is not attention")


@dataclass
class Roles:
    keys_last: bool
    key_axis: dict[Node, int] = field(default_factory=dict)
    """For each tensor that depends on the ids and has an entry for every pair of positions."""
    key_inputs: dict[Node, dict[int, int]] = field(default_factory=dict)
    """For a node, by the place of each input among its inputs, the axis of that input which counts keys."""


def find_roles(logits: Node) -> Roles:
    try:
        return _assign(logits, Roles(keys_last=True))
    except Mixing:
        with suppress(Mixing):  # Scores may be laid out keys by queries.
            return _assign(logits, Roles(keys_last=False))
        raise


def _assign(logits: Node, roles: Roles) -> Roles:
    for node in walk(logits):
        if not node.dependent:
            continue
        if len(axes_with(node.shape, LENGTH)) > 2 or any(map(_holds_pairs, node.shape)):
            raise Mixing(node)
        if node.op is ops.matmul:
            _product(node, roles)
        elif node.op in ops.ELEMENTWISE or node.op is ops.expand:
            _broadcast(node, roles)
        elif node.op in ops.LAYOUT or node.op in ops.ALONG_AXIS or node.op in (ops.linear, ops.norm):
            _carry(node, roles)
        elif _runs_along_positions(node) or any(source in roles.key_axis for source in node.inputs):
            raise Mixing(node)
    return roles


@lru_cache(maxsize=1024)
def _holds_pairs(size: Size) -> bool:
    return has(size, LENGTH) and has(size.diff(LENGTH), LENGTH)


def _runs_along_positions(node: Node) -> bool:
    if node.op is ops.conv:
        return bool(axes_with(node.args[0].shape[2:], LENGTH))
    return node.op is ops.opaque or (node.op is ops.recurrent and has(node.args[0].shape[0], LENGTH))


def _is_pair(node: Node) -> bool:
    return len(axes_with(node.shape, LENGTH)) == 2


def _product(node: Node, roles: Roles) -> None:
    a, b = node.args
    if not has(a.shape[-1], LENGTH):
        if a in roles.key_axis or b in roles.key_axis or not (has(a.shape[-2], LENGTH) and has(b.shape[-1], LENGTH)):
            _broadcast(node, roles)
        else:
            place, axis = (1, -1) if roles.keys_last else (0, -2)
            roles.key_axis[node] = node.rank + axis
            roles.key_inputs[node] = {place: node.inputs[place].rank + axis}
        return
    contracted = {0: a.rank - 1, 1: b.rank - 2}
    if _is_pair(a) == _is_pair(b) or any(has(size, LENGTH) and size != LENGTH for size in node.shape):
        raise Mixing(node)
    if any(roles.key_axis.get(x, contracted[place]) != contracted[place] for place, x in enumerate((a, b))):
        raise Mixing(node)
    roles.key_inputs[node] = contracted


def _broadcast(node: Node, roles: Roles) -> None:
    if not _is_pair(node):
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
    """Operators that pass the key axis on. Along a length axis, they may work on keys or on routed tokens only."""
    x = next(source for source in node.inputs if source.dependent)
    key = roles.key_axis.get(x)
    along = node.args[1] if node.op in ops.ALONG_AXIS else -1 if node.op in (ops.linear, ops.norm) else None
    lengthwise = along is not None and any(has(one.shape[along], LENGTH) for one in _worked_on(node))
    if lengthwise and not _may_work_along(node, along, key):
        raise Mixing(node)
    if key is None:
        if _is_pair(node):
            raise Mixing(node)
        return
    if _is_pair(node):
        order = axes_with(x.shape, LENGTH).index(key)
        roles.key_axis[node] = (
            node.args[1].index(key) if node.op is ops.permute else axes_with(node.shape, LENGTH)[order]
        )
    elif node.op is not ops.reduce and node.op is not ops.top_indices and node.op is not ops.gather:
        raise Mixing(node)
    roles.key_inputs[node] = {
        place: key
        for place, source in enumerate(node.inputs)
        if source.rank == x.rank and has(source.shape[key], LENGTH)
    }


def _worked_on(node: Node) -> tuple[Node, ...]:
    return node.inputs if node.op is ops.concat else node.inputs[:1]


def _may_work_along(node: Node, axis: Any, key: int | None) -> bool:
    if key is not None:
        return axis == key
    routes = node.op in (ops.take, ops.gather, ops.scatter) and node.args[2].dependent
    return routes or (has(node.inputs[0].shape[axis], BATCH) and node.op in (ops.take, ops.top_indices, ops.scatter))
