"""Rewrites a graph to compute only the new positions, and gives attention's keys and values their past.

    scores [B, H, T, T] = q @ k + mask [T, T]

becomes

    scores [B, H, T, total] = q @ AppendToCache(k) + the mask's rows at `position_ids`, [B, 1, T, total]
"""

from collections.abc import Callable
from functools import partial

import torch

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.length import LengthInvariance, ReadsLength
from kvport_exporter.ir.analysis.masks import require_later_keys_hidden
from kvport_exporter.ir.analysis.ranges import NEVER, STRONG_MASK, of_values
from kvport_exporter.ir.graph import rewrite, users, walk
from kvport_exporter.ir.node import Node, leaves, map_leaves
from kvport_exporter.ir.ops import (
    AlongAxis,
    Arange,
    Constant,
    Elementwise,
    Expand,
    Gather,
    GatherND,
    Layout,
    Matmul,
    Narrow,
    PositionIds,
    Reshape,
    Scatter,
    ScatterND,
    Take,
    TopIndices,
    kind_of,
)
from kvport_exporter.ir.simplify import simplify
from kvport_exporter.ir.sizes import (
    BATCH,
    LENGTH,
    SPAN,
    TOTAL,
    Shape,
    Size,
    axes_with,
    broadcast,
    has,
    product,
    resolve,
)
from kvport_exporter.ir.stateful import AppendToCache
from kvport_exporter.ir.token_layout import TokenLayout
from kvport_exporter.passes.cache.key_axes import KeyAxes, find_key_axes
from kvport_exporter.passes.cache.mixing import works_along_tokens
from kvport_exporter.passes.cache.routing import numbers_own_tokens
from kvport_exporter.passes.cache.tables import Tables, with_key_axis

_SWAP = (0, 2, 1, 3)


def add_kv_cache(logits: Node, context: int) -> tuple[Node, PositionIds]:
    """Return the cached graph and its `position_ids` input. `add_states` must have replaced all mixing but attention.

    Raise Unsupported unless every table is the same at all lengths, and attention hides its later keys.
    """
    nodes, positions = walk(logits), PositionIds(logits.shape[:2])
    invariance = partial(LengthInvariance(context).require, used_by=users(logits))
    rewriter = _Rewriter(find_key_axes(nodes), Tables(positions, context), invariance)
    for node in nodes:
        rewriter.visit(node)
    cached = simplify(rewriter.cached[logits])
    require_later_keys_hidden(cached, positions, context)
    return cached, positions


class _Rewriter:
    """Rebuilds each data-dependent node for the new positions, into `cached`."""

    def __init__(self, key_axes: KeyAxes, tables: Tables, require_invariant: Callable[[Node, Node], None]) -> None:
        self.cached: dict[Node, Node] = {}
        self._key_axes = key_axes
        self._tables = tables
        self._require_invariant = require_invariant
        self._by_length: set[Node] = set()

    def visit(self, node: Node) -> None:
        if node.data_dependent:
            if isinstance(node, Narrow) and has(node.start, LENGTH):
                raise ReadsLength(node)
            self.cached[node] = self._rebuilt(node) if node.inputs else node
        elif self._by_length.intersection(node.inputs) or any(has(leaf, LENGTH) for leaf in leaves(node.field_values)):
            self._by_length.add(node)

    def _rebuilt(self, node: Node) -> Node:
        keys = self._key_axes.key_inputs.get(node, {})
        shape = with_key_axis(node.shape, self._key_axes.key_axis.get(node))
        inputs = iter([self._input(node, source, keys.get(place)) for place, source in enumerate(node.inputs)])
        along_keys = isinstance(node, AlongAxis) and isinstance(node, Narrow | TopIndices) and node.axis == keys.get(0)
        sizes = {LENGTH: TOTAL} if along_keys else {}
        new = node.with_fields(
            map_leaves(node.field_values, lambda leaf: next(inputs) if isinstance(leaf, Node) else resolve(leaf, sizes))
        )
        if isinstance(node, Reshape | Expand):
            return new.replace(to=shape)
        # A table that is the same everywhere no longer has its length axes.
        return build.expand(new, shape) if isinstance(node, Elementwise) else new

    def _input(self, user: Node, source: Node, key: int | None) -> Node:
        """Return one input of a rebuilt node. `key` is its axis that counts keys, if it has one."""
        if not source.data_dependent:
            return self._table(user, source, key) if source in self._by_length else source
        x = self.cached[source]
        if key is None or source in self._key_axes.key_axis:
            return x
        if x.shape[key] != LENGTH:
            raise Unsupported(f"{user.origin} reads keys that are not one for each position")
        is_value = isinstance(user, Matmul) and user not in self._key_axes.key_axis
        return AppendToCache(x, key, "value" if is_value else "key").at(user.origin)

    def _table(self, user: Node, source: Node, key: int | None) -> Node:
        """Return a length-dependent table, cut to the positions in use."""
        axes = axes_with(source.shape, LENGTH)
        is_buffer = isinstance(source, Expand) and isinstance(source.x, Constant) and LENGTH not in source.shape
        is_flat = any(has(source.shape[axis], BATCH) for axis in axes)
        if is_buffer or (axes and _addresses_tokens(user, source)) or (is_flat and _numbers_tokens(source, user)):
            return source  # Not positions, but numbers for the tokens of this pass, or a buffer for them.
        self._require_invariant(source, user)
        if not axes and not axes_with(source.shape, BATCH):
            return self._tables.whole(source)
        broadcasts = isinstance(user, Elementwise | Matmul)
        placed = self._tables.placed(source, key, user.shape if broadcasts else _widened(source, user))
        if isinstance(user, Elementwise):
            return placed
        return build.expand(placed, broadcast(placed.shape, with_key_axis(source.shape, key)))


