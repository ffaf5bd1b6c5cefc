"""Joining heads that the model keeps in a module each."""

from dataclasses import replace

import torch

from kvport_exporter.ir import build, ops
from kvport_exporter.ir.node import Node, rewrite
from kvport_exporter.ir.packed import select_rows


def join_single_heads(logits: Node) -> Node:
    return rewrite(logits, _join)


def _join(joined: Node) -> Node | None:
    if joined.op is not ops.concat or joined.args[1] != joined.rank - 1 or joined.rank != 3:
        return None
    parts = joined.args[0]
    heads = [head for part in parts if (head := _single_head(part))]
    if len(heads) < len(parts) or len({part.shape for part in parts}) > 1:
        return None
    layers = [head.args[0][0] for head in heads]
    if len({(layer.args[0], *head.args[1:]) for layer, head in zip(layers, heads, strict=True)}) > 1:
        return None
    _, form, rotary = heads[0].args
    rows = torch.arange(len(heads) * 3 * form.width).reshape(len(heads), 3, -1).transpose(0, 1).flatten()
    if (weight := select_rows([layer.args[1].value for layer in layers], rows)) is None:
        return None
    packed = build.linear(layers[0].args[0], build.constant(weight), build.stacked_bias(layers, rows))
    leading, form = joined.shape[:2], replace(form, heads=len(heads), kv_heads=len(heads))
    every = heads[0].but(args=((packed,), form, rotary), shape=(*leading, form.heads * form.width))
    padded = build.reshape(every, (*leading, form.heads, form.width))
    return build.reshape(build.narrow(padded, 3, 0, parts[0].shape[-1]), joined.shape)


def _single_head(x: Node) -> Node | None:
    """The fused attention of one head that `x` is, apart from its padding."""
    shape = x.shape
    while x.op is ops.reshape or (x.op is ops.narrow and (x.args[1], x.args[2], x.args[4]) == (x.rank - 1, 0, 1)):
        x = x.args[0]
    is_packed_head = x.op is ops.attention and x.args[1].heads == 1 and len(x.args[0]) == 1
    return x if is_packed_head and x.shape[:2] == shape[:2] and x.args[0][0].op is ops.linear else None
