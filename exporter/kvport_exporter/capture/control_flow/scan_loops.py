"""Rolls an unrolled Python loop over positions or chunks back into one `Scan`.

    h0 = a * zeros + x[:, 0]
    h1 = a * h0 + x[:, 1]          becomes     Scan(sequences=[x], initial=[zeros], updates=[a * state + slice])
    ...
    stack([h0, h1, ...], 1)

The parts of the stack are the first strand, and their inputs give the others. A strand is the same node on every
iteration, or slices of one tensor, or the same operator on other strands. One that starts otherwise, as
[zeros, h0, h1, ...] does, is loop-carried, and becomes a state.
"""

from collections.abc import Hashable
from contextlib import suppress

import torch

from kvport_exporter.capture.control_flow.prefix_loops import vectorize_prefix_loop
from kvport_exporter.capture.control_flow.strands import NoLoop, Strand, attributes, progression
from kvport_exporter.ir import build
from kvport_exporter.ir.graph import postorder, rewrite, walk
from kvport_exporter.ir.node import Node, map_leaves
from kvport_exporter.ir.ops import Arange, Concat, Narrow, Take, Where, scalar_value
from kvport_exporter.ir.simplify import drop_noop_layout, merge_layout, merge_slices, read_back, simplify
from kvport_exporter.ir.sizes import BATCH, LENGTH, Size, has, is_symbolic, resized, resolve
from kvport_exporter.ir.stateful import Argument, Result, Scan

MIN_ITERATIONS = 6


def roll_loops(output: Node, length: int, chunk: int = 1) -> tuple[Node, int]:
    """Roll the loops in the graph of a run at `length`. Return the new graph and the number of loops.

    Constants must not be folded yet. With a `chunk`, it looks for loops that take so many positions an iteration, and
    the length must be a multiple of it.
    """
    loops, iterations = 0, length // chunk

    def size_here(size: Size) -> Size:
        return resolve(size, {LENGTH: length})

    def flatten(node: Node) -> Node | None:
        if not isinstance(node, Concat):
            return None
        nested = [x.parts if isinstance(x, Concat) and x.axis == node.axis else (x,) for x in node.parts]
        parts = tuple(part for group in nested for part in group)
        return None if parts == node.parts else node.replace(parts=parts)

    def rule(node: Node) -> Node | None:
        nonlocal loops
        if not isinstance(node, Concat):
            return None
        parts = tuple(part for part in node.parts if size_here(part.shape[node.axis]) != 0)
        if len(parts) == iterations + 1:  # The start is kept in front of the iterations.
            rest = rule(node.replace(parts=parts[1:]))
            return rest and node.replace(parts=(parts[0], rest))
        if len(parts) == length > iterations:  # An iteration is then a round of positions.
            parts = tuple(node.replace(parts=parts[start : start + chunk]) for start in range(0, length, chunk))
        if len(parts) != iterations or {size_here(part.shape[node.axis]) for part in parts} not in ({1}, {chunk}):
            return None
        ways = [_Loop(f"loop {loops}", iterations, chunk, peel_first).roll for peel_first in (False, True)]
        for roll in [vectorize_prefix_loop, *ways] if chunk == 1 else ways:
            with suppress(NoLoop):
                rolled = roll(node.replace(parts=parts))
                loops += 1
                return rolled
        return None

    if chunk > 1:  # The last chunk's size may be a formula, and the others' not.
        output = rewrite(output, lambda node: node.with_sizes({LENGTH: length}))
    plain = simplify(output, (drop_noop_layout, merge_layout, merge_slices, read_back, flatten))
    return (rewrite(plain, rule) if iterations >= MIN_ITERATIONS else plain), loops