def _widened(source: Node, user: Node) -> Shape:
    """Return the shape of a table that its user does not broadcast. It needs a batch axis of its own."""
    if axes_with(user.shape, BATCH) and not axes_with(source.shape, BATCH):
        raise Unsupported(f"{user.origin} uses a table of positions that has no place for the batch")
    return source.shape


def _addresses_tokens(user: Node, source: Node) -> bool:
    return (
        isinstance(user, GatherND | ScatterND | Take | Gather | Scatter)
        and user.indices is source
        and works_along_tokens(user)
    )


def _numbers_tokens(source: Node, user: Node) -> bool:
    """Whether a table over the tokens of a whole batch holds no positions: it is uniform, or goes into indices."""
    is_uniform = all(isinstance(node, Layout | Constant) for node in walk(source))
    counts_all = any(isinstance(node, Arange) and has(node.count, BATCH) for node in walk(source))
    return is_uniform or (counts_all and numbers_own_tokens(source) and source.dtype == user.dtype == torch.int64)


def lay_out_states(logits: Node, batch: Size) -> Node:
    """Give every `AppendToCache` the layout of the file's state, [batch, heads, length, width]."""

    def rule(node: Node) -> Node | None:
        if not isinstance(node, AppendToCache):
            return node.with_sizes({SPAN: LENGTH})
        layout = TokenLayout(node.x.shape, batch)
        *others, width = [size for size in layout.channels if size != 1] or [1]
        dtype = _state_type(node)
        heads = build.reshape(
            layout.to_tokens(build.cast(node.x, dtype)), (batch, LENGTH, product(tuple(others)), width)
        )
        every = node.replace(x=build.permute(heads, _SWAP), axis=2)
        return build.cast(layout.from_tokens(build.permute(every, _SWAP)), node.dtype)

    return simplify(rewrite(logits, rule))


def _state_type(node: AppendToCache) -> torch.dtype:
    """Choose the state's type. Integers stay exact: as float32, which fp16 files halve, ids past 2,048 would not."""
    if node.dtype.is_floating_point:
        return torch.float64 if node.dtype == torch.float64 else torch.float32
    return torch.float32 if node.dtype == torch.bool and node.role != "input" else torch.int64


def weak_masks(logits: Node) -> dict[str, float]:
    """Find the masks of a cached graph that a large score could overcome, such as -1e4, with the size of each.

    Unless the weights bound the scores, the report names such a mask as an assumption.
    """
    found = {}
    for node in walk(logits):
        if isinstance(node, Elementwise | Take) and LENGTH in node.shape and axes_with(node.shape, TOTAL):
            for x in (x for x in node.inputs if isinstance(x, Constant) and x.dtype.is_floating_point):
                numbers = -x.value.abs() if kind_of(node) in ("mul", "sub") else x.value
                bounds = of_values(numbers)
                if bounds.masked != NEVER and bounds.low > STRONG_MASK:
                    found[str(node.location)] = -float(bounds.low)
    return found
