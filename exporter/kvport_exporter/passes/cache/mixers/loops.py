"""Adapts the model's own loops to a cache: those over chunks of positions, and those that use their counter.

The state of a loop over chunks is what it carried at the end of the last whole chunk, and the inputs since. A pass runs
the region from the start of that chunk, and the loop keeps an iteration's state only once its chunk is full.
"""

import torch

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import rewrite, substitute
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Arange, Elementwise, Narrow, Scalar, Where
from kvport_exporter.ir.sizes import BATCH, LENGTH, SPAN, axes_with, has, quotient, resolve
from kvport_exporter.ir.stateful import Argument, PrependWindow, Result, Scan
from kvport_exporter.passes.cache.mixers.window import first_position, read_from
from kvport_exporter.passes.cache.mixing import chunk_sizes, works_along_tokens
from kvport_exporter.passes.cache.region import Region

_ITERATIONS = 3
"""How many iterations the proof of causality covers: the first, one that follows it, and one that repeats that."""


def in_chunks(region: Region) -> Node | None:
    """Return the region from the start of the open chunk, if it treats all chunks alike and is causal in each."""
    chunks = chunk_sizes(region.nodes)
    if len(chunks) != 1 or (chunk := chunks.pop()) == 1 or not _only_loops_cross_chunks(region, chunk):
        return None
    if not region.is_causal(_ITERATIONS * chunk):
        return None
    batch, iterations = region.batch, quotient(SPAN + 2 * chunk - 2, chunk)
    held = build.binary("remainder", first_position(batch), chunk)

    ends = build.mul(build.reshape(build.add(Arange(iterations), 1), (iterations, 1)), chunk)
    is_full = build.binary("le", ends, build.add(build.reshape(held, (1, batch)), Scalar(SPAN, torch.int64)))
    windows = [PrependWindow(build.reshape(x, (batch, SPAN, x.shape[2])), chunk - 1) for x in region.arguments]
    skipped = build.sub(build.number(chunk - 1, torch.int64), held)
    every = region.on([read_from(window, skipped, iterations * chunk) for window in windows])
    carried = rewrite(
        every,
        lambda x: _keeping_full_chunks(x, is_full, chunk) if isinstance(x, Scan) and x.shape[0] == iterations else None,
    )
    return read_from(carried, held, SPAN)


def _only_loops_cross_chunks(region: Region, chunk: int) -> bool:
    """Whether only the loops work along the text, apart from initial states that read its first chunk."""

    def is_allowed(node: Node) -> bool:
        if isinstance(node, Scan):
            return not any(x.data_dependent for x in node.operands if x not in node.sequences + node.initial)
        if works_along_tokens(node):
            if not (isinstance(node, Narrow) and isinstance(node.stop, int)):
                return False
            return node.stop <= resolve(node.x.shape[node.axis], {BATCH: 1, LENGTH: chunk})
        spreads_the_start = any(x.data_dependent and not axes_with(x.shape, LENGTH) for x in node.operands)
        return len(axes := axes_with(node.shape, LENGTH)) < 2 and not (axes and spreads_the_start)

    return region.has_uniform_tables and all(map(is_allowed, region.nodes))


def _keeping_full_chunks(scan: Scan, is_full: Node, chunk: int) -> Scan:
    """Make the loop carry its state, updated only where `is_full` [iterations, batch] holds."""
    batch = is_full.shape[1]
    flag = Argument(f"{scan.slices[0].name} is full", (batch,), torch.bool)

    def kept(update: Node, state: Node) -> Node:
        shape = [size if has(size, BATCH) else 1 for size in state.shape]
        each = quotient(next((size for size in shape if size != 1), batch), batch)
        return Where(build.reshape(build.expand(build.reshape(flag, (batch, 1)), (batch, each)), shape), update, state)

    updates = tuple(map(kept, scan.updates, scan.states))
    return scan.replace(
        sequences=(*scan.sequences, is_full), slices=(*scan.slices, flag), updates=updates, carried=True, chunk=chunk
    )


def with_tables_outside(scan: Node) -> Node | None:
    """Move what a loop computes from its counter alone, as in `total / (t + 1)`, into a table outside the loop.

    In a batch each sequence is at an iteration of its own, so the table gets an axis for the batch.
    """
    if not (isinstance(scan, Scan) and scan.data_dependent and scan.shape[0] == LENGTH):
        return None
    sequences = dict(zip(scan.slices, scan.sequences, strict=True))
    counters = {piece: x for piece, x in sequences.items() if not x.data_dependent and not axes_with(x.shape, BATCH)}
    counted: set[Node] = set(counters)
    replacements: dict[Node, Node] = {}

    def for_each_sequence(x: Node, user: Node) -> Node:
        if x not in counted:
            return x
        own = build.with_rank(x, user.rank)
        shape = tuple(size if has(size, BATCH) else other for size, other in zip(user.shape, own.shape, strict=True))
        table = Result(Scan(tuple(counters.values()), (), tuple(counters), (), (), (own,)).at(x.origin), 0)
        piece = Argument(f"{scan.slices[0].name} table {len(sequences)}", shape, x.dtype)
        sequences[piece] = build.expand(table, (LENGTH, *shape))
        return piece

    for node in scan.body if counters else ():
        if all(x in counted or not x.data_dependent for x in node.operands) and not axes_with(node.shape, BATCH):
            counted.add(node)
        elif counted.intersection(node.operands):
            if not (isinstance(node, Elementwise) and axes_with(node.shape, BATCH)):
                return None
            replacements[node] = node.with_inputs(lambda x, user=node: for_each_sequence(x, user))  # type: ignore[misc]
    if not replacements or counted.intersection(scan.updates + scan.outputs):
        return None
    kept = {piece: x for piece, x in sequences.items() if piece not in counters}
    return substitute(scan.replace(sequences=tuple(kept.values()), slices=tuple(kept)), replacements)
