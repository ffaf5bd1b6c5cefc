"""Proves that one side of a data-dependent branch is only a shortcut for the other.

    if mask.any():                      On the inputs that skip the line, mask is 0 everywhere,
        x[mask] = expert(x[mask])       and then the line writes no element.

The graphs of both sides are simplified for those inputs, and must come out the same. Only identities that hold in
floating point are used: 0 · x is 0 only where x is known to be finite, and 0 / x is left alone.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from kvport_exporter.capture.readback.conditions import Bound, implied_bounds
from kvport_exporter.capture.readback.finiteness import SignAnalysis
from kvport_exporter.capture.symbolic.value_numbering import ValueNumbering
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.analysis.ranges import HUGE
from kvport_exporter.ir.complex_numbers import without_complex
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.ops import Binary, Constant, Expand, Layout, Narrow, Reshape, kind_of, scalar_value
from kvport_exporter.ir.simplify import drop_noop_layout, fold, merge_layout, merge_slices, simplify
from kvport_exporter.ir.sizes import Size, is_symbolic, product, squeezed, unbacked_symbols

Answered = Sequence[tuple[Node, bool]]
"""Conditions, each with its answer."""
_Values = list[float | None]
"""For each input of a node, the one value that all its elements have, or None."""

_LARGEST_FOLDED = 1 << 16
_ABSORBING = {"mul": 0, "logical_and": 0, "logical_or": 1}
_NEUTRAL = {"mul": 1, "add": 0, "logical_and": 1, "logical_or": 0}


def are_equal_given(full: Node, full_answers: Answered, short: Node, short_answers: Answered) -> bool:
    """Return whether two graphs agree on all inputs that have these outcomes. Each has its own condition nodes."""
    number = ValueNumbering()
    short = _given(short, short_answers, SignAnalysis())
    computed_anyway = set(map(number, reversed(walk(short))))
    return number(short) == number(_given(full, full_answers, SignAnalysis(lambda x: number(x) in computed_anyway)))


class _Together(Node):
    """Several outputs, so that they are rewritten as one graph."""

    nodes: tuple[Node, ...]

    def infer(self) -> tuple[tuple[Size, ...], torch.dtype]:
        self.__dict__["data_dependent"] = True
        return (), torch.bool


def _given(output: Node, answers: Answered, signs: SignAnalysis) -> Node:
    """Return the graph, simplified for the inputs on which the conditions have these outcomes."""
    rules = (_fold_small, drop_noop_layout, merge_layout, merge_slices, _one_entry, _compare_first)
    together = without_complex(_Together((output, *(condition for condition, _ in answers))))
    output, *conditions = simplify(together, (_Uniform(SignAnalysis()), *rules)).inputs
    number, known = ValueNumbering(), defaultdict[int, list[Bound]](list)
    for condition, (_, answer) in zip(conditions, answers, strict=True):
        for bound in implied_bounds(condition, answer, answer):
            known[number(bound.node)].append(bound)
    done: dict[Node, Node] = {}
    number(output)
    for node in walk(output):
        done[node] = node.with_inputs(done.__getitem__)
        exact = [bound.low for bound in known.get(number(node), ()) if bound.low == bound.high and node.data_dependent]
        if exact:
            done[node] = _filled(node, exact[0])
        elif (source := _unclamped(node, known, number)) is not None:
            done[node] = done[source]
            known[number(node)] += known.get(number(source), [])
    return simplify(done[output], (_Uniform(signs), *rules))


def _unclamped(node: Node, known: dict[int, list[Bound]], number: ValueNumbering) -> Node | None:
    """Return the input of a clamp whose limit it cannot reach. A limit near the largest float stands for infinity."""
    if (
        not isinstance(node, Binary)
        or node.kind not in ("minimum", "maximum")
        or (limit := scalar_value(node.b)) is None
    ):
        return None
    bounds = [Bound(node.a, -HUGE, HUGE), *known.get(number(node.a), ())]
    has_no_effect = any(bound.high <= limit if node.kind == "minimum" else bound.low >= limit for bound in bounds)
    return node.a if has_no_effect and node.a.shape == node.shape else None


def _fold_small(node: Node) -> Node | None:
    return None if is_symbolic(size := product(node.shape)) or size > _LARGEST_FOLDED else fold(node)


def _one_entry(node: Node) -> Node | None:
    """Move the choice of one expert's entry towards the router, so that `one_hot(chosen)[e]` becomes `chosen == e`."""
    if not (
        isinstance(node, Narrow) and node.data_dependent and isinstance(node.start, int) and node.shape[node.axis] == 1
    ):
        return None
    x, axis, index = node.x, node.axis, node.start
    if is_symbolic(x.shape[axis]) or x.dtype.is_floating_point:
        return None

    def entry(source: Node, at: int) -> Node:
        return source if at < 0 or source.shape[at] == 1 else build.narrow(source, at, index, index + 1)

    match x:
        case ops.Elementwise():
            return x.with_inputs(lambda source: entry(source, axis - x.rank + source.rank))
        case ops.Permute():
            return x.replace(x=entry(x.x, x.order[axis]))
        case ops.Reduce() if x.axis != axis:
            return x.replace(x=entry(x.x, axis))
        case Reshape():
            before = product(x.shape[:axis])
            same = [
                at for at, size in enumerate(x.x.shape) if (product(x.x.shape[:at]), size) == (before, x.shape[axis])
            ]
            return build.reshape(entry(x.x, same[0]), node.shape) if same else None
        case ops.Scatter(accumulate=True, rank=1) if (uniform_value(x.x), uniform_value(x.values)) == (0, 1):
            return ops.Reduce(build.cast(build.binary("eq", x.indices, index), x.dtype), 0, "sum")
    return None


