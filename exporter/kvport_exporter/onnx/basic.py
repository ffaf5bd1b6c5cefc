"""Lowers the general operators: arithmetic, layout, indexing and reductions."""

from collections.abc import Callable
from functools import partial, reduce

import torch

from kvport_exporter.errors import Unsupported
from kvport_exporter.ir import ops
from kvport_exporter.ir.node import Node
from kvport_exporter.ir.stateful import Result
from kvport_exporter.onnx.builder import END, MICROSOFT, Builder
from kvport_exporter.onnx.registry import lowers

_SAME_NAME = (
    "Add Sub Mul Div Pow Neg Abs Sign Round Floor Ceil Exp Log Sqrt Reciprocal "
    "Sin Cos Tan Atan Tanh Erf Relu Gelu Softplus"
).split()
_NAMES = {
    **{name.lower(): name for name in _SAME_NAME},
    **{f"logical_{name.lower()}": name for name in ("And", "Or", "Xor", "Not")},
    "maximum": "Max",
    "minimum": "Min",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "isnan": "IsNaN",
    "isinf": "IsInf",
}
"""ONNX's operator for each of torch's elementwise functions."""
_NO_FLOAT64_KERNEL = frozenset("erf tan atan gelu softplus".split())
"""The functions of one tensor that ONNX Runtime computes only in float32."""
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "prod": "ReduceProd", "amax": "ReduceMax", "amin": "ReduceMin"}
_WIDENED = {torch.bfloat16: torch.float32, torch.uint8: torch.int32, torch.int8: torch.int32, torch.int16: torch.int32}
"""Types for which ONNX Runtime has few kernels, and the type to compute in."""


def _computed(b: Builder, node: Node, compute: Callable[[torch.dtype], str], **wider: torch.dtype) -> str:
    """Call `compute` with a type that the operator has a kernel for, and cast its result to the node's type.

    `wider` names further types that lack a kernel, as in `float16=torch.float32`.
    """
    own = b.dtype(node)
    dtype = wider.get(str(own).removeprefix("torch.")) or _WIDENED.get(own, own)
    return compute(dtype) if dtype == own else b.cast(compute(dtype), own)


def _direct(b: Builder, node: Node, operator: str, *inputs: Node, **wider: torch.dtype) -> str:
    return _computed(b, node, lambda dtype: b.op(operator, *(b.value(x, dtype) for x in inputs)), **wider)


def _comparison(b: Builder, kind: str, *inputs: Node) -> str:
    dtype = torch.promote_types(b.dtype(inputs[0]), b.dtype(inputs[-1]))
    dtype = torch.int32 if dtype == torch.bool else _WIDENED.get(dtype, dtype)
    return b.op(_NAMES[kind], *(b.value(x, dtype) for x in inputs))


lowers(ops.InputIds)(lambda b, node: "input_ids")
lowers(ops.PositionIds)(lambda b, node: "position_ids")
lowers(ops.ControlDependency)(lambda b, node: b.value(node.x, b.dtype(node)))
lowers(ops.Cast)(lambda b, node: b.value(node.x, b.dtype(node)))
lowers(Result)(lambda b, node: b.names[node.of][node.number])


@lowers(ops.Matmul)
def _matmul(b: Builder, node: ops.Matmul) -> str:
    return _computed(b, node, lambda dtype: b.op("MatMul", b.weight(node.a, dtype), b.weight(node.b, dtype)))


@lowers(ops.Unary)
def _unary(b: Builder, node: ops.Unary) -> str:
    if node.kind in ("isnan", "isinf") and not node.x.dtype.is_floating_point:
        return b.op("Expand", b.literal(False, torch.bool), b.shape(node.shape))
    if node.kind in ops.COMPARISONS:
        return _comparison(b, node.kind, node.x)
    if node.kind in ("round", "floor", "ceil") and not node.dtype.is_floating_point:
        return b.value(node.x)
    if node.kind == "relu" and not node.dtype.is_floating_point:
        return _computed(b, node, lambda dtype: b.op("Max", b.value(node.x, dtype), b.literal(0, dtype)))
    if node.kind == "sigmoid":
        return _computed(b, node, lambda dtype: _sigmoid(b, b.value(node.x, dtype), dtype))
    if node.kind in ("gelu_tanh", "silu"):
        return _computed(
            b, node, lambda dtype: _activation(b, node.kind, b.value(node.x, dtype)), float64=torch.float32
        )
    wider = {"float64": torch.float32} if node.kind in _NO_FLOAT64_KERNEL else {}
    return _direct(b, node, _NAMES[node.kind], node.x, **wider)


def _sigmoid(b: Builder, x: str, dtype: torch.dtype) -> str:
    """Write 1 / (1 + exp(−x)). The Sigmoid kernel gives 0 below −17 and few digits near it, which a logarithm shows."""
    return b.op("Reciprocal", b.op("Add", b.op("Exp", b.op("Neg", x)), b.literal(1, dtype)))


