"""Lowers attention and its KV cache. Position p is always at index p, so past and present can be one buffer."""

from typing import Any

import torch

from kvport.kernels import DOMAIN, MAX_HEAD_WIDTH
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL
from kvport_exporter.ir.stateful import AppendToCache, Attention
from kvport_exporter.onnx.builder import MICROSOFT, Builder, Target, tensor_type
from kvport_exporter.onnx.limits import AMPERE
from kvport_exporter.onnx.registry import lowers

_ROLES = ("key", "value")


@lowers(Attention)
def _attention(b: Builder, node: Attention) -> str:
    """Write attention as kvport's own kernel, or else as GroupQueryAttention, or else in standard operators."""
    dtype = b.dtype(node)
    projections = [b.value(x, dtype) for x in node.projections]
    if not _has_fused_kernel(b.target, node):
        return _in_standard_operators(b, node, projections)
    tables = [b.value(table, dtype) for table in node.rotary]
    stored = torch.int8 if node.cache_scales else dtype
    key, value = (b.growing_state(role, node.kv_heads, node.width, stored, node, node.capacity) for role in _ROLES)
    mask = "attention_mask" if b.target.is_for_other_runtimes else b.on_host("attention_mask", TOTAL)
    lengths = b.op("ReduceSum", mask, b.size(1), keepdims=0)
    last, total = (b.cast(name, torch.int32) for name in (b.op("Sub", lengths, b.literal(1)), b.scalar(TOTAL)))
    weighting, outputs = node.weighting, [None, key.output, value.output]
    attributes: dict[str, Any] = {
        "num_heads": node.heads,
        "kv_num_heads": node.kv_heads,
        "scale": float(weighting.scale),
        "do_rotary": int(bool(tables)),
    }
    if b.target.is_plain_cpu and not (node.bias or node.sinks or node.capacity) and node.width <= MAX_HEAD_WIDTH:
        qkv = projections[0] if len(projections) == 1 else b.op("Concat", *projections, axis=2)
        inputs = [qkv, key.input, value.input, last, total, *map(b.value, node.cache_scales), *tables]
        kind = "CachedAttentionInt8" if node.cache_scales else "CachedAttention"
        attributes |= {"softcap": float(weighting.softcap or 0), "local_window_size": weighting.window or -1}
        return b.several(kind, inputs, outputs, DOMAIN, **attributes)[0]
    inputs = [*(*projections, "", "")[:3], key.input, value.input, last, total, *(tables or ["", ""]), ""]
    inputs += [b.value(node.bias, dtype), b.value(node.sinks, dtype), *map(b.value, node.cache_scales)]
    attributes |= {"softcap": weighting.softcap, "local_window_size": weighting.window}
    if node.capacity:
        attributes["sliding_window_cache"] = 1
    if node.cache_scales:
        attributes |= {"k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL", "kv_cache_bit_width": 8}
    if node.sinks:  # Older cards get a kernel that silently takes every sink to be zero.
        b.require_cuda_capability(AMPERE)
    return b.several("GroupQueryAttention", inputs, outputs, MICROSOFT, **attributes)[0]


def _has_fused_kernel(target: Target, node: Attention) -> bool:
    limits = target.limits
    if target.standard_ops or node.width > limits.widest_head:
        return False
    if node.sinks and target.cuda and target.portable:  # Other runtimes would not check the card.
        return False
    takes_sinks = node.width <= limits.widest_head_with_sinks and (limits.takes_bias_with_sinks or not node.bias)
    return takes_sinks or not node.sinks


