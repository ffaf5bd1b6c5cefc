"""Fuses two products around a causal softmax into one attention operator, with its projections packed.

    q, k, v = rope(Linear(x)), rope(Linear(x)), Linear(x)
    y = softmax(q @ AppendToCache(k).mT / 8 + mask) @ AppendToCache(v)

becomes

    y = Attention(projections=[Linear(x)], rotary=[cos, sin], scale=1 / 8)

`scores.py` reads the ops between the two products, and `projections.py` the ops before them.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build
from kvport_exporter.ir.analysis.masks import sees_own_key
from kvport_exporter.ir.evaluate import agree
from kvport_exporter.ir.graph import rewrite, signature, subgraph, substitute, walk
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Concat, Constant, InputIds, Matmul, Narrow, Reshape, Softmax, Take
from kvport_exporter.ir.packed import select_rows
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, axes_with, has, product, quotient
from kvport_exporter.ir.stateful import AppendToCache, Attention, Weighting
from kvport_exporter.passes.fuse.projections import Operand, Wiring, one_projection, select_columns
from kvport_exporter.passes.fuse.scores import read_scores, recognise_weighting

ALIGNMENT = 8
"""GroupQueryAttention takes head widths in multiples of this, and twice this when it rotates. Zeros fill the gap."""


def fuse_attention(logits: Node, positions: Node, context: int) -> tuple[Node, list[str]]:
    """Fuse each attention of a cached graph. Return the graph, and the reason for each that stays unfused."""
    fuser = _Fuser(positions, context)
    replacements: dict[Node, Node] = {}
    declined = []
    for node in walk(logits):
        if isinstance(node, Matmul) and any(isinstance(x, AppendToCache) and x.role == "value" for x in node.inputs):
            try:
                replacements[node] = fuser.fuse(node)
            except Unsupported as reason:
                declined.append(f"{reason} ({node.origin})")
                replacements.update(fuser.without_repeated_heads(node))
    return substitute(logits, replacements), declined


@dataclass(frozen=True)
class _Traced:
    """The queries, keys or values, and how they come from their projections."""

    operand: Operand
    wiring: Wiring


class _Fuser:
    """Fuses the attention of one graph. Measurements are kept by signature, so identical layers are measured once."""

    def __init__(self, positions: Node, context: int) -> None:
        self._positions = positions
        self._context = context
        self._weightings: dict[Hashable, Weighting | None] = {}
        self._wirings: dict[Hashable, Wiring | None] = {}
        self._tables: dict[Hashable, tuple[Constant, ...]] = {}
        self._alike: dict[tuple[Wiring, Wiring], bool] = {}
        self._rope: dict[Wiring, tuple[Tensor, Tensor]] = {}

    def fuse(self, mixed: Matmul) -> Node:
        """Return the fused form of the product `weights @ values`, or raise Unsupported with the reason."""
        products, weighting, bias, sinks = self._weighting(mixed)
        query, key, value = self._operands(products, mixed)
        q, k, v = self._follow(query), self._follow(key), self._follow(value)
        if v.wiring.rotates or not agree(torch.tensor(v.wiring.gain), torch.tensor(1.0)):
            v = self._as_it_is(value)
        if not self._share_rope(q, k):
            q, k = (self._as_it_is(one.operand.node) if one.wiring.rotates else one for one in (q, k))
        channels, rotary = self._channel_order(k, value.shape[3])
        order, shared = _groups(torch.cat([k.wiring.columns, v.wiring.columns], 1))
        choices = [
            (q.operand, _padded(q.wiring.columns[order])[:, channels].flatten()),
            (k.operand, _padded(k.wiring.columns[shared])[:, channels].flatten()),
            (
                v.operand,
                functional.pad(v.wiring.columns[shared], (0, len(channels) - value.shape[3]), value=-1).flatten(),
            ),
        ]
        packed = one_projection(choices)
        operands = (packed,) if packed else tuple(select_columns(*choice) for choice in choices)
        scale = weighting.scale * q.wiring.gain * k.wiring.gain
        fused = Attention(operands, rotary, len(order), len(shared), len(channels), replace(weighting, scale=scale))
        if bias is not None:
            bias = build.reshape(bias, (query.shape[0], fused.heads, LENGTH, TOTAL))
            fused = fused.replace(
                bias=bias if torch.equal(order, order.sort().values) else Take(bias, 1, Constant(order))
            )
        if sinks is not None:
            fused = fused.replace(sinks=Constant(sinks[order]))
        split = build.reshape(fused.at(mixed.origin), (*fused.shape[:2], fused.heads, fused.width))
        heads = build.narrow(split, 3, 0, value.shape[3])
        if not torch.equal(order, order.sort().values):
            heads = Take(heads, 2, Constant(order.argsort()))
        return build.reshape(build.permute(heads, (0, 2, 1, 3)), mixed.shape)

    def _weighting(self, mixed: Matmul) -> tuple[Matmul, Weighting, Node | None, Tensor | None]:
        """Return the products of queries and keys, how they are weighted, and any bias and sinks."""
        weights = mixed.a
        nodes, stops = subgraph(weights, lambda node: node.data_dependent and not isinstance(node, _PRODUCERS))
        sources = [stop for stop in stops if stop.data_dependent]
        if (
            len(sources) != 1
            or not isinstance(products := sources[0], Matmul)
            or not isinstance(mixed.b, AppendToCache)
        ):
            raise Unsupported("its weights do not come from one product of queries and keys")
        laid_out = products.shape[-2:] == weights.shape[-2:] == (LENGTH, TOTAL) and mixed.dtype == torch.float32
        same_heads = len({product(x.shape[:-2]) for x in (products, weights, mixed)}) == 1
        if not (laid_out and same_heads and isinstance(products.b, AppendToCache)):
            raise Unsupported("its scores are not laid out as heads, queries, keys")
        scores = read_scores(weights, products, nodes)
        sinks = scores.sinks if scores else None
        plain = Softmax(scores.node, scores.node.rank - 1) if scores and sinks is not None else weights
        key = signature(subgraph(plain, lambda node: node.data_dependent and node is not products)[0], sources)
        if key not in self._weightings:
            self._weightings[key] = recognise_weighting(plain, products, self._positions, self._context)
        if weighting := self._weightings[key]:
            return products, weighting, None, sinks
        if not scores:
            raise Unsupported("its weights are not a causal softmax of scaled products and a bias")
        if not sees_own_key(scores.node, self._positions, self._context):
            raise Unsupported("a query may see no key at all")
        return products, Weighting(scores.scale), scores.bias, sinks

    def _operands(self, products: Matmul, mixed: Matmul) -> tuple[Node, Node, Node]:
        assert isinstance(products.b, AppendToCache) and isinstance(mixed.b, AppendToCache)
        keys = build.move(products.b.x, products.b.rank - 1, products.b.rank - 2)
        return self._as_heads(products.a, products), self._as_heads(keys, products), self._as_heads(mixed.b.x, mixed)

    def _as_heads(self, x: Node, result: Node) -> Node:
        batch, leading = self._positions.shape[0], result.shape[:-2]
        if not x.data_dependent or (
            batch == BATCH and not has(next((size for size in leading if size != 1), 1), BATCH)
        ):
            raise Unsupported("its heads come before its sequences")
        every = build.expand(x, (*leading, *x.shape[-2:]))
        return build.reshape(every, (batch, quotient(product(leading), batch), *x.shape[-2:]))

    def _follow(self, node: Node) -> _Traced:
        """Trace an operand back to its projections, or take it as it is if that fails."""
        try:
            operand = Operand(node, self._positions)
        except Unsupported:
            return self._as_it_is(node)
        key = signature(operand.nodes, operand.sources)
        if key not in self._wirings:
            self._wirings[key] = operand.wiring(self._context)
        wiring = self._wirings[key]
        return _Traced(operand, wiring) if wiring and wiring.gain > 0 else self._as_it_is(node)

    def _as_it_is(self, node: Node) -> _Traced:
        heads, width = node.shape[1], node.shape[3]
        wiring = Wiring(torch.arange(heads * width).reshape(heads, width), 1.0, torch.arange(width))
        return _Traced(Operand(node, self._positions, follow=False), wiring)

    def _share_rope(self, q: _Traced, k: _Traced) -> bool:
        """Whether queries and keys get the same RoPE at every position of the context."""
        if not torch.equal(q.wiring.partner, k.wiring.partner):
            return False
        if k.wiring.rotates and (q.wiring, k.wiring) not in self._alike:
            self._alike[q.wiring, k.wiring] = all(map(agree, self._rope_tables(q), self._rope_tables(k)))
        return self._alike.get((q.wiring, k.wiring), True)

    def _rope_tables(self, one: _Traced) -> tuple[Tensor, Tensor]:
        if one.wiring not in self._rope:
            self._rope[one.wiring] = one.operand.rope_tables(one.wiring, torch.arange(self._context))
        return self._rope[one.wiring]

    def _channel_order(self, k: _Traced, value_width: int) -> tuple[Tensor, tuple[Constant, ...]]:
        """Return the order of channels that gives the kernel's RoPE pairing, and its tables. Products ignore order."""
        partner = k.wiring.partner
        every = torch.arange(len(partner))
        leads = every[every < partner]
        gap = (0, -len(leads) % ALIGNMENT)
        halves = [functional.pad(half, gap, value=-1) for half in (leads, partner[leads])]
        channels = torch.cat([*halves, every[every == partner]])
        width = max(len(channels), value_width)
        width += -width % (2 * ALIGNMENT if len(leads) else ALIGNMENT)
        channels = functional.pad(channels, (0, width - len(channels)), value=-1)
        if not len(leads):
            return channels, ()
        if k.wiring not in self._tables:
            cos, sin = self._rope_tables(k)
            self._tables[k.wiring] = tuple(Constant(functional.pad(x[:, leads].float(), gap)) for x in (cos, -sin))
        return channels, self._tables[k.wiring]

    def without_repeated_heads(self, mixed: Node) -> dict[Node, Node]:
        """For attention that stays unfused, return replacements that cache grouped heads before their repeat."""

        def inside(node: Node) -> bool:
            has_keys = node is mixed or bool(axes_with(node.shape, TOTAL)) or not isinstance(node, _PRODUCERS)
            return node.data_dependent and not isinstance(node, AppendToCache) and has_keys

        replacements: dict[Node, Node] = {}
        for state in subgraph(mixed, inside)[1]:
            if (
                isinstance(state, AppendToCache)
                and (state.rank, state.shape[0]) == (4, self._positions.shape[0])
                and state.axis > 1
            ):
                columns = self._follow(build.move(state.x, state.axis, 2)).wiring.columns
                distinct, which = columns.unique(dim=0, return_inverse=True)
                if len(distinct) < len(columns):
                    first = torch.stack([(which == group).nonzero()[0, 0] for group in range(len(distinct))])
                    replacements[state] = Take(state.replace(x=Take(state.x, 1, Constant(first))), 1, Constant(which))
        return replacements


