"""What the answer to a branch on the ids implies, and what a graph comes to once that is known.

if mask.any():                      False implies  mask = 0 everywhere,
    x[mask] = expert(x[mask])       and then this writes no element. So the branch is only a shortcut.
"""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from kvport_exporter.capture.torch_internals import outside_tracing
from kvport_exporter.ir import build
from kvport_exporter.ir.evaluate import evaluate
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node, map_leaves
from kvport_exporter.ir.ops import (
    After,
    AlongAxis,
    Between,
    Binary,
    Cast,
    Constant,
    Dimension,
    Elementwise,
    Expand,
    Gather,
    Layout,
    Narrow,
    NonZero,
    Put,
    Reduce,
    Scatter,
    Take,
    Unary,
    Where,
    chooses,
    kind_of,
    number_in,
)
from kvport_exporter.ir.simplify import SIMPLIFICATIONS, Shared, simplify
from kvport_exporter.ir.sizes import Size, count_symbol, counts_in, product, resolve


class Numbering:
    """Gives equal computations one number, across graphs. The names of counts are not told apart."""

    def __init__(self) -> None:
        self.surveys: dict[int, Any] = {}
        """What was found out about tables, by their numbers."""
        self._numbers: dict[Node, int] = {}
        self._known: dict[Hashable, int] = {}
        self._constants = Shared()

    def __call__(self, output: Node) -> int:
        with outside_tracing():
            for node in walk(output, lambda node: () if node in self._numbers else node.inputs):
                if node not in self._numbers:
                    self._numbers[node] = self._known.setdefault(self._key(node), len(self._known))
        return self._numbers[output]

    def _key(self, node: Node) -> Any:
        if isinstance(node, Constant):
            return self._constants.canonical(node) if isinstance(node.value, torch.Tensor) else node.shape
        return type(node), map_leaves(node.field_values, self._leaf)

    def _leaf(self, leaf: Any) -> Hashable:
        if isinstance(leaf, Node):
            return "node", self._numbers[leaf]
        return resolve(leaf, dict.fromkeys(counts_in(leaf), count_symbol(0)))


class Fact(NamedTuple):
    """Every element of the node lies between the two."""

    node: Node
    low: float
    high: float


def facts(node: Node, low: float, high: float) -> Iterator[Fact]:
    """This fact, and all that follow from it about the nodes before."""
    low = max(low, 0) if _never_negative(node) else low
    high = min(high, 1) if node.dtype == torch.bool else high
    if (low, high) in ((-math.inf, math.inf), (0, math.inf)) or (node.dtype, low, high) == (torch.bool, 0, 1):
        return
    yield Fact(node, low, high)
    for source, *bounds in _implied(node, low, high):
        yield from facts(source, *bounds)


def _implied(node: Node, low: float, high: float) -> list[tuple[Node, float, float]]:
    match node:
        case Layout():
            return [(node.x, low, high)]
        case Cast() if node.to == torch.bool:
            is_count = _never_negative(node.x) and not node.x.dtype.is_floating_point
            return [(node.x, 0, 0)] if high == 0 else [(node.x, 1, math.inf)] * is_count
        case Cast() if node.to.is_floating_point or not node.x.dtype.is_floating_point:
            return [(node.x, low, high)]
        case Unary(kind="logical_not"):
            return [(node.x, 1 - high, 1 - low)]
        case Unary(kind="abs"):
            return [(node.x, -high, high)]
        case Reduce(kind="amax"):
            return [(node.x, -math.inf, high)]
        case Reduce(kind="amin"):
            return [(node.x, low, math.inf)]
        case Reduce(kind="sum" | "mean") if high == 0 and _never_negative(node.x):
            return [(node.x, 0, 0)]
        case Dimension(x=NonZero() as found) if high == 0:
            return [(found.x, 0, 0)]
        case Binary(kind="logical_or" | "logical_and") if low == (node.kind == "logical_and"):
            return [(node.a, low, high), (node.b, low, high)]
        case Binary(kind="eq" | "lt" | "le" | "gt" | "ge") if (limit := number_in(node.b)) is not None:
            return [(node.a, *_bounds(node.kind, limit, bool(low), not node.a.dtype.is_floating_point))]
    return []


def _bounds(comparison: str, limit: float, truth: bool, whole: bool) -> tuple[float, float]:
    if comparison == "eq":
        return (limit, limit) if truth else (-math.inf, math.inf)
    gap = whole and (comparison in ("lt", "gt")) == truth
    return (-math.inf, limit - gap) if (comparison in ("lt", "le")) == truth else (limit + gap, math.inf)


def _never_negative(node: Node) -> bool:
    while isinstance(node, Layout | Narrow | Cast) and node.dtype != torch.bool:
        node = node.x
    if isinstance(node, Scatter):
        return _never_negative(node.x) and _never_negative(node.values)
    if isinstance(node, Reduce) and node.kind in ("sum", "mean", "amax", "amin"):
        return _never_negative(node.x)
    number = number_in(node)
    return node.dtype == torch.bool or isinstance(node, Dimension) or (number is not None and number >= 0)


