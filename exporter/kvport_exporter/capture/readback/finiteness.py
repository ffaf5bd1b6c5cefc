"""Works out from its operators which signs a tensor's elements can have, and whether one can be NaN or infinite.

    x / sqrt(mean(x * x) + 1e-6)  is finite        log(x), x / y and exp(x)  may not be

Sums and products of finite numbers count as finite.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import torch

from kvport_exporter.ir import ops
from kvport_exporter.ir.graph import walk
from kvport_exporter.ir.layers import Conv, Linear, QuantizedLinear
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.ops import Binary, Constant, Layout, scalar_value
from kvport_exporter.ir.sizes import is_symbolic, unbacked_symbols
from kvport_exporter.ir.stateful import RecurrentLayer, Result


class Signs(NamedTuple):
    """The kinds of value that an element may have."""

    negative: bool = True
    zero: bool = True
    positive: bool = True
    tiny: bool = True
    """Zero, or so small that it rounds to zero, as an exponential can."""
    masked: bool = False
    """Minus infinity, at places that do not depend on the ids."""
    broken: bool = False
    """NaN or infinite in any other way."""

    @property
    def is_finite(self) -> bool:
        """Whether no element can be NaN or infinite."""
        return not (self.masked or self.broken)


_FINITE, _BROKEN = Signs(), Signs(broken=True)
_NEVER_NEGATIVE, _POSITIVE = Signs(negative=False), Signs(negative=False, zero=False)
_LARGEST_READ = 1 << 20
"""A larger constant is a matrix of weights, which the loader has found finite."""
_PICKS = (Layout, ops.Narrow, ops.DynamicSlice, ops.Take, ops.Gather, ops.GatherND, ops.ControlDependency)
_KEEP_FINITE = frozenset("sin cos atan tanh erf sign round floor ceil gelu gelu_tanh silu real imag complex".split())


class SignAnalysis:
    """Gives the `Signs` of a node, and caches them. `is_known_finite` vouches for nodes that it cannot prove finite."""

    def __init__(self, is_known_finite: Callable[[Node], bool] = lambda _: False) -> None:
        self._is_known_finite = is_known_finite
        self._found: dict[Node, Signs] = {}

    def __call__(self, output: Node) -> Signs:
        for node in walk(output, lambda node: () if node in self._found else node.inputs):
            if node not in self._found:
                signs = _derive(node, [self._found[source] for source in node.inputs])
                is_mended = signs.broken and self._is_known_finite(node)
                self._found[node] = signs._replace(broken=False) if is_mended else signs
        return self._found[output]


def _derive(node: Node, inputs: list[Signs]) -> Signs:
    if isinstance(node, Constant | ops.Scalar):
        return _of_constant(node)
    if (
        node.dtype == torch.bool
        or isinstance(node, ops.InputIds | ops.Arange | ops.Dimension)
        or ops.is_top_choice(node)
    ):
        return _NEVER_NEGATIVE
    signs = _of_operator(node, inputs)
    is_whole = not (node.dtype.is_floating_point or node.dtype.is_complex)
    return signs._replace(masked=False, broken=False) if is_whole else signs


def _of_constant(node: Constant | ops.Scalar) -> Signs:
    if isinstance(node, ops.Scalar) and is_symbolic(node.number):
        return _POSITIVE._replace(tiny=False) if node.number.is_positive else _FINITE
    values = torch.tensor(node.number) if isinstance(node, ops.Scalar) else node.value
    if not isinstance(values, torch.Tensor) or values.is_complex() or not 0 < values.numel() <= _LARGEST_READ:
        return _FINITE
    low, high = float(values.min()), float(values.max())
    zero = low <= 0 <= high
    return Signs(low < 0, zero, high > 0, zero, masked=low == -torch.inf, broken=not high < torch.inf)


def _of_operator(node: Node, inputs: list[Signs]) -> Signs:
    match node:
        case _ if isinstance(node, _PICKS):
            return inputs[0]
        case ops.Concat():
            return reduce(_either, inputs)
        case ops.Where():
            signs = _either(*inputs[1:])
            return _BROKEN if signs.masked and node.condition.data_dependent else signs
        case ops.ScatterND() | ops.Scatter():
            signs = _either(inputs[0], inputs[2])
            return _BROKEN if signs.masked else _of_sum(signs)
        case ops.Cast() if node.to != torch.float16:
            return inputs[0] if node.to.is_floating_point else inputs[0]._replace(zero=True, tiny=True)
        case ops.Softmax():
            return _BROKEN if inputs[0].broken else _NEVER_NEGATIVE
        case ops.Reduce() if unbacked_symbols(node.x.shape[node.axis]):  # There may be no terms.
            return _either(_of_sum(inputs[0]), _NEVER_NEGATIVE) if node.kind == "sum" else _BROKEN
        case ops.Reduce(kind="amax"):
            return inputs[0]._replace(masked=False)
        case ops.Reduce(kind="sum" | "mean" | "amin") | ops.Cumsum():
            return _of_sum(inputs[0]) if inputs[0].is_finite else _BROKEN
        case ops.Unary():
            return _of_unary(node.kind, inputs[0], node.data_dependent)
        case Binary():
            return _of_binary(node, *inputs)
        case ops.Matmul() | Linear() | QuantizedLinear() | Conv() | ops.Fourier() | RecurrentLayer() | Result():
            return _FINITE if all(one.is_finite for one in inputs) else _BROKEN
    return _BROKEN if node.data_dependent else _FINITE


def _of_unary(kind: str, x: Signs, is_dependent: bool) -> Signs:
    if kind in ("sigmoid", "softplus", "exp"):
        overflows = kind == "exp" and x.positive and is_dependent
        return (_NEVER_NEGATIVE if x.masked else _POSITIVE)._replace(broken=x.broken or overflows)
    if not x.is_finite:
        return _BROKEN
    match kind:
        case "neg":
            return x._replace(negative=x.positive, positive=x.negative)
        case "abs" | "relu":
            return _NEVER_NEGATIVE if x.negative else x
        case "sqrt" if not x.negative:
            return x
        case "reciprocal" if not x.tiny:
            return x
        case "log" if not (x.negative or x.tiny):
            return _FINITE
    return _FINITE if kind in _KEEP_FINITE else _BROKEN


def _of_binary(node: Binary, a: Signs, b: Signs) -> Signs:
    kind, broken, masked = node.kind, a.broken or b.broken, a.masked or b.masked
    if kind == "sub" and _is_maximum_of(node.b, node.a):
        return a._replace(negative=True, zero=True, positive=False, tiny=True)
    if kind == "sub":
        kind, b, broken = "add", b._replace(negative=b.positive, positive=b.negative), broken or b.masked
    both = _either(a, b)._replace(broken=broken)
    if kind == "add":
        cancels = both.negative and both.positive
        return both._replace(zero=cancels or (a.zero and b.zero), tiny=cancels or (a.tiny and b.tiny))
    if kind == "maximum":
        return min((x for x in (a, b) if not x.negative), default=both)._replace(positive=True, broken=broken)
    if kind == "minimum":
        return both
    if kind in ("mul", "div"):
        is_square = kind == "mul" and node.a is node.b
        negative = not is_square and ((a.negative and b.positive) or (a.positive and b.negative))
        positive = (a.positive and b.positive) or (a.negative and b.negative)
        is_scaled = not (b.negative or b.tiny or b.masked)
        broken = broken or (masked and not is_scaled) or (kind == "div" and b.tiny)
        return Signs(negative, both.zero, positive, both.tiny, masked, broken)
    if broken or masked:
        return _BROKEN
    if kind == "pow":
        power = scalar_value(node.b)
        if not (a.negative or a.tiny) and (power is not None or not node.data_dependent):
            return a
        if power is not None and power > 0 and (power % 1 == 0 or not a.negative):
            return _FINITE if a.negative and power % 2 else _NEVER_NEGATIVE
    return _FINITE if kind in _KEEP_FINITE or (kind != "pow" and not b.tiny) else _BROKEN


def _is_maximum_of(top: Node, x: Node) -> bool:
    return isinstance(top, ops.Reduce) and top.kind == "amax" and top.x is x


def _either(a: Signs, b: Signs) -> Signs:
    return Signs(*(one or other for one, other in zip(a, b, strict=True)))


def _of_sum(terms: Signs) -> Signs:
    return terms._replace(zero=True, tiny=True) if terms.negative and terms.positive else terms