_PRODUCERS = (Matmul, Linear, AppendToCache, InputIds)


def _padded(columns: Tensor) -> Tensor:
    """Append a −1, so that channel −1 reads column −1, which stands for zeros."""
    return functional.pad(columns, (0, 1), value=-1)


def _groups(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return an order of heads that puts those with the same keys and values together, and each group's first head."""
    _, group, counts = columns.unique(dim=0, return_inverse=True, return_counts=True)
    if len(counts) == len(columns) or counts.min() != counts.max():
        return torch.arange(len(columns)), torch.arange(len(columns))
    order = group.argsort(stable=True)
    return order, order[:: int(counts[0])]


def join_single_heads(logits: Node) -> Node:
    """Join fused heads that the model keeps in a module each, and concatenates, into one attention operator."""
    return rewrite(logits, _join)


def _join(joined: Node) -> Node | None:
    if not isinstance(joined, Concat) or (joined.axis, joined.rank) != (2, 3):
        return None
    found = [head for part in joined.parts if (head := _single_head(part))]
    if len(found) < len(joined.parts) or len({part.shape for part in joined.parts}) > 1:
        return None
    if (
        len(
            {(layer.x, head.rotary, head.width, head.weighting, not head.bias, not head.sinks) for head, layer in found}
        )
        > 1
    ):
        return None
    first, layers, count = found[0][0], [layer for _, layer in found], len(found)
    rows = torch.arange(count * 3 * first.width).reshape(count, 3, -1).transpose(0, 1).flatten()
    if (weight := select_rows([layer.weight.value for layer in layers], rows)) is None:
        return None
    packed = Linear(layers[0].x, Constant(weight), build.stacked_bias(layers, rows))
    every = first.replace(projections=(packed,), heads=count, kv_heads=count)
    if first.bias:
        every = every.replace(bias=build.concat([head.bias for head, _ in found if head.bias], 1))
    if first.sinks:
        every = every.replace(sinks=Constant(torch.cat([head.sinks.value for head, _ in found if head.sinks])))
    padded = build.reshape(every, (*joined.shape[:2], count, first.width))
    return build.reshape(build.narrow(padded, 3, 0, joined.parts[0].shape[-1]), joined.shape)


def _single_head(x: Node) -> tuple[Attention, Linear] | None:
    """Return the one-head attention that `x` is, apart from its padding, and its packed projection."""
    shape = x.shape
    while isinstance(x, Reshape) or (isinstance(x, Narrow) and (x.axis, x.start, x.step) == (x.rank - 1, 0, 1)):
        if isinstance(x, Narrow) and product(x.shape[:-1]) != product(shape[:2]):
            return None
        x = x.x
    match x:
        case Attention(heads=1, projections=(Linear() as layer,)) if x.shape[:2] == shape[:2]:
            return x, layer
    return None