def special_answer(condition: Node) -> bool | None:
    """The answer that says that there are none of something, or that all of something are within a bound."""
    for answer in (False, True):
        for node, _, high in facts(condition, answer, answer):
            if (high == 0 and _is_count(node)) or product(node.shape) not in (1, product(condition.shape)):
                return answer
    return None


def _is_count(node: Node) -> bool:
    while isinstance(node, Layout | Narrow | Cast):
        node = node.x
    return (isinstance(node, Scatter | Dimension) or kind_of(node) == "sum") and _never_negative(node)


def is_routed(condition: Node) -> bool:
    """Whether it asks if any token chose an expert, and depends on nothing but a router's choices."""

    def counts(node: Node) -> Iterable[Node]:
        if isinstance(node, Between):
            return node.start, node.stop
        is_arithmetic = node.dtype.is_floating_point and not isinstance(node, Layout | AlongAxis | Cast)
        return node.inputs if node.dependent and not chooses(node) and not is_arithmetic else ()

    sources = [node for node in walk(condition, counts) if not counts(node)]
    from_choices = all(chooses(source) for source in sources if source.dependent)
    special = special_answer(condition)
    zeros = [fact for fact in facts(condition, bool(special), bool(special)) if fact.high == 0]
    return from_choices and any(fact.node is not condition for fact in zeros)


class Together(Node):
    """Several outputs, so that they are rewritten as one graph."""

    nodes: tuple[Node, ...]

    def infer(self) -> tuple[tuple[Size, ...], torch.dtype]:
        self.__dict__["dependent"] = True
        return (), torch.bool


def given(output: Node, condition: Node, answer: bool) -> Node:
    """The graph, simplified for the inputs on which the condition has this answer."""
    output, condition = simplify(Together((output, condition)), (_Uniform(), *SIMPLIFICATIONS)).inputs
    number = Numbering()
    known = {number(fact.node): fact for fact in facts(condition, answer, answer)}

    def use_facts(node: Node) -> Node | None:
        if node.dependent and (fact := known.get(number(node))) and fact.low == fact.high:
            return _filled(node, fact.low)
        if kind_of(node) in ("minimum", "maximum") and isinstance(node, Binary) and (fact := known.get(number(node.a))):
            limit = number_in(node.b)
            is_idle = limit is not None and (fact.high <= limit if node.kind == "minimum" else fact.low >= limit)
            return node.a if is_idle else None
        return None

    return simplify(output, (use_facts, _Uniform(), *SIMPLIFICATIONS))


def _filled(node: Node, value: float) -> Node:
    return build.full(node.shape, value, node.dtype)


def uniform_value(node: Node) -> float | None:
    node = node.x if isinstance(node, Expand) else node
    if isinstance(node, Constant) and isinstance(node.value, torch.Tensor) and 0 < node.value.numel() <= 1 << 16:
        first = node.value.flatten()[0]
        return first.item() if bool((node.value == first).all()) else None
    return None


_ABSORBING = {"mul": 0, "logical_and": 0, "logical_or": 1}
_NEUTRAL = {"mul": 1, "add": 0, "logical_and": 1, "logical_or": 0}


class _Uniform:
    """Simplifications of steps on tensors that are the same everywhere, or empty."""

    def __init__(self) -> None:
        self._empty: set[Size] = set()

    def __call__(self, node: Node) -> Node | None:
        values = [uniform_value(source) for source in node.inputs]
        if isinstance(node, NonZero) and values[0] == 0:
            self._empty.add(node.count)
        if isinstance(node, Scatter | Put) and self._empty.intersection(node.indices.shape):
            return node.x
        if isinstance(node, Where) and (values[0] is not None or node.chosen is node.other):
            return build.expand(node.chosen if values[0] else node.other, node.shape)
        if all(value is None for value in values) or all(isinstance(source, Constant) for source in node.inputs):
            return None
        if isinstance(node, Layout | Narrow | Take | Gather | After) or kind_of(node) in ("amax", "amin", "mean"):
            return None if values[0] is None else _filled(node, values[0])
        if kind_of(node) in ("sum", "div") and values[0] == 0:
            return _filled(node, 0)
        if isinstance(node, Elementwise) and None not in values:
            one = node.with_inputs(lambda source: build.number(uniform_value(source), source.dtype))
            return _filled(node, evaluate(one, {}).item())
        if isinstance(node, Binary):
            for value, other in zip(values, (node.b, node.a), strict=True):
                if value is not None and value == _ABSORBING.get(node.kind):
                    return _filled(node, value)
                if value is not None and (value == _NEUTRAL.get(node.kind) or (node.kind, values[1]) == ("sub", 0)):
                    return build.expand(other, node.shape)
        return None
