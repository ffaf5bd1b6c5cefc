"""Gives fused attention an int8 KV cache, with a calibrated scale for each channel."""

from typing import Any

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import on_tokens
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node, Values
from kvport_exporter.ir.ops import Constant, PositionIds
from kvport_exporter.ir.stateful import Attention
from kvport_exporter.progress import Progress, counting

_HEADROOM = 1.5  # Over the largest value in the samples. A larger one is clipped.
_WINDOW_ALIGNMENT = 16  # The kernel drops old keys only from heads whose width is a multiple of this.
_LEAST_RANGE = 0.05  # As a share of the head's mean range: the samples may never have activated a channel.


def with_int8_cache(logits: Node, batches: list[Tensor], context: int, slack: int, progress: Progress) -> Node:
    """Measure the range of keys and values on the batches, and give each attention node the scales that cover it.

    A layer with a sliding window then caches only that window, and `slack` more positions.
    """
    largest: dict[Node, Tensor] = {
        node: torch.zeros(2, node.kv_heads, node.width) for node in walk(logits) if isinstance(node, Attention)
    }

    def measure(node: Node, value: Values) -> Any:
        if isinstance(node, Attention):
            torch.maximum(largest[node], _largest(node, value), out=largest[node])
        return node.compute(value)

    for ids in counting(batches, "Measuring keys and values", progress):
        on_tokens(logits, ids).finish(measure)
    # Keys that are rotated or scaled before the kernel reach other values at far positions.
    for ids in batches if any(map(_reads_positions, largest)) else ():
        spread = torch.linspace(0, context - 1, ids.numel()).long().view(ids.shape[::-1]).T
        on_tokens(logits, ids, spread).finish(measure)
    done: dict[Node, Node] = {}
    for node in walk(logits):
        done[node] = node.with_inputs(done.__getitem__)
        if isinstance(node, Attention):
            ranges = largest[node].maximum(_LEAST_RANGE * largest[node].mean(2, keepdim=True)).clamp(min=1e-12)
            scales = tuple(Constant(one[None, :, None]) for one in ranges * (_HEADROOM / 127))
            kept = (node.weighting.window or context) + slack
            drops_old_keys = kept < context and not node.width % _WINDOW_ALIGNMENT
            done[node] = done[node].replace(cache_scales=scales, capacity=kept if drops_old_keys else None)
    return done[logits]


def _reads_positions(attention: Node) -> bool:
    """Return whether a table of positions enters the keys or values, in this layer or an earlier one."""
    reached = walk(attention, lambda node: node.projections if isinstance(node, Attention) else node.inputs)
    return any(isinstance(node, PositionIds) for node in reached)


def _largest(node: Attention, value: Values) -> Tensor:
    """Return the largest key and the largest value of each channel, [2, heads, width].

    At some position RoPE puts the whole length of a pair of channels into one of them, so both get that length.
    """
    heads = torch.cat([value(x) for x in node.projections], -1).flatten(0, 1).unflatten(1, (-1, node.width))
    keys, values = heads[:, node.heads :].abs().chunk(2, 1)
    if node.rotary:
        cos, sin = (value.stored(table)[0] for table in node.rotary)
        pairs = keys[..., : 2 * len(cos)]
        pairs[:] = (torch.hypot(*pairs.chunk(2, -1)) * torch.hypot(cos, sin)).repeat(1, 1, 2)
    return torch.stack([keys.amax(0), values.amax(0)])
