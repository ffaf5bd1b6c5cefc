"""Bounds attention's scores for every input, from the weights.

z = Norm(x)                         before its gain and bias, a norm's output is no longer than r = sqrt(width)
q = z @ Q + q0,  k = z' @ K + k0    the maps of each head are read by running them on the unit vectors

|q · k|  ≤  r² ‖Q Kᵀ‖ + r ‖Q k0‖ + r ‖K q0‖ + |q0 · k0|
"""

from math import inf

import torch
from torch import Tensor

from kvport_exporter.ir.evaluate import measure, prefill_sizes
from kvport_exporter.ir.graph import subgraph, walk
from kvport_exporter.ir.layers import Linear, Norm
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.ops import Layout, Matmul, Narrow, PositionIds, kind_of
from kvport_exporter.ir.sizes import BATCH, LENGTH, TOTAL, is_symbolic, product, resolve, resolve_shape
from kvport_exporter.ir.stateful import AppendToCache


def largest_score(scores: Matmul) -> float:
    """Return a bound on the size of a product of queries and keys, or infinity unless both are projections of norms."""
    if (scores.a.shape[-2], scores.b.shape[-1]) != (LENGTH, TOTAL):
        return inf
    if (queries := _on_unit_vectors(scores.a)) is None or (keys := _on_unit_vectors(scores.b)) is None:
        return inf
    (q0, q), (k0, k) = ((x[..., :1, :], x[..., 1:, :] - x[..., :1, :]) for x in (queries, keys.mT))
    q, k = (torch.linalg.qr(x, mode="r").R * x.shape[-2] ** 0.5 for x in (q, k))  # Small, with the same norms.
    return float(sum(torch.linalg.matrix_norm(a @ b.mT, 2) for a in (q, q0) for b in (k, k0)).max())  # type: ignore[union-attr]


def _on_unit_vectors(projected: Node) -> Tensor | None:
    """Evaluate an affine map of a norm's output, with zero as the first token and each unit vector as another."""
    _, stops = subgraph(projected, _is_affine)
    norm, *others = [stop for stop in stops if stop.data_dependent] or stops
    if others or not isinstance(norm, Norm) or resolve(product(norm.shape[:-1]), {BATCH: 1}) != LENGTH:
        return None
    tables = [node for stop in stops if stop is not norm for node in walk(stop)]
    if any(isinstance(node, PositionIds) or any(map(is_symbolic, leaves(node.field_values))) for node in tables):
        return None
    width = norm.shape[-1]
    tokens = torch.cat([torch.zeros(1, width), torch.eye(width)]).double() * norm.weight.value
    tokens = tokens if norm.bias is None else tokens + norm.bias.value
    sizes = prefill_sizes(1, width + 1)
    values = measure(projected, sizes, {norm: tokens.reshape(resolve_shape(norm.shape, sizes))})
    return values if values.isfinite().all() else None


def _is_affine(node: Node) -> bool:
    """Return whether the node is an affine function of one token's activations."""
    varying = [x for x in node.inputs if x.data_dependent]
    if isinstance(node, Narrow):
        return bool(varying) and not is_symbolic(node.x.shape[node.axis])
    is_arithmetic = kind_of(node) in ("add", "sub", "mul") or (kind_of(node) == "div" and varying == [node.inputs[0]])
    return len(varying) == 1 and (is_arithmetic or isinstance(node, Layout | Linear | AppendToCache))
