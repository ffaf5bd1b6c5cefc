"""Compares the graphs of two paths of a model's code, to decide whether verification can show that they agree.

Reshapes, sums and products act on every input, so any text shows where two graphs differ in them. A *rare* operator,
such as a clamp or a `softplus`, may have no effect on every text that is tried. So both paths must have the same rare
operators, and do the same with their results. If their tables are also length-invariant, a shorter text is the start of
a longer one, and the longest length stands for all.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch

from kvport_exporter.capture.recorder import Run
from kvport_exporter.capture.symbolic.guards import Lengths
from kvport_exporter.capture.symbolic.value_numbering import ValueNumbering
from kvport_exporter.capture.trace import OtherPath
from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.analysis.length import LengthInvariance, follows_length
from kvport_exporter.ir.analysis.ranges import HUGE, MASK
from kvport_exporter.ir.analysis.thresholds import rounds_activations
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import rewrite, walk
from kvport_exporter.ir.layers import Conv, QuantizedLinear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import before_layouts, kind_of, scalar_value
from kvport_exporter.ir.sizes import BATCH, LENGTH, product, resolve
from kvport_exporter.ir.stateful import Argument, Result, Scan

FEW_LENGTHS = 16
"""A path that ends here is verified at each of its lengths."""
_ALWAYS_ACT = (
    *(ops.InputIds, ops.Layout, ops.Narrow, ops.Concat, ops.Reduce, ops.Cumsum, ops.Softmax, ops.Fourier, ops.Cast),
    *(ops.Matmul, Conv, QuantizedLinear, Scan, Argument, Result, ops.ControlDependency),
)
_ALGEBRA = frozenset("mul div neg reciprocal exp log sqrt real imag complex".split())
"""With sums, these spell a softmax, a norm or a decay in many ways. A soft limit also needs an added number."""
_MAX_ELEMENTS = 1 << 26


def compared(path: Run, own: Run, lengths: Lengths, location: str, number: ValueNumbering) -> OtherPath:
    """Decide whether samples can show that a path agrees with the graph's own, and how long they must be."""
    last, graph, own_graph = int(np.flatnonzero(lengths)[-1]), path.logits, own.logits
    if not (graph and own_graph):
        return OtherPath(lengths, location, differs=isinstance(path.error, Unsupported) or last > FEW_LENGTHS)
    found = OtherPath(lengths, location, rounds=rounds_activations(graph), verified_to=last)
    if (lengths & ~own.guards.by_strides).any() or not path.forks <= own.forks:
        return replace(found, differs=True)
    if path.guards.escapes or own.guards.escapes:
        kinds, own_ops = rare_op_kinds(path), rare_op_kinds(own)
        needed = set(_rare_ops(own_graph, in_loops=False)) if last == 1 else own_ops  # One token carries nothing.
        is_same_code = {node.origin for node in walk(graph)} <= {node.origin for node in walk(own_graph)}
        return replace(found, differs=not needed <= kinds <= own_ops, verified_to=0 if is_same_code else last)
    tables, own_tables = _new_tables(graph, own_graph, number), _new_tables(own_graph, graph, number)
    are_invariant = last <= FEW_LENGTHS or lengths.sum() == 1 or all(map(LengthInvariance(last), tables))
    if _rare_ops(graph) != _rare_ops(own_graph) or not are_invariant:
        return replace(found, differs=True)
    if _rare_effects(graph, number) != _rare_effects(own_graph, number):
        return replace(found, differs=True)
    return replace(found, verified_to=0) if _have_same_values(tables, own_tables, last, number) else found


def rare_op_kinds(run: Run) -> set[Hashable]:
    """Return the kinds of rare operator in a run. A run that failed has one kind that no other has."""
    return set(_rare_ops(run.logits)) if run.logits else {run.guards}


def _rare_ops(logits: Node, in_loops: bool = True) -> Counter[Hashable]:
    """Count the rare operators, each by its kind and the numbers that it works with."""
    kinds: Counter[Hashable] = Counter()
    for node in walk(logits):
        if node.loop is not None and not in_loops:
            continue
        if _is_rare(node):
            numbers = (scalar_value(source) for source in node.inputs if isinstance(node, ops.Binary))
            kinds[kind_of(node) or type(node).__name__, tuple(one for one in numbers if one is not None)] += 1
    return kinds


