"""Whether what a region shows on a short sample holds for the whole context.

Smooth steps go on as they began. A table of positions need not: with `tril().triu(-2000)` in it, a region is a running
sum on every short text. So each step in its tables, and each stored table, is looked at over the whole context.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import children_first
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import COMPARISONS, Binary, Cast, Constant, Elementwise, Narrow, Reshape, Take, Unary
from kvport_exporter.ir.sizes import BATCH, LENGTH, axes_with, has, resized, squeezed
from kvport_exporter.ir.thresholds import is_step
from kvport_exporter.passes.cache.region import Region

_ENDS = 16
"""So near to the start, the end or the diagonal, every sample has seen what a table does."""


def holds_throughout(region: Region, context: int) -> bool:
    tables = [x for node in region.nodes for x in node.operands if not x.dependent]
    nodes, sizes = children_first(tables, lambda node: node.inputs), {BATCH: 1, LENGTH: context}
    if any(node.unbound and is_step(node) for node in nodes):  # On a loop's counter.
        return False
    try:
        steps = (line for outcome in filter(None, map(_outcome, nodes)) for line in _lines(outcome))
        return all(_is_constant(evaluate(line, sizes), axis) for line, axis in steps) and all(
            _is_regular(evaluate(table, sizes), axes) for table, axes in _stored(nodes)
        )
    except (Unsupported, RuntimeError, IndexError):  # The table is too large to look at, or does not reach so far.
        return False


def _outcome(node: Node) -> Node | None:
    """What changes where a step is taken."""
    if isinstance(node, Cast) and node.dtype == torch.bool:
        return node
    if isinstance(node, Cast) and node.x.dtype.is_floating_point and not node.dtype.is_floating_point:
        return build.sub(node.x, Cast(node, node.x.dtype))
    if isinstance(node, Unary) and node.kind in ("abs", "relu"):
        return build.binary("lt", node.x, 0)
    if not (is_step(node) and isinstance(node, Unary | Binary)):
        return None
    if isinstance(node, Binary) and node.a is node.b:  # A test for NaN, which mends a masked entry that overflowed.
        return None
    if isinstance(node, Binary) and node.kind in ("maximum", "minimum"):
        return Binary("lt", node.a, node.b)
    return node if isinstance(node, Unary) or node.kind in COMPARISONS else Binary("floor_divide", node.a, node.b)


def _lines(node: Node) -> Iterator[tuple[Node, int]]:
    """Each with the axis that it runs along. Of a table of pairs, the last row and column have every distance."""
    axes = axes_with(node.shape, LENGTH)
    for axis in axes:
        yield _last(node, axes[1 - axes.index(axis)]) if len(axes) == 2 else node, axis


def _last(node: Node, axis: int) -> Node:
    """Cutting the operands, so that no length × length tensor is built."""
    if axis < 0 or not has(node.shape[axis], LENGTH):
        return node
    if isinstance(node, Elementwise):
        return node.with_inputs(lambda x: _last(x, axis - node.rank + x.rank))
    if isinstance(node, Reshape) and squeezed(node.shape) == squeezed(node.x.shape):
        before = axes_with(node.x.shape, LENGTH)[axes_with(node.shape, LENGTH).index(axis)]
        return build.reshape(_last(node.x, before), resized(node.shape, axis, 1))
    return build.narrow(node, axis, node.shape[axis] - 1, node.shape[axis])


def _is_constant(table: Tensor, axis: int) -> bool:
    inner = table.movedim(axis, 0)[_ENDS:-_ENDS]
    return bool((inner == inner[:1]).all())


def _stored(nodes: list[Node]) -> Iterator[tuple[Node, list[int]]]:
    """Buffers that are cut to the length or read by position, each with its axes of positions."""
    cuts = [node for node in nodes if isinstance(node, Narrow) and axes_with(node.shape, LENGTH)]
    inner = {cut.x for cut in cuts}
    for node in nodes:
        source = node
        while isinstance(source, Narrow):
            source = source.x
        if node in cuts and node not in inner and isinstance(source, Constant):
            yield node, axes_with(node.shape, LENGTH)
        elif isinstance(node, Take) and isinstance(node.x, Constant) and axes_with(node.indices.shape, LENGTH):
            yield node.x, [node.axis]


def _is_regular(table: Tensor, axes: list[int]) -> bool:
    """The same along each diagonal, and from one position to the next it changes by one factor or by one amount."""
    table = table.movedim(axes, list(range(len(axes))))
    if len(axes) == 2:
        return torch.equal(table[1:, 1:], table[:-1, :-1]) and all(_is_regular(x, [0]) for x in (table[0], table[-1]))
    inner = table[_ENDS:-_ENDS].double()
    before, at, after = inner[:-2], inner[1:-1], inner[2:]
    laws = ((before * after, at * at), (before + after, at + at))
    return any(torch.allclose(found, expected, rtol=1e-5, atol=1e-24) for found, expected in laws)
