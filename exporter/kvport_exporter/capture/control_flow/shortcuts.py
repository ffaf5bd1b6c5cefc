"""Proving that a branch on the ids is only a shortcut.

    if mask.any():                      On the inputs that skip the line, mask is 0 everywhere,
        x[mask] = expert(x[mask])       and then the line writes no element.

The graphs of both sides are simplified for those inputs, and must come out the same. Only identities that hold in
floating point are used: 0 · x is 0 only where x is known to be finite, and 0 / x is left alone.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from kvport_exporter.capture.readback.conditions import Fact, facts
from kvport_exporter.capture.readback.finiteness import SignAnalysis
from kvport_exporter.capture.symbolic.value_numbering import Numbering
from kvport_exporter.ir import build, ops
from kvport_exporter.ir.complex_numbers import without_complex
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node, leaves
from kvport_exporter.ir.ops import Binary, Constant, Expand, Layout, Narrow, Reshape, kind_of, scalar_value
from kvport_exporter.ir.simplify import drop_idle_layout, fold, merge_layout, merge_slices, simplify
from kvport_exporter.ir.sizes import Size, is_symbolic, product, squeezed, unbacked_symbols

Answered = Sequence[tuple[Node, bool]]
"""Conditions, each with its answer."""

_LARGEST_FOLDED = 1 << 16
_HUGE = 1e30
_ABSORBING = {"mul": 0, "logical_and": 0, "logical_or": 1}
_NEUTRAL = {"mul": 1, "add": 0, "logical_and": 1, "logical_or": 0}


def are_equal_given(full: Node, full_answers: Answered, short: Node, short_answers: Answered) -> bool:
    """Whether two graphs give the same on all inputs with these answers. Each has its own condition nodes."""
    number = Numbering()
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
    """The graph, simplified for the inputs on which the conditions have these answers."""
    rules = (_fold_small, drop_idle_layout, merge_layout, merge_slices, _one_entry, _compare_first)
    together = without_complex(_Together((output, *(condition for condition, _ in answers))))
    output, *conditions = simplify(together, (_Uniform(SignAnalysis()), *rules)).inputs
    number, known = Numbering(), defaultdict[int, list[Fact]](list)
    for condition, (_, answer) in zip(conditions, answers, strict=True):
        for fact in facts(condition, answer, answer):
            known[number(fact.node)].append(fact)
    done: dict[Node, Node] = {}
    number(output)
    for node in walk(output):
        done[node] = node.with_inputs(done.__getitem__)
        exact = [fact.low for fact in known.get(number(node), ()) if fact.low == fact.high and node.data_dependent]
        if exact:
            done[node] = _filled(node, exact[0])
        elif (source := _unclamped(node, known, number)) is not None:
            done[node] = done[source]
            known[number(node)] += known.get(number(source), [])
    return simplify(done[output], (_Uniform(signs), *rules))


def _unclamped(node: Node, known: dict[int, list[Fact]], number: Numbering) -> Node | None:
    """The input of a clamp that it cannot reach. A limit near the largest float stands for infinity."""
    if (
        not isinstance(node, Binary)
        or node.kind not in ("minimum", "maximum")
        or (limit := scalar_value(node.b)) is None
    ):
        return None
    bounds = [Fact(node.a, -_HUGE, _HUGE), *known.get(number(node.a), ())]
    is_idle = any(fact.high <= limit if node.kind == "minimum" else fact.low >= limit for fact in bounds)
    return node.a if is_idle and node.a.shape == node.shape else None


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
    """The number that every element of a constant has, if there is one."""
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
    """Simplifications of operators on tensors that are the same everywhere, or empty."""

    def __init__(self, signs: SignAnalysis) -> None:
        self._signs = signs
        self._empty: dict[Size, Size] = {}
        """The counts that are known to be 0."""

    def __call__(self, node: Node) -> Node | None:
        if isinstance(node, ops.ControlDependency):
            return node.x
        values = [uniform_value(source) for source in node.inputs]
        if (
            isinstance(node, ops.NonZero | ops.DynamicSlice)
            and unbacked_symbols(node.count)
            and _finds_nothing(node, values)
        ):
            self._empty[node.count] = 0
        if self._empty and any(
            count in self._empty for leaf in leaves(node.field_values) for count in unbacked_symbols(leaf)
        ):
            return node.with_sizes(self._empty)
        if isinstance(node, ops.Scatter | ops.ScatterND) and 0 in node.indices.shape:
            return node.x
        if isinstance(node, ops.Reduce) and node.kind == "sum" and node.x.shape[node.axis] == 0:
            return _filled(node, 0)
        if isinstance(node, ops.Where) and (values[0] is not None or node.chosen is node.other):
            return build.expand(node.chosen if values[0] else node.other, node.shape)
        if all(value is None for value in values) or (isinstance(node, Expand) and isinstance(node.x, Constant)):
            return None
        return self._of_uniform(node, values)

    def _of_uniform(self, node: Node, values: list[float | None]) -> Node | None:
        if all(isinstance(source, Constant) for source in node.inputs) and not is_symbolic(product(node.shape)):
            return None
        may_be_empty = isinstance(node, ops.Reduce) and (unbacked_symbols(size := node.x.shape[node.axis]) or size == 0)
        is_pick = isinstance(node, Layout | Narrow | ops.Take | ops.Gather | ops.GatherND)
        if is_pick or (kind_of(node) in ("amax", "amin", "mean") and not may_be_empty):
            return None if values[0] is None else _filled(node, values[0])
        if kind_of(node) == "sum" and values[0] == 0:
            return _filled(node, 0)
        if isinstance(node, ops.Elementwise) and None not in values:
            one = node.with_inputs(lambda source: build.number(uniform_value(source), source.dtype))
            result = evaluate(one, {}).item()
            return None if isinstance(result, float) and math.isnan(result) else _filled(node, result)
        if isinstance(node, Binary):
            for value, other in zip(values, (node.b, node.a), strict=True):
                if value is not None and value == _ABSORBING.get(node.kind) and self._signs(other).is_finite:
                    return _filled(node, value)
                if value is not None and (value == _NEUTRAL.get(node.kind) or (node.kind, values[1]) == ("sub", 0)):
                    return build.expand(other, node.shape)
        return None


def _finds_nothing(node: ops.NonZero | ops.DynamicSlice, values: list[float | None]) -> bool:
    return values[0] == 0 if isinstance(node, ops.NonZero) else node.start is node.stop