def _rare_effects(logits: Node, number: ValueNumbering) -> set[Hashable]:
    """Describe each rare operator, and each node that scales its result or is gated by it, with its inputs.

    An input is known by its nearest weights and slices of channels, which do not depend on how attention is spelt.
    """
    effects: set[Hashable] = set()
    origins: dict[Node, frozenset[Hashable]] = {}
    rare: set[Node] = set()
    for node in (node for node in walk(logits) if node.data_dependent):
        varying = [x for x in node.inputs if x.data_dependent]
        fixed = [before_layouts(x) for x in node.inputs if not x.data_dependent]
        origins[node] = frozenset().union(*map(origins.__getitem__, varying))
        if isinstance(node, ops.Matmul | Conv | QuantizedLinear | ops.Take) and fixed and not follows_length(fixed[0]):
            origins[node] = frozenset([number(fixed[0])])
        elif isinstance(node, ops.Narrow) and node.axis == node.rank - 1 and isinstance(node.x.shape[-1], int):
            origins[node] = frozenset([(origins[node], node.start, node.stop)])
        is_gated = (kind_of(node) == "mul" or isinstance(node, ops.Where)) and not rare.isdisjoint(varying)
        follows = isinstance(node, ops.Elementwise | ops.Layout | ops.Narrow) and rare.issuperset(varying)
        if _is_rare(node) or is_gated or follows:
            rare.add(node)
            masks = any(follows_length(x) or (scalar_value(x) or 0) <= MASK for x in fixed)
            if not (masks or isinstance(node, ops.Layout | ops.Narrow | ops.Cast)):
                inputs = frozenset(origins[x] if x.data_dependent else number(before_layouts(x)) for x in node.inputs)
                effects.add((kind_of(node) or type(node).__name__, inputs))
    return effects


def _is_rare(node: Node) -> bool:
    return (
        node.data_dependent
        and not isinstance(node, _ALWAYS_ACT)
        and kind_of(node) not in _ALGEBRA
        and _may_be_inactive(node)
    )


def _may_be_inactive(node: Node) -> bool:
    numbers = [number for source in node.inputs if (number := scalar_value(source)) is not None]
    match node:
        case ops.Binary(kind="add" | "sub"):
            return any(0 < abs(number) < -MASK for number in numbers)
        case ops.Binary(kind="maximum" | "minimum" | "gt" | "ge" | "lt" | "le" | "eq") if numbers:
            return abs(numbers[0]) < HUGE
        case ops.Binary(kind="maximum"):  # The running maximum of a softmax in blocks.
            return not any(kind_of(before_layouts(source)) == "amax" for source in node.inputs)
        case ops.Where():
            return node.condition.data_dependent and _may_be_inactive(before_layouts(node.condition))
        case ops.Take() | ops.Gather() | ops.Scatter() | ops.GatherND() | ops.ScatterND():
            return node.indices.data_dependent
    return True


def _new_tables(logits: Node, other: Node, number: ValueNumbering) -> list[Node]:
    """Return the tables that follow the length and enter the first graph's activations, and that the other lacks."""
    shared = set(map(number, reversed(walk(other))))
    tables = {x: None for node in walk(logits) if node.data_dependent for x in node.inputs if not x.data_dependent}
    return [x for x in tables if number(x) not in shared and follows_length(before_layouts(x))]


def _have_same_values(tables: list[Node], others: list[Node], length: int, number: ValueNumbering) -> bool:
    """Return whether both lists hold the same tables at this length. Masks need only mark the same places."""
    sizes = {BATCH: 1, LENGTH: length}
    sides = [list({number(x): before_layouts(x) for x in side}.values()) for side in (tables, others)]
    if any(resolve(product(x.shape), sizes) > _MAX_ELEMENTS for side in sides for x in side):
        return False

    def value(table: Node) -> torch.Tensor:
        found = evaluate(table, sizes).squeeze()
        first, last = found.min(), found.max()
        return found == found.flatten()[0] if ((found == first) | (found == last)).all() else found

    try:
        own, other = ([value(x) for x in side] for side in sides)
    except (RuntimeError, IndexError):
        return False
    return all(any(torch.equal(a, b) for b in rest) for side, rest in ((own, other), (other, own)) for a in side)


def with_single_token(logits: Node, single: Node, location: str) -> Node:
    """Return one graph for both paths, where the code treats a text of one token apart."""
    ids = next(node for node in walk(logits) if isinstance(node, ops.InputIds))
    origin = f"the test on the length at {location}"
    first = ops.Narrow(ids, 1, 0, 1).at(origin)
    single = rewrite(single, lambda node: first if isinstance(node, ops.InputIds) else node.with_sizes({LENGTH: 1}))
    is_single = build.binary("eq", ops.Scalar(LENGTH, torch.int64), 1)
    return ops.Where(is_single, single, logits).at(origin)
