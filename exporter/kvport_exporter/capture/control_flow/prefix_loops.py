"""Vectorizes a Python loop whose iterations each read the positions so far, or the last few, and carry no state.

    stack([x[: t + 1].sum(0) for t in range(T)])        becomes        where(earlier[T, T], x, 0).sum(1)

Every tensor of the loop gets a first axis for the iteration. A slice that grows is taken at its widest, and what an
iteration did not have of it is masked wherever that axis is reduced.
"""

from dataclasses import dataclass
from functools import cached_property

import torch

from kvport_exporter.capture.control_flow.strands import NoLoop, Strand, attributes, progression
from kvport_exporter.ir import build
from kvport_exporter.ir.graph import postorder, walk
from kvport_exporter.ir.layers import Linear
from kvport_exporter.ir.node import Node, made_at
from kvport_exporter.ir.ops import (
    Arange,
    Concat,
    Elementwise,
    Expand,
    Layout,
    Matmul,
    Narrow,
    Permute,
    Reduce,
    Reshape,
    Softmax,
    Take,
    Where,
    kind_of,
    scalar_value,
)
from kvport_exporter.ir.sizes import LENGTH, Shape, Size, resized

_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "amax": -torch.inf, "amin": torch.inf}


def vectorize_prefix_loop(stack: Concat) -> Node:
    """Return the stack as one computation over all iterations. Raises NoLoop if it is no such loop.

    The first iteration's slices have one position and so lose some reshapes. Only its other operators must match.
    """
    stacked: Strand = (None, *stack.parts[1:])
    strands = postorder([stacked], _inputs)
    growing = [strand for strand in strands if isinstance(strand[-1], Narrow) and _growing_axes(strand)]
    if not growing:
        raise NoLoop
    shared = {strand[-1] for strand in strands if _is_shared(strand)}
    if _op_kinds(stack.parts[0], shared) != _op_kinds(stack.parts[1], shared):
        raise NoLoop
    vectorized = _Vectorized(_Reach.of(growing[0]))
    for strand in strands:
        with made_at(strand[-1].origin):
            vectorized.add(strand)
    every = vectorized.built[stacked]
    single = build.reshape(every, resized(every.shape, stack.axis + 1))
    return build.move(single, 0, stack.axis)


def _is_shared(strand: Strand) -> bool:
    return len(set(strand[1:])) == 1


def _inputs(strand: Strand) -> list[Strand]:
    """Return the strands of a strand's inputs. Raises NoLoop if its nodes differ in more than sizes and numbers."""
    if _is_shared(strand) or None not in map(scalar_value, strand[1:]):
        return []
    if len({(type(node), kind_of(node), node.dtype, node.rank, len(node.inputs)) for node in strand[1:]}) > 1:
        raise NoLoop
    return [(None, *column) for column in zip(*(node.inputs for node in strand[1:]), strict=True)]


def _growing_axes(strand: Strand) -> list[int]:
    return [axis for axis, size in enumerate(strand[1].shape) if any(node.shape[axis] != size for node in strand[2:])]


def _op_kinds(part: Node, shared: set[Node]) -> list[tuple[type, str]]:
    nodes = walk(part, lambda node: () if node in shared else node.inputs)
    return [(type(x), kind_of(x)) for x in nodes if x.data_dependent and x not in shared and not isinstance(x, Layout)]


@dataclass(frozen=True)
class _Reach:
    """The positions that an iteration reads: its own and all before it, or the last `window` with its own."""

    window: int | None

    @classmethod
    def of(cls, slices: Strand) -> "_Reach":
        last = slices[-1]
        return cls(last.shape[last.axis] if last.start else None)

    def count(self, iteration: int) -> int:
        """Return how many positions this iteration reads."""
        return min(iteration + 1, self.window or iteration + 1)

    @property
    def size(self) -> Size:
        """The most positions that any iteration reads."""
        return self.window or LENGTH

    @cached_property
    def iterations(self) -> Node:
        """The number of each iteration, [iterations, 1]."""
        return build.reshape(Arange(LENGTH), (LENGTH, 1))

    @cached_property
    def counts(self) -> Node:
        """How many positions each iteration reads, [iterations, 1]."""
        so_far = build.add(self.iterations, 1)
        return build.binary("minimum", so_far, self.window) if self.window else so_far

    @cached_property
    def positions(self) -> Node:
        """The positions that are read, [iterations or 1, size]. Those of a window are negative before the start."""
        places = build.reshape(Arange(self.size), (1, self.size))
        return build.add(build.sub(places, self.window - 1), self.iterations) if self.window else places

    @cached_property
    def visible(self) -> Node:
        """Which of those positions each iteration really has, [iterations, size]."""
        return (
            build.binary("ge", self.positions, 0)
            if self.window
            else build.binary("le", self.positions, self.iterations)
        )


