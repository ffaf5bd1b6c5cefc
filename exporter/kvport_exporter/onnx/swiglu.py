"""Joins a small quantized MLP's gate and up projections, for kvport's own SwiGLU kernel.

    silu(Linear(x, gate)) * Linear(x, up)        becomes        SwiGLU(Linear(x, concat(gate, up)))

Four nodes become two. That gains only where a product takes little longer than starting a node does.
"""

import torch

from kvport.kernels import DOMAIN
from kvport_exporter.ir import build
from kvport_exporter.ir.graph import substitute, users, walk
from kvport_exporter.ir.layers import Linear, SwiGLU
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Constant, kind_of
from kvport_exporter.ir.packed import Packed, select_rows
from kvport_exporter.onnx.builder import Builder
from kvport_exporter.onnx.registry import lowers

_MOST_WEIGHTS = 1 << 22  # Of one projection.


def with_swiglu(logits: Node) -> Node:
    """Replace each gated product whose two projections are packed alike, and serve nothing else."""
    used_by, found = users(logits), {}
    for node in walk(logits):
        if kind_of(node) != "mul":
            continue
        for active, up in (node.inputs, node.inputs[::-1]):
            gate = active.inputs[0] if kind_of(active) == "silu" else None
            if isinstance(gate, Linear) and isinstance(up, Linear) and gate is not up:
                is_private = all(len(used_by[x]) == 1 for x in (active, gate, up, gate.weight, up.weight))
                if is_private and (both := _joined(gate, up)):
                    found[node] = SwiGLU(both)
    return substitute(logits, found)


def _joined(gate: Linear, up: Linear) -> Linear | None:
    """Return one layer with the outputs of both, if they are small and packed alike."""
    first, second = gate.weight.value, up.weight.value
    if not (isinstance(first, Packed) and isinstance(second, Packed)) or first.codes.numel() > _MOST_WEIGHTS:
        return None
    is_alike = first.shape == second.shape and first.exact_activations == second.exact_activations
    if not (is_alike and gate.x is up.x and gate.dtype == torch.float32):
        return None
    rows = torch.arange(2 * first.shape[0])
    weight = select_rows([first, second], rows)
    return None if weight is None else Linear(gate.x, Constant(weight), build.stacked_bias([gate, up], rows))


@lowers(SwiGLU)
def _swiglu(b: Builder, node: SwiGLU) -> str:
    return b.op("SwiGLU", b.value(node.x), domain=DOMAIN)
