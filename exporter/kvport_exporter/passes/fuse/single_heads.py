"""Joining heads that the model keeps in a module each."""

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import rewrite
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Concat, Constant, Narrow, Reshape
from kvport_exporter.ir.packed import select_rows
from kvport_exporter.ir.sizes import product
from kvport_exporter.ir.stateful import Attention


def join_single_heads(logits: Node) -> Node:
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
    """The fused attention of one head that `x` is, apart from its padding, and its packed projection."""
    shape = x.shape
    while isinstance(x, Reshape) or (isinstance(x, Narrow) and (x.axis, x.start, x.step) == (x.rank - 1, 0, 1)):
        if isinstance(x, Narrow) and product(x.shape[:-1]) != product(shape[:2]):
            return None
        x = x.x
    match x:
        case Attention(heads=1, projections=(Linear() as layer,)) if x.shape[:2] == shape[:2]:
            return x, layer
    return None
