"""The rewrite itself: compute the new positions only, and give keys and values their past.

scores [B, H, T, T] = q @ k + mask [T, T]
scores [B, H, T, total] = q @ AppendToCache(k) + the mask's rows at `position_ids`, [B, 1, T, total]
"""

from collections.abc import Callable
from functools import partial

import torch

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.length import LengthInvariance, ReadsLength
from kvport_exporter.ir.analysis.masks import require_later_keys_hidden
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
from kvport_exporter.passes.cache.key_axes import Roles, find_roles
from kvport_exporter.passes.cache.mixing import works_along_tokens
from kvport_exporter.passes.cache.routing import numbers_own_tokens
from kvport_exporter.passes.cache.tables import Tables, with_key_axis


def add_kv_cache(logits: Node, context: int) -> tuple[Node, PositionIds]:
    """The cached graph, and its input of positions. `add_states` has dealt with all mixing but attention.

    Raises Unsupported unless every table is the same at all lengths, and attention hides its later keys.
    """
    nodes, positions = walk(logits), PositionIds(logits.shape[:2])
    invariance = partial(LengthInvariance(context).require, used_by=users(logits))
    rewriter = _Rewriter(find_roles(nodes), Tables(positions, context), invariance)
    for node in nodes:
        rewriter.visit(node)
    cached = simplify(rewriter.cached[logits])
    require_later_keys_hidden(cached, positions, context)
    return cached, positions


class _Rewriter:
    def __init__(self, roles: Roles, tables: Tables, require_steady: Callable[[Node, Node], None]) -> None:
        self.cached: dict[Node, Node] = {}
        self._roles = roles
        self._tables = tables
        self._require_steady = require_steady
        self._by_length: set[Node] = set()

    def visit(self, node: Node) -> None:
        if node.data_dependent:
            if isinstance(node, Narrow) and has(node.start, LENGTH):
                raise ReadsLength(node)
            self.cached[node] = self._rebuilt(node) if node.inputs else node
        elif self._by_length.intersection(node.inputs) or any(has(leaf, LENGTH) for leaf in leaves(node.field_values)):
            self._by_length.add(node)

    def _rebuilt(self, node: Node) -> Node:
        keys = self._roles.key_inputs.get(node, {})
        shape = with_key_axis(node.shape, self._roles.key_axis.get(node))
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
        if not source.data_dependent:
            return self._table(user, source, key) if source in self._by_length else source
        x = self.cached[source]
        if key is None or source in self._roles.key_axis:
            return x
        if x.shape[key] != LENGTH:
            raise Unsupported(f"{user.origin} reads keys that are not one for each position")
        is_value = isinstance(user, Matmul) and user not in self._roles.key_axis
        return AppendToCache(x, key, "value" if is_value else "key").at(user.origin)

    def _table(self, user: Node, source: Node, key: int | None) -> Node:
        axes = axes_with(source.shape, LENGTH)
        is_buffer = isinstance(source, Expand) and isinstance(source.x, Constant) and LENGTH not in source.shape
        is_flat = any(has(source.shape[axis], BATCH) for axis in axes)
        if is_buffer or (axes and _addresses_tokens(user, source)) or (is_flat and _numbers_tokens(source, user)):
            return source  # Not positions, but numbers for the tokens of this pass, or a buffer for them.
        self._require_steady(source, user)
        if not axes and not axes_with(source.shape, BATCH):
            return self._tables.whole(source)
        broadcasts = isinstance(user, Elementwise | Matmul)
        placed = self._tables.placed(source, key, user.shape if broadcasts else _widened(source, user))
        if isinstance(user, Elementwise):
            return placed
        return build.expand(placed, broadcast(placed.shape, with_key_axis(source.shape, key)))


def _widened(source: Node, user: Node) -> Shape:
    """Only a table that already has an axis for the batch can take a position for each sequence."""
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


_SWAP = (0, 2, 1, 3)


def lay_out_states(logits: Node, batch: Size) -> Node:
    """Each `AppendToCache` then takes [batch, heads, length, width]."""

    def rule(node: Node) -> Node | None:
        if not isinstance(node, AppendToCache):
            return node.with_sizes({SPAN: LENGTH})
        layout = TokenLayout(node.x.shape, batch)
        *others, width = [size for size in layout.channels if size != 1] or [1]
        dtype = torch.int64 if node.role == "input" and not node.dtype.is_floating_point else torch.float32
        dtype = torch.float64 if node.dtype == torch.float64 else dtype
        heads = build.reshape(
            layout.to_tokens(build.cast(node.x, dtype)), (batch, LENGTH, product(tuple(others)), width)
        )
        every = node.replace(x=build.permute(heads, _SWAP), axis=2)
        return build.cast(layout.from_tokens(build.permute(every, _SWAP)), node.dtype)

    return simplify(rewrite(logits, rule))
