"""Making nodes, with their shapes worked out."""

from collections.abc import Sequence

import torch

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node, Op
from kvport_exporter.ir.packed import Matrix, Packed
from kvport_exporter.ir.sizes import BATCH, LENGTH, Shape, Size, axes_with, has, plain, product, quotient


def constant(value: Matrix) -> Node:
    return Node(ops.constant, (value,), tuple(value.shape), torch.float32 if isinstance(value, Packed) else value.dtype)


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    shape = tuple(map(plain, shape))
    return x if shape == x.shape else Node(ops.reshape, (x, shape), shape, x.dtype, x.origin)


def expand(x: Node, shape: Sequence[Size]) -> Node:
    shape = tuple(map(plain, shape))
    return x if shape == x.shape else Node(ops.expand, (x, shape), shape, x.dtype, x.origin)


def permute(x: Node, order: Sequence[int]) -> Node:
    if list(order) == list(range(x.rank)):
        return x
    return Node(ops.permute, (x, tuple(order)), tuple(x.shape[axis] for axis in order), x.dtype, x.origin)


def move(x: Node, source: int, target: int) -> Node:
    order = list(range(x.rank))
    order.insert(target, order.pop(source))
    return permute(x, order)


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def resized(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *map(plain, sizes), *shape[axis + 1 :])


def narrow(x: Node, axis: int, start: Size, stop: Size) -> Node:
    return Node(ops.narrow, (x, axis, start, stop, 1), resized(x.shape, axis, stop - start), x.dtype, x.origin)


def concat(parts: Sequence[Node], axis: int, origin: str = "") -> Node:
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else Node(ops.concat, (tuple(parts), axis), shape, parts[0].dtype, origin)


def take(x: Node, axis: int, index: Node) -> Node:
    return Node(ops.take, (x, axis, index), resized(x.shape, axis, *index.shape), x.dtype, x.origin)


def cast(x: Node, dtype: torch.dtype) -> Node:
    return x if x.dtype == dtype else Node(ops.cast, (x, dtype), x.shape, dtype, x.origin)


def arange(count: Size) -> Node:
    return Node(ops.arange, (count,), (count,), torch.int64)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def elementwise(op: Op, *args: Node) -> Node:
    dtype = torch.bool if op in ops.COMPARISONS else args[-1].dtype
    return Node(op, args, broadcast(*(arg.shape for arg in args)), dtype, args[0].origin)


def linear(x: Node, weight: Node, bias: Node | None) -> Node:
    return Node(ops.linear, (x, weight, bias), (*x.shape[:-1], weight.shape[0]), x.dtype, x.origin)


def stacked_bias(layers: Sequence[Node], rows: torch.Tensor) -> Node | None:
    """For those rows of the layers' stacked weights. Row −1 has none."""
    biases = [torch.zeros(layer.shape[-1]) if layer.args[2] is None else layer.args[2].value for layer in layers]
    bias = torch.cat([*biases, torch.zeros(1)])[rows]
    return constant(bias) if bias.any() else None


class TokenLayout:
    """Where a shape keeps its rows and positions. In an axis that they share, rows come first, then positions."""

    def __init__(self, shape: Shape, rows: Size) -> None:
        self.shape = shape
        self.rows = rows
        parts = [factor for size in shape for factor in _factors(size)]
        self._split = tuple(parts if BATCH in parts else [1, *parts])
        rest = [axis for axis, size in enumerate(self._split) if isinstance(size, int)]
        batch = axes_with(self._split, BATCH) or [rest.pop(0)]
        length = [axis for axis, size in enumerate(self._split) if size == LENGTH]
        self._order = [*batch, *length, *rest]
        if len(batch) != 1 or len(length) != 1 or len(self._order) != len(self._split) or self._split[batch[0]] != rows:
            raise Unsupported(f"a tensor of shape {list(shape)} has no single place for each token")
        self.channels = tuple(self._split[axis] for axis in rest)

    def to_rows(self, x: Node) -> Node:
        """As [rows, positions, channels]."""
        return reshape(permute(reshape(x, self._split), self._order), (self.rows, LENGTH, product(self.channels)))

    def from_rows(self, x: Node) -> Node:
        """The inverse, for any number of positions."""
        length = x.shape[1]
        inverse = sorted(range(len(self._order)), key=self._order.__getitem__)
        shape = [quotient(size, LENGTH) * length if has(size, LENGTH) else size for size in self.shape]
        return reshape(permute(reshape(x, (self.rows, length, *self.channels)), inverse), shape)


def _factors(size: Size) -> list[Size]:
    symbols = [part for part in (BATCH, LENGTH) if has(size, part)]
    return [*symbols, quotient(size, product(tuple(symbols)))]
