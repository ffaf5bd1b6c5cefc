"""Fuses layer norms and RMS norms, with whatever scale and shift follow them.

    x * rsqrt(mean(x * x) + 1e-6) * (1 + weight)        becomes        Norm(x, 1 + weight, epsilon=1e-6)

A norm is linear in each channel, given the sums of the channels and of their squares. Ops of that form can do nothing
special for one channel that stands out, so samples of many magnitudes show which norm they are.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import agree, measure, noise
from kvport_exporter.ir.graph import subgraph, substitute, users, walk
from kvport_exporter.ir.layers import Norm, normalized
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Cast, Constant, Elementwise, Expand, Reduce, Reshape, kind_of, scalar_value
from kvport_exporter.ir.sizes import is_symbolic, resolve_shape

_NO_EPSILON = 1e-30  # Stands in for none. It changes no float32 result but that of an all-zero row.
_FLOOR = 1e-8
_MAX_OPS = 64


def fuse_norms(logits: Node) -> Node:
    """Replace each norm that is spelt out around a sum or mean over the channels."""
    used_by = users(logits)
    found: dict[Node, Node] = {}
    seen: set[Node] = set()
    for node in walk(logits):
        if node in seen or not (node.data_dependent and _sums_channels(node)):
            continue
        for x in _possible_inputs(node):
            if norm := _furthest_norm(x, used_by):
                end, found[end] = norm[0], norm[1]
                seen.update(subgraph(end, lambda inner, x=x: inner is not x)[0])  # type: ignore[misc]
                break
    return substitute(logits, found)


def _sums_channels(node: Node) -> bool:
    if not isinstance(node, Reduce) or node.kind not in ("sum", "mean") or node.dtype != torch.float32:
        return False
    return node.axis == node.rank - 1 and not is_symbolic(node.x.shape[-1])


def _possible_inputs(reduction: Node) -> list[Node]:
    """Return the tensor that is summed, and those of which it is an elementwise function."""
    chain = list(reduction.inputs)
    while isinstance(chain[-1], Elementwise):
        if len(sources := {x for x in chain[-1].inputs if not isinstance(x, Constant)}) != 1:
            break
        chain.append(sources.pop())
    return [x for x in chain[:3] if x.shape == chain[0].shape and x.dtype == torch.float32]


def _furthest_norm(x: Node, used_by: dict[Node, list[Node]]) -> tuple[Node, Node] | None:
    """Return the last node that is a norm of x, and its fused form."""
    reached, degrees = [x], {x: 1}
    summed: set[Node] = set()
    waiting: dict[Node, int] = defaultdict(int)
    for source in reached:  # Grows as it goes, in an order that puts inputs first.
        for node in used_by[source]:
            waiting[node] += 1
            is_ready = waiting[node] == len({one for one in node.inputs if not _is_per_channel(one)})
            if is_ready and len(reached) < _MAX_OPS and (degree := _degree(node, x, degrees)) is not None:
                reached.append(node)
                degrees[node] = degree
                if isinstance(node, Reduce) or summed.intersection(node.inputs):
                    summed.add(node)
    ends = [
        node
        for node in reversed(reached)
        if node in summed and (node.shape, node.dtype, degrees[node]) == (x.shape, x.dtype, 1)
    ]
    return next(((end, norm) for end in ends if (norm := _recognise(end, x))), None)


def _is_per_channel(node: Node) -> bool:
    return isinstance(node, Constant) and all(size == 1 for size in node.shape[:-1])


def _degree(node: Node, x: Node, degrees: dict[Node, int]) -> int | None:
    """Return the node's degree as a polynomial in one channel of x, or None for an op that no norm has.

    Sums over the channels have degree 0. Only they may be under a root, or in a divisor.
    """
    inputs, kind = [degrees.get(one, 0) for one in node.inputs], kind_of(node)
    if isinstance(node, Reshape):
        return 0 if node.shape in (x.shape[:-1], (*x.shape[:-1], 1)) and x.shape[-1] != 1 else None
    if _sums_channels(node):
        return 0
    if isinstance(node, Cast):
        return inputs[0] if node.dtype in (torch.float32, torch.float64) else None
    if kind in ("add", "sub", "neg") or (isinstance(node, Expand) and node.shape == x.shape):
        return max(inputs)
    if kind == "mul" or (kind == "pow" and scalar_value(node.inputs[1]) == 2):
        degree = sum(inputs) if kind == "mul" else 2 * inputs[0]
        return degree if degree <= 2 else None
    if kind == "maximum":  # A floor under the divisor, which only keeps 0 / 0 away.
        return 0 if not any(inputs) and any(0 < (scalar_value(one) or 0) <= _FLOOR for one in node.inputs) else None
    if kind == "div":
        return None if inputs[1] else inputs[0]
    is_root = kind in ("sqrt", "reciprocal") or (kind == "pow" and scalar_value(node.inputs[1]) in (0.5, -0.5, -1))
    return 0 if is_root and not inputs[0] else None


def _recognise(end: Node, x: Node) -> Node | None:
    """Return the `Norm` that `end` computes from x, if there is one."""
    sizes = {part: 2 for size in x.shape if is_symbolic(size) for part in size.free_symbols}
    shape = resolve_shape(x.shape, sizes)
    rows, width = math.prod(shape[:-1]), shape[-1]
    count = rows * math.ceil(24 / rows)
    # Faint rows show the epsilon and where it is added; rows off centre show whether the mean is removed.
    inputs = (noise(count, width) + noise(count, 1)) * torch.logspace(-9, 5, count, dtype=torch.float64)[:, None]
    outputs = torch.cat(
        [measure(end, sizes, {x: part.reshape(shape)}).reshape(rows, width) for part in inputs.split(rows)]
    )
    small = [scalar_value(one) or 0 for one in subgraph(end, lambda node: node is not x)[0]]
    epsilons = [value / share for value in small if 0 < value < 0.1 for share in (1, width)]
    for centred in (False, True):
        for epsilon in [*epsilons, _NO_EPSILON]:
            if affine := _fit(normalized(inputs, torch.ones(width).double(), None, epsilon, centred), outputs):
                return _norm(x, *affine, epsilon, centred)
    return None


def _fit(normal: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor] | None:
    """Fit each channel's scale and shift by least squares. Return None unless they explain the outputs."""
    spread = normal - normal.mean(0)
    weight = (spread * outputs).sum(0) / spread.square().sum(0)
    bias = (outputs - normal * weight).mean(0)
    return (weight, bias) if agree(normal * weight + bias, outputs) else None


def _norm(x: Node, weight: Tensor, bias: Tensor, epsilon: float, centred: bool) -> Node:
    shift = None if bias.abs().max() < 1e-9 else Constant(bias.float())
    norm = Norm(x, Constant(weight.float()), shift if centred else None, epsilon, centred)
    return norm if centred or shift is None else build.add(norm, shift)