def _compare_first(node: Node) -> Node | None:
    """Compare with a number before rearranging, so that all spellings of `chosen == e` share one node."""
    if not (isinstance(node, Binary) and node.kind == "eq" and node.a.data_dependent and squeezed(node.b.shape) == ()):
        return None
    if (value := scalar_value(node.b)) is None:
        return None
    if isinstance(node.a, Reshape | ops.Permute) or node.b.rank:
        source = node.a.x if isinstance(node.a, Reshape | ops.Permute) else node.a
        test = build.binary("eq", source, value)
        return build.reshape(test if source is node.a else node.a.replace(x=test), node.shape)
    return None


def _filled(node: Node, value: float) -> Node:
    return build.full(node.shape, value, node.dtype)


def uniform_value(node: Node) -> float | None:
    """Return the number that every element of a constant has, if there is one."""
    node = node.x if isinstance(node, Expand) else node
    if (
        isinstance(node, Constant)
        and isinstance(node.value, torch.Tensor)
        and 0 < node.value.numel() <= _LARGEST_FOLDED
    ):
        first = node.value.flatten()[0]
        return first.item() if bool((node.value == first).all()) else None
    return None


class _Uniform:
    """Simplifies operators on tensors that are empty, or have one value everywhere. The first fitting rule wins."""

    def __init__(self, signs: SignAnalysis) -> None:
        self._signs = signs
        self._empty: dict[Size, Size] = {}
        """The data-dependent sizes that are known to be 0."""

    def __call__(self, node: Node) -> Node | None:
        values = [uniform_value(source) for source in node.inputs]
        rules = [_without_dependency, self._with_empty_sizes, _on_nothing, _chosen_side]
        if any(value is not None for value in values) and not _is_left_to_folding(node):
            rules += [_moved_number, _computed_number, self._absorbed, _neutral]
        return next(filter(None, (rule(node, values) for rule in rules)), None)

    def _with_empty_sizes(self, node: Node, values: _Values) -> Node | None:
        """nonzero(zeros) and x[n:n] are empty, and so is all that shares their size."""
        if isinstance(node, ops.NonZero | ops.DynamicSlice) and unbacked_symbols(node.count):
            finds_nothing = values[0] == 0 if isinstance(node, ops.NonZero) else node.start is node.stop
            if finds_nothing:
                self._empty[node.count] = 0
        sizes = (size for leaf in leaves(node.field_values) for size in unbacked_symbols(leaf))
        return node.with_sizes(self._empty) if self._empty and any(size in self._empty for size in sizes) else None

    def _absorbed(self, node: Node, values: _Values) -> Node | None:
        """0 * x -> 0 for a finite x;  False & x -> False;  True | x -> True."""
        if isinstance(node, Binary) and node.kind in _ABSORBING:
            for value, other in zip(values, (node.b, node.a), strict=True):
                if value == _ABSORBING[node.kind] and self._signs(other).is_finite:
                    return _filled(node, _ABSORBING[node.kind])
        return None


def _is_left_to_folding(node: Node) -> bool:
    are_constants = all(isinstance(source, Constant) for source in node.inputs)
    return are_constants and (isinstance(node, Expand) or not is_symbolic(product(node.shape)))


def _without_dependency(node: Node, values: _Values) -> Node | None:
    """ControlDependency(x, ...) -> x."""
    return node.x if isinstance(node, ops.ControlDependency) else None


def _on_nothing(node: Node, values: _Values) -> Node | None:
    """scatter(x, no indices) -> x;  sum(no terms) -> 0."""
    if isinstance(node, ops.Scatter | ops.ScatterND) and 0 in node.indices.shape:
        return node.x
    if isinstance(node, ops.Reduce) and node.kind == "sum" and node.x.shape[node.axis] == 0:
        return _filled(node, 0)
    return None


def _chosen_side(node: Node, values: _Values) -> Node | None:
    """where(True, a, b) -> a;  where(False, a, b) -> b;  where(c, a, a) -> a."""
    if isinstance(node, ops.Where) and (values[0] is not None or node.chosen is node.other):
        return build.expand(node.chosen if values[0] else node.other, node.shape)
    return None


def _moved_number(node: Node, values: _Values) -> Node | None:
    """full(c)[...] -> c;  max, min or mean of full(c) -> c, unless it may be empty;  sum(zeros) -> 0."""
    may_be_empty = isinstance(node, ops.Reduce) and (unbacked_symbols(size := node.x.shape[node.axis]) or size == 0)
    keeps_value = (
        isinstance(node, Layout | Narrow | ops.Take | ops.Gather | ops.GatherND)
        or (kind_of(node) in ("amax", "amin", "mean") and not may_be_empty)
        or (kind_of(node) == "sum" and values[0] == 0)
    )
    return _filled(node, values[0]) if keeps_value and values[0] is not None else None


def _computed_number(node: Node, values: _Values) -> Node | None:
    """f(full(a), full(b)) -> full(f(a, b)), unless that is NaN."""
    if not isinstance(node, ops.Elementwise) or None in values:
        return None
    result = evaluate(node.with_inputs(lambda source: build.number(uniform_value(source), source.dtype)), {}).item()
    return None if isinstance(result, float) and math.isnan(result) else _filled(node, result)


def _neutral(node: Node, values: _Values) -> Node | None:
    """1 * x, 0 + x, x - 0, True & x, False | x -> x."""
    if isinstance(node, Binary) and node.kind == "sub" and values[1] == 0:
        return build.expand(node.a, node.shape)
    if isinstance(node, Binary) and node.kind in _NEUTRAL:
        for value, other in zip(values, (node.b, node.a), strict=True):
            if value == _NEUTRAL[node.kind]:
                return build.expand(other, node.shape)
    return None
