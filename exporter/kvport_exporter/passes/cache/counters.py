"""A loop that uses its counter, as in `total / (t + 1)` or `table[t]`.

In a batch each sequence is at a turn of its own. So what the body computes from the counter alone becomes a table
outside the loop, with an axis for the batch.
"""

from kvport_exporter.ir import build
from kvport_exporter.ir.graph import substitute
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Elementwise
from kvport_exporter.ir.sizes import BATCH, LENGTH, axes_with, has
from kvport_exporter.ir.stateful import Argument, Result, Scan


def with_tables_outside(scan: Node) -> Node | None:
    if not (isinstance(scan, Scan) and scan.dependent and scan.shape[0] == LENGTH):
        return None
    sequences = dict(zip(scan.steps, scan.sequences, strict=True))
    counters = {step: x for step, x in sequences.items() if not x.dependent and not axes_with(x.shape, BATCH)}
    counted: set[Node] = set(counters)
    replacements: dict[Node, Node] = {}

    def for_each_sequence(x: Node, user: Node) -> Node:
        if x not in counted:
            return x
        own = build.with_rank(x, user.rank)
        shape = tuple(size if has(size, BATCH) else other for size, other in zip(user.shape, own.shape, strict=True))
        table = Result(Scan(tuple(counters.values()), (), tuple(counters), (), (), (own,)).at(x.origin), 0)
        step = Argument(f"{scan.steps[0].name} table {len(sequences)}", shape, x.dtype)
        sequences[step] = build.expand(table, (LENGTH, *shape))
        return step

    for node in scan.body if counters else ():
        if all(x in counted or not x.dependent for x in node.operands) and not axes_with(node.shape, BATCH):
            counted.add(node)
        elif counted.intersection(node.operands):
            if not (isinstance(node, Elementwise) and axes_with(node.shape, BATCH)):
                return None
            replacements[node] = node.with_inputs(lambda x, user=node: for_each_sequence(x, user))  # type: ignore[misc]
    if not replacements or counted.intersection(scan.updates + scan.outputs):
        return None
    kept = {step: x for step, x in sequences.items() if step not in counters}
    return substitute(scan.replace(sequences=tuple(kept.values()), steps=tuple(kept)), replacements)