class _Loop:
    """One attempt to roll the parts of a concatenation into a `Scan`."""

    def __init__(self, name: str, iterations: int, chunk: int, peel_first: bool) -> None:
        """With `peel_first`, the first iteration is computed before the loop, and may differ from the others."""
        self._name = name
        self._peel_first = peel_first
        self._iterations = iterations
        self._chunk = chunk
        self._middle = iterations // 2
        self._strands: dict[Hashable, Strand] = {}
        self._built: dict[Hashable, Node] = {}
        self._slices: dict[Argument, Node] = {}
        self._initial: dict[Argument, Node] = {}
        self._updates: dict[Argument, Node] = {}
        self._pending: list[tuple[Argument, Strand]] = []

    def roll(self, stack: Concat) -> Node:
        """Return the stack as the result of a `Scan`. Raises NoLoop if its parts are not the iterations of one."""
        output = self._build(stack.parts)
        while self._pending:
            state, strand = self._pending.pop()
            self._updates[state] = build.expand(self._build(strand), state.shape)
        if not self._slices:
            raise NoLoop
        states = tuple(self._initial)
        sequences, updates = tuple(self._slices.values()), tuple(self._updates[state] for state in states)
        is_single = resolve(output.shape[stack.axis], {LENGTH: self._iterations}) == 1
        output = build.reshape(output, resized(output.shape, stack.axis)) if is_single else output
        scan = Scan(sequences, tuple(self._initial.values()), tuple(self._slices), states, updates, (output,))
        stacked = build.move(Result(scan.at(stack.origin), 0), 0, stack.axis)
        return stacked if is_single else build.reshape(stacked, stack.shape)

    def _key(self, strand: Strand) -> Hashable:
        """Return a key that is the same for strands that differ only in which ends are needed."""
        key = strand[self._middle : self._middle + 2]
        if None in key:
            raise NoLoop
        known = self._strands.setdefault(key, strand)
        if known[0] is not strand[0] or any(a and b and a is not b for a, b in zip(known, strand, strict=True)):
            raise NoLoop
        return key

    def _build(self, strand: Strand) -> Node:
        first, strand = strand[0], (None, *strand[1:]) if self._peel_first else strand
        for key in postorder([self._key(strand)], lambda key: map(self._key, self._inputs(key))):
            if key not in self._built:
                self._built[key] = self._node(key)
        later = self._built[self._key(strand)]
        return self._with_peeled_first(first, later) if self._peel_first else later

    def _inputs(self, key: Hashable) -> list[Strand]:
        strand = self._strands[key]
        if key in self._built or self._is_leaf(strand) or self._is_carried(strand):
            return []
        count = len(strand[self._middle].inputs)
        return [tuple(node and node.inputs[place] for node in strand) for place in range(count)]

    def _is_carried(self, strand: Strand) -> bool:
        """Return whether a strand that is no leaf is loop-carried: it depends only on earlier iterations.

        Unless the first iteration is peeled, a strand of like operators is followed further instead.
        """
        is_alike = _alike(strand)
        if is_alike and not (self._peel_first and strand[self._middle].data_dependent):
            return False
        is_earlier = self._newest_position(strand[self._middle]) < self._middle
        if not (is_earlier or is_alike):
            raise NoLoop
        return is_earlier

    def _is_leaf(self, strand: Strand) -> bool:
        """Return whether the strand enters the loop from outside: as one node, slices of one tensor, or numbers."""
        nodes = list(filter(None, strand))
        offset = _slice_offset(strand, self._chunk)
        return len(set(nodes)) == 1 or (offset is not None and offset >= 0) or None not in map(scalar_value, nodes)

    def _newest_position(self, node: Node) -> int:
        """Return the last iteration whose slice of the input the node reads, or -1."""

        def is_position(x: Node) -> bool:
            if not isinstance(x, Narrow) or is_symbolic(x.start) or is_symbolic(x.stop):
                return False
            return has(x.x.shape[x.axis], LENGTH) or x.x.shape[x.axis] in (
                self._iterations,
                self._iterations * self._chunk,
            )

        reached = walk(node, lambda x: () if is_position(x) or isinstance(x, Scan) else x.inputs)
        return max(
            (
                x.start // _stride(x, self._iterations, self._chunk)
                for x in reached
                if isinstance(x, Narrow) and is_position(x)
            ),
            default=-1,
        )

    def _node(self, key: Hashable) -> Node:
        strand = self._strands[key]
        typical = strand[self._middle]
        if self._is_leaf(strand):
            return self._leaf(strand)
        if self._is_carried(strand):
            state = self._state(strand[0] or build.full((), 0, typical.dtype), typical)
            self._pending.append((state, (*strand[1:], None)))
            return state
        inputs = iter([self._built[self._key(one)] for one in self._inputs(key)])
        return typical.with_fields(
            map_leaves(typical.field_values, lambda leaf: next(inputs) if isinstance(leaf, Node) else leaf)
        )

    def _state(self, initial: Node, like: Node) -> Argument:
        state = Argument(f"{self._name} state {len(self._initial)}", like.shape, like.dtype)
        self._initial[state] = build.expand(initial, like.shape)
        return state

    def _with_peeled_first(self, first: Node, later: Node) -> Node:
        shape = [size if has(size, BATCH) else 1 for size in later.shape]
        flag = build.full(shape if any(map(is_symbolic, shape)) else later.shape, 1)
        is_first, kept = self._state(flag, flag), self._state(first, later)
        self._updates |= {is_first: build.mul(is_first, 0), kept: kept}
        return Where(build.cast(is_first, torch.bool), kept, later)

    def _leaf(self, strand: Strand) -> Node:
        typical = strand[self._middle]
        if len(set(filter(None, strand))) == 1:
            return typical
        if (offset := _slice_offset(strand, self._chunk)) is None:
            return build.reshape(
                self._slice(build.cast(progression(strand, LENGTH / self._chunk), typical.dtype)), typical.shape
            )
        x, axis, width = typical.x, typical.axis, typical.stop - typical.start
        if self._chunk > 1:
            stride = _stride(typical, self._iterations, self._chunk)
            if offset + width > stride or x.shape[axis] != self._iterations * stride:
                raise NoLoop
            x = build.reshape(x, resized(x.shape, axis, self._iterations, stride))
            x = x if width == stride else build.narrow(x, axis + 1, offset, offset + width)
        elif width > 1:
            starts = build.reshape(Arange(LENGTH), (LENGTH, 1))
            x = Take(x, axis, build.add(build.add(starts, Arange(width)), offset))
        elif resolve(x.shape[axis], {LENGTH: self._iterations}) != self._iterations:
            x = build.narrow(x, axis, offset, offset + LENGTH)
        elif offset:
            raise NoLoop
        return build.reshape(self._slice(build.move(x, axis, 0)), typical.shape)

    def _slice(self, sequence: Node) -> Argument:
        argument = Argument(f"{self._name} slice {len(self._slices)}", sequence.shape[1:], sequence.dtype)
        self._slices[argument] = sequence
        return argument


def _alike(strand: Strand) -> bool:
    def form(node: Node) -> tuple:
        return type(node), node.dtype, attributes(node)

    nodes = list(filter(None, strand))
    return all(node.inputs for node in nodes) and len(set(map(form, nodes))) == 1


def _stride(piece: Narrow, iterations: int, chunk: int) -> int:
    """Return how far a slice moves on each iteration: a whole chunk, or 1 in a tensor with an entry for each chunk."""
    size = piece.x.shape[piece.axis]
    return chunk if piece.stop - piece.start == chunk or size == iterations * chunk else 1


def _slice_offset(strand: Strand, chunk: int) -> int | None:
    """Return where iteration 0's slice would start, if the strand is evenly advancing slices of one tensor."""
    slices = [(iteration, node) for iteration, node in enumerate(strand) if node]
    if not all(isinstance(node, Narrow) and node.step == 1 and isinstance(node.start, int) for _, node in slices):
        return None
    forms = {
        (node.x, node.axis, node.start - iteration * _stride(node, len(strand), chunk), node.stop - node.start)
        for iteration, node in slices
    }
    return forms.pop()[2] if len(forms) == 1 else None
