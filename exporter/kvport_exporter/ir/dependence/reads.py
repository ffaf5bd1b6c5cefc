"""For each element of a tensor, the first and the last position of the text that it reads.

    x                               first = last = [0, 1, 2, 3]
    pad(x, (1, 0))[:-1] * x         first = [-1, 0, 1, 2]      last = [0, 1, 2, 3]       a window of one position
    x.mean()                        first = 0                  last = 3                  not causal

An element has the same value in all texts that agree up to its `last` position, whatever their lengths. So one run at
the longest length holds for the shorter ones too. Tables are computed, and activations only bounded, which shows the
terms that a mask removes. An operator that has no rule here reads everything.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops, ranges
from kvport_exporter.ir.dependence.axes import keeps_places
from kvport_exporter.ir.dependence.compact import aligned, along, compact, reshaped, spread, with_rank
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Conv, Linear, Norm
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.ranges import ALWAYS, NEVER, Range, any_value, between
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, axes_with, counts_in, has, resolve_shape, values_of
from kvport_exporter.ir.stateful import Result, Scan

START, END = -1, 1 << 30
"""As `first`, START marks what is special to the start of a text. As `last`, END marks what follows its length."""
QUICK_LENGTH = 256
"""Most proofs that fail for a long context fail at this length too, where they cost little."""
_MAX_ELEMENTS, _MAX_WORK = 1 << 25, 1 << 29
_MAX_TURNS = 4
_SETTLES_ABOVE = {"lt": 1, "ge": 1, "remainder": 1, "le": 0, "gt": 0}
"""With the length on its right, each has its final result once that exceeds (1) or reaches (0) the left operand."""


class TooLarge(Unsupported):
    """The analysis would take more than its budget."""


class Reads(NamedTuple):
    """Each field has the tensor's rank, and broadcasts to its shape."""

    first: Tensor
    last: Tensor
    low: Tensor
    high: Tensor
    masked: Tensor

    @property
    def range(self) -> Range:
        return Range(self.low, self.high, self.masked)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Reads":
        return Reads(*map(move, self))


def of_tokens(length: int, rank: int, bounds: Range) -> Reads:
    """For an input [batch, length, ...], whose elements read their own position."""
    places = along(torch.arange(length, dtype=torch.int32), 1, rank)
    return Reads(places, places, *bounds).moved(lambda x: with_rank(x, rank))


def reads_of(output: Node, length: int, given: Mapping[Node, Reads]) -> Reads:
    """Analyses one sequence of this length. `given` stands in for those nodes and all before them."""
    analysis = _Analysis(length, given)
    nodes = [node for node in walk(output, lambda node: () if node in given else node.operands) if node not in given]
    uses = Counter(source for node in nodes for source in node.operands)
    for node in nodes:
        analysis.visit(node)
        uses.subtract(node.operands)
        analysis.forget(source for source in node.operands if not uses[source])
    return analysis.found[output]


def is_causal(reads: Reads, length: int) -> bool:
    """Whether no element of a tensor [batch, length, ...] reads a later position, or the length."""
    return bool((reads.last <= along(torch.arange(length), 1, reads.last.ndim)).all())


def _fixed(first: int, last: int, bounds: Range) -> Reads:
    return Reads(torch.tensor(first, dtype=torch.int32), torch.tensor(last, dtype=torch.int32), *bounds)


def _joined(parts: Sequence[Reads], bounds: Range) -> Reads:
    first = reduce(torch.minimum, (part.first for part in parts), torch.tensor(END, dtype=torch.int32))
    last = reduce(torch.maximum, (part.last for part in parts), torch.tensor(START, dtype=torch.int32))
    return Reads(first, last, *bounds)


def _over(x: Reads, axes: Sequence[int]) -> Reads:
    """What any one element along these axes reads, and can be."""
    if not axes:
        return x
    least, most = x.masked.amin(axes, True), x.masked.amax(axes, True)
    bounds = x.low.amin(axes, True), x.high.amax(axes, True), torch.where(least == most, most, ranges.MAYBE)
    return Reads(x.first.amin(axes, True), x.last.amax(axes, True), *bounds)


def _whole(x: Reads) -> Reads:
    return _over(x, list(range(x.last.ndim))).moved(torch.squeeze)