def _activation(b: Builder, kind: str, x: str) -> str:
    if b.target.standard_ops:
        return b.op("Mul", x, b.op("Sigmoid", x)) if kind == "silu" else b.op("Gelu", x, approximate="tanh")
    return (
        b.op("QuickGelu", x, alpha=1.0, domain=MICROSOFT) if kind == "silu" else b.op("FastGelu", x, domain=MICROSOFT)
    )


@lowers(ops.Binary)
def _binary(b: Builder, node: ops.Binary) -> str:
    if node.kind in ops.COMPARISONS:
        return _comparison(b, node.kind, node.a, node.b)
    if node.kind == "pow" and not node.b.rank and ops.scalar_value(node.b) == 2:
        return _direct(b, node, "Mul", node.a, node.a)
    is_float = node.dtype.is_floating_point
    if node.kind in ("fmod", "remainder", "floor_divide") or (node.kind == "pow" and not is_float):
        lowering = _float_division if is_float else _integer_power if node.kind == "pow" else _integer_division

        def compute(dtype: torch.dtype) -> str:
            return lowering(b, node.kind, b.value(node.a, dtype), b.value(node.b, dtype), dtype)

        return _computed(b, node, compute)
    return _direct(b, node, _NAMES[node.kind], node.a, node.b)


def _float_division(b: Builder, kind: str, x: str, y: str, dtype: torch.dtype) -> str:
    """Divide by way of the exact fmod, as torch and Python do: floor(1 / 0.1) is 10, where 1 // 0.1 is 9."""
    rest, zero = b.op("Mod", x, y, fmod=1), b.literal(0, dtype)
    if kind == "fmod":
        return rest
    signs_differ = b.op("Less", b.op("Mul", rest, b.op("Sign", y)), zero)
    if kind == "remainder":
        return b.op("Where", signs_differ, b.op("Add", rest, y), rest)
    whole = b.op("Sub", b.op("Round", b.op("Div", b.op("Sub", x, rest), y)), b.cast(signs_differ, dtype))
    return b.op("Where", b.op("Equal", y, zero), b.op("Div", x, y), whole)


def _integer_division(b: Builder, kind: str, x: str, y: str, dtype: torch.dtype) -> str:
    if kind == "fmod":  # The kernel's own goes through float64.
        return b.op("Sub", x, b.op("Mul", b.op("Div", x, y), y))
    rest = b.op("Mod", x, y)
    return rest if kind == "remainder" else b.op("Div", b.op("Sub", x, rest), y)


def _integer_power(b: Builder, kind: str, x: str, y: str, dtype: torch.dtype) -> str:
    """Raise to a power by repeated squaring, as the Pow kernel goes through float64 and loses low bits.

    Pow is still exact for a negative exponent or one past 63, where only the results 0 and ±1 fit.
    """
    one = b.literal(1, dtype)
    result, square = one, x
    for bit in range(6):
        is_set = b.op("Equal", b.op("Mod", b.op("Div", y, b.literal(1 << bit, dtype)), b.literal(2, dtype)), one)
        result, square = b.op("Mul", result, b.op("Where", is_set, square, one)), b.op("Mul", square, square)
    is_small = b.op("And", b.op("GreaterOrEqual", y, b.literal(0, dtype)), b.op("Less", y, b.literal(64, dtype)))
    return b.op("Where", is_small, result, b.op("Pow", x, y))


@lowers(ops.Where)
def _where(b: Builder, node: ops.Where) -> str:
    def compute(dtype: torch.dtype) -> str:
        return b.op("Where", b.value(node.condition), b.value(node.chosen, dtype), b.value(node.other, dtype))

    return _computed(b, node, compute, bool=torch.int32)


@lowers(ops.Scalar)
def _scalar(b: Builder, node: ops.Scalar) -> str:
    return b.cast(b.scalar(node.number, torch.float64 if node.dtype.is_floating_point else torch.int64), node.dtype)


@lowers(ops.Arange)
def _arange(b: Builder, node: ops.Arange) -> str:
    return b.op("Range", b.literal(0), b.scalar(node.count), b.literal(1))


@lowers(ops.Dimension)
def _dimension(b: Builder, node: ops.Dimension) -> str:
    return b.op("Squeeze", b.dimension(b.value(node.x), node.axis))


@lowers(ops.Reshape)
def _reshape(b: Builder, node: ops.Reshape) -> str:
    return b.reshape(b.value(node.x), node.to)


@lowers(ops.Permute)
def _permute(b: Builder, node: ops.Permute) -> str:
    return b.op("Transpose", b.value(node.x), perm=list(node.order))


@lowers(ops.Expand)
def _expand(b: Builder, node: ops.Expand) -> str:
    return _computed(b, node, lambda dtype: b.op("Expand", b.value(node.x, dtype), b.shape(node.to)))


@lowers(ops.Narrow)
def _narrow(b: Builder, node: ops.Narrow) -> str:
    return b.narrow(b.value(node.x), node.axis, node.start, node.stop, node.step)


