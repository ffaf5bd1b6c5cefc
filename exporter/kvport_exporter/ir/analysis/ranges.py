"""Bounds the values that a tensor can take on any input, by interval arithmetic.

    sigmoid(x) is in [0, 1]        1 - softplus(x) is in (-inf, 1]        (key <= query) & anything is 0 for later keys

Activations are taken to be finite, so zero times anything is zero.
"""

from functools import reduce
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvport_exporter.ir import ops
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Cast, Constant, Elementwise, Where, kind_of
from kvport_exporter.ir.sizes import is_symbolic
from kvport_exporter.ir.stateful import AppendToCache, RunningSum

MASK = -9e3
"""A score is masked once a number at or below this is added to it. Models use -1e4, -1e9 or less."""
STRONG_MASK = -1e8
"""No activation gets this low, and in float32 a score that is added to such a number is lost."""
HUGE = 1e30
"""From here on a constant stands for infinity, and no activation of a working model passes it."""
NEVER, MAYBE, ALWAYS = 0, 1, 2
_LARGEST_INDEX = 2.0**53
_LARGEST_CONSTANT = 1 << 22
_SMALLEST_SCALE = 1 / 16
_RISING = frozenset("exp log sqrt tanh sigmoid erf atan relu softplus floor ceil round sign".split())
_PICKS = (ops.Layout, ops.Narrow, ops.Take, ops.Gather, ops.GatherND, ops.ControlDependency, AppendToCache)


class Range(NamedTuple):
    """Bounds in float64: one pair for a whole tensor, or tensors that broadcast to its shape."""

    low: Tensor
    high: Tensor
    masked: Tensor
    """Whether the value has a mask's number in it: NEVER, MAYBE or ALWAYS."""

    @property
    def is_known(self) -> Tensor:
        """Where the bounds leave one value."""
        return self.low == self.high

    def equals(self, number: float) -> Tensor:
        """Return where the value is surely this number."""
        return (self.low == number) & (self.high == number)


def between(low: Tensor | float, high: Tensor | float, masked: Tensor | None = None) -> Range:
    """Return the range with these bounds. A bound that is NaN is no bound."""
    low, high = (
        torch.as_tensor(bound, dtype=torch.float64).nan_to_num(otherwise, inf, -inf)
        for bound, otherwise in ((low, -inf), (high, inf))
    )
    seen = (high <= MASK).to(torch.int8) * ALWAYS
    return Range(low, high, seen if masked is None else torch.maximum(seen, masked))


def any_value(dtype: torch.dtype) -> Range:
    """Return the range of a tensor of which only the type is known."""
    return between(0, 1) if dtype == torch.bool else between(-inf, inf)


def of_values(values: Tensor) -> Range:
    """Return one range that holds all the values. A bias that falls gradually, as ALiBi does, is no mask."""
    if not values.numel() or values.is_complex():
        return between(-inf, inf)
    low, high = values.min().double(), values.max().double()
    has_mask = low <= STRONG_MASK or (low <= MASK and not ((values > MASK) & (values < MASK / 2)).any())
    return between(low, high, torch.tensor(MAYBE if has_mask else NEVER, dtype=torch.int8))


def either(a: Range, b: Range) -> Range:
    """Return the range of a value that lies in one of two ranges."""
    masked = torch.where(a.masked == b.masked, a.masked, MAYBE)
    return Range(torch.minimum(a.low, b.low), torch.maximum(a.high, b.high), masked)


def of_sum(terms: Range) -> Range:
    """Return the range of a sum of any number of such terms."""
    return between(torch.where(terms.low >= 0, 0, -inf), torch.where(terms.high <= 0, 0, inf))


