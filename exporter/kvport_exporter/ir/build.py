"""Makes nodes, and leaves out those that would do nothing."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Cast, Concat, Constant, Expand, Narrow, Permute, Reshape, Unary
from kvport_exporter.ir.sizes import Size, canonical


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    """Return `x` reshaped."""
    shape = tuple(map(canonical, shape))
    return x if shape == x.shape else Reshape(x, shape)


def expand(x: Node, shape: Sequence[Size]) -> Node:
    """Return `x` broadcast to a shape."""
    shape = tuple(map(canonical, shape))
    return x if shape == x.shape else Expand(x, shape)


def permute(x: Node, order: Sequence[int]) -> Node:
    """Return `x` with its axes in this order."""
    return x if list(order) == list(range(x.rank)) else Permute(x, tuple(order))


def move(x: Node, source: int, target: int) -> Node:
    """Return `x` with one axis moved, as by `movedim`."""
    order = list(range(x.rank))
    order.insert(target, order.pop(source))
    return permute(x, order)


def with_rank(x: Node, rank: int) -> Node:
    """Return `x` with leading axes of size 1, up to this rank."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def narrow(x: Node, axis: int, start: Size, stop: Size) -> Node:
    """Return the entries of `x` from `start` up to `stop` along an axis."""
    return Narrow(x, axis, canonical(start), canonical(stop))


def concat(parts: Sequence[Node], axis: int) -> Node:
    """Return the parts joined along an axis."""
    return parts[0] if len(parts) == 1 else Concat(tuple(parts), axis)


def cast(x: Node, dtype: torch.dtype) -> Node:
    """Return `x` converted to a type."""
    return x if x.dtype == dtype else Cast(x, dtype)


def number(value: Any, dtype: torch.dtype = torch.float32) -> Constant:
    """Return a constant made from a Python value."""
    return Constant(torch.tensor(value, dtype=dtype))


def full(shape: Sequence[Size], value: Any, dtype: torch.dtype = torch.float32) -> Node:
    """Return a tensor that has one value everywhere."""
    return expand(number(value, dtype), shape)


def binary(kind: str, a: Node, b: Node | float) -> Node:
    """Return an elementwise operator on two nodes, or on a node and a number."""
    return Binary(kind, a, b if isinstance(b, Node) else number(b, a.dtype))


add, sub, mul, div = (partial(binary, kind) for kind in ("add", "sub", "mul", "div"))


def log_add_exp(a: Node, b: Node) -> Node:
    """Return log(exp(a) + exp(b)), without overflow."""
    top = binary("maximum", Binary("maximum", a, b), torch.finfo(a.dtype).min)
    return add(top, Unary("log", add(*(Unary("exp", sub(x, top)) for x in (a, b)))))


def stacked_bias(layers: Sequence[Linear], rows: torch.Tensor) -> Constant | None:
    """Return the biases for these rows of the layers' stacked weights, or None if all are 0. Row −1 has none."""
    biases = [torch.zeros(layer.shape[-1]) if layer.bias is None else layer.bias.value for layer in layers]
    bias = torch.cat([*biases, torch.zeros(1)])[rows]
    return Constant(bias) if bias.any() else None
