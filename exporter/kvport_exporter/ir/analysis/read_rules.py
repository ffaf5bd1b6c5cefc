"""Says for each operator which positions its elements read. An operator with no rule reads everything."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops
from kvport_exporter.ir.analysis import ranges
from kvport_exporter.ir.analysis.axes import keeps_places
from kvport_exporter.ir.analysis.compact import aligned, along, compact, reshaped, spread, with_rank
from kvport_exporter.ir.analysis.ranges import ALWAYS, NEVER, Range, any_value, between
from kvport_exporter.ir.evaluate import measure
from kvport_exporter.ir.layers import Conv, Linear, Norm
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, axes_with, has, resolve_shape, values_of

START, END = -1, 1 << 30
"""As `first`, START marks what is special to the start of a text. As `last`, END marks what follows its length."""
_MAX_ELEMENTS, _MAX_WORK = 1 << 25, 1 << 29


class TooLarge(Unsupported):
    """The analysis would take more than its budget."""


class Reads(NamedTuple):
    """For each element of a tensor, the first and last position that it reads, and the range of its value.

    Each field has the tensor's rank, and broadcasts to its shape.
    """

    first: Tensor
    last: Tensor
    low: Tensor
    high: Tensor
    masked: Tensor

    @property
    def range(self) -> Range:
        """The bounds on the values."""
        return Range(self.low, self.high, self.masked)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Reads":
        """Return the result of rearranging every field alike."""
        return Reads(*map(move, self))


def uniform(first: int, last: int, bounds: Range) -> Reads:
    """Return the reads of a tensor whose elements all read the same positions."""
    return Reads(torch.tensor(first, dtype=torch.int32), torch.tensor(last, dtype=torch.int32), *bounds)


def combined(parts: Sequence[Reads], bounds: Range) -> Reads:
    """Return the reads of a tensor that reads all that the parts do, and has these bounds."""
    first = reduce(torch.minimum, (part.first for part in parts), torch.tensor(END, dtype=torch.int32))
    last = reduce(torch.maximum, (part.last for part in parts), torch.tensor(START, dtype=torch.int32))
    return Reads(first, last, *bounds)


def any_along(x: Reads, axes: list[int]) -> Reads:
    """Return what any one element along these axes reads, and can be."""
    if not axes:
        return x
    least, most = x.masked.amin(axes, True), x.masked.amax(axes, True)
    bounds = x.low.amin(axes, True), x.high.amax(axes, True), torch.where(least == most, most, ranges.MAYBE)
    return Reads(x.first.amin(axes, True), x.last.amax(axes, True), *bounds)


def any_of(x: Reads) -> Reads:
    """Return what any one element of the whole tensor reads, and can be."""
    return any_along(x, list(range(x.last.ndim))).moved(torch.squeeze)


class Rules:
    """Gives what a node reads from what its operands read, in one sequence of a given length."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.sizes = {BATCH: 1, LENGTH: length}
        self.tables: dict[Node, Tensor] = {}
        """The values of the nodes that do not depend on the ids."""
        self._work = 0

    def spend(self, node: Node, elements: int) -> None:
        """Charge elements to the budget, and raise TooLarge if it is used up."""
        self._work += elements
        if elements > _MAX_ELEMENTS or self._work > _MAX_WORK:
            raise TooLarge(f"{node.location} is too large to be proven causal for {self.length:,} tokens")

    def shape(self, node: Node) -> tuple[int, ...]:
        """Return the node's concrete shape."""
        return resolve_shape(node.shape, self.sizes)

    def everything(self, node: Node) -> Reads:
        """Return the reads of a node that may read every position, and the length."""
        return uniform(START, END, any_value(node.dtype))

    def at_each_length(self, size: Size) -> Tensor:
        """Return the value of a size at each length from 1 on."""
        lengths = np.arange(1.0, self.length + 1)
        return torch.tensor(np.broadcast_to(values_of(size, {BATCH: 1, LENGTH: lengths}), lengths.shape))

    def present(self, node: Node, axes: Iterable[int]) -> Tensor:
        """Return, for each place along these axes, the position from which on a text is long enough to have it."""
        found = torch.tensor(START, dtype=torch.int32)
        for axis in axes:
            if has(node.shape[axis], LENGTH):
                sizes = self.at_each_length(node.shape[axis]).flip(0).cummin(0).values.flip(0)
                places = torch.searchsorted(sizes, torch.arange(self.shape(node)[axis]).double(), right=True)
                found = torch.maximum(found, along(places.int(), axis, node.rank))
        return found

    def _placed(self, node: Node, x: Reads, axis: int) -> Reads:
        """Add to `x` that to read a place along this axis is also to learn that the text is long enough to have it."""
        return x._replace(last=torch.maximum(x.last, self.present(node, [axis])))

    def apply(self, node: Node, inputs: list[Reads]) -> Reads:
        """Return what the node reads, from what its operands read."""
        unknown, x = any_value(node.dtype), inputs[0] if inputs else self.everything(node)
        match node:
            case ops.Elementwise():
                return self._elementwise(node, inputs)
            case ops.Expand():
                return x
            case ops.Permute():
                return x.moved(lambda field: field.permute(node.order))
            case ops.Reshape() if keeps_places(node) and 0 not in self.shape(node):
                return x.moved(lambda field: reshaped(field, self.shape(node.x), self.shape(node)))
            case ops.Narrow() if not has(node.start, LENGTH):
                index = node.index(slice(node.start, resolve_shape((node.stop,), self.sizes)[0], node.step))
                x = self._placed(node.x, x, node.axis)
                return x.moved(lambda field: field if field.shape[node.axis] == 1 else field[index])
            case ops.Concat():
                return self._concatenated(node, inputs)
            case ops.Take() | ops.Gather():
                return self._picked(node, *inputs)
            case ops.GatherND() | ops.ScatterND() | ops.Scatter() if found := self._by_fixed_indices(node, inputs):
                return found
            case ops.Reduce() | ops.Softmax():
                return self._reduced(node, x)
            case ops.Cumsum():
                first, last = x.first.cummin(node.axis).values, x.last.cummax(node.axis).values
                return Reads(first, last, *ranges.of_sum(any_along(x, [node.axis]).range))
            case ops.TopIndices():
                return combined([any_along(self._placed(node.x, x, node.axis), [node.axis])], between(0, math.inf))
            case ops.Scatter() if (
                not has(node.x.shape[node.axis], LENGTH)
                and node.indices.shape[: node.axis] == node.shape[: node.axis]
                and node.indices.shape[node.axis + 1 :] == node.shape[node.axis + 1 :]
            ):
                sources = zip(node.operands, inputs, strict=True)
                return combined([any_along(self._placed(*one, node.axis), [node.axis]) for one in sources], unknown)
            case Linear() | Norm():
                return combined([any_along(self._placed(node.x, x, node.rank - 1), [node.rank - 1])], unknown)
            case ops.Matmul():
                return self._product(node, *inputs)
            case Conv() if not axes_with(node.weight.shape, LENGTH):
                return combined([self._convolved(node, x), any_of(inputs[1])], unknown)
        if any(has(leaf, LENGTH) for leaf in leaves([node.field_values, *(one.shape for one in node.operands)])):
            return self.everything(node)
        return combined([any_of(one) for one in inputs], unknown) if inputs else x

    def _elementwise(self, node: Node, inputs: list[Reads]) -> Reads:
        self.spend(
            node,
            max(math.prod(torch.broadcast_shapes(*(x.shape for x in fields))) for fields in zip(*inputs, strict=True)),
        )
        if isinstance(node, ops.Where):
            condition, chosen, other = inputs
            chosen = chosen._replace(last=torch.where(condition.high < 1, START, chosen.last))
            inputs = [condition, chosen, other._replace(last=torch.where(condition.low > 0, START, other.last))]
        if not node.data_dependent and all(bool((x.last == START).all()) for x in inputs):
            return uniform(END, START, any_value(node.dtype))
        return combined(inputs, ranges.of_elementwise(node, [x.range for x in inputs]))

    def _concatenated(self, node: ops.Concat, inputs: list[Reads]) -> Reads:
        """Analyse a concatenation. What comes before the text belongs to its start, and what comes after moves with its
        end.
        """
        axis, sizes = node.axis, [self.shape(part)[node.axis] for part in node.parts]
        text = next((place for place, part in enumerate(node.parts) if has(part.shape[axis], LENGTH)), None)
        if text is not None:
            own = self._placed(node.parts[text], inputs[text], axis)
            behind = [any_along(x, [axis]).range for x, size in zip(inputs[text + 1 :], sizes[text + 1 :], strict=True)]
            inputs = [
                *(x._replace(first=torch.full_like(x.first, START)) for x in inputs[:text]),
                Reads(own.first, own.last, *reduce(ranges.either, behind, own.range)),
                *(self.everything(node).moved(lambda field: with_rank(field, node.rank)) for _ in behind),
            ]

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(aligned([spread(x, axis, size) for x, size in zip(parts, sizes, strict=True)], axis), axis)

        return Reads(*map(joined, zip(*inputs, strict=True)))

    def _picked(self, node: ops.Take | ops.Gather, x: Reads, indices: Reads) -> Reads:
        """Analyse a gather. A data-dependent index may pick any place up to its upper bound."""
        axis, size = node.axis, self.shape(node.x)[node.axis]
        x = self._placed(node.x, x, axis)
        if node.indices in self.tables:
            places = lowest = compact(self.tables[node.indices]).long()
            if bool((places >= size).any()):  # The graph is of a path that the code leaves before this length.
                return self.everything(node)
        else:
            places, lowest = indices.high.clamp(0, size - 1).long(), indices.low
            places = torch.where(lowest < 0, size - 1, places)
            x = any_along(x, [axis])._replace(last=x.last.cummax(axis).values)
        if has(node.x.shape[axis], LENGTH):  # A negative index counts from the end.
            indices = indices._replace(last=torch.where(lowest < 0, END, indices.last))

        def pick(field: Tensor) -> Tensor:
            where = places % size if field.shape[axis] > 1 else with_rank(torch.tensor(0), places.ndim)
            if isinstance(node, ops.Take):
                return field[node.index(where.flatten())].reshape(
                    *field.shape[:axis], *where.shape, *field.shape[axis + 1 :]
                )
            if node.shape[:axis] + node.shape[axis + 1 :] != node.x.shape[:axis] + node.x.shape[axis + 1 :]:
                field = field[
                    tuple(slice(None if one == axis else count) for one, count in enumerate(self.shape(node)))
                ]
            field, where = aligned([field, where], axis)
            return field.gather(axis, where)

        after = node.x.rank - axis - 1 if isinstance(node, ops.Take) else 0
        x, indices = x.moved(pick), indices.moved(lambda field: field.reshape(field.shape + (1,) * after))
        if node.indices in self.tables:  # Where an index changes with the length, nothing is known of the value.
            sides = zip(x.range, any_value(node.dtype), strict=True)
            return combined([x, indices], Range(*(torch.where(indices.last == START, a, b) for a, b in sides)))
        return combined([x, indices], x.range)

    def _by_fixed_indices(self, node: ops.GatherND | ops.ScatterND | ops.Scatter, inputs: list[Reads]) -> Reads | None:
        """Move each field as the operator moves values, if its indices are a length-invariant table."""
        if node.indices not in self.tables or bool((inputs[1].last > START).any()):
            return None
        follows_length = any(axes_with(x.shape, LENGTH) for x in node.operands)
        if getattr(node, "accumulate", False) or (follows_length and bool((inputs[1].low < 0).any())):
            return None
        self.spend(node, max(math.prod(self.shape(x)) for x in (node, node.x)))
        sources = {x: reads for x, reads in zip(node.operands, inputs, strict=True) if x is not node.indices}

        def moved(field: Callable[[Node, Reads], Tensor]) -> Tensor:
            given = {x: field(x, reads).double().expand(self.shape(x)) for x, reads in sources.items()}
            return measure(node, self.sizes, {**given, node.indices: self.tables[node.indices]})

        first = moved(lambda _, reads: reads.first).int()
        last = moved(lambda x, reads: torch.maximum(reads.last, self.present(x, range(x.rank)))).int()
        if follows_length:
            return Reads(first, last, *any_value(node.dtype))
        masked = moved(lambda _, reads: reads.masked).to(torch.int8)
        return Reads(first, last, moved(lambda _, reads: reads.low), moved(lambda _, reads: reads.high), masked)

    def _reduced(self, node: ops.Reduce | ops.Softmax, x: Reads) -> Reads:
        """Analyse a reduction or a softmax. Terms that cannot change the result are not read."""
        axis, kind = node.axis, ops.kind_of(node)
        has_no_effect = torch.tensor(False)
        if kind in ("sum", "prod"):
            has_no_effect = x.range.equals(int(kind == "prod"))
        elif kind == "amax" or isinstance(node, ops.Softmax):
            has_visible = (x.masked == NEVER).any(axis, keepdim=True)
            has_no_effect = (x.high == -math.inf) | ((x.masked == ALWAYS) & has_visible)
        if kind == "amax" and not node.dtype.is_floating_point:
            has_no_effect = has_no_effect | (x.range.equals(0) & (x.low >= 0).all(axis, keepdim=True))
        terms = self._placed(node.x, x, axis)
        found = any_along(terms._replace(last=torch.where(has_no_effect, START, terms.last)), [axis])
        if isinstance(node, ops.Softmax):
            return combined([found], between(0, ~has_no_effect))
        bounds = {"sum": ranges.of_sum(found.range), "amax": found.range, "amin": found.range}
        return combined([found], bounds.get(kind, any_value(node.dtype)))

    def _product(self, node: ops.Matmul, a: Reads, b: Reads) -> Reads:
        """Analyse a matrix product. A row of `a` reads the rows of `b` at which it is not zero, and likewise for
        columns.
        """
        a, b = self._placed(node.a, a, node.a.rank - 1), self._placed(node.b, b, node.b.rank - 2)

        def terms(x: Reads, other: Reads) -> Tensor:
            """For [..., rows, inner] and [..., inner, columns]."""
            is_used = ~x.range.equals(0)
            own = torch.where(is_used, x.last, START).amax(-1, True)
            return torch.maximum(own, torch.where(is_used, other.last.amax(-1, True).mT, START).amax(-1, True))

        by_rows = terms(a, b)
        by_columns = terms(b.moved(lambda x: x.mT), a.moved(lambda x: x.mT)).mT
        apart = torch.maximum(a.last.amax(-1, True), b.last.amax(-2, True))
        self.spend(node, apart.numel())
        first = torch.minimum(a.first.amin(-1, True), b.first.amin(-2, True))
        return Reads(first, reduce(torch.minimum, (by_rows, by_columns, apart)), *any_value(node.dtype))

    def _convolved(self, node: Conv, x: Reads) -> Reads:
        x = any_along(self._placed(node.x, x, 1), [1])
        first, last = x.first, x.last
        settings = zip(node.weight.shape[2:], node.stride, node.padding, node.dilation, strict=True)
        for axis, (taps, stride, padding, gap) in enumerate(settings, 2):
            behind = END if has(node.x.shape[axis], LENGTH) else START
            last = torch.maximum(last, self.present(node.x, [axis]))

            def windows(field: Tensor, end: int, axis: int = axis, padding: int = padding) -> Tensor:
                field = spread(field, axis, self.shape(node.x)[axis]).movedim(axis, -1)
                return functional.pad(
                    functional.pad(field, (padding, 0), value=START), (0, padding), value=end
                ).movedim(-1, axis)

            span = (taps - 1) * gap + 1
            first = windows(first, END).unfold(axis, span, stride)[..., ::gap].amin(-1)
            last = windows(last, behind).unfold(axis, span, stride)[..., ::gap].amax(-1)
        return Reads(first, last, *any_value(node.dtype))