class _Analysis:
    def __init__(self, length: int, given: Mapping[Node, Reads]) -> None:
        self.found: dict[Node, Reads] = dict(given)
        self._length = length
        self._sizes = {BATCH: 1, LENGTH: length}
        self._tables: dict[Node, Tensor] = {}
        self._results: dict[Node, list[Reads]] = {}
        self._work = 0

    def forget(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.found.pop(node, None)
            self._tables.pop(node, None)

    def visit(self, node: Node) -> None:
        if any(map(counts_in, node.shape)) or any(counts_in(size) for x in node.operands for size in x.shape):
            found = self._everything(node)
        elif node.dependent:
            found = self._apply(node, [self._operand(x, node) for x in node.operands])
            # A value that is known at every length reads no token.
            found = found._replace(last=torch.where(found.range.is_known, START, found.last))
        else:
            found = self._table(node)
        self._spend(node, max(field.numel() for field in found))
        self.found[node] = found.moved(lambda x: compact(with_rank(x, node.rank)))

    def _spend(self, node: Node, elements: int) -> None:
        self._work += elements
        if elements > _MAX_ELEMENTS or self._work > _MAX_WORK:
            raise TooLarge(f"{node.place} is too large to be proven causal for {self._length:,} tokens")

    def _shape(self, node: Node) -> tuple[int, ...]:
        return resolve_shape(node.shape, self._sizes)

    def _everything(self, node: Node) -> Reads:
        return _fixed(START, END, any_value(node.dtype))

    def _table(self, node: Node) -> Reads:
        """Computes a table. Its value counts as known where it is the same at every length that has that element."""
        if isinstance(node, ops.Constant) and (not isinstance(node.value, Tensor) or node.dtype.is_complex):
            return _fixed(END, START, any_value(node.dtype))
        if axes_with(node.shape, LENGTH) and not isinstance(node, ops.Layout | ops.Narrow):
            self._spend(node, math.prod(self._shape(node)))
        known = {x: self._tables[x] for x in node.operands if x in self._tables}
        value = self._tables[node] = (
            evaluate(node, self._sizes, known) if not isinstance(node, Scan) else torch.empty(0)
        )
        if isinstance(node, Scan):
            del self._tables[node]
        inputs = [self.found[x] for x in node.operands]
        follows = any(has(leaf, LENGTH) for leaf in leaves(node.field_values))
        if isinstance(node, ops.Scalar) and follows:
            return _fixed(END, END, any_value(node.dtype))
        last = torch.tensor(START, dtype=torch.int32)
        if not isinstance(node, ops.Arange) and (follows or any(axes_with(x.shape, LENGTH) for x in node.operands)):
            found = self._settling(node) or self._apply(node, inputs)
            last = (
                torch.where(found.range.is_known, START, found.last)
                if isinstance(node, ops.Elementwise)
                else found.last
            )
        elif inputs:
            last = _joined([_whole(x) for x in inputs], any_value(node.dtype)).last
        if isinstance(node, Scan):
            return _fixed(END, START, any_value(node.dtype))
        if bool((last > START).any()):
            last = torch.where(last <= self._present(node, axes_with(node.shape, LENGTH)), START, last)
        is_steady, unknown = compact(last == START), any_value(node.dtype)
        if (
            value.is_complex()
            or not value.numel()
            or (isinstance(node, ops.Constant) and value.numel() > _MAX_ELEMENTS)
        ):
            return Reads(torch.tensor(END, dtype=torch.int32), last, *unknown)
        value = compact(value).double()
        bounds = between(torch.where(is_steady, value, unknown.low), torch.where(is_steady, value, unknown.high))
        return Reads(torch.tensor(END, dtype=torch.int32), last, *bounds)

    def _settling(self, node: Node) -> Reads | None:
        """For `index < length`, `index % length` and the like, which stop changing once the text is long enough."""
        if not isinstance(node, ops.Binary):
            return None
        table, limit, kind = node.a, node.b, node.kind
        if isinstance(table, ops.Scalar) and kind != "remainder":
            table, limit, kind = limit, table, {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}.get(kind, kind)
        if not isinstance(limit, ops.Scalar) or kind not in (*_SETTLES_ABOVE, "minimum"):
            return None
        limits, values = self._at_each_length(limit.number), compact(self._tables[table]).double().contiguous()
        if bool((limits.diff() < 0).any()):
            return None
        last = torch.searchsorted(limits, values, right=bool(_SETTLES_ABOVE.get(kind)), out_int32=True)
        last = torch.where((last == self._length) | ((values < 0) & (kind == "remainder")), END, last)
        return _joined([self.found[table], Reads(last, last, *any_value(node.dtype))], any_value(node.dtype))

    def _at_each_length(self, size: Size) -> Tensor:
        lengths = np.arange(1.0, self._length + 1)
        return torch.tensor(np.broadcast_to(values_of(size, {BATCH: 1, LENGTH: lengths}), lengths.shape))

    def _present(self, node: Node, axes: Iterable[int]) -> Tensor:
        """For each place along these axes, the position from which on a text is long enough to have it."""
        found = torch.tensor(START, dtype=torch.int32)
        for axis in axes:
            if has(node.shape[axis], LENGTH):
                sizes = self._at_each_length(node.shape[axis]).flip(0).cummin(0).values.flip(0)
                places = torch.searchsorted(sizes, torch.arange(self._shape(node)[axis]).double(), right=True)
                found = torch.maximum(found, along(places.int(), axis, node.rank))
        return found

    def _placed(self, node: Node, x: Reads, axis: int) -> Reads:
        """To read a place along an axis is also to learn that the text is long enough to have it."""
        return x._replace(last=torch.maximum(x.last, self._present(node, [axis])))

    def _operand(self, x: Node, user: Node) -> Reads:
        """Marks the positions before a table becomes regular: constant, or for indices, rising with the position."""
        found, axes = self.found[x], axes_with(x.shape, LENGTH)
        if x.dependent or x not in self._tables or not axes:
            return found
        value, (axis, *others) = self._tables[x], axes
        if others or value.shape[axis] < 2:
            return found._replace(first=torch.full_like(found.first, START))
        step = 0
        if (
            isinstance(user, ops.Take | ops.Gather)
            and user.indices is x
            and has(size := user.x.shape[user.axis], LENGTH)
        ):
            step = size.coeff(LENGTH)
        value, is_valid = (
            spread(one, axis, value.shape[axis]).movedim(axis, -1) for one in (compact(value), found.last < END)
        )
        differs = value[..., 1:] != (value[..., :-1] + float(step) if step else value[..., :-1])
        changes = (differs & is_valid[..., 1:] & is_valid[..., :-1]).reshape(-1, value.shape[-1] - 1).any(0).nonzero()
        is_early = along(torch.arange(value.shape[-1]) <= (changes.max() if len(changes) else -1), axis, x.rank)
        return found._replace(first=torch.where(is_early | (found.last == END), START, found.first))

    def _apply(self, node: Node, inputs: list[Reads]) -> Reads:
        unknown, x = any_value(node.dtype), inputs[0] if inputs else self._everything(node)
        match node:
            case ops.Elementwise():
                return self._elementwise(node, inputs)
            case ops.Expand():
                return x
            case ops.Permute():
                return x.moved(lambda field: field.permute(node.order))
            case ops.Reshape() if keeps_places(node) and 0 not in self._shape(node):
                return x.moved(lambda field: reshaped(field, self._shape(node.x), self._shape(node)))
            case ops.Narrow() if not has(node.start, LENGTH):
                index = node.index(slice(node.start, resolve_shape((node.stop,), self._sizes)[0], node.step))
                x = self._placed(node.x, x, node.axis)
                return x.moved(lambda field: field if field.shape[node.axis] == 1 else field[index])
            case ops.Concat():
                return self._concatenated(node, inputs)
            case ops.Take() | ops.Gather():
                return self._picked(node, *inputs)
            case ops.Reduce() | ops.Softmax():
                return self._reduced(node, x)
            case ops.Cumsum():
                first, last = x.first.cummin(node.axis).values, x.last.cummax(node.axis).values
                return Reads(first, last, *ranges.of_sum(_over(x, [node.axis]).range))
            case ops.TopIndices():
                return _joined([_over(self._placed(node.x, x, node.axis), [node.axis])], between(0, math.inf))
            case ops.Scatter() if (
                not has(node.x.shape[node.axis], LENGTH)
                and node.indices.shape[: node.axis] == node.shape[: node.axis]
                and node.indices.shape[node.axis + 1 :] == node.shape[node.axis + 1 :]
            ):
                sources = zip(node.operands, inputs, strict=True)
                return _joined([_over(self._placed(*one, node.axis), [node.axis]) for one in sources], unknown)
            case Linear() | Norm():
                return _joined([_over(self._placed(node.x, x, node.rank - 1), [node.rank - 1])], unknown)
            case ops.Matmul():
                return self._product(node, *inputs)
            case Conv() if not axes_with(node.weight.shape, LENGTH):
                return _joined([self._convolved(node, x), _whole(inputs[1])], unknown)
            case Scan():
                self._results[node] = self._scanned(node, inputs)
            case Result() if node.of in self._results:
                return self._results[node.of][node.number]
        if any(has(leaf, LENGTH) for leaf in leaves([node.field_values, *(one.shape for one in node.operands)])):
            return self._everything(node)
        return _joined([_whole(one) for one in inputs], unknown) if inputs else x

    def _elementwise(self, node: Node, inputs: list[Reads]) -> Reads:
        self._spend(node, math.prod(torch.broadcast_shapes(*(field.shape for x in inputs for field in x))))
        if isinstance(node, ops.Where):
            condition, chosen, other = inputs
            chosen = chosen._replace(last=torch.where(condition.high < 1, START, chosen.last))
            inputs = [condition, chosen, other._replace(last=torch.where(condition.low > 0, START, other.last))]
        if not node.dependent and all(bool((x.last == START).all()) for x in inputs):
            return _fixed(END, START, any_value(node.dtype))
        return _joined(inputs, ranges.of_elementwise(node, [x.range for x in inputs]))

    def _concatenated(self, node: ops.Concat, inputs: list[Reads]) -> Reads:
        """What comes before the text's part belongs to its start. What comes after it moves with the length."""
        axis, sizes = node.axis, [self._shape(part)[node.axis] for part in node.parts]
        text = next((place for place, part in enumerate(node.parts) if has(part.shape[axis], LENGTH)), None)
        if text is not None:
            own = self._placed(node.parts[text], inputs[text], axis)
            behind = [_over(x, [axis]).range for x, size in zip(inputs[text + 1 :], sizes[text + 1 :], strict=True)]
            inputs = [
                *(x._replace(first=torch.full_like(x.first, START)) for x in inputs[:text]),
                Reads(own.first, own.last, *reduce(ranges.either, behind, own.range)),
                *(self._everything(node).moved(lambda field: with_rank(field, node.rank)) for _ in behind),
            ]

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(aligned([spread(x, axis, size) for x, size in zip(parts, sizes, strict=True)], axis), axis)

        return Reads(*map(joined, zip(*inputs, strict=True)))

    def _picked(self, node: ops.Take | ops.Gather, x: Reads, indices: Reads) -> Reads:
        """An index that depends on the ids may pick any place up to its upper bound."""
        axis, size = node.axis, self._shape(node.x)[node.axis]
        x = self._placed(node.x, x, axis)
        if node.indices in self._tables:
            places = lowest = compact(self._tables[node.indices]).long()
        else:
            places, lowest = indices.high.clamp(0, size - 1).long(), indices.low
            places = torch.where(lowest < 0, size - 1, places)
            x = _over(x, [axis])._replace(last=x.last.cummax(axis).values)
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
                    tuple(slice(None if one == axis else count) for one, count in enumerate(self._shape(node)))
                ]
            field, where = aligned([field, where], axis)
            return field.gather(axis, where)

        after = node.x.rank - axis - 1 if isinstance(node, ops.Take) else 0
        x, indices = x.moved(pick), indices.moved(lambda field: field.reshape(field.shape + (1,) * after))
        if node.indices in self._tables:  # Where an index changes with the length, nothing is known of the value.
            sides = zip(x.range, any_value(node.dtype), strict=True)
            return _joined([x, indices], Range(*(torch.where(indices.last == START, a, b) for a, b in sides)))
        return _joined([x, indices], x.range)

    def _reduced(self, node: ops.Reduce | ops.Softmax, x: Reads) -> Reads:
        """Terms that cannot change the result are not read."""
        axis, kind = node.axis, ops.kind_of(node)
        is_idle = torch.tensor(False)
        if kind in ("sum", "prod"):
            is_idle = x.range.equals(int(kind == "prod"))
        elif kind == "amax" or isinstance(node, ops.Softmax):
            has_visible = (x.masked == NEVER).any(axis, keepdim=True)
            is_idle = (x.high == -math.inf) | ((x.masked == ALWAYS) & has_visible)
        if kind == "amax" and not node.dtype.is_floating_point:
            is_idle = is_idle | (x.range.equals(0) & (x.low >= 0).all(axis, keepdim=True))
        terms = self._placed(node.x, x, axis)
        found = _over(terms._replace(last=torch.where(is_idle, START, terms.last)), [axis])
        if isinstance(node, ops.Softmax):
            return _joined([found], between(0, ~is_idle))
        bounds = {"sum": ranges.of_sum(found.range), "amax": found.range, "amin": found.range}
        return _joined([found], bounds.get(kind, any_value(node.dtype)))

    def _product(self, node: ops.Matmul, a: Reads, b: Reads) -> Reads:
        """Each row of `a` reads the rows of `b` at which it is not zero, and likewise for the columns of `b`."""
        a, b = self._placed(node.a, a, node.a.rank - 1), self._placed(node.b, b, node.b.rank - 2)

        def terms(x: Reads, other: Reads) -> Tensor:
            """For [..., rows, inner] and [..., inner, columns]."""
            is_used = ~x.range.equals(0)
            own = torch.where(is_used, x.last, START).amax(-1, True)
            return torch.maximum(own, torch.where(is_used, other.last.amax(-1, True).mT, START).amax(-1, True))

        by_rows = terms(a, b)
        by_columns = terms(b.moved(lambda x: x.mT), a.moved(lambda x: x.mT)).mT
        apart = torch.maximum(a.last.amax(-1, True), b.last.amax(-2, True))
        self._spend(node, apart.numel())
        first = torch.minimum(a.first.amin(-1, True), b.first.amin(-2, True))
        return Reads(first, reduce(torch.minimum, (by_rows, by_columns, apart)), *any_value(node.dtype))

    def _convolved(self, node: Conv, x: Reads) -> Reads:
        x = _over(self._placed(node.x, x, 1), [1])
        first, last = x.first, x.last
        settings = zip(node.weight.shape[2:], node.stride, node.padding, node.dilation, strict=True)
        for axis, (taps, stride, padding, gap) in enumerate(settings, 2):
            behind = END if has(node.x.shape[axis], LENGTH) else START
            last = torch.maximum(last, self._present(node.x, [axis]))

            def windows(field: Tensor, end: int, axis: int = axis, padding: int = padding) -> Tensor:
                field = spread(field, axis, self._shape(node.x)[axis]).movedim(axis, -1)
                return functional.pad(
                    functional.pad(field, (padding, 0), value=START), (0, padding), value=end
                ).movedim(-1, axis)

            span = (taps - 1) * gap + 1
            first = windows(first, END).unfold(axis, span, stride)[..., ::gap].amin(-1)
            last = windows(last, behind).unfold(axis, span, stride)[..., ::gap].amax(-1)
        return Reads(first, last, *any_value(node.dtype))

    def _scanned(self, scan: Scan, inputs: list[Reads]) -> list[Reads]:
        """Follows a few turns through the body. Of more, each is taken to read all of itself and the earlier ones."""
        sequences, turns = inputs[: len(scan.sequences)], self._shape(scan.sequences[0])[0]
        if turns <= _MAX_TURNS and scan.dependent:
            return self._unrolled(scan, sequences, inputs[len(sequences) :][: len(scan.states)], turns)
        last = _joined([_whole(x) for x in inputs[len(sequences) :]], any_value(scan.dtype)).last
        if any(axes_with(x.shape, LENGTH) for x in scan.body):
            last = torch.tensor(END, dtype=torch.int32)
        for x in sequences:
            last = torch.maximum(last, x.last.reshape(len(x.last), -1).amax(1).cummax(0).values)
        results = []
        for output in scan.outputs:
            bounds = any_value(output.dtype)
            if (
                ops.kind_of(output) == "maximum"
                and scan.updates == (output,)
                and set(output.inputs) == {*scan.steps, *scan.states}
            ):
                highest = torch.maximum(sequences[0].high.cummax(0).values, inputs[1].high)
                bounds = between(sequences[0].low, highest)
            found = Reads(torch.tensor(START, dtype=torch.int32), along(last, 0, output.rank + 1), *bounds)
            results.append(found)
        return results

    def _unrolled(self, scan: Scan, sequences: list[Reads], states: list[Reads], turns: int) -> list[Reads]:
        """No value of a state or a step is used, so that what holds for these turns holds for any."""
        outputs = []
        for turn in range(turns):
            steps = [x.moved(lambda field, turn=turn: field[min(turn, len(field) - 1)]) for x in sequences]  # type: ignore[misc]
            for argument, x in zip(scan.steps + scan.states, steps + states, strict=True):
                self.found[argument] = _joined([x], any_value(argument.dtype)).moved(
                    lambda field, rank=argument.rank: with_rank(field, rank)
                )  # type: ignore[misc]
            for node in scan.body:
                self.visit(node)
            states = [self.found[node] for node in scan.updates]
            outputs.append([self.found[node] for node in scan.outputs])
        return [
            Reads(*(torch.stack(torch.broadcast_tensors(*fields)) for fields in zip(*column, strict=True)))
            for column in zip(*outputs, strict=True)
        ]