class Ranges:
    """Gives one range for all the elements of a node, and remembers it."""

    def __init__(self) -> None:
        self._found: dict[Node, Range] = {}

    def __call__(self, node: Node) -> Range:
        for one in walk(node, lambda one: () if one in self._found else self.sources(one)):
            if one not in self._found:
                self._found[one] = self.derive(one, [self._found[x] for x in self.sources(one)])
        return self._found[node]

    def sources(self, node: Node) -> tuple[Node, ...]:
        """Return the inputs that bound the node."""
        if isinstance(node, ops.Scatter | ops.ScatterND):
            return node.x, node.values
        if isinstance(node, (*_PICKS, ops.Reduce, ops.Cumsum, RunningSum)):
            return (node.x,)
        return node.inputs if isinstance(node, Elementwise | ops.Concat) else ()

    def derive(self, node: Node, inputs: list[Range]) -> Range:
        """Return the node's range, from those of its sources."""
        match node:
            case Constant(value=Tensor() as value) if value.numel() <= _LARGEST_CONSTANT:
                return of_values(value)
            case ops.Scalar() if not is_symbolic(node.number):
                return between(node.number, node.number)
            case ops.Scalar() if node.number.is_nonnegative:
                return between(0, inf)
            case ops.InputIds() | ops.PositionIds() | ops.Arange() | ops.TopIndices() | ops.NonZero() | ops.Dimension():
                return between(0, _LARGEST_INDEX)
            case ops.Softmax():
                return between(0, 1)
            case Elementwise():
                return of_elementwise(node, inputs)
            case ops.Reduce(kind="sum") | ops.Cumsum() | RunningSum() | ops.Scatter(accumulate=True):
                return of_sum(reduce(either, inputs))
            case ops.Reduce() if node.kind not in ("mean", "amax", "amin"):
                return any_value(node.dtype)
        return reduce(either, inputs) if inputs else any_value(node.dtype)


def of_elementwise(node: Node, inputs: list[Range]) -> Range:
    """Return the range of an elementwise operator's result."""
    if isinstance(node, Where):
        condition, chosen, other = inputs
        sides = zip(chosen, other, either(chosen, other), strict=True)
        return Range(*(torch.where(condition.low > 0, a, torch.where(condition.high < 1, b, c)) for a, b, c in sides))
    if isinstance(node, Cast):
        return _cast(inputs[0], node.x.dtype, node.dtype)
    if isinstance(node, Binary):
        is_square = node.kind == "mul" and node.a is node.b
        found = _product(_size(inputs[0]), _size(inputs[0])) if is_square else _binary(node.kind, *inputs)
        if found and node.kind in ("add", "sub"):
            found = _unless_lifted(found, node, inputs)
    else:
        found = _unary(kind_of(node), inputs[0])
    if found and node.dtype in (torch.uint8, torch.int8, torch.int16):  # Their arithmetic soon wraps around.
        return _cast(found, torch.int64, node.dtype)
    return found or any_value(node.dtype)


def _unless_lifted(total: Range, node: Binary, inputs: list[Range]) -> Range:
    """Weaken "surely masked" for a sum whose other term can make up for the mask's number, as in `ids - 32000`."""
    a, b = inputs
    terms = a, b if node.kind == "add" else between(-b.high, -b.low)
    is_lifted = (total.high > MASK / 2) & ((total.high < inf) | (not node.dtype.is_floating_point))
    for x, term in zip((node.a, node.b), terms, strict=True):
        is_no_activation = (term.high < inf) | (term.low >= 0)  # Such as a bonus or a count, which may be of any size.
        is_lifted = is_lifted | (is_no_activation & x.data_dependent & (term.high > -MASK / 2) & (total.high > MASK))
    return total._replace(masked=torch.where(is_lifted, total.masked.clamp(max=MAYBE), total.masked))


def _cast(x: Range, source: torch.dtype, target: torch.dtype) -> Range:
    if target == torch.bool:
        return between((x.low > 0) | (x.high < 0), ~x.equals(0))
    if target.is_floating_point:
        return between(x.low.to(target), x.high.to(target), x.masked) if source.is_floating_point else x
    if target.is_complex:
        return any_value(target)
    fits = (x.low >= torch.iinfo(target).min) & (x.high <= torch.iinfo(target).max) | (target == torch.int64)
    return between(torch.where(fits, x.low.trunc(), -inf), torch.where(fits, x.high.trunc(), inf))


