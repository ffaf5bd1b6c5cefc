"""Attention and its state. Position p of a sequence is always kept in slot p, so past and present can be one buffer."""

from typing import Any

import torch

from kvport.kernels import DOMAIN, MAX_HEAD_WIDTH
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL
from kvport_exporter.ir.stateful import AppendToCache, Attention
from kvport_exporter.onnx.builder import MICROSOFT, Builder
from kvport_exporter.onnx.registry import lowers

_ROLES = ("key", "value")


@lowers(Attention)
def _attention(b: Builder, node: Attention) -> str:
    dtype = b.dtype(node)
    names = [b.value(x, dtype) for x in node.projections]
    tables = [b.value(table, dtype) for table in node.rotary]
    is_too_wide = node.width > (b.target.limits.widest_head or node.width)
    if b.target.standard_ops or is_too_wide or ((node.bias or node.sinks) and not b.target.limits.takes_attention_bias):
        return _in_standard_operators(b, node, names)
    stored = torch.int8 if node.cache_scales else dtype
    key, value = (b.growing_state(role, node.kv_heads, node.width, stored, node, node.capacity) for role in _ROLES)
    lengths = b.op("ReduceSum", "attention_mask", b.size(1), keepdims=0)
    last, total = (b.cast(name, torch.int32) for name in (b.op("Sub", lengths, b.literal(1)), b.scalar(TOTAL)))
    form = node.weighting
    attributes: dict[str, Any] = {
        "num_heads": node.heads,
        "kv_num_heads": node.kv_heads,
        "scale": float(form.scale),
        "do_rotary": int(bool(tables)),
    }
    outputs = [None, key.output, value.output]
    if b.target.is_plain_cpu and not (node.bias or node.sinks or node.capacity) and node.width <= MAX_HEAD_WIDTH:
        qkv = names[0] if len(names) == 1 else b.op("Concat", *names, axis=2)
        inputs = [qkv, key.input, value.input, last, total, *map(b.value, node.cache_scales), *tables]
        kind = "CachedAttentionInt8" if node.cache_scales else "CachedAttention"
        limits: dict[str, Any] = {"softcap": float(form.softcap or 0), "local_window_size": form.window or -1}
        return b.several(kind, inputs, outputs, DOMAIN, **attributes, **limits)[0]
    inputs = [*(*names, "", "")[:3], key.input, value.input, last, total, *(tables or ["", ""]), ""]
    inputs += [b.value(node.bias, dtype), b.value(node.sinks, dtype), *map(b.value, node.cache_scales)]
    cache: dict[str, object] = {"sliding_window_cache": 1} if node.capacity else {}
    if node.cache_scales:
        cache |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
    limits = {"softcap": form.softcap, "local_window_size": form.window}
    return b.several("GroupQueryAttention", inputs, outputs, MICROSOFT, **attributes, **limits, **cache)[0]


def _in_standard_operators(b: Builder, node: Attention, names: list[str]) -> str:
    form, rotary = node.weighting, node.rotary
    groups, each, width, dtype = node.kv_heads, node.heads // node.kv_heads, node.width, b.dtype(node)
    if len(names) == 1:
        sizes = b.literal([node.heads * width, groups * width, groups * width])
        names = b.several("Split", [names[0], sizes], [None] * 3, axis=2)
    q, k, v = (
        b.op("Transpose", b.reshape(name, (BATCH, LENGTH, heads, width)), perm=[0, 2, 1, 3])
        for name, heads in zip(names, (node.heads, groups, groups), strict=True)
    )
    if rotary:
        q, k = (_rotated(b, x, width, rotary, dtype) for x in (q, k))
    k, v = (
        b.op("Unsqueeze", _with_past(b, x, role, groups, width, node), b.size(2))
        for x, role in ((k, "key"), (v, "value"))
    )
    q = b.op(
        "Mul", b.reshape(q, (BATCH, groups, each, LENGTH, width)), b.literal(form.scale / (form.softcap or 1), dtype)
    )
    scores = b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 2, 4, 3]))
    if form.softcap:
        scores = b.op("Mul", b.op("Tanh", scores), b.literal(form.softcap, dtype))
    if node.bias:
        scores = b.op("Add", scores, b.reshape(b.value(node.bias, dtype), (BATCH, groups, each, LENGTH, TOTAL)))
    scores = b.op("Where", _visible(b, form.window), scores, b.literal(-torch.inf, dtype))
    if node.sinks:
        sinks = b.reshape(b.value(node.sinks, dtype), (groups, each, 1, 1))
        scores = b.op("Concat", scores, b.op("Expand", sinks, b.shape((BATCH, groups, each, LENGTH, 1))), axis=4)
    weights = b.op("Softmax", scores, axis=-1)
    weights = b.narrow(weights, 4, 0, TOTAL) if node.sinks else weights
    return b.reshape(b.op("Transpose", b.op("MatMul", weights, v), perm=[0, 3, 1, 2, 4]), node.shape)


def _rotated(b: Builder, x: str, width: int, rotary: tuple[Node, ...], dtype: torch.dtype) -> str:
    half = rotary[0].shape[1]
    cos, sin = (b.op("Unsqueeze", b.op("Gather", b.value(table, dtype), "position_ids"), b.size(1)) for table in rotary)
    first, second = b.narrow(x, 3, 0, half), b.narrow(x, 3, half, 2 * half)
    parts = [
        b.op("Sub", b.op("Mul", first, cos), b.op("Mul", second, sin)),
        b.op("Add", b.op("Mul", first, sin), b.op("Mul", second, cos)),
    ]
    return b.op("Concat", *parts, *([b.narrow(x, 3, 2 * half, width)] if 2 * half < width else []), axis=3)


def _visible(b: Builder, window: int | None) -> str:
    keys = b.op("Range", b.literal(0), b.scalar(TOTAL), b.literal(1))
    distance = b.op("Sub", b.reshape("position_ids", (BATCH, 1, 1, LENGTH, 1)), keys)
    earlier = b.op("GreaterOrEqual", distance, b.literal(0))
    return earlier if window is None else b.op("And", earlier, b.op("Less", distance, b.literal(window)))


@lowers(AppendToCache)
def _remember(b: Builder, node: AppendToCache) -> str:
    """`lay_out_states` has laid it out as [batch, heads, length, width]."""
    return _with_past(b, b.value(node.x), node.role, node.shape[1], node.shape[3], node)


def _with_past(b: Builder, new: str, role: str, heads: int, width: int, node: Node) -> str:
    dtype = b.dtype(node)
    state = b.growing_state(role, heads, width, dtype, node)
    missing = b.op("Max", b.op("Sub", b.size(TOTAL), b.dimension(state.input, 2)), b.size(0))
    room = b.op("Pad", state.input, b.op("Concat", b.literal([0] * 6), missing, b.size(0), axis=0))
    slots = b.op("Expand", b.reshape("position_ids", (BATCH, 1, LENGTH, 1)), b.shape((BATCH, heads, LENGTH, width)))
    b.several("ScatterElements", [room, slots, new], [state.output], axis=2)
    # A shorter sequence's unused slots may hold anything, and a weight of zero does not cancel a NaN.
    used = b.reshape(b.cast("attention_mask", torch.bool), (BATCH, 1, TOTAL, 1))
    return b.op("Where", used, b.narrow(state.output, 2, 0, TOTAL), b.literal(0.0, dtype))
