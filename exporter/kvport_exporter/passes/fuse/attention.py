"""Turning two products around a causal softmax into one attention operator, with its projections packed."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.node import Node, region, signature, substitute, walk
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, axes_with, has, product, quotient
from kvport_exporter.passes.fuse.heads import Operand, Wiring, one_projection, sample_positions, select_columns
from kvport_exporter.passes.fuse.measure import agree
from kvport_exporter.passes.fuse.weighting import Weighting, recognise_weighting

ALIGNMENT = 8
"""GroupQueryAttention takes head widths in multiples of this, and twice this when it rotates. Zeros fill the gap."""


def fuse_attention(logits: Node, positions: Node, context: int) -> tuple[Node, list[str]]:
    """Also gives the reason for each attention that keeps its standard operators."""
    fuser = _Fuser(positions, context)
    replacements, declined = {}, []
    for node in walk(logits):
        if node.op is ops.matmul and any(x.op is ops.remember and x.args[2] == "value" for x in node.inputs):
            try:
                replacements[node] = fuser.fuse(node)
            except Unsupported as reason:
                declined.append(f"{reason} ({node.origin})")
                replacements.update(fuser.without_repeated_heads(node))
    return substitute(logits, replacements), declined


@dataclass(frozen=True)
class _Traced:
    operand: Operand
    wiring: Wiring


class _Fuser:
    """Measurements are kept by the signature of what was measured, so like layers are measured once."""

    def __init__(self, positions: Node, context: int) -> None:
        self._positions = positions
        self._context = context
        self._weightings: dict[Hashable, Weighting | None] = {}
        self._wirings: dict[Hashable, Wiring | None] = {}
        self._tables: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def fuse(self, mixed: Node) -> Node:
        products, weighting = self._weighting(mixed)
        query, key, value = self._operands(products, mixed)
        q, k, v = self._follow(query), self._follow(key), self._follow(value)
        if v.wiring.rotates or not agree(torch.tensor(v.wiring.gain), torch.tensor(1.0)):
            v = self._as_it_is(value)
        if not self._rotate_alike(q, k):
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
        form = ops.Attention(len(order), len(shared), len(channels), scale, weighting.softcap, weighting.window)
        shape = (query.shape[0], LENGTH, form.heads * form.width)
        fused = Node(ops.attention, (operands, form, rotary), shape, mixed.dtype, mixed.origin)
        heads = build.narrow(build.reshape(fused, (*shape[:2], form.heads, form.width)), 3, 0, value.shape[3])
        if not torch.equal(order, order.sort().values):
            heads = build.take(heads, 2, build.constant(order.argsort()))
        return build.reshape(build.permute(heads, (0, 2, 1, 3)), mixed.shape)

    def _weighting(self, mixed: Node) -> tuple[Node, Weighting]:
        weights, values = mixed.args
        steps, stops = region(weights, lambda node: node.dependent and node.op not in _PRODUCERS)
        sources = [stop for stop in stops if stop.dependent]
        if len(sources) != 1 or sources[0].op is not ops.matmul or values.op is not ops.remember:
            raise Unsupported("its weights do not come from one product of queries and keys")
        products = sources[0]
        laid_out = products.shape[-2:] == weights.shape[-2:] == (LENGTH, TOTAL) and mixed.dtype == torch.float32
        if (
            not laid_out
            or products.args[1].op is not ops.remember
            or len({product(x.shape[:-2]) for x in (products, weights, mixed)}) > 1
        ):
            raise Unsupported("its scores are not laid out as heads, queries, keys")
        key = signature(steps, sources)
        if key not in self._weightings:
            self._weightings[key] = recognise_weighting(weights, products, self._positions, self._context)
        if not (weighting := self._weightings[key]):
            raise Unsupported("its weights are not a causal softmax of scaled products alone")
        return products, weighting

    def _operands(self, products: Node, mixed: Node) -> tuple[Node, Node, Node]:
        keys = products.args[1].args[0]
        keys = build.move(keys, keys.rank - 1, keys.rank - 2)
        return (
            self._as_heads(products.args[0], products),
            self._as_heads(keys, products),
            self._as_heads(mixed.args[1].args[0], mixed),
        )

    def _as_heads(self, x: Node, result: Node) -> Node:
        rows, leading = self._positions.shape[0], result.shape[:-2]
        if not x.dependent or (rows == BATCH and not has(next((size for size in leading if size != 1), 1), BATCH)):
            raise Unsupported("its heads come before its rows")
        every = build.expand(x, (*leading, *x.shape[-2:]))
        return build.reshape(every, (rows, quotient(product(leading), rows), *x.shape[-2:]))

    def _follow(self, node: Node) -> _Traced:
        try:
            operand = Operand(node, self._positions)
        except Unsupported:
            return self._as_it_is(node)
        key = signature(operand.steps, operand.sources)
        if key not in self._wirings:
            self._wirings[key] = operand.wiring(self._context)
        wiring = self._wirings[key]
        return _Traced(operand, wiring) if wiring and wiring.gain > 0 else self._as_it_is(node)

    def _as_it_is(self, node: Node) -> _Traced:
        heads, width = node.shape[1], node.shape[3]
        wiring = Wiring(torch.arange(heads * width).reshape(heads, width), 1.0, torch.arange(width))
        return _Traced(Operand(node, self._positions, follow=False), wiring)

    def _rotate_alike(self, q: _Traced, k: _Traced) -> bool:
        if not torch.equal(q.wiring.partner, k.wiring.partner):
            return False
        rows = sample_positions(self._context)
        return not k.wiring.rotates or all(map(agree, q.operand.turns(q.wiring, rows), k.operand.turns(k.wiring, rows)))

    def _channel_order(self, k: _Traced, value_width: int) -> tuple[Tensor, tuple[Node, ...]]:
        """Any order of channels gives the same products, so every pairing becomes the one that the kernel knows."""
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
            cos, sin = k.operand.turns(k.wiring, torch.arange(self._context))
            self._tables[k.wiring] = (
                functional.pad(cos[:, leads].float(), gap),
                functional.pad(-sin[:, leads].float(), gap),
            )
        return channels, tuple(map(build.constant, self._tables[k.wiring]))

    def without_repeated_heads(self, mixed: Node) -> dict[Node, Node]:
        """For attention that stays in standard operators: cache grouped heads before they are repeated."""
        _, stops = region(
            mixed,
            lambda node: (
                node.dependent
                and node.op is not ops.remember
                and (node is mixed or bool(axes_with(node.shape, TOTAL)) or node.op not in _PRODUCERS)
            ),
        )
        replacements = {}
        for state in stops:
            if (
                state.op is ops.remember
                and state.rank == 4
                and state.args[1] > 1
                and state.shape[0] == self._positions.shape[0]
            ):
                x, axis, role = state.args
                columns = self._follow(build.move(x, axis, 2)).wiring.columns
                distinct, which = columns.unique(dim=0, return_inverse=True)
                if len(distinct) < len(columns):
                    first = torch.stack([(which == group).nonzero()[0, 0] for group in range(len(distinct))])
                    once = state.but(
                        args=(build.take(x, 1, build.constant(first)), axis, role),
                        shape=build.resized(state.shape, 1, len(first)),
                    )
                    replacements[state] = build.take(once, 1, build.constant(which))
        return replacements


_PRODUCERS = (ops.matmul, ops.linear, ops.remember, ops.ids)


def _padded(columns: Tensor) -> Tensor:
    """Channel −1 then reads column −1."""
    return functional.pad(columns, (0, 1), value=-1)


def _groups(columns: Tensor) -> tuple[Tensor, Tensor]:
    """An order of heads that puts those with the same keys and values together, and the first head of each group."""
    _, group, counts = columns.unique(dim=0, return_inverse=True, return_counts=True)
    if len(counts) == len(columns) or counts.min() != counts.max():
        return torch.arange(len(columns)), torch.arange(len(columns))
    order = group.argsort(stable=True)
    return order, order[:: int(counts[0])]