class _Vectorized:
    """Builds one node for each strand. Its first axis is the iteration, or 1 if all iterations have the same."""

    def __init__(self, reach: _Reach) -> None:
        self.built: dict[Strand, Node] = {}
        self._reach = reach

    def add(self, strand: Strand) -> None:
        """Build the node of a strand whose inputs are built."""
        last, growing = strand[-1], _growing_axes(strand)
        if any(node.shape[axis] != self._reach.count(t) for axis in growing for t, node in enumerate(strand) if node):
            raise NoLoop
        if _is_shared(strand):
            node = build.reshape(last, (1, *last.shape))
        elif scalar_value(last) is not None:
            node = self._numbers(strand)
        else:
            shape = tuple(self._reach.size if axis in growing else size for axis, size in enumerate(last.shape))
            node = self._vectorized(strand, shape)
        self.built[strand] = node

    def _numbers(self, strand: Strand) -> Node:
        last = strand[-1]
        is_count = all(
            scalar_value(node) == self._reach.count(iteration) for iteration, node in enumerate(strand) if node
        )
        if len(set(map(scalar_value, strand[1:]))) == 1:
            return build.reshape(last, (1, *last.shape))
        numbers = self._reach.counts if is_count else progression(strand, LENGTH)
        return build.reshape(build.cast(numbers, last.dtype), (LENGTH, *last.shape))

    def _vectorized(self, strand: Strand, shape: Shape) -> Node:
        last, sources = strand[-1], _inputs(strand)
        inputs = [self.built[source] for source in sources]
        growing = _growing_axes(sources[0]) if sources else []
        lead = LENGTH if any(x.shape[0] != 1 for x in inputs) else 1
        if isinstance(last, Arange):  # It counts from the first position that its iteration reads.
            return build.sub(self._reach.positions, build.sub(build.add(self._reach.iterations, 1), self._reach.counts))
        if isinstance(last, Narrow) and last.axis not in growing:
            return self._slices(strand, inputs[0])
        if isinstance(last, Reshape) and len(growing) == len(_growing_axes(strand)):
            return build.reshape(inputs[0], (lead, *shape))
        if isinstance(last, Expand):
            return build.expand(_with_rank(inputs[0], len(shape)), (lead, *shape))
        if len({attributes(node) for node in strand[1:]}) > 1:
            raise NoLoop
        match last:
            case Permute():
                return build.permute(inputs[0], [0, *(axis + 1 for axis in last.order)])
            case Reduce() | Softmax():
                return self._along(last, inputs[0], last.axis in growing)
            case Concat() if not any(last.axis in _growing_axes(source) for source in sources):
                return build.concat([build.expand(x, (lead, *x.shape[1:])) for x in inputs], last.axis + 1)
            case Linear() if all(map(_is_shared, sources[1:])):
                return last.replace(x=inputs[0])
            case Matmul():
                a, b = (_with_rank(x, last.rank) for x in inputs)
                return self._product(a, b, last.a.rank - 1 in growing)
            case Elementwise():
                each = (_with_rank(x, last.rank) for x in inputs)
                return last.with_fields(next(each) if isinstance(x, Node) else x for x in last.field_values)
        raise NoLoop

    def _slices(self, strand: Strand, x: Node) -> Node:
        axis, bounds = strand[-1].axis + 1, [(node.start, node.stop, node.step) for node in strand[1:]]
        iterations = range(1, len(strand))
        if len(set(bounds)) == 1:
            return strand[-1].replace(x=x, axis=axis)
        if x.shape[axis] != LENGTH:
            x = build.narrow(x, axis, 0, LENGTH)
        if bounds == [(t + 1 - self._reach.count(t), t + 1, 1) for t in iterations]:
            if not self._reach.window:
                return x
            taken: Node = Take(x, axis, build.binary("maximum", self._reach.positions, 0))
        elif bounds == [(t, t + 1, 1) for t in iterations]:
            taken = build.reshape(x, resized(x.shape, axis, LENGTH, 1))
        else:
            raise NoLoop
        if x.shape[0] != 1:
            raise NoLoop
        return build.move(build.reshape(taken, taken.shape[1:]), axis - 1, 0)

    def _along(self, node: Reduce | Softmax, x: Node, grows: bool) -> Node:
        axis, kind = node.axis + 1, kind_of(node) or "amax"
        if not grows:
            return node.replace(x=x, axis=axis)
        if kind not in _NEUTRAL or not x.dtype.is_floating_point:
            raise NoLoop
        masked = self._masked(x, axis, _NEUTRAL[kind])
        if kind != "mean":
            return node.replace(x=masked, axis=axis)
        counts = _with_rank(build.cast(self._reach.counts, x.dtype), node.rank)
        return build.div(Reduce(masked, axis, "sum"), counts)

    def _product(self, a: Node, b: Node, grows: bool) -> Node:
        """Vectorize a matrix product, and mask its inner axis if that grows.

        What all iterations share is finite, so a zero on the other side cancels it. Anything else may have overflowed.
        """
        if grows and (a.shape[0] != 1 or b.shape[0] == 1):
            a = self._masked(a, a.rank - 1, 0)
        if grows and b.shape[0] != 1:
            b = self._masked(b, b.rank - 2, 0)
        if b.shape[0] != 1 or a.shape[-2] != 1:
            return Matmul(a, b)
        rows = build.move(build.reshape(a, resized(a.shape, a.rank - 2)), 0, a.rank - 3)  # One for each iteration.
        product = build.move(Matmul(rows, build.reshape(b, b.shape[1:])), a.rank - 3, 0)
        return build.reshape(product, resized(product.shape, a.rank - 2, 1, b.shape[-1]))

    def _masked(self, x: Node, axis: int, neutral: float) -> Node:
        visible = build.reshape(self._reach.visible, resized((LENGTH, *[1] * (x.rank - 1)), axis, self._reach.size))
        return Where(visible, x, build.number(neutral, x.dtype))


def _with_rank(x: Node, rank: int) -> Node:
    """Give `x` this many axes after that of the iteration."""
    return build.reshape(x, (x.shape[0], *[1] * (rank + 1 - x.rank), *x.shape[1:]))
