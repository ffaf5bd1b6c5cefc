"""Finds, for each element of a tensor, the first and the last position of the text that it reads.

    x                               first = last = [0, 1, 2, 3]
    pad(x, (1, 0))[:-1] * x         first = [-1, 0, 1, 2]      last = [0, 1, 2, 3]       a window of one position
    x.mean()                        first = 0                  last = 3                  not causal

An element has the same value in all texts that agree up to its `last` position, whatever their lengths. So one run at
the longest length holds for the shorter ones too. Tables are computed, and activations only bounded, which shows the
terms that a mask removes.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from kvport_exporter.ir import ops
from kvport_exporter.ir.analysis.compact import along, compact, spread, with_rank
from kvport_exporter.ir.analysis.ranges import Range, any_value, between
from kvport_exporter.ir.analysis.read_rules import END, START, Reads, Rules, any_of, combined, uniform
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.sizes import LENGTH, axes_with, has, unbacked_symbols
from kvport_exporter.ir.stateful import MultiOutput, Result, Scan

QUICK_LENGTH = 256
"""Most proofs that fail for a long context fail at this length too, where they cost little."""
_MAX_ITERATIONS, _LARGEST_WEIGHT = 4, 1 << 22
_SETTLES_ABOVE = {"lt": 1, "ge": 1, "remainder": 1, "le": 0, "gt": 0}
"""With the length on its right, each has its final result once that exceeds (1) or reaches (0) the left operand."""


def of_tokens(length: int, rank: int, bounds: Range) -> Reads:
    """Return what an input [batch, length, ...] reads: each element its own position."""
    places = along(torch.arange(length, dtype=torch.int32), 1, rank)
    return Reads(places, places, *bounds).moved(lambda x: with_rank(x, rank))


def reads_of(output: Node, length: int, given: Mapping[Node, Reads]) -> Reads:
    """Return what the output reads in one sequence of this length. `given` stands in for those nodes and all before
    them.
    """
    analysis = _Analysis(length, given)
    nodes = [node for node in walk(output, lambda node: () if node in given else node.operands) if node not in given]
    uses = Counter(source for node in nodes for source in node.operands)
    for node in nodes:
        analysis.visit(node)
        uses.subtract(node.operands)
        analysis.forget(source for source in node.operands if not uses[source])
    return analysis.found[output]


def is_causal(reads: Reads, length: int) -> bool:
    """Return whether no element of a tensor [batch, length, ...] reads a later position, or the length."""
    return bool((reads.last <= along(torch.arange(length), 1, reads.last.ndim)).all())


class _Analysis(Rules):
    """Visits the nodes in order. To the rules it adds the computing of tables, and loops."""

    def __init__(self, length: int, given: Mapping[Node, Reads]) -> None:
        super().__init__(length)
        self.found: dict[Node, Reads] = dict(given)
        self._results: dict[Node, list[Reads]] = {}

    def forget(self, nodes: Iterable[Node]) -> None:
        """Drop what was found for these nodes, to free its memory."""
        for node in nodes:
            self.found.pop(node, None)
            self.tables.pop(node, None)

    def visit(self, node: Node) -> None:
        """Find what the node reads. Its operands must have been visited."""
        if any(map(unbacked_symbols, node.shape)) or any(
            unbacked_symbols(size) for x in node.operands for size in x.shape
        ):
            found = self.everything(node)
        elif node.data_dependent:
            found = self.apply(node, [self._operand(x, node) for x in node.operands])
            # A value that is known at every length reads no token.
            found = found._replace(last=torch.where(compact(found.range.is_known), START, found.last))
        else:
            found = self._table(node)
        self.spend(node, max(field.numel() for field in found))
        self.found[node] = found.moved(lambda x: compact(with_rank(x, node.rank)))

    def apply(self, node: Node, inputs: list[Reads]) -> Reads:
        if isinstance(node, Scan):
            self._results[node] = self._scanned(node, inputs)
        if isinstance(node, Result) and node.of in self._results:
            return self._results[node.of][node.number]
        return super().apply(node, inputs)

    def _table(self, node: Node) -> Reads:
        """Compute a table. Its value counts as known where it is the same at every length that has that element."""
        unknown, axes = any_value(node.dtype), axes_with(node.shape, LENGTH)
        last = self._last_of_table(node)
        if isinstance(node, MultiOutput) or (isinstance(node, ops.Constant) and not isinstance(node.value, Tensor)):
            return uniform(END, START, unknown)._replace(last=last)
        if axes and not isinstance(node, ops.Layout | ops.Narrow):
            self.spend(node, math.prod(self.shape(node)))
        value = evaluate(node, self.sizes, {x: self.tables[x] for x in node.operands if x in self.tables})
        self.tables[node] = value
        if bool((last > START).any()):
            last = torch.where(last <= self.present(node, axes), START, last)
        if value.is_complex() or not value.numel() or (not axes and value.numel() > _LARGEST_WEIGHT):
            return uniform(END, START, unknown)._replace(last=last)
        is_invariant, value = compact(last == START), compact(value).double()
        bounds = between(torch.where(is_invariant, value, unknown.low), torch.where(is_invariant, value, unknown.high))
        return uniform(END, START, bounds)._replace(last=last)

    def _last_of_table(self, node: Node) -> Tensor:
        inputs = [self.found[x] for x in node.operands]
        sizes = leaves([node.field_values, *(x.shape for x in node.operands)])
        if isinstance(node, ops.Arange) or not any(has(size, LENGTH) for size in sizes):
            return combined([any_of(x) for x in inputs], any_value(node.dtype)).last
        found = self._settling(node) or self.apply(node, inputs)
        return torch.where(found.range.is_known, START, found.last) if isinstance(node, ops.Elementwise) else found.last

    def _settling(self, node: Node) -> Reads | None:
        """Analyse `index < length`, `index % length` and the like, which stop changing once the text is long enough."""
        if not isinstance(node, ops.Binary):
            return None
        table, limit, kind = node.a, node.b, node.kind
        if isinstance(table, ops.Scalar) and kind != "remainder":
            table, limit, kind = limit, table, {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}.get(kind, kind)
        if not isinstance(limit, ops.Scalar) or kind not in (*_SETTLES_ABOVE, "minimum"):
            return None
        limits, values = self.at_each_length(limit.number), compact(self.tables[table]).double().contiguous()
        if bool((limits.diff() < 0).any()):
            return None
        last = torch.searchsorted(limits, values, right=bool(_SETTLES_ABOVE.get(kind)), out_int32=True)
        last = torch.where((last == self.length) | ((values < 0) & (kind == "remainder")), END, last)
        return combined([self.found[table], Reads(last, last, *any_value(node.dtype))], any_value(node.dtype))

    def _operand(self, x: Node, user: Node) -> Reads:
        """Return what an operand reads, with the positions marked before which a table is irregular.

        A regular table is constant, or for indices, rises with the position.
        """
        found, axes = self.found[x], axes_with(x.shape, LENGTH)
        if x.data_dependent or x not in self.tables or not axes:
            return found
        value, (axis, *others) = self.tables[x], axes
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

    def _scanned(self, scan: Scan, inputs: list[Reads]) -> list[Reads]:
        """Analyse a scan. A few iterations are followed through the body. Of more, each reads itself and all earlier
        ones.
        """
        sequences, iterations = inputs[: len(scan.sequences)], self.shape(scan.sequences[0])[0]
        if iterations <= _MAX_ITERATIONS and scan.data_dependent:
            return self._unrolled(scan, sequences, inputs[len(sequences) :][: len(scan.states)], iterations)
        last = combined([any_of(x) for x in inputs[len(sequences) :]], any_value(scan.dtype)).last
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
                and set(output.inputs) == {*scan.slices, *scan.states}
            ):
                highest = torch.maximum(sequences[0].high.cummax(0).values, inputs[1].high)
                bounds = between(sequences[0].low, highest)
            found = Reads(torch.tensor(START, dtype=torch.int32), along(last, 0, output.rank + 1), *bounds)
            results.append(found)
        return results

    def _unrolled(self, scan: Scan, sequences: list[Reads], states: list[Reads], iterations: int) -> list[Reads]:
        """Follow each iteration through the body, with no value of an argument, so that the result holds for any."""
        outputs = []
        for iteration in range(iterations):
            steps = [Reads(*(field[min(iteration, len(field) - 1)] for field in x)) for x in sequences]
            for argument, x in zip(scan.slices + scan.states, steps + states, strict=True):
                fields = combined([x], any_value(argument.dtype))
                self.found[argument] = Reads(*(with_rank(field, argument.rank) for field in fields))
            for node in scan.body:
                self.visit(node)
            states = [self.found[node] for node in scan.updates]
            outputs.append([self.found[node] for node in scan.outputs])
        return [
            Reads(*(torch.stack(torch.broadcast_tensors(*fields)) for fields in zip(*column, strict=True)))
            for column in zip(*outputs, strict=True)
        ]