@lowers(ops.DynamicSlice)
def _dynamic_slice(b: Builder, node: ops.DynamicSlice) -> str:
    bounds = (b.reshape(b.value(bound, torch.int64), (1,)) for bound in (node.start, node.stop))
    return b.op("Slice", b.value(node.x, b.dtype(node)), *bounds, b.size(node.axis))


@lowers(ops.Concat)
def _concat(b: Builder, node: ops.Concat) -> str:
    return b.op("Concat", *(b.value(part, b.dtype(node)) for part in node.parts), axis=node.axis)


@lowers(ops.Gather)
def _gather(b: Builder, node: ops.Gather) -> str:
    return b.op("GatherElements", b.value(node.x, b.dtype(node)), b.value(node.indices), axis=node.axis)


@lowers(ops.Scatter)
def _scatter(b: Builder, node: ops.Scatter) -> str:
    def compute(dtype: torch.dtype) -> str:
        inputs = b.value(node.x, dtype), b.value(node.indices), b.value(node.values, dtype)
        return b.op("ScatterElements", *inputs, axis=node.axis, reduction="add" if node.accumulate else "none")

    return _computed(b, node, compute, float16=torch.float32)


@lowers(ops.GatherND)
def _gather_nd(b: Builder, node: ops.GatherND) -> str:
    return b.op("GatherND", b.value(node.x, b.dtype(node)), b.value(node.indices))


@lowers(ops.ScatterND)
def _scatter_nd(b: Builder, node: ops.ScatterND) -> str:
    return b.op("ScatterND", b.value(node.x, b.dtype(node)), b.value(node.indices), b.value(node.values, b.dtype(node)))


@lowers(ops.NonZero)
def _nonzero(b: Builder, node: ops.NonZero) -> str:
    return b.op("Transpose", b.op("NonZero", b.value(node.x, torch.bool)), perm=[1, 0])


@lowers(ops.Reduce)
def _reduce(b: Builder, node: ops.Reduce) -> str:
    if node.kind in ("sum", "prod") and node.x.dtype == torch.int64 and not _is_zeros_and_ones(node.x):
        return _exact_reduction(b, node)
    if node.kind in _REDUCTIONS:
        return _computed(b, node, lambda dtype: b.op(_REDUCTIONS[node.kind], b.value(node.x, dtype), b.size(node.axis)))
    x = b.value(node.x, torch.int32 if node.x.dtype == torch.bool else _WIDENED.get(node.x.dtype))
    return b.op("ArgMax" if node.kind == "argmax" else "ArgMin", x, axis=node.axis)


def _is_zeros_and_ones(x: Node) -> bool:
    """Return whether these integers are all 0 or 1, so that their sum or product is small."""
    while isinstance(x, ops.Layout | ops.Narrow | ops.Cast):
        x = x.x
    return x.dtype == torch.bool


def _exact_reduction(b: Builder, node: ops.Reduce) -> str:
    """Sum or multiply int64 values exactly. The Reduce kernels go through float64, which loses a hash's low bits."""
    x, axis, count = b.value(node.x), node.axis, node.x.shape[node.axis]
    if node.kind == "sum":  # A zero in front, for a sum of nothing.
        padded = b.op("Pad", x, b.literal([1, 0]), "", b.size(axis))
        return b.narrow(b.op("CumSum", padded, b.literal(axis)), axis, -1, END)
    if not isinstance(count, int):
        raise Unsupported(f"{node.location} multiplies integers along the length")
    return reduce(partial(b.op, "Mul"), (b.narrow(x, axis, index, index + 1) for index in range(count)))


@lowers(ops.Softmax)
def _softmax(b: Builder, node: ops.Softmax) -> str:
    return _computed(b, node, lambda dtype: b.op("Softmax", b.value(node.x, dtype), axis=node.axis))


@lowers(ops.Cumsum)
def _cumsum(b: Builder, node: ops.Cumsum) -> str:
    """Accumulate in float64, as torch does on a CPU."""

    def compute(dtype: torch.dtype) -> str:
        return b.op("CumSum", b.value(node.x, dtype), b.literal(node.axis))

    return _computed(b, node, compute, float16=torch.float64, float32=torch.float64)


@lowers(ops.TopIndices)
def _top_indices(b: Builder, node: ops.TopIndices) -> str:
    inputs = b.value(node.x, _WIDENED.get(node.x.dtype)), b.size(node.count)
    return b.several("TopK", inputs, [None, None], axis=node.axis, largest=int(node.largest))[1]


@lowers(ops.Fourier)
def _fourier(b: Builder, node: ops.Fourier) -> str:
    """Transform in float64: ONNX Runtime's float32 DFT loses digits at lengths that are no power of two."""
    signals = b.op("Unsqueeze", b.value(node.x, torch.float64), b.size(0))
    result = b.op("DFT", signals, "", b.literal(node.axis + 1), inverse=int(node.inverse))
    return b.cast(b.op("Squeeze", result, b.size(0)), b.dtype(node))