def _unary(kind: str, x: Range) -> Range | None:
    if kind in _RISING:
        function = getattr(torch, kind, None) or getattr(functional, kind)
        low = x.low.clamp(min=0) if kind in ("log", "sqrt") else x.low
        vanishes = kind in ("exp", "sigmoid", "softplus", "relu")
        high = torch.where(x.masked == ALWAYS, -inf, x.high) if vanishes else x.high
        masked = (x.low <= 0).to(torch.int8) * MAYBE if kind == "log" else None  # As in `allowed.log()`.
        return between(function(torch.minimum(low, high)), function(high), masked)
    if kind in ops.ACTIVATIONS:
        return between(torch.where(x.low >= 0, 0, -0.3), x.high.relu())
    match kind:
        case "neg":
            return _scaled(-x.high, -x.low)
        case "abs":
            return _size(x)
        case "reciprocal":
            return _reciprocal(x)
        case "logical_not":
            return between(x.equals(0), (x.low <= 0) & (x.high >= 0))
        case "sin" | "cos":
            return between(-1, 1)
        case "isnan":
            return between(0, ~x.is_known)
    return None


def _binary(kind: str, a: Range, b: Range) -> Range | None:
    match kind:
        case "add":
            is_out = (a.high == -inf) | (b.high == -inf)
            return between(a.low + b.low, torch.where(is_out, -inf, a.high + b.high), a.masked.maximum(b.masked))
        case "sub":
            return _binary("add", a, _scaled(-b.high, -b.low))
        case "mul":
            return _product(a, b)
        case "div":
            return _product(a, _reciprocal(b))
        case "maximum" | "logical_or":
            return between(a.low.maximum(b.low), a.high.maximum(b.high), a.masked.minimum(b.masked))
        case "minimum" | "logical_and":
            return between(a.low.minimum(b.low), a.high.minimum(b.high), a.masked.maximum(b.masked))
        case "lt" | "le":
            compare = getattr(torch, kind)
            return between(compare(a.high, b.low), compare(a.low, b.high))
        case "gt" | "ge":
            return _binary({"gt": "lt", "ge": "le"}[kind], b, a)
        case "eq":
            return between(a.is_known & b.is_known & (a.low == b.low), (a.low <= b.high) & (b.low <= a.high))
        case "pow":
            size, holds = _size(a), (a.low >= 0) | (b.is_known & (b.low % 2 == 0))
            low, high = _extremes([base**power for base in size[:2] for power in b[:2]])
            return between(torch.where(holds, low, -inf), torch.where(holds, high, inf))
        case "remainder":
            return between(torch.where(b.low > 0, 0, -inf), torch.where(b.low > 0, b.high, inf))
    return None


def _size(x: Range) -> Range:
    return between(torch.maximum(x.low, -x.high).relu(), torch.maximum(-x.low, x.high))


def _reciprocal(x: Range) -> Range:
    has_one_sign = (x.low >= 0) | (x.high < 0)
    return between(torch.where(has_one_sign, 1 / x.high, -inf), torch.where(has_one_sign, 1 / (x.low + 0.0), inf))


def _product(a: Range, b: Range) -> Range:
    corners = [(x * y).nan_to_num(0, inf, -inf) for x in a[:2] for y in b[:2]]
    scaled = [torch.where(factor.low >= _SMALLEST_SCALE, x.masked, NEVER) for x, factor in ((a, b), (b, a))]
    return _scaled(*_extremes(corners), torch.maximum(*scaled))


def _scaled(low: Tensor, high: Tensor, masked: Tensor | None = None) -> Range:
    """Return the range of a product or a negation, which may make a mask, as (1 - allowed) * -1e9 does."""
    found = between(low, high, masked)
    return found._replace(masked=found.masked.maximum(((low <= MASK) & (low > -inf)).to(torch.int8) * MAYBE))


def _extremes(corners: list[Tensor]) -> tuple[Tensor, Tensor]:
    return reduce(torch.minimum, corners), reduce(torch.maximum, corners)
