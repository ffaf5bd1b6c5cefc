"""Bringing a graph to one spelling: constants folded, repeats shared, idle steps gone."""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor

from kvport_exporter.ir import build, ops
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.node import Node, leaves, rewrite
from kvport_exporter.ir.sizes import is_symbolic


def simplify(output: Node) -> Node:
    shared = _Shared()

    def rule(node: Node) -> Node:
        if node in shared.settled:
            return node
        simpler = next(filter(None, (simplification(node) for simplification in _SIMPLIFICATIONS)), None)
        return shared.canonical(node) if simpler is None else settle(simpler)

    def settle(node: Node) -> Node:
        return node if node in shared.settled else rule(node.with_inputs(settle))

    return rewrite(output, rule)


class _Shared:
    """One node for each distinct computation, and for each distinct constant, as tied weights need."""

    def __init__(self) -> None:
        self.settled: set[Node] = set()
        self._computed: dict[Hashable, Node] = {}
        self._constants: dict[Hashable, list[Node]] = defaultdict(list)

    def canonical(self, node: Node) -> Node:
        if node.is_constant and isinstance(node.value, Tensor):
            alike = self._constants[_fingerprint(node.value)]
            found = next((other for other in alike if torch.equal(other.value, node.value)), node)
            if found is node:
                alike.append(node)
        else:
            found = self._computed.setdefault((node.op, node.args, node.shape, node.dtype), node)
        self.settled.add(found)
        return found


def _fingerprint(value: Tensor) -> Hashable:
    corner = value[tuple(slice(-3, None) for _ in value.shape)]
    return value.shape, value.dtype, str(corner.tolist())


def _fold(node: Node) -> Node | None:
    if node.is_constant or node.op in (ops.ids, ops.positions):
        return None
    if all(source.is_constant for source in node.inputs) and not any(map(is_symbolic, leaves(node.args))):
        return build.constant(evaluate(node, {}).resolve_conj().resolve_neg())
    return None


def _drop_idle(node: Node) -> Node | None:
    if node.op in (ops.reshape, ops.expand, ops.narrow, ops.cast):
        x = node.args[0]
        return x if (x.shape, x.dtype) == (node.shape, node.dtype) else None
    if node.op is ops.concat:
        parts = [part for part in node.args[0] if part.shape[node.args[1]] != 0] or node.args[0][:1]
        return build.concat(parts, node.args[1], node.origin) if len(parts) < max(len(node.args[0]), 2) else None
    if node.op in (torch.mul, torch.div, torch.add, torch.sub):
        x, other = node.args
        neutral = 1 if node.op in (torch.mul, torch.div) else 0
        return x if other.is_constant and x.shape == node.shape and bool((other.value == neutral).all()) else None
    return None


def _merge_layout(node: Node) -> Node | None:
    if node.op is ops.reshape and node.args[0].op is ops.reshape:
        return build.reshape(node.args[0].args[0], node.shape)
    if node.op is not ops.permute:
        return None
    x, order = node.args
    if x.op is ops.permute:
        return build.permute(x.args[0], [x.args[1][axis] for axis in order])
    moved = [axis for axis in order if x.shape[axis] != 1]
    return build.reshape(x, node.shape) if moved == sorted(moved) else None


def _read_back(node: Node) -> Node | None:
    """A slice that is exactly one part of a concatenation, as when a model writes to a buffer and reads it again."""
    if node.op is not ops.narrow or node.args[0].op is not ops.concat:
        return None
    joined, axis, start, stop, step = node.args
    parts, joined_axis = joined.args
    if joined_axis != axis:
        return None
    offset = 0
    for part in parts:
        if (start, stop, step) == (offset, offset + part.shape[axis], 1):
            return part
        offset += part.shape[axis]
    return None


def _as_linear(node: Node) -> Node | None:
    """A product with a constant matrix, however it was written."""
    if node.op is not ops.matmul or node.dtype != torch.float32:
        return None
    x, weight = node.args
    if not weight.is_constant or any(size != 1 for size in weight.shape[:-2]):
        return None
    matrix = build.constant(weight.value.reshape(weight.shape[-2:]).T)
    return build.reshape(build.linear(x, matrix, None), node.shape)


def _around_linear(node: Node) -> Node | None:
    """Move reshapes of the leading axes after a linear layer, and a bias into it."""
    if node.op is ops.linear:
        x, weight, bias = node.args
        if x.op is ops.reshape and x.args[0].shape[-1:] == x.shape[-1:]:
            return build.reshape(build.linear(x.args[0], weight, bias), node.shape)
    if node.op is torch.add:
        bias, y = sorted(node.args, key=lambda arg: not arg.is_constant)
        layer = y.args[0] if y.op is ops.reshape else y
        fits = bias.is_constant and y.shape == node.shape and bias.shape[-1:] == y.shape[-1:] == layer.shape[-1:]
        if fits and layer.op is ops.linear and layer.args[2] is None and bias.value.numel() == y.shape[-1]:
            return build.reshape(
                build.linear(layer.args[0], layer.args[1], build.constant(bias.value.flatten())), node.shape
            )
    return None


_SIMPLIFICATIONS = (_fold, _drop_idle, _merge_layout, _read_back, _as_linear, _around_linear)