def _in_standard_operators(b: Builder, node: Attention, projections: list[str]) -> str:
    """Write attention in stock operators. Heads that share a KV head are rows of one product, so no key repeats."""
    weighting, width, dtype = node.weighting, node.width, b.dtype(node)
    groups, group_size = node.kv_heads, node.heads // node.kv_heads
    if len(projections) == 1:
        sizes = b.literal([node.heads * width, groups * width, groups * width])
        projections = b.several("Split", [projections[0], sizes], [None] * 3, axis=2)
    q, k, v = (
        b.op("Transpose", b.reshape(name, (BATCH, LENGTH, heads, width)), perm=[0, 2, 1, 3])
        for name, heads in zip(projections, (node.heads, groups, groups), strict=True)
    )
    if node.rotary:
        q, k = (_with_rope(b, x, width, node.rotary, dtype) for x in (q, k))
    k, v = (_appended(b, x, role, groups, width, node) for x, role in zip((k, v), _ROLES, strict=True))
    by_group, by_head = (BATCH, groups, group_size * LENGTH), (BATCH, node.heads, LENGTH)
    q = b.op("Mul", b.reshape(q, (*by_group, width)), b.literal(weighting.scale / (weighting.softcap or 1), dtype))
    scores = b.reshape(b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2])), (*by_head, TOTAL))
    if weighting.softcap:
        scores = b.op("Mul", b.op("Tanh", scores), b.literal(weighting.softcap, dtype))
    if node.bias:
        scores = b.op("Add", scores, b.value(node.bias, dtype))
    scores = b.op("Where", _causal_mask(b, weighting.window), scores, b.literal(-torch.inf, dtype))
    if node.sinks:
        sinks = b.op("Expand", b.reshape(b.value(node.sinks, dtype), (node.heads, 1, 1)), b.shape((*by_head, 1)))
        weights = b.narrow(b.op("Softmax", b.op("Concat", scores, sinks, axis=3), axis=-1), 3, 0, TOTAL)
    else:
        weights = b.op("Softmax", scores, axis=-1)
    mixed = b.op("MatMul", b.reshape(weights, (*by_group, TOTAL)), _without_padding(b, v, dtype))
    return b.reshape(b.op("Transpose", b.reshape(mixed, (*by_head, width)), perm=[0, 2, 1, 3]), node.shape)


def _with_rope(b: Builder, x: str, width: int, rotary: tuple[Node, ...], dtype: torch.dtype) -> str:
    half = rotary[0].shape[1]
    cos, sin = (b.op("Unsqueeze", b.op("Gather", b.value(table, dtype), "position_ids"), b.size(1)) for table in rotary)
    first, second = b.narrow(x, 3, 0, half), b.narrow(x, 3, half, 2 * half)
    parts = [
        b.op("Sub", b.op("Mul", first, cos), b.op("Mul", second, sin)),
        b.op("Add", b.op("Mul", first, sin), b.op("Mul", second, cos)),
    ]
    if 2 * half < width:
        parts.append(b.narrow(x, 3, 2 * half, width))
    return b.op("Concat", *parts, axis=3)


def _causal_mask(b: Builder, window: int | None) -> str:
    """Return [batch, 1, length, total], true where a query sees a key."""
    keys = b.op("Range", b.literal(0), b.scalar(TOTAL), b.literal(1))
    distance = b.op("Sub", b.reshape("position_ids", (BATCH, 1, LENGTH, 1)), keys)
    earlier = b.op("GreaterOrEqual", distance, b.literal(0))
    return earlier if window is None else b.op("And", earlier, b.op("Less", distance, b.literal(window)))


@lowers(AppendToCache)
def _append_to_cache(b: Builder, node: AppendToCache) -> str:
    """Append to a growing state. `lay_out_states` has laid the operand out as [batch, heads, length, width]."""
    whole = _appended(b, b.value(node.x), node.role, node.shape[1], node.shape[3], node)
    return _without_padding(b, whole, b.dtype(node))


def _appended(b: Builder, new: str, role: str, heads: int, width: int, node: Node) -> str:
    """Write the new positions into a growing state, and return all `TOTAL` positions of it.

    A past that is too short is padded first. Padding copies it, even by nothing, so that is done in a branch: where
    past and present are one buffer, only the new positions are then written. Files for other runtimes have no branch.
    """
    dtype = b.dtype(node)
    state = b.growing_state(role, heads, width, dtype, node)
    places = b.op("Expand", b.reshape("position_ids", (BATCH, 1, LENGTH, 1)), b.shape((BATCH, heads, LENGTH, width)))

    def missing() -> str:
        return b.op("Sub", b.size(TOTAL), b.dimension(state.input, 2))

    def padded() -> str:
        pads = b.op("Concat", b.literal([0] * 6), b.op("Max", missing(), b.size(0)), b.size(0), axis=0)
        return b.op("Pad", state.input, pads)

    def written(past: str, output: str | None = None) -> str:
        return b.several("ScatterElements", [past, places, new], [output], axis=2)[0]

    if b.target.is_for_other_runtimes:
        written(padded(), state.output)
    else:
        is_short = b.op("Greater", missing(), b.size(0))
        b.branch(is_short, lambda: written(padded()), lambda: written(state.input), tensor_type(dtype), state.output)
    return b.narrow(state.output, 2, 0, TOTAL)


def _without_padding(b: Builder, cached: str, dtype: torch.dtype) -> str:
    """Zero the positions past each sequence's end. They may hold anything, and a weight of zero does not cancel NaN."""
    used = b.reshape(b.cast("attention_mask", torch.bool), (BATCH, 1, TOTAL, 1))
    return b.op("Where", used, cached, b.literal(0.0, dtype))
